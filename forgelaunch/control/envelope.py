"""A message with the request and the attempt that it belongs to, as one line of JSON."""

import typing
from dataclasses import dataclass

from forgelaunch import wire
from forgelaunch.control.handshake import Handshake
from forgelaunch.control.orders import Order
from forgelaunch.control.updates import Update

Message = Handshake | Order | Update
KINDS = {kind.__name__: kind for kind in typing.get_args(Message)}


@dataclass(frozen=True)
class Envelope:
    message: Message
    request: int | None = None
    """A reply has the id of its request, so that a late one answers no other."""
    attempt: int | None = None

    def encode(self) -> bytes:
        """The handshake has neither number, and so keeps the form that every version reads."""
        if self.request is None and self.attempt is None:
            text = wire.dumps([type(self.message).__name__, self.message])
        else:
            text = wire.dumps_briefly([type(self.message).__name__, self.message, self.request, self.attempt])
        return text.encode() + b"\n"


def decode(line: bytes) -> Envelope:
    """Raises WireError."""
    match wire.parse(line):
        case [str(name), body] if name in KINDS:
            return Envelope(wire.load(KINDS[name], body))
        case [str(name), body, int() | None as request, int() | None as attempt] if name in KINDS:
            return Envelope(wire.load(KINDS[name], body), request, attempt)
    raise wire.WireError("not a known message")
