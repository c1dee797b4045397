"""Whether a kept template is still what a new launch would have made."""

import os
import re
import resource
import sys
from collections.abc import Iterable, Mapping

from forgelaunch import linux
from forgelaunch.warm import conflicts
from forgelaunch.warm.prelude import Change
from forgelaunch.warm.recording import Record

# Read by the loader, by libc or by the interpreter, before anything can be recorded.
_READ_AT_START = re.compile(r"LD_.*|GLIBC_.*|MALLOC_.*|PYTHON.*|LANG.*|LC_.*|TZ|HOME|CUDA_.*|HIP_.*|ROCR_.*")
_NAMESPACES = ("mnt", "net", "pid", "user", "ipc", "uts")
_CREDENTIALS = re.compile(r"^(?:Uid|Gid|Groups|Umask|CapEff|NoNewPrivs|Seccomp|Mems_allowed):.*", re.M)
_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
Stamp = tuple[int, int, int]


def stamp(path: str) -> Stamp:
    """A folder's changes when a package is installed in it. The change time cannot be set back."""
    try:
        about = os.stat(path)
    except OSError:
        return 0, 0, 0
    return about.st_ino, about.st_size, about.st_ctime_ns


def loaded_files() -> dict[str, Stamp]:
    """The interpreter, its modules and libraries, and the folders in which further packages would be found."""
    modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    libraries = re.findall(r" (/\S+\.so[.\d]*)$", linux.read("/proc/self/maps"), re.M)
    folders = (folder for folder in sys.path if folder.endswith("-packages"))
    paths = [sys.executable, *(path for path in modules if isinstance(path, str)), *libraries, *folders]
    return {path: stamp(path) for path in dict.fromkeys(paths)}


def changed_file(files: Mapping[str, Stamp]) -> str:
    """Empty if there is none."""
    return next((path for path, before in files.items() if stamp(path) != before), "")


def changed_variable(before: Mapping[str, str], now: Mapping[str, str], records: Iterable[Record]) -> str:
    """One that was read, and that differs. Empty if there is none."""
    records = list(records)
    for name in sorted({name for name, _ in before.items() ^ now.items()}):
        was_read = (conflicts.find([Change(name, "")], each, "?", has_native_code=True) for each in records)
        if _READ_AT_START.fullmatch(name) or any(was_read):
            return name
    return ""


def circumstances(pid: int) -> dict[str, object]:
    """What a process passes on to its children, and a fork of another could not take over. Raises OSError."""
    return {
        "cgroup": linux.read(f"/proc/{pid}/cgroup"),
        "resource limits": [resource.prlimit(pid, limit) for limit in _LIMITS],
        "CPUs": os.sched_getaffinity(pid),
        "priority": (os.getpriority(os.PRIO_PROCESS, pid), linux.read(f"/proc/{pid}/oom_score_adj")),
        "namespaces": [os.stat(f"/proc/{pid}/ns/{kind}").st_ino for kind in _NAMESPACES],
        "permissions": _CREDENTIALS.findall(linux.read(f"/proc/{pid}/status")),
    }
