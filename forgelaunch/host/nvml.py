"""GPU health from NVML. A wedged driver blocks for good, so the questions are asked in a process of their own."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from forgelaunch.protocol import codec
from forgelaunch.protocol.evidence import Gpu, Nvml

_THROTTLES = {0x08: "hardware slowdown", 0x20: "temperature", 0x40: "temperature", 0x80: "power brake"}
_RECOVERY_ACTION_FIELD = 230  # older releases of pynvml have no name for it
_MPS_SERVER = "nvidia-cuda-mps-server"


def read_gpus(entries: Sequence[str]) -> Nvml:
    """`entries` are devices as CUDA_VISIBLE_DEVICES names them. With none, all are asked."""
    import pynvml

    try:
        pynvml.nvmlInit()
        driver = str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError as error:
        absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND  # not an NVIDIA host
        return Nvml(error="" if absent else str(error))
    total = Device(pynvml).ask(pynvml.nvmlDeviceGetCount)
    entries = entries or [str(index) for index in range(total or 0)]
    # An index beyond the count is a shortfall, which is told apart from a GPU that is there and gives no handle.
    present = [each for each in entries if not each.isdecimal() or total is None or int(each) < total]
    return Nvml(
        driver,
        tuple(Device(pynvml).opened(place, each, total or 0).read() for place, each in enumerate(present)),
        total,
    )


class Device:
    """The questions to one GPU."""

    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml
        self._unreachable = ""
        self._last_error: Any = None
        self.index, self._uuid = 0, ""
        self.handle: Any = None

    def opened(self, place: int, entry: str, total: int) -> "Device":
        self.index, self._uuid = (int(entry), "") if entry.isdecimal() else (place, entry)
        self.handle = self._handle(entry, total)
        return self

    def health(self) -> Gpu:
        """The few things that change when a GPU fails, or fills up."""
        nvml, handle = self._nvml, self.handle
        if handle is None:
            return Gpu(self.index, self._uuid, unreachable=self._unreachable)
        _, _, remap_pending, remap_failed = self.ask(nvml.nvmlDeviceGetRemappedRows, handle) or (0, 0, 0, 0)
        uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
        memory = self.ask(nvml.nvmlDeviceGetMemoryInfo, handle)
        return Gpu(
            index=self.index,
            used_bytes=memory.used if memory else 0,
            free_bytes=memory.free if memory else 0,
            recovery_action=self._recovery_action(handle),
            remap_failed=bool(remap_failed),
            remap_pending=bool(remap_pending),
            ecc_errors=self.ask(nvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected) or 0,
            throttled=self._throttles(handle),
            unreachable=self._unreachable,
        )

    def read(self) -> Gpu:
        nvml, handle, health = self._nvml, self.handle, self.health()
        if handle is None:
            return health
        return replace(
            health,
            uuid=self.ask(nvml.nvmlDeviceGetUUID, handle) or self._uuid,
            model=self.ask(nvml.nvmlDeviceGetName, handle) or "",
            holders=self._holders(handle),
            nvlinks=self._nvlinks(handle),
            pcie_width=self.ask(nvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
            fabric_ready=self._fabric_ready(handle),
            unreachable=self._unreachable,
        )

    def ask(self, call: Callable[..., Any], *arguments: object) -> Any:
        """None if this GPU, this driver or this user cannot have the answer."""
        nvml, self._last_error = self._nvml, None
        try:
            return call(*arguments)
        except nvml.NVMLLibraryMismatchError:
            return None
        except nvml.NVMLError as error:
            self._last_error = error
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                self._unreachable = "it has fallen off the bus"
            elif error.value == nvml.NVML_ERROR_RESET_REQUIRED:
                self._unreachable = "it needs a reset"
            return None

    def _handle(self, entry: str, total: int) -> Any:
        nvml = self._nvml
        if entry.isdecimal():
            handle = self.ask(nvml.nvmlDeviceGetHandleByIndex, int(entry))
            harmless = {nvml.NVML_ERROR_INVALID_ARGUMENT}
        else:
            handle = self.ask(nvml.nvmlDeviceGetHandleByUUID, self._whole_uuid(entry, total))
            # NVML does not know every name that CUDA takes for a MIG device.
            harmless = {nvml.NVML_ERROR_INVALID_ARGUMENT, nvml.NVML_ERROR_NOT_FOUND} if "MIG-" in entry else set()
        harmless |= {nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_NO_PERMISSION, nvml.NVML_ERROR_FUNCTION_NOT_FOUND}
        error = self._last_error
        if error and error.value not in harmless and not self._unreachable:
            self._unreachable = f"NVML gives no handle for it ({error})"
        return handle

    def _whole_uuid(self, beginning: str, total: int) -> str:
        """CUDA takes the beginning of a UUID for the whole."""
        other = Device(self._nvml)  # another GPU's errors are not this one's
        handles = (other.ask(self._nvml.nvmlDeviceGetHandleByIndex, index) for index in range(total))
        uuids = (other.ask(self._nvml.nvmlDeviceGetUUID, handle) for handle in handles if handle is not None)
        return next((uuid for uuid in uuids if uuid and uuid.startswith(beginning)), beginning)

    def _recovery_action(self, handle: Any) -> int:
        fields = self.ask(self._nvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION_FIELD])
        return int(fields[0].value.uiVal) if fields and fields[0].nvmlReturn == self._nvml.NVML_SUCCESS else 0

    def _throttles(self, handle: Any) -> tuple[str, ...]:
        reasons = self.ask(self._nvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
        if reasons is None:  # its name in older drivers
            reasons = self.ask(self._nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
        return tuple(dict.fromkeys(why for bit, why in _THROTTLES.items() if reasons & bit))

    def _holders(self, handle: Any) -> tuple[str, ...]:
        holders = []
        for process in self.ask(self._nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ():
            name = os.path.basename(self.ask(self._nvml.nvmlSystemGetProcessName, process.pid) or "")
            if name != _MPS_SERVER:
                holders.append(f"{process.pid} ({name})" if name else str(process.pid))
        return tuple(holders)

    def _nvlinks(self, handle: Any) -> int | None:
        links = range(self._nvml.NVML_NVLINK_MAX_LINKS)
        states = [self.ask(self._nvml.nvmlDeviceGetNvLinkState, handle, link) for link in links]
        return None if set(states) == {None} else states.count(self._nvml.NVML_FEATURE_ENABLED)

    def _fabric_ready(self, handle: Any) -> bool | None:
        nvml = self._nvml
        fabric = nvml.c_nvmlGpuFabricInfo_t()
        self.ask(nvml.nvmlDeviceGetGpuFabricInfo, handle, ctypes.byref(fabric))
        if fabric.state == nvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:  # as it also stays if the call fails
            return None
        return bool(fabric.state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED and fabric.status == nvml.NVML_SUCCESS)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        print(codec.dumps(read_gpus(sys.argv[1:])))
