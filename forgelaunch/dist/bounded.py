"""One deadline over any number of blocking calls."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from forgelaunch.worker import private

T = TypeVar("T")
OptionalGroup = dist.ProcessGroup | None
_SLACK_S = 0.5  # lets the backend's own time-out come first, so that the thread ends


class CollectiveError(RuntimeError):
    """A collective timed out, or lost a peer."""

    def __init__(self, message: str, reason: str = "", missing_ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.reason = reason
        self.missing_ranks = list(missing_ranks)
        """Global ranks that are known not to have arrived."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        if not 0 < seconds < math.inf:
            raise ValueError(f"a time-out must be a number of seconds above 0, not {seconds!r}")
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    def left(self) -> float:
        return self._end - time.monotonic()

    def wait(self, work: Any) -> None:
        """To torch a time-out of 0 means none, and some backends answer False where others raise."""
        if work.wait(timedelta(seconds=max(self.left(), 0.05))) is False:
            raise TimeoutError(f"no answer within {self.seconds:g} s")

    def run(self, call: Callable[[], T], device: torch.device | None = None) -> T:
        """`call`, in a thread that is abandoned at the deadline. Raises TimeoutError, or what `call` raises.

        A group's first NCCL collective blocks before there is any Work to wait on, and so can a store.
        """
        result: Future[T] = Future()

        def work() -> None:
            try:
                if device is not None and device.type == "cuda":
                    torch.cuda.set_device(device)  # each thread has its own current device
                result.set_result(call())
            except BaseException as error:
                result.set_exception(error)

        thread = threading.Thread(target=work, name="forgelaunch.dist", daemon=True)
        thread.start()
        thread.join(max(self.left(), 0) + _SLACK_S)
        if not result.done():
            raise TimeoutError(f"no answer within {self.seconds:g} s")
        return result.result()


def takes_part(group: OptionalGroup) -> bool:
    """False without a process group, or outside `group`: torch's own collectives do nothing there either."""
    return dist.is_available() and dist.is_initialized() and dist.get_rank(group) >= 0


def backends_of(group: OptionalGroup) -> dict[str, str]:
    """The backend for each type of device. get_backend says only "undefined" after a bare init_process_group()."""
    pairs = (each.partition(":") for each in dist.get_backend_config(group).split(","))
    return {device: backend for device, _, backend in pairs}


def device_of(group: OptionalGroup) -> torch.device:
    """Where the tensors of a collective over `group` must be."""
    if "nccl" not in backends_of(group).get("cuda", "") or not torch.cuda.is_available():
        return torch.device("cpu")
    bound: torch.device | None = getattr(group or dist.group.WORLD, "bound_device_id", None)
    if bound is not None:
        return bound
    # A script that never calls set_device has GPU 0 as its current one on every rank.
    current, own = torch.cuda.current_device(), int(os.environ.get("LOCAL_RANK", 0))
    if current == 0 and own < torch.cuda.device_count() and (private.has_context(own) or not private.has_context(0)):
        return torch.device("cuda", own)
    return torch.device("cuda", current)


def all_reduce(deadline: Deadline, value: int, group: OptionalGroup) -> int:
    """The sum of `value` over `group`."""
    device = device_of(group)

    def call() -> int:
        tensor = torch.tensor([value], dtype=torch.int64, device=device)
        deadline.wait(dist.all_reduce(tensor, group=group, async_op=True))
        return int(tensor.item())

    return deadline.run(call, device)


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:300]
