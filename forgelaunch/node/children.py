"""The node's processes, and the inbox on which they report."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from forgelaunch import linux
from forgelaunch.node import sockets
from forgelaunch.wire import WireError
from forgelaunch.worker.protocol import MAX_REPORT_BYTES, REPORTS, Ended, Started, WatchEnded, WatchReport, WorkerReport

KILL_S = 20.0  # for SIGKILL to take effect: freeing a GPU's memory and pinned memory can be slow
_DETACH = "import os, sys; os.fork() or (os.setsid(), os.execvp(sys.argv[1], sys.argv[1:]))"
_MOST_AT_ONCE = 1024  # more than the kernel queues, so that only a flood is cut short


@dataclass
class Child:
    """A process that leads a session. One forked by the template has no id until it reports."""

    on_end: Callable[[int], None]
    pid: int = 0
    code: int | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    kill_pending: bool = False
    on_start: Callable[[int], None] = lambda pid: None

    def signal(self, number: int, *, group: bool) -> None:
        self.kill_pending |= number == signal.SIGKILL
        if self.pid and self.code is None:
            linux.send(-self.pid if group else self.pid, number)

    def end(self, code: int) -> None:
        if self.code is None:
            self.code = code
            self.on_end(code)
            self.ended.set()


class Children:
    def __init__(self, on_report: Callable[[WorkerReport], None]) -> None:
        self._on_report = on_report
        self._named: dict[str, Child] = {}
        self._foreign: list[Child] = []
        self._inbox, self.inbox_name = sockets.bound(socket.SOCK_DGRAM)
        linux.adopt_orphans()
        loop = asyncio.get_running_loop()
        loop.add_reader(self._inbox, self._read_inbox)
        loop.add_signal_handler(signal.SIGCHLD, self._reap)

    def expect(self, name: str, on_end: Callable[[int], None]) -> Child:
        """A process that the template is about to fork."""
        self._named[name] = Child(on_end)
        return self._named[name]

    def expect_foreign(self, name: str) -> Child:
        """A kept template's copy. It is not below the node, but all that it starts is the node's to end."""
        self._foreign.append(self.expect(name, lambda code: None))
        return self._foreign[-1]

    def descendants(self, ignored: Collection[int] = ()) -> list[int]:
        roots = [os.getpid(), *(child.pid for child in self._foreign if child.pid and not child.kill_pending)]
        return [pid for pid in linux.descendants(*roots) if pid not in ignored]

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
        self._named[str(process.pid)] = Child(on_end, process.pid)
        return self._named[str(process.pid)]

    def fail_pending_forks(self) -> None:
        """The template has died, so the forks that it still owed will never come."""
        for name in [name for name, child in self._named.items() if not child.pid]:
            self._named.pop(name).end(-signal.SIGKILL)

    def kill_forks(self) -> None:
        """For those that the node can neither wait for, nor hear of any more."""
        for name in [name for name in self._named if not name.isdecimal()]:
            child = self._named.pop(name)
            child.signal(signal.SIGKILL, group=True)
            child.end(-signal.SIGKILL)

    def _reap(self) -> None:
        self._read_inbox()  # last words come before the end
        for pid, code in linux.reap():
            for name in [name for name, child in self._named.items() if child.pid == pid]:
                self._named.pop(name).end(code)

    def _read_inbox(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(_MOST_AT_ONCE):
                with contextlib.suppress(WireError):
                    data, sender = sockets.own_datagram(self._inbox, MAX_REPORT_BYTES)
                    if data:
                        self._take(cast(WorkerReport, REPORTS.decode(data)), sender)

    def _take(self, message: WorkerReport, sender: int) -> None:
        match message:
            case Started(name, pid) if child := self._named.get(name):
                child.pid = pid
                child.on_start(pid)
                if child.kill_pending:
                    child.signal(signal.SIGKILL, group=True)
            case Ended(name, code) if name in self._named:
                self._named.pop(name).end(code)
            case WatchReport() | WatchEnded():
                self._on_report(replace(message, pid=sender))
            case _:
                self._on_report(message)
