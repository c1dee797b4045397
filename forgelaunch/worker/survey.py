"""What the template finds out about torch and the GPUs, without touching CUDA itself."""

import contextlib
import ctypes
import gc
import glob
import importlib
import inspect
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from forgelaunch import linux, wire
from forgelaunch.worker import private
from forgelaunch.worker.protocol import Surveyed


def take() -> Surveyed:
    """Imports all that torchrun and the gate need."""
    gc.disable()
    try:
        with quick_frame_lookup():
            import_own_modules()
        return wire.load(Surveyed, _ask_a_fork())
    except BaseException:
        return Surveyed(error=traceback.format_exc()[-8000:])
    finally:
        freeze()


def import_own_modules() -> None:
    for name in ("torch", "torch.distributed.run", "forgelaunch.worker.start", "forgelaunch.worker.torchrun"):
        importlib.import_module(name)


def freeze() -> None:
    """Frozen objects are never scanned, so forks go on sharing their pages, and exit sooner."""
    gc.freeze()
    gc.enable()


@contextlib.contextmanager
def quick_frame_lookup() -> Iterator[None]:
    """torch asks for the module of each frame that registers an operator, and inspect searches them all for it."""
    search = inspect.getmodule

    def getmodule(object: object, _filename: str | None = None) -> ModuleType | None:
        named = sys.modules.get(object.f_globals.get("__name__", "")) if inspect.isframe(object) else None
        return named or search(object, _filename)

    inspect.getmodule = getmodule
    try:
        yield
    finally:
        inspect.getmodule = search


def _ask_a_fork() -> dict[str, Any]:
    """Counting devices can initialize CUDA, so a throwaway child does it."""
    reading, writing = os.pipe()
    if not os.fork():  # it is reaped later, with the other forks
        try:
            os.write(writing, json.dumps(_torch_facts()).encode())
            os.close(writing)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    if not answer:
        raise RuntimeError("torch failed while counting this host's devices")
    facts: dict[str, Any] = json.loads(answer)
    return facts


def _torch_facts() -> dict[str, Any]:
    import torch
    from torch.distributed.run import get_args_parser

    for name in [name for name in os.environ if name.startswith("PET_")]:
        del os.environ[name]
    return {
        "torch": str(torch.__version__),
        "nccl": private.nccl_version(),
        "devices": {"gpu": torch.cuda.device_count(), "xpu": torch.xpu.device_count(), **private.plug_in_devices()},
        "torchrun_flags": re.findall(r"--[\w-]+", get_args_parser().format_help()),
    }


def driver_is_initialized() -> bool:
    """Catches libraries that start the driver behind torch's back.

    cuDeviceGetCount fails until cuInit has been called. It fails in a fork too, so the template itself must ask.
    """
    if any(os.path.realpath(path) == "/dev/kfd" for path in glob.glob("/proc/self/fd/*")):  # ROCm
        return True
    if "/libcuda.so" not in linux.read("/proc/self/maps"):
        return False
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except (OSError, AttributeError):
        return False


def has_touched_cuda() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and (cuda.is_initialized() or private.forked_after_cuda_init())) or driver_is_initialized()


def fork_is_spoilt() -> bool:
    """Whether torch would refuse CUDA in a fork. Thread pools such as OpenBLAS's end at this one."""
    if not (child := os.fork()):
        os._exit("torch.cuda" in sys.modules and private.forked_after_cuda_init())
    return bool(os.waitpid(child, 0)[1])
