"""Collectives whose declared time-out is the one in force."""

import math
import pickle
import warnings
from typing import Any

import torch
import torch.distributed as dist

from forgelaunch.dist import bounded
from forgelaunch.dist.bounded import CollectiveError, Deadline, Group

_UNPICKLABLE = -1


def check_nccl_health(timeout_sec: float = 10, group: Group = None) -> bool:
    """Whether an all-reduce over `group` gives the right sum in time. True if there is no process group."""
    deadline = Deadline(timeout_sec)
    if not bounded.takes_part(group):
        return True
    size = dist.get_world_size(group)
    try:
        return bounded.all_reduce(deadline, dist.get_rank(group) + 1, group) == size * (size + 1) // 2
    except (RuntimeError, TimeoutError):
        return False


def broadcast_float(value: float | None, src: int, timeout_sec: float = 300, group: Group = None) -> float:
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


def broadcast_object(obj: Any, src: int, timeout_sec: float = 600, group: Group = None) -> Any:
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


def _is_source(src: int, group: Group) -> bool:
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
