"""The few things asked of the kernel that have no portable spelling. Standard library only."""

import collections
import contextlib
import ctypes
import fcntl
import math
import os
import resource
import select
import signal
import socket
import struct
import sys
import tempfile
import termios
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
NOTICE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
CRASH_SIGNALS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1
_LEFT_STOPPED_S = 2.0


@dataclass(frozen=True)
class ProcessStatus:
    state: str
    """The kernel's letter."""
    parent: int
    group: int
    has_terminal: bool
    threads: int
    start_ticks: str

    @property
    def is_alive(self) -> bool:
        return self.state != "Z" or self.threads > 1


def process_status(pid: int) -> ProcessStatus | None:
    """None if the process has gone, or is hidden. Its state is that of its main thread."""
    if not (fields := read(f"/proc/{pid}/stat").rpartition(")")[2].split()):
        return None
    return ProcessStatus(fields[0], int(fields[1]), int(fields[2]), fields[4] != "0", int(fields[17]), fields[19])


@dataclass(frozen=True)
class ProcessMemory:
    """In bytes. Files that it has mapped count only in `peak`, since the kernel can drop them."""

    own: int
    shared: int
    peak: int


def memory_of(pid: int) -> ProcessMemory:
    """All 0 if the process has gone. This takes no lock of the process's."""
    sizes = kernel_sizes(f"/proc/{pid}/status")
    return ProcessMemory(sizes["RssAnon"] + sizes["VmSwap"], sizes["RssShmem"], sizes["VmHWM"])


def kernel_sizes(path: str) -> collections.Counter[str]:
    """In bytes, from a file with lines such as `MemFree: 12 kB`."""
    lines = (line.split() for line in read(path).splitlines() if line.endswith(" kB"))
    return collections.Counter({words[0].rstrip(":"): int(words[1]) << 10 for words in lines})


def unread_bytes(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def age_s(pid: int) -> float:
    """Below 0 if the process has gone."""
    status = process_status(pid)
    started = int(status.start_ticks) / os.sysconf("SC_CLK_TCK") if status else math.inf
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started


def adopt_orphans(does: bool = True) -> None:
    """Become the parent of every descendant that loses its own, so that none can slip away."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(does), 0, 0, 0)


def end_with_parent(parent: int) -> None:
    """Be sent SIGTERM once that process has gone."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)
    if os.getppid() != parent:
        signal.raise_signal(signal.SIGTERM)


def set_variable(name: str, value: str | None) -> None:
    """None removes it."""
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def replace_environment(variables: Mapping[str, str]) -> None:
    """Only what differs is touched, since libraries keep pointers to the rest."""
    for name in {name for name, _ in os.environ.items() ^ variables.items()}:
        set_variable(name, variables.get(name))


def read(path: str | Path) -> str:
    """A small kernel file, or nothing if it is not there."""
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


def read_bytes(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def anonymous_file() -> int:
    """In memory if libc can. conda's Python may be built without os.memfd_create."""
    in_memory = getattr(ctypes.CDLL(None), "memfd_create", None)
    if in_memory and (descriptor := int(in_memory(b"forgelaunch", _MFD_CLOEXEC))) >= 0:
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def own_peer(connection: socket.socket) -> int | None:
    """The id of the process at the other end; None if it is another user's."""
    pid, uid, _ = CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
    return int(pid) if uid == os.geteuid() else None


def discard_output() -> None:
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)


def is_hung_up(descriptor: int) -> bool:
    """Whether the other end of a pipe or a socket has been closed."""
    waiting = select.poll()
    waiting.register(descriptor, 0)
    return bool(waiting.poll(0))


def namespace_id(kind: str) -> str:
    """Equal for two processes only if they share a kernel and their `kind` (net, pid) of namespace."""
    return f"{read('/proc/sys/kernel/random/boot_id')}-{os.stat(f'/proc/self/ns/{kind}').st_ino}"


def descendants(*roots: int) -> list[int]:
    """The living processes below `roots`."""
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if (status := process_status(pid)) and status.is_alive:
            children.setdefault(status.parent, []).append(pid)
    found = [pid for root in roots for pid in children.pop(root, ())]
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def send(pid: int, number: int) -> None:
    """Signal a process, or a group if `pid` is negative, unless it has gone."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def own_descendants() -> list[int]:
    return descendants(os.getpid())


def kill_all(find: Callable[[], list[int]] = own_descendants, seconds: float = 5) -> None:
    deadline = time.monotonic() + seconds
    while (left := find()) and time.monotonic() < deadline:
        for pid in left:
            send(pid, signal.SIGKILL)
        time.sleep(0.01)


def stop_all(find: Callable[[], list[int]]) -> set[int]:
    """SIGSTOP to each, and to those that they fork meanwhile."""
    stopped: set[int] = set()
    while fresh := [pid for pid in find() if pid not in stopped]:
        for pid in fresh:
            send(pid, signal.SIGSTOP)
        stopped.update(fresh)
    return stopped


def is_stopped(pid: int) -> bool:
    """By a signal or by a debugger."""
    status = process_status(pid)
    return status is not None and status.state in ("T", "t")


class Waker:
    """Continues a process of ours that has been stopped and left so. A job that is paused whole stays paused, since
    the process that would do this is stopped too."""

    def __init__(self) -> None:
        self._stopped_since: dict[int, float] = {}

    def wake_if_left_stopped(self, pid: int) -> bool:
        """Call this every second or so. True if it has just been continued."""
        status = process_status(pid) if pid else None
        if status is None or status.state != "T":
            self._stopped_since.pop(pid, None)
            return False
        if time.monotonic() - self._stopped_since.setdefault(pid, time.monotonic()) < _LEFT_STOPPED_S:
            return False
        del self._stopped_since[pid]
        send(pid, signal.SIGCONT)
        return True


def reap() -> Iterator[tuple[int, int]]:
    """The id and status of each child that has ended. A status is negative for a signal."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def raise_limit(which: int) -> int:
    """Lift a soft limit to the hard one, and return what is then in force."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(which, (resource.getrlimit(which)[1],) * 2)
    return resource.getrlimit(which)[0]


def listen(address: str = "", port: int = 0) -> socket.socket:
    """With no `address`, on all those of both families."""
    if not address and socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(
        (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET, backlog=4096
    )
