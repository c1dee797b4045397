"""The pipes and terminals to which the node's processes write."""

import asyncio
import contextlib
import fcntl
import os
import re
import subprocess
import termios
import tty
from collections.abc import Callable, Sequence

from forgelaunch.control.updates import Output, Stream
from forgelaunch.node.logs import Tail
from forgelaunch.node.relay import Relay

_CHUNK_BYTES = 64 * 1024
_PIPE_BYTES = 1 << 20  # the most that Linux gives a user. A worker can print this much while its node is frozen.


class OutputPipe:
    """It keeps the tail of what is written to `descriptor`, and relays all of it if it has a `source`."""

    def __init__(
        self,
        relay: Relay,
        source: tuple[int, int, Stream] | None,
        *,
        terminal: bool = False,
        on_data: Callable[[bytes], None] = lambda data: None,
        ends: Sequence[int] = (),
    ) -> None:
        """`ends` are those of a pipe that an earlier node has made."""
        self._relay, self._source, self._on_data = relay, source, on_data
        self._reading, self.descriptor = ends or (os.openpty() if terminal else os.pipe())
        os.set_blocking(self._reading, False)
        self.tail, self.bytes_read = Tail(), 0
        self._held: bytearray | None = None
        if terminal and not ends:
            tty.setraw(self.descriptor, termios.TCSANOW)  # the real terminal will translate line ends
        if source:
            relay.switches.add(self._listen)
        self._listen(relay.is_open or not source)

    @property
    def ends(self) -> tuple[int, int]:
        return self._reading, self.descriptor

    def enlarge(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._reading, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def drain(self) -> None:
        """Take what is there now, even if the relay is closed. A pipe holds only so much."""
        taken = 0
        while taken < 2 * _PIPE_BYTES and (size := self._read()):
            taken += size

    def hold(self) -> None:
        self._held = bytearray()

    def release(self, *, without: re.Pattern[bytes]) -> None:
        """Relay what has come since `hold`."""
        held, self._held = self._held, None
        self._forward(without.sub(b"", held or b""))

    def text(self) -> str:
        self.drain()
        return self.tail.text()

    def close(self, *, rest_to: str = "") -> None:
        """Writers that remain would die of a broken pipe, so a `cat` copies their output to the file `rest_to`."""
        self.drain()
        self._relay.switches.discard(self._listen)
        self._listen(False)
        if rest_to:
            os.set_blocking(self._reading, True)
            nowhere = subprocess.DEVNULL
            copying = ["/bin/sh", "-c", 'umask 077; cat >>"$0" || exec cat', rest_to]  # a full disk must not end them
            subprocess.Popen(
                copying, stdin=self._reading, stdout=nowhere, stderr=nowhere, cwd="/", start_new_session=True
            )
        os.close(self._reading)
        os.close(self.descriptor)
        self._reading = -1
        if self._source:
            self._relay.forward(Output(*self._source, b""))

    def _listen(self, on: bool) -> None:
        loop = asyncio.get_running_loop()
        if on:
            loop.add_reader(self._reading, self._read)
        else:
            loop.remove_reader(self._reading)

    def _read(self) -> int:
        data = b""
        with contextlib.suppress(OSError):
            data = os.read(self._reading, _CHUNK_BYTES)
        if data:
            self.bytes_read += len(data)
            self.tail.feed(data)
            self._on_data(data)
            if self._held is None:
                self._forward(data)
            else:
                self._held += data
        return len(data)

    def _forward(self, data: bytes) -> None:
        for start in range(0, len(data) if self._source else 0, _CHUNK_BYTES):
            assert self._source
            self._relay.forward(Output(*self._source, data[start : start + _CHUNK_BYTES]))
