"""Findings about each host by itself, and about the host that differs from the rest."""

import collections
from collections.abc import Iterator, Mapping

from forgelaunch.diagnosis.evidence import Machine, Software
from forgelaunch.diagnosis.fault import Fault, host_fault
from forgelaunch.text import count, listed

_SHM_PER_WORKER = 64 << 20
_FEW_FILES = 4096
_PER_HOST = ("NCCL_SOCKET_IFNAME", "NCCL_HOSTID", "NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE", "NCCL_CONF_FILE")


def gpu_faults(host: str, software: Software) -> Iterator[Fault]:
    if software.nvml_error.startswith("no answer"):
        yield host_fault("gpu", host, f"{host} has a GPU driver that gives {software.nvml_error}.", "Reboot the host.")
    for gpu in software.gpus:
        name = f"GPU {gpu.index} ({gpu.uuid})"
        if gpu.lost:
            yield host_fault("gpu", host, f"{host} has lost {name}: it has fallen off the bus.", "Reboot the host.")
        if gpu.ecc_errors:
            summary = f"{host} has {count(gpu.ecc_errors, 'uncorrectable ECC error')} on {name}."
            yield host_fault("gpu", host, summary, "Have the GPU reset. If the errors return, it must be replaced.")


def warnings(host: str, machine: Machine, software: Software, workers: int) -> Iterator[Fault]:
    def finding(kind: str, said: str, fix: str) -> Fault:
        return Fault(kind, f"{host} {said}", fix, hosts=(host,))

    if software.nvml_error and not software.nvml_error.startswith("no answer"):
        yield finding("gpu", f"cannot use NVML: {software.nvml_error}.", "Check that the driver and its library match.")
    for gpu in software.gpus:
        if gpu.throttled:
            yield finding("gpu", f"has GPU {gpu.index} throttled: {listed(gpu.throttled)}.", "Check cooling and power.")
        if gpu.holders:
            said = f"has GPU {gpu.index} held by process {listed(map(str, gpu.holders))}."
            yield finding("gpu", said, "End that process if it is left over from another job.")
    active = [port for port, state in machine.infiniband.items() if state == "ACTIVE"]
    if machine.infiniband and not active:
        said = f"has no active InfiniBand port ({listed(f'{p} is {s}' for p, s in machine.infiniband.items())})."
        yield finding("infiniband", said, "Check the cables and the subnet manager; NCCL will fall back to sockets.")
    if active and machine.memlock_bytes >= 0:
        said = f"limits locked memory to {machine.memlock_bytes >> 10} KiB, and RDMA may need more."
        yield finding("limit", said, "Make the hard limit on memlock unlimited (ulimit -Hl).")
    if 0 <= machine.open_files < _FEW_FILES:
        yield finding("limit", f"allows only {machine.open_files} open files.", "Raise the hard limit (ulimit -Hn).")
    if 0 <= machine.shm_free_bytes <= _SHM_PER_WORKER * workers:
        said = f"has only {machine.shm_free_bytes >> 20} MiB free in /dev/shm, which NCCL and DataLoader use."
        yield finding("shm", said, "Enlarge it (--shm-size in Docker), or clear it.")
    if machine.cpus < workers:
        said = f"has {count(machine.cpus, 'usable CPU')} for {workers} workers."
        yield finding("cpus", said, "Give the job more CPUs (--cpus-per-task under SLURM).")


def odd_ones(machines: Mapping[str, Machine], software: Mapping[str, Software]) -> Iterator[Fault]:
    facts = {
        "torch": {host: each.torch for host, each in software.items()},
        "NCCL": {host: each.nccl for host, each in software.items()},
        "the GPU driver": {host: each.driver for host, each in software.items()},
        "the number of GPUs": {host: str(each.gpu_count) for host, each in software.items()},
        "the number of active InfiniBand ports": {
            host: str(sum(state == "ACTIVE" for state in each.infiniband.values())) for host, each in machines.items()
        },
    }
    for name in sorted({name for each in machines.values() for name in each.nccl_settings} - set(_PER_HOST)):
        facts[name] = {host: each.nccl_settings.get(name, "unset") for host, each in machines.items()}
    for what, values in facts.items():
        if fault := odd_one(what, values):
            yield fault


def odd_one(what: str, values: Mapping[str, str]) -> Fault | None:
    """The hosts that differ from the most; all of them if there is no most."""
    counts = collections.Counter(values.values()).most_common()
    if len(counts) < 2:
        return None
    usual = counts[0][0] if counts[0][1] > counts[1][1] else None
    sides = [f"{v or 'none'} on {listed((h for h in values if values[h] == v), 3)}" for v, _ in reversed(counts[:4])]
    odd = tuple(host for host, value in values.items() if value != usual)
    summary = f"The hosts differ in {what}: {'; '.join(sides)}."
    return Fault("mismatch", summary, "Make them the same, unless that is meant.", hosts=odd)
