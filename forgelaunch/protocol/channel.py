"""A connection that carries messages, one line of JSON each, and a heartbeat in both directions.

The workers' output alone follows its line as it is, since encoding a flood of it would take most of a core.
"""

import asyncio
import collections
import contextlib
import math
import re
import socket
import time
import typing
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass

from forgelaunch.protocol import codec
from forgelaunch.protocol.codec import WireError
from forgelaunch.protocol.handshake import Handshake, Hello
from forgelaunch.protocol.orders import Order
from forgelaunch.protocol.updates import Heartbeat, Output, Update
from forgelaunch.waiting import wait_for

Message = Handshake | Order | Update
MESSAGE_KINDS = {kind.__name__: kind for kind in typing.get_args(Message)}

HEARTBEAT_S = 1.0
SILENT_S = 3.0  # a peer that has said nothing for this long is silent
SILENCE_WARNING_S = 15.0
_RANKS_A_BEAT = 1024
_RESTS_REMEMBERED = 8

MAX_MESSAGE_BYTES = 16 << 20
_HELLO = b'["Hello",'
_OUTPUT = re.compile(rb"Output (\d{1,9}) (-?\d{1,9}) (out|err) (\d{1,7})\n")  # attempt, rank, stream and size


@dataclass(frozen=True)
class Envelope:
    message: Message
    request: int | None = None
    """A reply has the id of its request, so that a late one answers no other."""
    attempt: int | None = None

    def encode(self) -> bytes:
        """The handshake has neither number, and so keeps the form that every version reads."""
        if self.request is None and self.attempt is None:
            text = codec.dumps([type(self.message).__name__, self.message])
        else:
            text = codec.dumps_briefly([type(self.message).__name__, self.message, self.request, self.attempt])
        return text.encode() + b"\n"


def decode(line: bytes) -> Envelope:
    """Raises WireError."""
    match codec.parse(line):
        case [str(name), body] if name in MESSAGE_KINDS:
            return Envelope(codec.load(MESSAGE_KINDS[name], body))
        case [str(name), body, int() | None as request, int() | None as attempt] if name in MESSAGE_KINDS:
            return Envelope(codec.load(MESSAGE_KINDS[name], body), request, attempt)
    raise codec.WireError("not a known message")


BARE_BEAT = Envelope(Heartbeat()).encode()
"""A beat that says only that its sender is alive."""


def counters_every(ranks: int) -> int:
    """In a large job only every so many beats of a node carry its counters, to spare the coordinator."""
    return math.ceil(ranks / _RANKS_A_BEAT)


class CounterSchedule:
    """Which of a node's beats carry its counters.

    Nodes take turns while their ranks move. Ranks that rest for longer than they lately have are reported out of turn,
    so that a hang is seen as early in a large job as in a small one. The rest within each long step is no news.
    """

    def __init__(self, every: int = 1, turn: int = 0) -> None:
        self._every, self._beat = every, turn
        self._position: object = None
        self._beats_at_rest = 0
        self._recent_rests = collections.deque([0], maxlen=_RESTS_REMEMBERED)

    def is_due(self, position: object) -> bool:
        """Call this at each beat, with a value that changes whenever the ranks move."""
        self._beat += 1
        if position == self._position:
            self._beats_at_rest += 1
        else:
            self._recent_rests.append(self._beats_at_rest)
            self._position, self._beats_at_rest = position, 0
        has_turn = self._beat % self._every == 0
        rest_turns_unusual = self._beats_at_rest == max(self._recent_rests) + 1
        return has_turn or rest_turns_unusual


async def beats() -> AsyncIterator[None]:
    """Silence is counted in beats and not by the clock, so a pause of our own is never held against a peer."""
    while True:
        yield
        await asyncio.sleep(HEARTBEAT_S)


class ChannelClosed(Exception):
    """The peer has gone, or said something that no peer of ours would."""


_NO_COUNTERS = decode(BARE_BEAT)


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.silent_s = 0.0
        """How long the peer has said nothing, as counted by `beat`."""
        self.heard_at = time.monotonic()
        self._beats = {BARE_BEAT: _NO_COUNTERS}
        """The last ones, decoded. A job that hangs repeats its counters, just when there is most else to do."""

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

    def beat(self, heartbeat: bytes = BARE_BEAT) -> None:
        """Call this at each of `beats()`."""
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
        if known := self._beats.get(line):
            return known
        envelope = self._decode(line)
        if isinstance(envelope.message, Heartbeat):
            self._beats = {BARE_BEAT: _NO_COUNTERS, line: envelope}
        return envelope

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
