"""Collectives whose declared time-out is the one in force, and a barrier that names the ranks that did not come."""

import math
import os
import pickle
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from forgelaunch.dist import bounded
from forgelaunch.dist.bounded import CollectiveError, Deadline, OptionalGroup
from forgelaunch.text import ranks_text
from forgelaunch.worker import private

_UNPICKLABLE = -1

_LONGEST_PAUSE_S = 0.1
# The least time for the all-reduce that follows the roll call. On a GPU it queues behind kernels and may have to
# connect, and running out of time would abort the communicator of ranks that had all arrived.
_LEAST_S = {"cpu": 0.4, "cuda": 10.0}


def check_nccl_health(timeout_sec: float = 10, group: OptionalGroup = None) -> bool:
    """Whether an all-reduce over `group` gives the right sum in time. True if there is no process group."""
    deadline = Deadline(timeout_sec)
    if not bounded.takes_part(group):
        return True
    size = dist.get_world_size(group)
    try:
        return bounded.all_reduce(deadline, dist.get_rank(group) + 1, group) == size * (size + 1) // 2
    except (RuntimeError, TimeoutError):
        return False


def broadcast_float(value: float | None, src: int, timeout_sec: float = 300, group: OptionalGroup = None) -> float:
    """The `value` of global rank `src`; NaN, with a warning, if it does not come in time."""
    deadline = Deadline(timeout_sec)
    if not bounded.takes_part(group):
        return math.nan if value is None else float(value)
    device, sending = bounded.device_of(group), _is_source(src, group)
    own = float(value) if sending and value is not None else math.nan

    def call() -> float:
        tensor = torch.tensor([own], dtype=torch.float64, device=device)
        deadline.wait(dist.broadcast(tensor, src, group=group, async_op=True))
        return float(tensor.item())

    try:
        return deadline.run(call, device)
    except (RuntimeError, TimeoutError) as error:
        warnings.warn(
            f"{_failure('broadcast_float', src, deadline, error)} Returning NaN.", RuntimeWarning, stacklevel=2
        )
        return math.nan


def broadcast_object(obj: Any, src: int, timeout_sec: float = 600, group: OptionalGroup = None) -> Any:
    """The `obj` of global rank `src`. Raises CollectiveError. As in torch, it is pickled: trust the group."""
    deadline = Deadline(timeout_sec)
    if not bounded.takes_part(group):
        return obj
    device, sending = bounded.device_of(group), _is_source(src, group)
    data, refusal = bytearray(), None
    if sending:
        try:
            data = bytearray(pickle.dumps(obj))
        except Exception as error:
            refusal = error  # raised below, once the others have been told not to wait

    def call() -> bytearray | None:
        size = torch.tensor([_UNPICKLABLE if refusal else len(data)], dtype=torch.int64, device=device)
        deadline.wait(dist.broadcast(size, src, group=group, async_op=True))
        if int(size.item()) == _UNPICKLABLE:
            return None
        buffer = data if sending else bytearray(int(size.item()))
        on_host = torch.frombuffer(buffer, dtype=torch.uint8)
        on_device = on_host.to(device)
        deadline.wait(dist.broadcast(on_device, src, group=group, async_op=True))
        on_host.copy_(on_device)
        return buffer

    try:
        received = deadline.run(call, device)
    except (RuntimeError, TimeoutError) as error:
        raise CollectiveError(_failure("broadcast_object", src, deadline, error)) from error
    if received is None:
        raise CollectiveError(f"broadcast_object: rank {src} could not pickle its object.") from refusal
    return obj if sending else pickle.loads(received)


def _is_source(src: int, group: OptionalGroup) -> bool:
    if src not in dist.get_process_group_ranks(group or dist.group.WORLD):
        raise ValueError(f"src must be the global rank of a member of the group, not {src!r}")
    return src == dist.get_rank()


def _failure(name: str, src: int, deadline: Deadline, error: BaseException) -> str:
    how = f"timed out after {deadline.seconds:g} s" if deadline.left() < 0.05 else "failed"
    suspect = "A receiver" if src == dist.get_rank() else f"Rank {src}, or a rank on the way,"
    return (
        f"{name} from rank {src} {how} on rank {dist.get_rank()} ({bounded.first_line(error)}). "
        f"{suspect} is wedged, dead or in another collective."
    )


def barrier_with_timeout(seconds: float, reason: str, group: OptionalGroup = None) -> None:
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
