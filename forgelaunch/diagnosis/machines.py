"""Findings about each host and its GPUs before the job, and about the host that differs from the rest."""

import collections
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from forgelaunch.protocol.evidence import Gpu, Machine, Nvml, Software
from forgelaunch.protocol.fault import OTHER_CODE_FIX, Fault, FaultKind, Finding
from forgelaunch.text import count, listed

_SHM_PER_WORKER = 64 << 20
_FEW_FILES = 4096
_LITTLE_MEMLOCK = 4 << 30  # NCCL registers some hundreds of MiB in each process
_PER_HOST = ("NCCL_SOCKET_IFNAME", "NCCL_HOSTID", "NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE", "NCCL_CONF_FILE")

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


def host_findings(host: str, machine: Machine, workers: int, *, several_hosts: bool) -> Iterator[Finding]:
    """RDMA matters only to a job on `several_hosts`."""
    if several_hosts and machine.infiniband and not machine.active_ports():
        said = f"has no active InfiniBand port ({listed(f'{p} is {s}' for p, s in machine.infiniband.items())})."
        fix = "Check the cables and the subnet manager; NCCL will fall back to sockets."
        yield Finding("infiniband", FaultKind.INFINIBAND, host, said, fix)
    if several_hosts and machine.active_ports() and 0 <= machine.memlock_bytes < _LITTLE_MEMLOCK:
        said = f"limits locked memory to {machine.memlock_bytes >> 10} KiB, and RDMA may need more."
        yield Finding("memlock", FaultKind.LIMIT, host, said, "Make the hard limit on memlock unlimited (ulimit -Hl).")
    if 0 <= machine.open_files < _FEW_FILES:
        said = f"allows only {machine.open_files} open files."
        yield Finding("open-files", FaultKind.LIMIT, host, said, "Raise the hard limit (ulimit -Hn).")
    if 0 <= machine.shm_free_bytes <= _SHM_PER_WORKER * workers:
        said = f"has only {machine.shm_free_bytes >> 20} MiB free in /dev/shm, which NCCL and DataLoader use."
        yield Finding("shm", FaultKind.SHM, host, said, "Enlarge it (--shm-size in Docker), or clear it.")
    if machine.cpus < workers:
        said = f"has {count(machine.cpus, 'usable CPU')} for {workers} workers."
        fix = "Give the job more CPUs (--cpus-per-task under SLURM, --bind-to none under mpirun)."
        yield Finding("cpus", FaultKind.CPUS, host, said, fix)


def mismatch_warnings(machines: Mapping[str, Machine], software: Mapping[str, Software]) -> Iterator[Fault]:
    facts = {
        "torch": {host: each.torch for host, each in software.items()},
        "NCCL": {host: each.nccl for host, each in software.items()},
        "the GPU driver": {host: each.nvml.driver for host, each in software.items()},
        "the number of GPUs": {host: str(each.gpu_count) for host, each in software.items()},
        "the number of active InfiniBand ports": {
            host: str(len(each.active_ports())) for host, each in machines.items()
        },
    }
    for name in sorted({name for each in machines.values() for name in each.nccl_settings} - set(_PER_HOST)):
        facts[name] = {host: each.nccl_settings.get(name, "unset") for host, each in machines.items()}
    for what, values in facts.items():
        if fault := mismatch_in(what, values):
            yield fault


def other_code(digests: Mapping[str, Mapping[str, str]]) -> Iterator[Fault]:
    """`digests` are by host, and then by path. Where each node has a launcher, the hosts may run other scripts."""
    for path in dict.fromkeys(path for each in digests.values() for path in each):
        if fault := mismatch_in(
            f"the text of {path}", {host: each[path] for host, each in digests.items() if path in each}
        ):
            yield replace(fault, fix=OTHER_CODE_FIX)


def mismatch_in(what: str, values: Mapping[str, str]) -> Fault | None:
    """The hosts that differ from the most; all of them if there is no most."""
    counts = collections.Counter(values.values()).most_common()
    if len(counts) < 2:
        return None
    usual = counts[0][0] if counts[0][1] > counts[1][1] else None
    sides = [f"{v or 'none'} on {listed((h for h in values if values[h] == v), 3)}" for v, _ in reversed(counts[:4])]
    odd = tuple(host for host, value in values.items() if value != usual)
    summary = f"The hosts differ in {what}: {'; '.join(sides)}."
    return Fault(FaultKind.MISMATCH, summary, "Make them the same, unless that is meant.", hosts=odd)


def gpu_findings(software: Mapping[str, Software]) -> Iterator[Finding]:
    """`software` is by host."""
    for host, each in software.items():
        yield from driver_findings(host, each.nvml)
        if each.gpu_count < each.gpus_present:
            said = f"has {count(each.gpus_present, 'GPU')}, but torch sees only {each.gpu_count}."
            yield Finding(
                "gpu-count", FaultKind.GPU, host, said, "Look at nvidia-smi, and for Xid errors in the kernel log."
            )
        for gpu in each.nvml.gpus:
            yield from _of_gpu(host, gpu)
    for host, gpu, usual in _below_peers(software, lambda gpu: gpu.nvlinks):
        said = f"has {count(gpu.nvlinks or 0, 'active NVLink')} on {_gpu_name(gpu)}, where its peers have {usual}."
        yield Finding(
            "nvlink", FaultKind.GPU, host, said, "Collectives will be slower. Look at nvidia-smi nvlink --status."
        )
    for host, gpu, usual in _below_peers(software, lambda gpu: gpu.pcie_width):
        said = f"has a PCIe link of x{gpu.pcie_width} to {_gpu_name(gpu)}, where its peers have x{usual}."
        yield Finding(
            "pcie", FaultKind.GPU, host, said, "Transfers will be slower. Have the card and its riser reseated."
        )


def driver_findings(host: str, nvml: Nvml) -> Iterator[Finding]:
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
    name = _gpu_name(gpu)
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


def _gpu_name(gpu: Gpu) -> str:
    return f"GPU {gpu.index} ({gpu.uuid})" if gpu.uuid else f"GPU {gpu.index}"
