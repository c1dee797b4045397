"""The node's processes, and the inbox on which they report."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from forgelaunch import linux
from forgelaunch.node.scratch import Scratch
from forgelaunch.wire import WireError
from forgelaunch.worker.protocol import MAX_REPORT_BYTES, REPORTS, Ended, Started

KILL_S = 20.0  # for SIGKILL to take effect: freeing a GPU's memory and pinned memory can be slow
_POLL_S = 0.01


@dataclass
class Child:
    """A process that leads a session. One forked by the template has no id until it reports."""

    on_end: Callable[[int], None]
    pid: int = 0
    code: int | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    doomed: bool = False

    def signal(self, number: int, *, group: bool) -> None:
        self.doomed |= number == signal.SIGKILL
        if self.pid and self.code is None:
            linux.send(-self.pid if group else self.pid, number)

    def end(self, code: int) -> None:
        if self.code is None:
            self.code = code
            self.on_end(code)
            self.ended.set()


class Children:
    def __init__(self, scratch: Scratch, on_report: Callable[[object], None]) -> None:
        self.inbox_path = scratch.socket_path("inbox")
        self._on_report = on_report
        self._named: dict[str, Child] = {}
        self._inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._inbox.bind(self.inbox_path)
        self._inbox.setblocking(False)
        linux.adopt_orphans()
        loop = asyncio.get_running_loop()
        loop.add_reader(self._inbox, self._read_inbox)
        loop.add_signal_handler(signal.SIGCHLD, self._reap)

    def expect(self, name: str, on_end: Callable[[int], None]) -> Child:
        """A process that the template is about to fork."""
        self._named[name] = Child(on_end)
        return self._named[name]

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

    def forget_unborn(self) -> None:
        """The template has died, so the forks that it still owed will never come."""
        for name in [name for name, child in self._named.items() if not child.pid]:
            self._named.pop(name).end(-signal.SIGKILL)

    async def sweep(self, spared: int, polite_s: float) -> list[int]:
        """End every descendant but `spared`, detached ones too. Returns those that not even SIGKILL ends."""
        told: set[int] = set()
        for poll in range(int((polite_s + KILL_S) / _POLL_S)):
            if not (left := [pid for pid in linux.descendants(os.getpid()) if pid != spared]):
                break
            for pid in left:
                if poll * _POLL_S >= polite_s:
                    linux.send(pid, signal.SIGKILL)
                elif pid not in told:
                    linux.send(pid, signal.SIGTERM)
            told.update(left)
            await asyncio.sleep(_POLL_S)  # they are not our children, so nothing tells us when they end
        return left

    def _reap(self) -> None:
        self._read_inbox()  # last words come before the end
        for pid, code in linux.reap():
            for name in [name for name, child in self._named.items() if child.pid == pid]:
                self._named.pop(name).end(code)

    def _read_inbox(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                with contextlib.suppress(WireError):
                    self._take(REPORTS.decode(self._inbox.recv(MAX_REPORT_BYTES)))

    def _take(self, message: object) -> None:
        match message:
            case Started(name, pid) if child := self._named.get(name):
                child.pid = pid
                if child.doomed:
                    child.signal(signal.SIGKILL, group=True)
            case Ended(name, code) if name in self._named:
                self._named.pop(name).end(code)
            case _:
                self._on_report(message)
