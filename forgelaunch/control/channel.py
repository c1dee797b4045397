"""A connection that carries messages, one line of JSON each.

The workers' output alone follows its line as it is, since encoding a flood of it would take most of a core.
"""

import asyncio
import contextlib
import re
import socket
import time
from collections.abc import Awaitable

from forgelaunch.control.envelope import Envelope, Message, decode
from forgelaunch.control.handshake import Hello
from forgelaunch.control.heartbeat import BARE, HEARTBEAT_S, SILENT_S
from forgelaunch.control.updates import Output
from forgelaunch.waiting import wait_for
from forgelaunch.wire import WireError

MAX_MESSAGE_BYTES = 16 << 20
_HELLO = b'["Hello",'
_OUTPUT = re.compile(rb"Output (\d{1,9}) (-?\d{1,9}) (out|err) (\d{1,7})\n")  # attempt, rank, stream and size


class ChannelClosed(Exception):
    """The peer has gone, or said something that no peer of ours would."""


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.silent_s = 0.0
        """How long the peer has said nothing, as counted by `beat`."""
        self.heard_at = time.monotonic()

    @property
    def is_silent(self) -> bool:
        return self.silent_s >= SILENT_S

    @property
    def is_backed_up(self) -> bool:
        """The peer takes nothing in, so further heartbeats would only pile up."""
        return self.is_silent and self._writer.transport.get_write_buffer_size() > 0

    @classmethod
    async def over(cls, connection: socket.socket) -> "Channel":
        return cls(*await asyncio.open_connection(sock=connection, limit=MAX_MESSAGE_BYTES))

    def send(self, message: Message, *, request: int | None = None, attempt: int | None = None) -> None:
        if isinstance(output := message, Output):
            line = f"Output {output.attempt} {output.rank} {output.stream} {len(output.data)}\n"
            self.send_encoded(line.encode() + output.data)
        else:
            self.send_encoded(Envelope(message, request, attempt).encode())

    def send_encoded(self, line: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(line)

    def beat(self, heartbeat: bytes = BARE) -> None:
        """Call this at each of `heartbeat.beats`."""
        self.count_silence()
        if not self.is_backed_up:
            self.send_encoded(heartbeat)

    def count_silence(self) -> None:
        self.silent_s += HEARTBEAT_S

    async def receive(self) -> Envelope:
        line = await self._line()
        if output := _OUTPUT.fullmatch(line):
            data = await self._read(self._reader.readexactly(int(output[4])))
            return Envelope(Output(int(output[1]), int(output[2]), "out" if output[3] == b"out" else "err", data))
        return self._decode(line)

    async def receive_hello(self) -> Hello:
        """Pass over whatever a login shell prints before the node speaks."""
        while _HELLO not in (line := await self._line()):
            pass
        hello = self._decode(line[line.index(_HELLO) :]).message
        assert isinstance(hello, Hello)
        return hello

    async def close(self) -> None:
        """Deliver what is queued, if the peer takes it promptly."""
        self._writer.close()
        with contextlib.suppress(OSError):
            await wait_for(self._writer.wait_closed(), 2)
        self.abort()

    def abort(self) -> None:
        if not self._writer.is_closing() or self._writer.transport.get_write_buffer_size():
            self._writer.transport.abort()

    async def _line(self) -> bytes:
        return await self._read(self._reader.readuntil(b"\n"))

    async def _read(self, reading: Awaitable[bytes]) -> bytes:
        try:
            data = await reading
        except (OSError, asyncio.IncompleteReadError):
            raise ChannelClosed("the connection closed") from None
        except asyncio.LimitOverrunError:
            raise ChannelClosed(f"a message was over {MAX_MESSAGE_BYTES >> 20} MiB") from None
        self.silent_s, self.heard_at = 0.0, time.monotonic()
        return data

    def _decode(self, line: bytes) -> Envelope:
        try:
            return decode(line)
        except WireError as error:
            raise ChannelClosed(f"a message could not be read: {error}") from None
