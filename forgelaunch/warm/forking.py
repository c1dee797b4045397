"""What a fork cannot take over from the template, and what Python itself does not renew in one."""

import atexit
import contextlib
import ctypes
import gc
import glob
import io
import linecache
import os
import sys
import threading

from forgelaunch import linux
from forgelaunch.warm import allowed


class Inheritance:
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


def renew_interpreter(*, has_users_modules: bool) -> None:
    """In a worker."""
    linecache.clearcache()  # the script may have been edited since the template read a line of it
    # What is frozen is never collected, so what the script's globals hold would never be closed.
    for each in filter(gc.is_tracked, (sys.modules["__main__"], vars(sys.modules["__main__"]))):
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(each))
        ctypes.pythonapi.PyObject_GC_Track(ctypes.py_object(each))
    atexit.register(gc.unfreeze if has_users_modules else _thaw_if_needed)
    encoding, errors = sys.stdin.encoding, sys.stdin.errors
    stdin = open(0, encoding=encoding, errors=errors, newline="\n", closefd=False)  # noqa: SIM115
    stdin.reconfigure(write_through=True)
    stdin.buffer.raw.name = "<stdin>"  # type: ignore[attr-defined]
    sys.stdin = sys.__stdin__ = stdin  # type: ignore[misc]


def _thaw_if_needed() -> None:
    """Thawing makes an exit take most of a second, which a restart would have to wait for.

    An open file may hang on a frozen object. nanobind, which Triton uses, reports what is frozen as a leak.
    """
    files = (each for each in gc.get_objects() if type(each) is io.BufferedWriter or type(each) is io.BufferedRandom)
    has_open_file = any(each.raw is not None and not each.closed for each in files)
    if has_open_file or any(kind.__module__ == "nanobind" for kind in type.__subclasses__(type)):
        gc.unfreeze()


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
