"""Signs of life that torch's counters miss: CUDA graph replays, and Python code that runs."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from typing import Any, Literal

from forgelaunch import linux
from forgelaunch.worker import private
from forgelaunch.worker.frames import Position

_SEMAPHORE_BYTES = 64
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_SLEEPS = ("nanosleep", "do_select")  # where the kernel keeps time.sleep; Python 3.10 uses select


class Replays:
    """A replay runs the collectives of its graph without entering c10d, so it is counted here."""

    def __init__(self) -> None:
        self.count = 0
        self._installed = False

    def install(self) -> None:
        """Does nothing until the script has started CUDA."""
        graph = getattr(sys.modules.get("torch.cuda.graphs"), "CUDAGraph", None)
        if self._installed or graph is None or not cuda_is_initialized():
            return
        self._installed, replay = True, graph.replay

        @functools.wraps(replay)
        def counted(*arguments: Any, **options: Any) -> Any:
            self.count += 1
            return replay(*arguments, **options)

        graph.replay = counted


class Activity:
    """Whether the script has run any Python code since the last look.

    Sampling cannot tell: a loop that spends its time in one call looks like a call that never returns. So the
    interpreter is given a pending call, which its main thread makes between two instructions. That call is libc's
    sem_post, so nothing of ours runs in the script's thread, and none of its waits is interrupted.
    """

    def __init__(self) -> None:
        self.count = 0
        self._libc = ctypes.PyDLL(None)
        self._libc.malloc.restype = ctypes.c_void_p
        self._semaphore = ctypes.c_void_p(self._libc.malloc(_SEMAPHORE_BYTES))  # a pending call may outlive this object
        self._libc.sem_init(self._semaphore, 0, 1)
        self._batch: tuple[int, int] | None = None
        self._thread_times: list[str] = []

    def look(self, main_ran: bool, position: Position) -> bool:
        """Count it, and return True, if the script has got on."""
        ran = main_ran
        # A DataLoader wakes every few seconds while it waits for one and the same batch.
        if position.batch is not None and position.batch == self._batch:
            ran = False
        if position.build_lock:  # which is polled
            ran = False
        self._batch = position.batch
        # The main thread may only be joining the thread that trains.
        times = _thread_times(position) if position.in_standard_library else []
        if times and times != self._thread_times:
            ran = True
        self._thread_times = times
        self.count += ran
        return ran

    def main_thread_ran(self) -> bool:
        """Since the last call."""
        if self._libc.sem_trywait(self._semaphore) != 0:
            return False
        if ctypes.pythonapi.Py_AddPendingCall(self._libc.sem_post, self._semaphore) != 0:  # its queue is full
            self._libc.sem_post(self._semaphore)
        return True


def cuda_is_initialized() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())


def spare_graph_captures() -> None:
    """A full read queries CUDA events. From a thread in the default mode, that would spoil a capture in another."""
    if cuda_is_initialized() and not private.is_rocm():
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))


def kernel_state() -> Literal["busy", "asleep", "on-disk", "writing", "waiting"]:
    """What the main thread does, by the kernel's word."""
    status = linux.process_status(os.getpid())
    if status and status.state == "R":
        return "busy"
    if status and status.state == "D":
        return "on-disk"
    place = linux.read("/proc/self/wchan")
    if "pipe_write" in place:
        return "writing"
    return "asleep" if any(name in place for name in _SLEEPS) else "waiting"


def _thread_times(position: Position) -> list[str]:
    """The CPU time of the threads that the main one may be waiting for. Other daemons are only helpers."""
    workers = [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]
    threads = [*(each.native_id for each in workers), *position.joined_threads]
    return [linux.read(f"/proc/self/task/{thread}/schedstat").partition(" ")[0] for thread in threads]
