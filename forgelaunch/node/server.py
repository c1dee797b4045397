"""The node's end of a process that forks on request: the template, or its base."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Sequence

from forgelaunch.node.children import Child
from forgelaunch.worker.protocol import ANSWERS, MAX_REPORT_BYTES, Check, Survey, send_order

_STATUS_S = 0.5  # its connection closes a moment before its status is known


class Gone(Exception):
    """The process has ended, or has been discarded."""


class Server:
    def __init__(self, control: socket.socket, child: Child, on_death: Callable[["Server"], None]) -> None:
        self._control, self.child, self._on_death = control, child, on_death
        self._answers: list[asyncio.Future[object]] = []  # it answers in order
        self.is_alive = True
        self.has_answered = False
        child.on_end = lambda code: self._died()
        asyncio.get_running_loop().add_reader(control, self._read)

    def order(self, order: object, descriptors: Sequence[int] = ()) -> bool:
        if not self.is_alive:
            return False
        try:
            send_order(self._control, order, descriptors)
        except OSError:
            return False  # its death is reported when it is seen
        return True

    async def ask(self, question: Survey | Check) -> object:
        """Raises Gone."""
        answer: asyncio.Future[object] = asyncio.get_running_loop().create_future()
        if self.is_alive:
            self._answers.append(answer)
            self.order(question)
        if not self.is_alive or (found := await answer) is None:
            raise Gone
        return found

    def discard(self) -> None:
        if not self.is_alive:
            return
        self.is_alive = False
        self.child.signal(signal.SIGKILL, group=True)
        asyncio.get_running_loop().remove_reader(self._control)
        self._control.close()
        for answer in self._answers:
            if not answer.done():
                answer.set_result(None)

    def _read(self) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = self._control.recv(MAX_REPORT_BYTES)
        if data:
            self.has_answered = True
            if not (answer := self._answers.pop(0)).done():
                answer.set_result(ANSWERS.decode(data))
            return
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._control)
        loop.call_later(_STATUS_S if self.child.pid else 0, self._died)

    def _died(self) -> None:
        if self.is_alive:
            self.discard()
            self._on_death(self)
