"""Whether a template is still what a new launch would have made."""

import importlib.machinery
import os
import re
import resource
import sys
from collections.abc import Collection, Mapping, Sequence

from forgelaunch import files, linux

# Shells, terminals and sshd change these from one command to the next. Any other may have been read by native code.
_INCIDENTAL = re.compile(r"_|OLDPWD|SHLVL|SSH_(CLIENT|CONNECTION|TTY|AUTH_SOCK)|XDG_SESSION_ID|FORGELAUNCH_\w+")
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


def loaded_libraries_and_site_folders() -> dict[str, Stamp]:
    libraries = re.findall(r" (/\S+\.so[.\d]*)$", linux.read("/proc/self/maps"), re.M)
    return {path: stamp(path) for path in dict.fromkeys([sys.executable, *libraries, *files.site_folders()])}


def changed_file(stamps: Mapping[str, Stamp]) -> str:
    """Empty if there is none."""
    return next((path for path, before in stamps.items() if stamp(path) != before), "")


def changed_variable(before: Mapping[str, str], now: Mapping[str, str], read: Collection[str]) -> str:
    """Empty if there is none that could matter."""
    changed = sorted({name for name, _ in before.items() ^ now.items()})
    return next((name for name in changed if name in read or not _INCIDENTAL.fullmatch(name)), "")


def users_folders() -> list[str]:
    """Those on the search path in which files come and go, such as the ones in PYTHONPATH."""
    return [each for each in sys.path if not (files.is_installed(each) or files.is_standard(f"{each}/"))]


def users_module(name: str, folders: Sequence[str]) -> str:
    """What an import of the top-level `name` would find in `folders`, if they came first. Empty if nothing."""
    if (spec := importlib.machinery.PathFinder.find_spec(name, folders)) is None:
        return ""
    if spec.origin:
        return spec.origin
    # A folder with no __init__.py counts only if there is no such module anywhere else.
    elsewhere = importlib.machinery.PathFinder.find_spec(name)
    return (
        ""
        if elsewhere and elsewhere.origin
        else next(f"{each}/{name}" for each in folders if os.path.isdir(f"{each}/{name}"))
    )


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
