"""A barrier that names the ranks that did not come."""

import os
import time
from collections.abc import Sequence

import torch.distributed as dist

from forgelaunch.dist import bounded
from forgelaunch.dist.bounded import CollectiveError, Deadline, Group
from forgelaunch.text import ranks_text
from forgelaunch.worker import private

_LONGEST_PAUSE_S = 0.1
# The least time for the all-reduce that follows the roll call. On a GPU it queues behind kernels and may have to
# connect, and running out of time would abort the communicator of ranks that had all arrived.
_LEAST_S = {"cpu": 0.4, "cuda": 10.0}


def barrier_with_timeout(seconds: float, reason: str, group: Group = None) -> None:
    """Wait for every rank of `group`, or raise CollectiveError with `reason` and the absent ranks."""
    deadline = Deadline(seconds)
    if not bounded.takes_part(group):
        return
    members = group or dist.group.WORLD
    assert members
    if store := private.default_store():
        ranks = dist.get_process_group_ranks(members)
        roll_call(store, members.group_name, dist.get_rank(), ranks, deadline, reason)
    try:
        # Also keeps the rank that serves the store from leaving while others still read it.
        bounded.all_reduce(Deadline(max(deadline.left(), _LEAST_S[bounded.device_of(group).type])), 1, group)
    except (RuntimeError, TimeoutError) as error:
        message = f"{reason}: the ranks arrived, but the barrier did not complete ({bounded.first_line(error)})"
        raise CollectiveError(message, reason) from error


def key_prefix(name: str) -> str:
    """A store may outlive a restart, and keep the keys of the attempt before."""
    return f"forgelaunch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{name}"


def roll_call(store: dist.Store, name: str, rank: int, ranks: Sequence[int], deadline: Deadline, reason: str) -> None:
    """Meet through the store, which can say who is missing, and leaves the process group untouched."""
    prefix = key_prefix(name)
    missing: list[int] | None = None

    def call() -> bool:
        nonlocal missing
        turn = store.add(f"{prefix}/turn/{rank}", 1)
        names, tally = f"{prefix}/names/{turn}", f"{prefix}/tally/{turn}"
        store.append(names, f"{rank} ")  # type: ignore[attr-defined]
        arrived, pause, listed_at = store.add(tally, 1), 0.001, 0
        while arrived < len(ranks):
            # The list is long in a large job, so it is read only after a while, and when it has changed.
            if arrived != listed_at and (pause == _LONGEST_PAUSE_S or deadline.left() <= 0):
                missing, listed_at = sorted(set(ranks) - set(map(int, store.get(names).split()))), arrived
            if deadline.left() <= 0:
                return missing == []
            time.sleep(max(0, min(pause, deadline.left())))
            arrived, pause = store.add(tally, 0), min(2 * pause, _LONGEST_PAUSE_S)
        return True

    cause = None
    try:
        if deadline.run(call):
            return
    except (RuntimeError, TimeoutError) as error:
        cause = error
    said = f"{ranks_text(missing)} did not arrive within {deadline.seconds:g} s" if missing else ""
    if cause:
        by_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        server = "the first node's torchrun" if by_agent else "rank 0"
        said += (
            f"{', and ' if said else ''}the store, served by {server}, does not answer ({bounded.first_line(cause)})"
        )
        missing = missing or ([] if by_agent or rank == 0 else [0])
    raise CollectiveError(f"{reason}: {said}", reason, missing or ()) from cause
