"""The node's processes, the inbox on which they report, and those that are left when the workers have ended."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from forgelaunch import linux
from forgelaunch.node import sockets
from forgelaunch.protocol.codec import WireError
from forgelaunch.protocol.fault import Fault, FaultKind, about_host
from forgelaunch.protocol.local import MAX_REPORT_BYTES, REPORTS, WatchEnded, WatchReport, WorkerReport
from forgelaunch.protocol.orders import KILL_S
from forgelaunch.text import count, listed, masked_arguments

_DETACH = "import os, sys; os.fork() or (os.setsid(), os.execvp(sys.argv[1], sys.argv[1:]))"
_MOST_AT_ONCE = 1024  # more than the kernel queues, so that only a flood is cut short

_POLL_S, _LONGEST_POLL_S = 0.01, 0.2  # they are not our children, so nothing tells us when they end
_OWN_END_S = 3.0  # torch's shared-memory manager outlives its script by two seconds


@dataclass
class Child:
    """A process that leads a session. The node, the template or torchrun is its parent."""

    pid: int
    on_end: Callable[[int], None]
    code: int | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    was_killed: bool = False
    presumed_code: int = -signal.SIGKILL
    """For when it vanishes with no parent of ours left to tell how it ended."""

    def signal(self, number: int, *, group: bool) -> None:
        self.was_killed |= number == signal.SIGKILL
        if self.code is None:
            if group:
                linux.send(-self.pid, number)
            if not group or number == signal.SIGKILL:  # a new fork may not lead its group yet
                linux.send(self.pid, number)

    def end(self, code: int) -> None:
        if self.code is None:
            self.code = code
            self.on_end(code)
            self.ended.set()


class Children:
    def __init__(self, on_report: Callable[[WorkerReport], None], inbox: socket.socket | None = None) -> None:
        self._on_report = on_report
        self._followed: dict[int, Child] = {}
        self._unclaimed: dict[
            int, int
        ] = {}  # the statuses of those that ended before anybody asked, since the last look
        self._vanished: set[int] = set()
        self.foreign_roots: set[int] = set()
        """Processes that may not be below the node, though all that they start is the node's to end."""
        self.inbox = inbox or sockets.bound(socket.SOCK_DGRAM)
        self.inbox_name = sockets.name_of(self.inbox)
        linux.adopt_orphans()
        loop = asyncio.get_running_loop()
        loop.add_reader(self.inbox, self._read_inbox)
        loop.add_signal_handler(signal.SIGCHLD, self._reap)

    def follow(self, pid: int, on_end: Callable[[int], None] = lambda code: None) -> Child:
        child = self._followed[pid] = Child(pid, on_end)
        if pid in self._unclaimed:
            asyncio.get_running_loop().call_soon(self.note_end, pid, self._unclaimed.pop(pid))
        return child

    def note_end(self, pid: int, code: int) -> None:
        self._read_inbox()  # last words come before the end
        if child := self._followed.pop(pid, None):
            child.end(code)
        else:
            self._unclaimed[pid] = code

    def look(self) -> None:
        """Call this at each heartbeat. It finds the ends of which nobody is left to tell."""
        self._unclaimed.clear()
        vanished = {pid for pid in self._followed if linux.process_status(pid) is None}
        for pid in vanished & self._vanished:
            self.note_end(pid, self._followed[pid].presumed_code)
        self._vanished = vanished

    def descendants(self, ignored: Collection[int] = ()) -> list[int]:
        self.foreign_roots = {pid for pid in self.foreign_roots if (it := linux.process_status(pid)) and it.is_alive}
        found = dict.fromkeys([*self.foreign_roots, *linux.descendants(os.getpid(), *self.foreign_roots)])
        return [pid for pid in found if pid not in ignored]

    def spawn_detached(self, command: Sequence[str], **options: Any) -> Child:
        """For a process that is to outlive the node. The Child is only the go-between that started it."""
        linux.adopt_orphans(False)
        try:
            child = self.spawn([sys.executable, "-IS", "-c", _DETACH, *command], **options)
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        finally:
            linux.adopt_orphans()
        return child

    def spawn(
        self,
        command: Sequence[str],
        *,
        folder: str,
        variables: Mapping[str, str],
        output: tuple[int, int],
        keep: Sequence[int] = (),
        on_end: Callable[[int], None] = lambda code: None,
    ) -> Child:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output[0],
            stderr=output[1],
            pass_fds=keep,
            start_new_session=True,
        )
        process.returncode = 0  # we reap it ourselves, with the orphans
        return self.follow(process.pid, on_end)

    def _reap(self) -> None:
        for pid, code in linux.reap():
            self.note_end(pid, code)

    def _read_inbox(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(_MOST_AT_ONCE):
                with contextlib.suppress(WireError):
                    data, sender = sockets.own_datagram(self.inbox, MAX_REPORT_BYTES)
                    if data:
                        report = cast(WorkerReport, REPORTS.decode(data))
                        self._on_report(
                            replace(report, pid=sender) if isinstance(report, WatchReport | WatchEnded) else report
                        )


async def await_leftovers(children: Children, ignored: Collection[int]) -> None:
    """Helpers such as multiprocessing's resource tracker end by themselves, a moment after their script."""
    async for _ in _polls(_OWN_END_S):
        if not children.descendants(ignored):
            return


async def _polls(seconds: float) -> AsyncIterator[float]:
    """The time so far, ever more rarely, since each look reads all of /proc. A pause of our own counts for little."""
    waited = 0.0
    while waited < seconds:
        began = time.monotonic()
        yield waited
        await asyncio.sleep(min(max(_POLL_S, waited / 4), _LONGEST_POLL_S))
        waited += min(time.monotonic() - began, 1)


def outside_sessions(pids: Collection[int], leaders: Collection[int]) -> list[int]:
    detached = []
    for pid in pids:
        with contextlib.suppress(OSError):
            if os.getsid(pid) not in leaders:
                detached.append(pid)
    return detached


def leftovers_warning(host: str, pids: Collection[int]) -> Fault:
    names = listed(f"{_command(pid)} (pid {pid})" for pid in pids)
    summary = f"The script left {count(len(pids), 'program')} running on {host}, which forgelaunch ended: {names}."
    fix = "It would have lived on if every rank had finished with 0, unless --no-leave-running is given."
    return Fault(FaultKind.LEFTOVER, summary, fix, hosts=(host,))


def _command(pid: int) -> str:
    program, *arguments = linux.read(f"/proc/{pid}/cmdline").rstrip("\0").split("\0")
    return textwrap.shorten(
        " ".join([os.path.basename(program), *masked_arguments(arguments)]), 160, placeholder=" ..."
    )


async def end_leftovers(host: str, children: Children, ignored: Collection[int], polite_s: float) -> Fault | None:
    """SIGTERM, and SIGKILL after `polite_s`. Returns a warning of those that not even SIGKILL ends."""
    told: set[int] = set()
    async for waited in _polls(polite_s + KILL_S):
        if not (left := children.descendants(ignored)):
            return None
        for pid in left:
            if waited >= polite_s:
                linux.send(pid, signal.SIGKILL)
            elif pid not in told:
                linux.send(pid, signal.SIGTERM)
        told.update(left)
    said = f"has processes that not even SIGKILL ends: {', '.join(map(str, left))}."
    fix = "They are stuck in the kernel, usually in a GPU or file system driver. The host may need a reboot."
    return about_host(FaultKind.HOST, host, said, fix)
