"""GPU health from NVML. A wedged driver blocks for good, so the questions are asked in a process of their own."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from forgelaunch import wire
from forgelaunch.diagnosis.evidence import Gpu, Software

DEADLINE_S = 15
_THROTTLES = {0x08: "hardware slowdown", 0x20: "temperature", 0x40: "temperature", 0x80: "power brake"}


def survey(entries: Sequence[str]) -> Software:
    """`entries` are the job's devices as CUDA_VISIBLE_DEVICES names them, or their UUIDs."""
    import pynvml

    try:
        pynvml.nvmlInit()
        driver = str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError as error:
        absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND  # not an NVIDIA host
        return Software(nvml_error="" if absent else str(error))
    return Software(driver=driver, gpus=tuple(_device(pynvml, index, entry) for index, entry in enumerate(entries)))


def _device(nvml: Any, index: int, entry: str) -> Gpu:
    lost = False

    def ask(call: Callable[..., Any], *arguments: object) -> Any:
        nonlocal lost
        try:
            return call(*arguments)
        except nvml.NVMLError as error:
            lost |= error.value == nvml.NVML_ERROR_GPU_IS_LOST
            return None  # unsupported, or not permitted

    if entry.isdecimal():
        handle = ask(nvml.nvmlDeviceGetHandleByIndex, int(entry))
    else:
        handle = ask(nvml.nvmlDeviceGetHandleByUUID, entry)
    if handle is None:
        return Gpu(index, entry, lost)
    uuid = ask(nvml.nvmlDeviceGetUUID, handle) or entry
    uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    ecc = ask(nvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected) or 0
    reasons = ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if reasons is None:  # its name in older drivers
        reasons = ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
    holders = tuple(process.pid for process in ask(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ())
    throttled = tuple(dict.fromkeys(why for bit, why in _THROTTLES.items() if reasons & bit))
    return Gpu(index, str(uuid), lost, ecc, throttled, holders)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        print(wire.dumps(survey(sys.argv[1:])))
