"""What the job's torch says of itself: its version, its devices, and the flags that its torchrun lacks."""

import gc
import importlib
import json
import os
import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from forgelaunch import linux
from forgelaunch.protocol import codec
from forgelaunch.protocol.local import TorchFacts
from forgelaunch.template import ahead
from forgelaunch.worker import private


def gather(torchrun_flags: Sequence[str], variables: Mapping[str, str]) -> TorchFacts:
    """Imports torch and the health check, if the script's opening has not. `variables` are the launch's."""
    gc.disable()
    try:
        with ahead.shortcuts():
            importlib.import_module("forgelaunch.template.health_check")
        return codec.load(TorchFacts, _ask_a_fork(torchrun_flags, variables))
    except BaseException:
        return TorchFacts(error=traceback.format_exc()[-8000:])
    finally:
        ahead.freeze()


def _ask_a_fork(torchrun_flags: Sequence[str], variables: Mapping[str, str]) -> dict[str, Any]:
    """Counting devices can initialize CUDA, so a throwaway child does it."""
    reading, writing = os.pipe()
    if not os.fork():  # it is reaped later, with the other forks
        try:
            linux.replace_environment({name: each for name, each in variables.items() if not name.startswith("PET_")})
            os.write(writing, json.dumps(_ask_torch(torchrun_flags)).encode())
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


def _ask_torch(torchrun_flags: Sequence[str]) -> dict[str, Any]:
    import torch

    return {
        "torch": str(torch.__version__),
        "nccl": private.nccl_version(),
        "devices": {"gpu": torch.cuda.device_count(), "xpu": torch.xpu.device_count(), **private.plug_in_devices()},
        "unknown_flags": _unknown_torchrun_flags(torchrun_flags) if torchrun_flags else [],
    }


def _unknown_torchrun_flags(torchrun_flags: Sequence[str]) -> list[str]:
    from torch.distributed.run import get_args_parser

    known = re.findall(r"--[\w-]+", get_args_parser().format_help())
    return [name for name in (flag.partition("=")[0] for flag in torchrun_flags) if name not in known]
