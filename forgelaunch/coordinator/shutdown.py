"""Stopping the scripts. Each gets its time to save, unless it can make no use of it."""

import asyncio
from collections.abc import Mapping

from forgelaunch.control import messages as m
from forgelaunch.coordinator.attempt import Attempt
from forgelaunch.diagnosis import hangs
from forgelaunch.diagnosis.evidence import Progress, Snapshot

_LOOK_S = 0.3


async def stop(attempt: Attempt, number: int, seconds: float, hung: Mapping[int, str] | None = None) -> None:
    """Signal `number`, then SIGKILL after `seconds`. `hung` holds the stack at which each culprit of a hang was."""
    watching = asyncio.create_task(end_stuck_ranks(attempt, hung or {}))
    try:
        await attempt.stop(number, seconds)
    finally:
        watching.cancel()


async def end_stuck_ranks(attempt: Attempt, hung: Mapping[int, str]) -> None:
    """Runs until it is cancelled.

    A rank that waits on the GPU runs no signal handler, and NCCL does not tell it that a peer on its host is dead.
    """
    while True:
        await asyncio.sleep(_LOOK_S)
        running = {rank for rank, fate in attempt.fates.items() if not fate.exited and attempt.owners[rank].channel}
        failed = {rank for rank, fate in attempt.fates.items() if fate.doomed or (fate.leaving and fate.leaving.code)}
        dead = (attempt.fates.keys() - running) | failed
        blocked = any(attempt.progress.get(rank, Progress()).blocked for rank in running)
        if not (dead and blocked) and running.isdisjoint(hung):
            continue
        snapshots = _with_lost_nodes(attempt, await attempt.inspect(thorough=True))
        # A culprit that has moved is acting on the signal.
        stuck = {each.rank for each in snapshots if hung.get(each.rank) == hangs.main_stack(each)}
        stuck |= hangs.stranded(snapshots, dead | stuck)
        for rank in stuck & running:
            attempt.owners[rank].send(m.Kill(rank))


def _with_lost_nodes(attempt: Attempt, snapshots: list[Snapshot]) -> list[Snapshot]:
    lost = ((rank, member.name) for rank, member in attempt.owners.items() if not member.channel)
    return [*snapshots, *(Snapshot(rank, host, "ended", attempt.progress.get(rank, Progress())) for rank, host in lost)]
