"""What the template finds out about torch and the GPUs, without touching CUDA itself."""

import ctypes
import glob
import json
import os
import re
import sys
import traceback
from typing import Any

from forgelaunch import linux


def ask_a_fork() -> dict[str, Any]:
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

    from forgelaunch.worker import private

    for name in [name for name in os.environ if name.startswith("PET_")]:
        del os.environ[name]
    return {
        "cuda_started": private.forked_after_cuda_init(),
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
    return bool(cuda and cuda.is_initialized()) or driver_is_initialized()


def fork_once() -> None:
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
