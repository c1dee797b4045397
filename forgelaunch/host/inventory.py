"""What a node can find out about its host without torch."""

import functools
import os
import re
import resource
import shutil
from pathlib import Path

from forgelaunch import linux
from forgelaunch.host import interfaces
from forgelaunch.host.environment import Environment
from forgelaunch.protocol.evidence import Machine, Room
from forgelaunch.protocol.network import Offer
from forgelaunch.protocol.orders import NodeConfig
from forgelaunch.text import size_text


def machine(environment: Environment, sysfs: Path = Path("/sys")) -> Machine:
    """Also lifts the two limits that NCCL and DataLoader run into. The workers inherit that."""
    ports = sorted(sysfs.glob("class/infiniband/*/ports/*"))
    return Machine(
        cpus=_usable_cpus(),
        shm_free_bytes=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0,
        memlock_bytes=linux.raise_limit(resource.RLIMIT_MEMLOCK),
        open_files=linux.raise_limit(resource.RLIMIT_NOFILE),
        infiniband={f"{port.parts[-3]}:{port.name}": linux.read(port / "state").rpartition(" ")[2] for port in ports},
        nccl_settings=environment.nccl_settings(),
    )


def offer(config: NodeConfig, environment: Environment) -> Offer:
    given = {**environment.nccl_conf, **environment.variables}
    version = {"AF_INET": 4, "AF_INET6": 6}.get(given.get("NCCL_SOCKET_FAMILY", ""), 0)
    if environment.request and (networks := interfaces.subnets(environment.request.value)):
        version = networks[0].version
    preferred = tuple(interfaces.resolve(config.local_addr)) if config.local_addr else ()
    gloo_names = environment.variables.get("GLOO_SOCKET_IFNAME", "")
    return Offer(interfaces.read_interfaces(), environment.request, gloo_names, version, preferred)


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed in our cgroup for lack of memory."""
    counters = "\n".join(_cgroup_files("memory", "memory.events", "memory.oom_control"))
    return sum(int(number) for number in re.findall(r"^oom_kill (\d+)", counters, re.M))


def memory_room() -> Room:
    """Under the nearest limit: the host's, or that of our cgroup or of one above it. Cached files count as free."""
    host = linux.kernel_sizes("/proc/meminfo")
    rooms = [Room(host["MemAvailable"], f"the host's {size_text(host['MemTotal'])}")]
    for folder, limit in _memory_limits():
        counts = dict(line.split() for line in linux.read(folder / "memory.stat").splitlines())
        used = sum(int(counts.get(name, 0)) for name in ("anon", "shmem", "total_rss", "total_shmem"))
        used -= int(counts.get("shmem", 0)) * ("total_shmem" in counts)  # version 1 has both
        rooms.append(Room(max(0, limit - used), f"the cgroup's limit of {size_text(limit)}"))
    return min(rooms, key=lambda room: room.free_bytes)


@functools.cache
def _memory_limits() -> list[tuple[Path, int]]:
    folders = [each for own in _cgroup_folders("memory") for each in (own, *own.parents)]
    texts = ((each, linux.read(each / name)) for each in folders for name in ("memory.max", "memory.limit_in_bytes"))
    return [(folder, int(text)) for folder, text in texts if text.isdecimal() and int(text) < 1 << 60]


def kernel_says_out_of_memory(pid: int) -> bool:
    """Only where the kernel's log is readable, which is rare for users."""
    try:
        with open(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as log:
            records = iter(lambda: log.read(8192) or b"", b"")
            return any(f"ut of memory: Killed process {pid} ".encode() in record for record in records)
    except OSError:
        return False


def _usable_cpus() -> int:
    quotas = [text.split() for text in _cgroup_files("cpu", "cpu.max")]
    allowed = [int(each[0]) // int(each[1]) for each in quotas if len(each) == 2 and each[0].isdecimal()]
    return max(1, min([len(os.sched_getaffinity(0)), *allowed]))


def _cgroup_files(controller: str, *names: str) -> list[str]:
    return [linux.read(folder / name) for folder in _cgroup_folders(controller) for name in names]


def _cgroup_folders(controller: str) -> list[Path]:
    folders = []
    for line in linux.read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = Path("/sys/fs/cgroup", controllers)
            # In a container the mount may be our own group, whatever path the kernel gives for it.
            own = root / path.lstrip("/")
            folders.append(own if own.is_dir() else root)
    return folders
