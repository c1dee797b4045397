"""From what NVML says of the job's GPUs to faults and warnings."""

import collections
from collections.abc import Callable, Iterator, Mapping

from forgelaunch.diagnosis.evidence import Gpu, Nvml, Software
from forgelaunch.diagnosis.fault import FaultKind, Finding
from forgelaunch.text import count, listed

_RESET = "Have the GPU reset."
_RECOVERY_ACTIONS = {
    1: "a reset",
    2: "a reboot of the host",
    3: "its peer-to-peer traffic to be drained",
    4: "its work to be drained, and a reset",
    5: "its IMEX domain to be recovered",
    6: "a reset of its bus",
    7: "a reboot of the whole system",
}


def findings(software: Mapping[str, Software]) -> Iterator[Finding]:
    """`software` is by host."""
    for host, each in software.items():
        yield from of_driver(host, each.nvml)
        if each.gpu_count < each.gpus_present:
            said = f"has {count(each.gpus_present, 'GPU')}, but torch sees only {each.gpu_count}."
            yield Finding(
                "gpu-count", FaultKind.GPU, host, said, "Look at nvidia-smi, and for Xid errors in the kernel log."
            )
        for gpu in each.nvml.gpus:
            yield from _of_gpu(host, gpu)
    for host, gpu, usual in _below_peers(software, lambda gpu: gpu.nvlinks):
        said = f"has {count(gpu.nvlinks or 0, 'active NVLink')} on {_name(gpu)}, where its peers have {usual}."
        yield Finding(
            "nvlink", FaultKind.GPU, host, said, "Collectives will be slower. Look at nvidia-smi nvlink --status."
        )
    for host, gpu, usual in _below_peers(software, lambda gpu: gpu.pcie_width):
        said = f"has a PCIe link of x{gpu.pcie_width} to {_name(gpu)}, where its peers have x{usual}."
        yield Finding(
            "pcie", FaultKind.GPU, host, said, "Transfers will be slower. Have the card and its riser reseated."
        )


def of_driver(host: str, nvml: Nvml) -> Iterator[Finding]:
    if nvml.timed_out_s is not None:
        said = f"has a GPU driver that gives no answer in {nvml.timed_out_s:g} s."
        fix = "If nvidia-smi hangs too, reboot the host. If it is only slow, have persistence mode turned on."
        yield Finding("nvml", FaultKind.GPU, host, said, fix, fatal=True)
    if nvml.error:
        yield Finding(
            "nvml",
            FaultKind.GPU,
            host,
            f"cannot use NVML: {nvml.error}.",
            "Check that the driver and its library match.",
        )


def recovery_text(action: int) -> str:
    return _RECOVERY_ACTIONS.get(action, f"recovery action {action}")


def _of_gpu(host: str, gpu: Gpu) -> Iterator[Finding]:
    name = _name(gpu)
    if gpu.unreachable:
        said = f"has lost {name}: {gpu.unreachable}."
        yield Finding("gpu-handle", FaultKind.GPU, host, said, "Reboot the host.", fatal=True)
    if gpu.recovery_action:
        said = f"has a driver that asks for {recovery_text(gpu.recovery_action)}, for {name}."
        yield Finding("gpu-recovery", FaultKind.GPU, host, said, "Drain the host, and have that done.", fatal=True)
    if gpu.remap_failed:
        said = f"has faulty memory on {name}, which could not be remapped."
        yield Finding("row-remap", FaultKind.GPU, host, said, "The GPU must be replaced.", fatal=True)
    elif gpu.remap_pending:
        said = f"has a row of memory on {name} that waits to be remapped."
        yield Finding("row-remap", FaultKind.GPU, host, said, f"Jobs can run meanwhile. {_RESET}")
    if gpu.ecc_errors:
        said = f"has {count(gpu.ecc_errors, 'uncorrectable ECC error')} on {name}."
        yield Finding("ecc", FaultKind.GPU, host, said, f"{_RESET} If the errors return, it must be replaced.")
    if gpu.fabric_ready is False:
        said = f"has not registered {name} with the NVLink fabric."
        yield Finding("fabric", FaultKind.GPU, host, said, "Check that nvidia-fabricmanager is running, and its log.")
    if gpu.throttled:
        said = f"has GPU {gpu.index} throttled: {listed(gpu.throttled)}."
        yield Finding("throttle", FaultKind.GPU, host, said, "Check cooling and power.")
    if gpu.holders:
        said = f"has GPU {gpu.index} held by process {listed(gpu.holders)}."
        yield Finding("gpu-holders", FaultKind.GPU, host, said, "End that process if it is left over from another job.")


def _below_peers(
    software: Mapping[str, Software], measure: Callable[[Gpu], int | None]
) -> Iterator[tuple[str, Gpu, int]]:
    """The GPUs that have less than is usual among the job's GPUs of their model, each with what is usual."""
    by_model: dict[str, list[tuple[str, Gpu, int]]] = {}
    for host, each in software.items():
        for gpu in each.nvml.gpus:
            if (value := measure(gpu)) is not None:
                by_model.setdefault(gpu.model, []).append((host, gpu, value))
    for peers in by_model.values():
        tally = collections.Counter(value for _, _, value in peers)
        _, usual = max((times, value) for value, times in tally.items())
        yield from ((host, gpu, usual) for host, gpu, value in peers if value < usual)


def _name(gpu: Gpu) -> str:
    return f"GPU {gpu.index} ({gpu.uuid})" if gpu.uuid else f"GPU {gpu.index}"
