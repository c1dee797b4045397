"""Carrying the workers' output to the launcher, no faster than it can be written there."""

import asyncio
import contextlib
import os
import termios
import tty
from collections.abc import Callable

from forgelaunch.control.messages import Output, Stream
from forgelaunch.node.logs import Tail

WINDOW_BYTES = 192 * 1024
_CHUNK_BYTES = 64 * 1024


class Relay:
    """Stops reading when a window of output is unanswered. So a flood neither fills memory nor delays a heartbeat."""

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._unanswered = 0
        self._discarding = False
        self.taps: set[Tap] = set()

    @property
    def is_open(self) -> bool:
        return self._discarding or self._unanswered < WINDOW_BYTES

    def forward(self, output: Output) -> None:
        if not self._discarding:
            self._send(output)
            self.credit(-len(output.data))

    def credit(self, size: int) -> None:
        was_open = self.is_open
        self._unanswered -= size
        if was_open != self.is_open:
            for tap in self.taps:
                tap.listen(self.is_open)

    def discard_from_now(self) -> None:
        """The launcher has gone, and the workers must not block while they shut down."""
        self.credit(self._unanswered)
        self._discarding = True


class Tap:
    """A pipe or a terminal that a process writes to. It keeps the tail, and relays the rest if it has a `source`."""

    def __init__(
        self,
        relay: Relay,
        source: tuple[int, int, Stream] | None,
        *,
        terminal: bool = False,
        on_data: Callable[[bytes], None] = lambda data: None,
    ) -> None:
        self._relay, self._source, self._on_data = relay, source, on_data
        self._reading, self.descriptor = os.openpty() if terminal else os.pipe()
        os.set_blocking(self._reading, False)
        self.tail = Tail()
        self.muted = False
        if terminal:
            tty.setraw(self.descriptor, termios.TCSANOW)  # the real terminal will translate line ends
        relay.taps.add(self)
        self.listen(relay.is_open)

    def listen(self, on: bool) -> None:
        loop = asyncio.get_running_loop()
        if on or self._source is None:
            loop.add_reader(self._reading, self._read)
        else:
            loop.remove_reader(self._reading)

    def drain(self) -> None:
        """Take what is there now, even beyond the window. A pipe holds only so much."""
        for _ in range(32):
            if not self._read():
                break

    def text(self) -> str:
        self.drain()
        return self.tail.text()

    def close(self) -> None:
        self.drain()
        self._relay.taps.discard(self)
        asyncio.get_running_loop().remove_reader(self._reading)
        os.close(self._reading)
        os.close(self.descriptor)
        self._reading = -1
        if self._source:
            self._relay.forward(Output(*self._source, b""))

    def _read(self) -> bool:
        data = b""
        with contextlib.suppress(OSError):
            data = os.read(self._reading, _CHUNK_BYTES)
        if not data:
            return False
        self.tail.feed(data)
        self._on_data(data)
        if self._source and not self.muted:
            self._relay.forward(Output(*self._source, data))
        return True
