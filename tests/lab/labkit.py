"""`tests/lab/lab` from Python, for the tests and the benchmarks."""

import contextlib
import ctypes
import os
import secrets
import shutil
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from forgelaunch import linux

LAB = str(Path(__file__).with_name("lab"))
_PROGRAMS = ("ip", "nft", "tc", "nsenter", "unshare", "ssh", "sshd", "slurmd", "slurmctld", "munged", "patchelf")
_SLURM_FLAGS = {"24.11": "--slurm-24", "22.05": "--slurm"}


def why_unavailable() -> str:
    if os.geteuid() != 0:
        return "the lab cluster needs root"
    missing = [program for program in _PROGRAMS if not shutil.which(program)]
    return f"the lab cluster needs {', '.join(missing)}" if missing else ""


class Lab:
    """Hosts node01..N and login, in namespaces of this machine. Use it in a `with`."""

    def __init__(self, nodes: int, *, slurm: str = "") -> None:
        """`slurm` is a version: 24.11 or 22.05."""
        self.name = f"fl-{secrets.token_hex(4)}"
        self.nodes = [f"node{number:02}" for number in range(1, nodes + 1)]
        self._services = ["--ssh", *([_SLURM_FLAGS[slurm]] if slurm else [])]

    def __enter__(self) -> "Lab":
        subprocess.run([LAB, "up", self.name, str(len(self.nodes)), *self._services], check=True)
        return self

    def __exit__(self, *_: object) -> None:
        self.do("down")

    def do(self, verb: str, *arguments: str) -> None:
        """One of the lab's own commands, such as `cut` or `heal`."""
        subprocess.run([LAB, verb, self.name, *arguments], check=True)

    def on(self, host: str) -> list[str]:
        """What to put before a command to run it on `host`."""
        return [LAB, "exec", self.name, host]

    def run(self, host: str, *command: str, **options) -> str:
        return subprocess.run(
            [*self.on(host), *command], check=True, text=True, stdout=subprocess.PIPE, **options
        ).stdout

    def isolate(self, host: str) -> None:
        """The host stays up, but nothing reaches it."""
        for other in (*self.nodes, "login"):
            if other != host:
                self.do("cut", host, other)

    def refuse(self, host: str, source: str) -> None:
        """A firewall on `host` rejects connections from the address `source`."""
        rules = "add table ip f; add chain ip f i { type filter hook input priority 0; }; "
        self.run(host, "nft", f"{rules}add rule ip f i ip saddr {source} tcp flags == syn reject with tcp reset")

    def await_link(self, host: str, name: str) -> None:
        """The kernel may take a second to mark a link as running."""
        state = f"/sys/class/net/{name}/operstate"
        self.run(host, "timeout", "60", "sh", "-c", f"until grep -qx up {state}; do sleep 0.05; done")

    def crash(self, host: str) -> None:
        """Kill all that runs on `host`, daemons too. It cannot be used afterwards."""
        # All are stopped first, so that none can fork, or tell of another's death.
        stopped: set[int] = set()
        while running := set(self.pids(host)) - stopped:
            for pid in running:
                linux.send(pid, signal.SIGSTOP)
            stopped |= running
        for pid in stopped:
            linux.send(pid, signal.SIGKILL)

    def pids(self, host: str) -> list[int]:
        """The processes on `host`."""
        return [int(path.name) for path in Path("/proc").glob("[0-9]*") if self.is_on(host, int(path.name))]

    def is_on(self, host: str, pid: int) -> bool:
        try:
            return os.path.samefile(f"/proc/{pid}/ns/net", self._network(host))
        except OSError:
            return False

    @contextlib.contextmanager
    def entered(self, host: str) -> Iterator[None]:
        """Sockets that this thread opens meanwhile are on `host`."""
        with open("/proc/thread-self/ns/net") as own, open(self._network(host)) as other:
            _enter(other.fileno())
            try:
                yield
            finally:
                _enter(own.fileno())

    def _network(self, host: str) -> Path:
        return Path(os.environ.get("LAB_ROOT", "/var/lib/fl-lab"), self.name, host, "netns")


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "setns")
