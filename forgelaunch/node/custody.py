"""What torchrun holds for a node, so that another node can take its place while the script runs."""

import asyncio
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from forgelaunch.node import sockets
from forgelaunch.node.attempt_setup import AttemptFiles
from forgelaunch.protocol import codec, local
from forgelaunch.protocol.local import Held, Hold
from forgelaunch.protocol.orders import NodeConfig, Start
from forgelaunch.protocol.updates import Output, Ready

T = TypeVar("T")
ATTEMPT, CONSOLE, INPUT, UNCONFIRMED = "attempt", "console", "input", "unconfirmed"
_ANSWER_S = 10.0  # it first has to relieve a node that is still there


@dataclass(frozen=True)
class AttemptRecord:
    """Descriptors: the inbox, and the lock of each of the temp folders."""

    number: int
    start: Start
    ready: Ready
    files: AttemptFiles
    temp_folders: tuple[str, ...]


@dataclass(frozen=True)
class RankRecord:
    """Descriptors: the worker's three streams, and the end to read of each that is `piped`."""

    number: int
    environment: dict[str, str]
    piped: tuple[int, ...]
    is_merged: bool


@dataclass(frozen=True)
class UnconfirmedOutput:
    """What a node that has lost its ssh could not be sure that the launcher has."""

    first: int = 0
    pieces: tuple[Output, ...] = field(default=())


@dataclass(frozen=True)
class Custody:
    connection: socket.socket
    torchrun: Held
    held: dict[str, tuple[Hold, list[int]]]

    def record(self, kind: type[T], name: str) -> T:
        return codec.load(kind, codec.parse(self.held[name][0].record.encode()))

    def descriptors(self, name: str) -> list[int]:
        return self.held[name][1] if name in self.held else []

    def workers(self) -> dict[str, int]:
        """Their process ids, by the names under which they are held."""
        return {name: hold.worker for name, (hold, _) in self.held.items() if hold.worker}

    def output_after(self, received: int) -> Sequence[Output]:
        if UNCONFIRMED not in self.held or not self.held[UNCONFIRMED][0].record:
            return ()
        unconfirmed = self.record(UnconfirmedOutput, UNCONFIRMED)
        return unconfirmed.pieces[max(0, received - unconfirmed.first) :]


def socket_prefix(config: NodeConfig) -> str:
    return f"forgelaunch-torchrun-{config.instance}-"


async def claim(config: NodeConfig) -> Custody | None:
    """None if no script runs on this host, or its torchrun has gone as well."""
    for connection in filter(None, map(sockets.call, sockets.listening(socket_prefix(config)))):
        if custody := await asyncio.to_thread(_receive, connection):
            return custody
        connection.close()
    return None


def _receive(connection: socket.socket) -> Custody | None:
    held: dict[str, tuple[Hold, list[int]]] = {}
    connection.settimeout(_ANSWER_S)
    while isinstance((received := local.receive(connection))[0], Hold):
        held[received[0].name] = received[0], received[1]
    connection.settimeout(None)
    if isinstance(received[0], Held) and ATTEMPT in held:
        return Custody(connection, received[0], held)
    for descriptor in (each for _, descriptors in held.values() for each in descriptors):
        os.close(descriptor)
    return None
