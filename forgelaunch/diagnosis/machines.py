"""Findings about each host by itself, and about the host that differs from the rest."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import replace

from forgelaunch.diagnosis.evidence import Machine, Software
from forgelaunch.diagnosis.fault import Fault, FaultKind, Finding
from forgelaunch.text import count, listed

_SHM_PER_WORKER = 64 << 20
_FEW_FILES = 4096
_LITTLE_MEMLOCK = 4 << 30  # NCCL registers some hundreds of MiB in each process
_PER_HOST = ("NCCL_SOCKET_IFNAME", "NCCL_HOSTID", "NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE", "NCCL_CONF_FILE")


def findings(host: str, machine: Machine, workers: int, *, several_hosts: bool) -> Iterator[Finding]:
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


def odd_ones(machines: Mapping[str, Machine], software: Mapping[str, Software]) -> Iterator[Fault]:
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
        if fault := odd_one(what, values):
            yield fault


def other_code(digests: Mapping[str, Mapping[str, str]]) -> Iterator[Fault]:
    """`digests` are by host, and then by path. Where each node has a launcher, the hosts may run other scripts."""
    for path in dict.fromkeys(path for each in digests.values() for path in each):
        if fault := odd_one(
            f"the text of {path}", {host: each[path] for host, each in digests.items() if path in each}
        ):
            yield replace(fault, fix="The ranks may train differently. Copy the same file to every host.")


def odd_one(what: str, values: Mapping[str, str]) -> Fault | None:
    """The hosts that differ from the most; all of them if there is no most."""
    counts = collections.Counter(values.values()).most_common()
    if len(counts) < 2:
        return None
    usual = counts[0][0] if counts[0][1] > counts[1][1] else None
    sides = [f"{v or 'none'} on {listed((h for h in values if values[h] == v), 3)}" for v, _ in reversed(counts[:4])]
    odd = tuple(host for host, value in values.items() if value != usual)
    summary = f"The hosts differ in {what}: {'; '.join(sides)}."
    return Fault(FaultKind.MISMATCH, summary, "Make them the same, unless that is meant.", hosts=odd)
