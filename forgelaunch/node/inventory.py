"""What a node can find out about its host without torch."""

import importlib.machinery
import os
import re
import resource
import shutil
import sys
from pathlib import Path

from forgelaunch import linux
from forgelaunch.control.messages import Job
from forgelaunch.diagnosis.evidence import Machine
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.errors import Faulted
from forgelaunch.network import grammar, interfaces
from forgelaunch.network.choice import Offer
from forgelaunch.node.environment import Environment
from forgelaunch.worker import import_order
from forgelaunch.worker.protocol import Entry

_MAX_SOURCE_BYTES = 4 << 20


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


def offer(job: Job, environment: Environment) -> Offer:
    given = {**environment.nccl_conf, **environment.variables}
    version = {"AF_INET": 4, "AF_INET6": 6}.get(given.get("NCCL_SOCKET_FAMILY", ""), 0)
    if environment.request and (networks := grammar.subnets(environment.request.value)):
        version = networks[0].version
    preferred = tuple(interfaces.resolve(job.local_addr)) if job.local_addr else ()
    gloo_names = environment.variables.get("GLOO_SOCKET_IFNAME", "")
    return Offer(interfaces.read_interfaces(), environment.request, gloo_names, version, preferred)


def check_present(job: Job, variables: dict[str, str]) -> None:
    """Refuse a job whose folder, interpreter or program is not on this host."""
    entry, path = job.entry, variables.get("PATH")

    def executable(name: str) -> bool:
        return bool(shutil.which(os.path.join(job.folder, name) if "/" in name else name, path=path))

    if not os.path.isdir(job.folder):
        missing = f"no folder {job.folder}"
    elif not executable(job.python):
        missing = f"no interpreter {job.python}"
    elif entry and entry.kind == "script" and not os.access(os.path.join(job.folder, entry.target), os.R_OK):
        missing = f"no script {os.path.join(job.folder, entry.target)}, or it is not readable"
    elif entry and entry.kind == "program" and not executable(entry.target):
        missing = f"no program {entry.target}, or it is not executable"
    else:
        return
    raise Faulted(Fault("input", f"{job.host} has {missing}.", hosts=(job.host,)))


def entry_sources(entry: Entry, folder: str, variables: dict[str, str]) -> list[bytes]:
    """The text of the script, or of the module and the packages around it."""
    paths = [os.path.join(folder, entry.target), os.path.join(folder, entry.target, "__main__.py")]
    if entry.kind == "module":
        roots = [os.path.join(folder, each) for each in ["", *variables.get("PYTHONPATH", "").split(":")]]
        paths, places = [], [*roots, *sys.path]
        for part in [*entry.target.split("."), "__main__"]:
            spec = importlib.machinery.PathFinder.find_spec(part, places)
            paths += [spec.origin] if spec and spec.origin else []
            places = list(spec.submodule_search_locations or ()) if spec else []
    return _sources(paths)


def helper_sources(sources: list[bytes], search_path: str) -> list[bytes]:
    """The text of the modules beside the script that it imports at its top level."""
    statements = (each for tree in map(import_order.parse, sources) if tree for each in tree.body)
    modules = dict.fromkeys(module for each in statements for module in import_order.imported(each))
    stems = (os.path.join(search_path, *module.split(".")) for module in modules)
    return _sources([stem + ending for stem in stems for ending in (".py", "/__init__.py")])


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed in our cgroup for lack of memory."""
    counters = "\n".join(_cgroup_files("memory", "memory.events", "memory.oom_control"))
    return sum(int(number) for number in re.findall(r"^oom_kill (\d+)", counters, re.M))


def kernel_says_out_of_memory(pid: int) -> bool:
    """Only where the kernel's log is readable, which is rare for users."""
    try:
        with open(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as log:
            records = iter(lambda: log.read(8192) or b"", b"")
            return any(f"ut of memory: Killed process {pid} ".encode() in record for record in records)
    except OSError:
        return False


def _sources(paths: list[str]) -> list[bytes]:
    readable = (path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK))
    return [Path(path).read_bytes() for path in readable if os.path.getsize(path) < _MAX_SOURCE_BYTES]


def _usable_cpus() -> int:
    quotas = [text.split() for text in _cgroup_files("cpu", "cpu.max")]
    allowed = [int(each[0]) // int(each[1]) for each in quotas if len(each) == 2 and each[0].isdecimal()]
    return max(1, min([len(os.sched_getaffinity(0)), *allowed]))


def _cgroup_files(controller: str, *names: str) -> list[str]:
    texts = []
    for line in linux.read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = Path("/sys/fs/cgroup", controllers)
            # In a container the mount may be our own group, whatever path the kernel gives for it.
            own = root / path.lstrip("/")
            texts += [linux.read((own if own.is_dir() else root) / name) for name in names]
    return texts
