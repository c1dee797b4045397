"""The pipes to which the node's processes write, and the relay of that output, no faster than it is shown."""

import asyncio
import collections
import contextlib
import fcntl
import os
import re
import subprocess
import termios
import tty
from collections.abc import Callable, Sequence

from forgelaunch.node.scanning import Tail
from forgelaunch.protocol.fault import FaultKind, about_host
from forgelaunch.protocol.updates import NodeWarning, Output, Stream

WINDOW_BYTES = 192 * 1024
BACKLOG_BYTES = 32 << 20
_OVERHEAD_BYTES = 200  # of each piece in the backlog

_CHUNK_BYTES = 64 * 1024
_PIPE_BYTES = 1 << 20  # the most that Linux gives a user. A worker can print this much while its node is frozen.


class Relay:
    """While the launcher answers but its reader is slow, the workers wait, as they would under torchrun.

    While the launcher is silent they must not, so their output is kept here, and the oldest is dropped.
    """

    def __init__(self, send: Callable[[Output | NodeWarning], None], host: str) -> None:
        self._send, self._host = send, host
        self._backlog: collections.deque[Output] = collections.deque()
        self._unanswered: collections.deque[Output] = collections.deque()
        self._answered_count = self._spare_credit = 0
        self._backlog_bytes = self._unanswered_bytes = self._dropped_bytes = 0
        self._launcher_silent = self._stopping = self._discarding = False
        self._credited = False
        self.is_open = True
        """Whether the workers' output is being read."""
        self.switches: set[Callable[[bool], None]] = set()
        """Each is called when `is_open` changes."""

    def forward(self, output: Output) -> None:
        if self._discarding:
            return
        self._backlog.append(output)
        self._backlog_bytes += _weight(output)
        while self._launcher_silent and self._backlog_bytes > BACKLOG_BYTES:
            self._dropped_bytes += len(self._pop().data)
        self._update()

    def credit(self, size: int) -> None:
        self._unanswered_bytes = max(0, self._unanswered_bytes - size)  # it may be for an earlier node's output
        self._spare_credit += size
        while self._unanswered and self._spare_credit >= max(1, len(self._unanswered[0].data)):
            self._spare_credit -= len(self._unanswered.popleft().data)
            self._answered_count += 1
        self._spare_credit *= bool(self._unanswered)
        self._credited = True
        self._update()

    def reader_has_paused(self) -> bool:
        """Whether the workers have been held back since the last call."""
        credited, self._credited = self._credited, False
        return not (self.is_open or credited)

    def launcher_is_silent(self, silent: bool) -> None:
        if silent != self._launcher_silent:
            self._launcher_silent = silent
            self._update()

    def workers_are_stopping(self) -> None:
        """Until the next flush, so that they do not spend their time to save in print."""
        self._stopping = True
        self._update()

    def flush(self) -> None:
        """At an attempt's end, all goes to the launcher, whose reader may take its time."""
        self._stopping = False
        self._tell_of_drops()
        while self._backlog:
            self._send_oldest()
        self._update()

    def unconfirmed(self) -> tuple[int, list[Output]]:
        """What the launcher may not have, after the number of pieces that came before it."""
        return self._answered_count, [*self._unanswered, *self._backlog]

    def discard_from_now(self) -> None:
        """The launcher has gone."""
        self._discarding = True
        self._backlog.clear()
        self._backlog_bytes = 0
        self._update()

    def _update(self) -> None:
        if not self._launcher_silent:
            self._tell_of_drops()
        while self._backlog and self._unanswered_bytes < WINDOW_BYTES:
            self._send_oldest()
        if self.is_open != (is_open := self._should_read()):
            self.is_open = is_open
            for switch in self.switches:
                switch(is_open)

    def _should_read(self) -> bool:
        if self._discarding or self._launcher_silent:
            return True
        if self._stopping:
            return self._backlog_bytes < BACKLOG_BYTES
        return self._unanswered_bytes < WINDOW_BYTES

    def _send_oldest(self) -> None:
        output = self._pop()
        self._unanswered_bytes += len(output.data)
        self._unanswered.append(output)
        self._send(output)

    def _pop(self) -> Output:
        output = self._backlog.popleft()
        self._backlog_bytes -= _weight(output)
        return output

    def _tell_of_drops(self) -> None:
        if self._dropped_bytes:
            said = f"dropped {self._dropped_bytes:,} bytes of output while the launcher was silent."
            fix = f"A node keeps only the last {BACKLOG_BYTES >> 20} MiB."
            self._dropped_bytes = 0
            self._send(NodeWarning(about_host(FaultKind.OUTPUT, self._host, said, fix)))


def _weight(output: Output) -> int:
    return len(output.data) + _OVERHEAD_BYTES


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
