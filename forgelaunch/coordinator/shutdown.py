"""Stopping the scripts. Each gets its time to save, unless it can make no use of it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence

from forgelaunch.cluster.attempt import Attempt
from forgelaunch.control import orders
from forgelaunch.coordinator.examination import reason
from forgelaunch.diagnosis import hangs
from forgelaunch.diagnosis.evidence import Progress, Snapshot

_LOOK_S = 0.3


async def stop(attempt: Attempt, number: int, seconds: float, hung: Sequence[Snapshot] = ()) -> None:
    """Signal `number`, then SIGKILL after `seconds`. `hung` shows where each culprit of a hang was."""
    with _killing_stuck_ranks(attempt, hung):
        await attempt.stop(number, seconds)


async def await_exits(attempt: Attempt, seconds: float, give_up: Callable[[], bool]) -> None:
    """With no signal sent."""
    with _killing_stuck_ranks(attempt, ()):
        await attempt.cluster.until(lambda: attempt.all_exited() or give_up(), seconds)


@contextlib.contextmanager
def _killing_stuck_ranks(attempt: Attempt, hung: Sequence[Snapshot]) -> Iterator[None]:
    """A rank that waits on the GPU runs no signal handler, and NCCL does not tell it of a dead peer on its host."""

    async def keep_looking() -> None:
        while True:
            await asyncio.sleep(_LOOK_S)
            for rank in await _stuck_ranks(attempt, hung):
                attempt.send([attempt.owners[rank]], orders.Kill(rank))

    looking = attempt.cluster.tasks.start(keep_looking())
    try:
        yield
    finally:
        looking.cancel()


async def _stuck_ranks(attempt: Attempt, hung: Sequence[Snapshot]) -> set[int]:
    connected, results = attempt.cluster.connections.connected, attempt.results
    lost = {rank for rank, node in attempt.owners.items() if node not in connected}
    running = {rank for rank, result in results.items() if not result.exited} - lost
    dead = (results.keys() - running) | attempt.failing
    hung_at = {each.rank: each.stacks.main for each in hung}
    blocked = any(attempt.progress.get(rank, Progress()).blocked for rank in running)
    if not (dead and blocked) and running.isdisjoint(hung_at):
        return set()
    snapshots = [*(await attempt.inspect(thorough=True)).snapshots, *map(attempt.last_known, lost)]
    # A culprit that has moved is acting on the signal.
    stuck = {each.rank for each in snapshots if hung_at.get(each.rank) == each.stacks.main}
    return (stuck | await reason(lambda: hangs.stranded(snapshots, dead | stuck))) & running
