"""A connection that carries messages, one line of JSON each."""

import asyncio
import contextlib
import socket

from forgelaunch.control.messages import CODEC, Hello
from forgelaunch.waiting import patiently
from forgelaunch.wire import WireError

MAX_MESSAGE_BYTES = 16 << 20
HEARTBEAT_S = 1.0
_HELLO = b'["Hello",'


class ChannelClosed(Exception):
    """The peer has gone, or said something that no peer of ours would."""


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.silent_beats = 0
        """Counted up by whoever keeps the heartbeat, and reset by every message."""

    @classmethod
    async def over(cls, connection: socket.socket) -> "Channel":
        return cls(*await asyncio.open_connection(sock=connection, limit=MAX_MESSAGE_BYTES))

    def send(self, message: object) -> None:
        self.send_encoded(CODEC.encode(message))

    def send_encoded(self, line: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(line)

    async def receive(self) -> object:
        return self._decode(await self._line())

    async def receive_hello(self) -> Hello:
        """Pass over whatever a login shell prints before the node speaks."""
        while _HELLO not in (line := await self._line()):
            pass
        hello = self._decode(line[line.index(_HELLO) :])
        assert isinstance(hello, Hello)
        return hello

    async def close(self) -> None:
        """Deliver what is queued, if the peer takes it promptly."""
        self._writer.close()
        with contextlib.suppress(OSError):
            await patiently(self._writer.wait_closed(), 2)
        self.abort()

    def abort(self) -> None:
        if not self._writer.is_closing() or self._writer.transport.get_write_buffer_size():
            self._writer.transport.abort()

    async def _line(self) -> bytes:
        try:
            line = await self._reader.readuntil(b"\n")
        except (OSError, asyncio.IncompleteReadError):
            raise ChannelClosed("the connection closed") from None
        except asyncio.LimitOverrunError:
            raise ChannelClosed(f"a message was over {MAX_MESSAGE_BYTES >> 20} MiB") from None
        self.silent_beats = 0
        return line

    def _decode(self, line: bytes) -> object:
        try:
            return CODEC.decode(line)
        except WireError as error:
            raise ChannelClosed(f"a message could not be read: {error}") from None
