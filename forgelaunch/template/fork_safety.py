"""Whether the template can still be forked: a fork loses threads, shares open files, and cannot use CUDA."""

import contextlib
import ctypes
import glob
import os
import sys
import threading

from forgelaunch import linux
from forgelaunch.template import allowed


class ForkSafety:
    """Made before the imports. Native code cannot be observed, so what it has left behind is looked at afterwards."""

    def __init__(self) -> None:
        self._threads, self._files = _threads(), _open_files()

    def harm(self) -> str:
        """What the imports have done that rules a warm start out. Empty if there is nothing."""
        has_more_threads = bool(_threads() - self._threads)
        # Thread pools such as OpenBLAS's end at a fork, and torch tells only a fork that CUDA is spoilt.
        if has_touched_cuda() or ((has_more_threads or _has_driver()) and _is_cuda_refused_in_a_fork()):
            return "initializes CUDA"
        if threading.active_count() > 1 or _threads() - self._threads:
            return "leaves a thread running"
        return f"leaves {min(left)} open" if (left := _open_files() - self._files) else ""


def has_touched_cuda() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and (cuda.is_initialized() or _is_bad_fork())) or _is_driver_initialized()


def _is_bad_fork() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_is_in_bad_fork", bool)())


def _is_cuda_refused_in_a_fork() -> bool:
    if not (child := os.fork()):
        os._exit(_is_bad_fork())
    return bool(os.waitpid(child, 0)[1])


def _has_driver() -> bool:
    return "/libcuda.so" in linux.read("/proc/self/maps")


def _is_driver_initialized() -> bool:
    """Catches libraries that start the driver behind torch's back.

    cuDeviceGetCount fails until cuInit has been called. It fails in a fork too, so the template itself must ask.
    """
    if any(os.path.realpath(path) == "/dev/kfd" for path in glob.glob("/proc/self/fd/*")):  # ROCm
        return True
    try:
        return _has_driver() and ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
    except (OSError, AttributeError):
        return False


def _threads() -> set[str]:
    tasks = os.listdir("/proc/self/task")
    return {task for task in tasks if linux.read(f"/proc/self/task/{task}/comm") not in allowed.KNOWN_THREADS}


def _open_files() -> set[str]:
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{number}"))
    return found.difference(allowed.KNOWN_FILES)
