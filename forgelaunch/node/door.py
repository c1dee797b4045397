"""The socket on which torchrun's stand-ins hand over what each real worker is to have."""

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class StandIn:
    connection: socket.socket
    environment: dict[str, str]
    outputs: tuple[int, ...]
    """Its standard output and error."""
    cpus: tuple[int, ...]

    def turn_away(self) -> None:
        for descriptor in self.outputs:
            os.close(descriptor)
        self.connection.close()


class Door:
    def __init__(self, path: str, on_arrival: Callable[[StandIn], None]) -> None:
        self.path, self._on_arrival = path, on_arrival
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(path)
        self._socket.listen(4096)
        asyncio.get_running_loop().add_reader(self._socket, self._accept)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()
        with contextlib.suppress(OSError):
            os.unlink(self.path)

    def _accept(self) -> None:
        connection, _ = self._socket.accept()
        asyncio.get_running_loop().add_reader(connection, self._receive, connection)

    def _receive(self, connection: socket.socket) -> None:
        asyncio.get_running_loop().remove_reader(connection)
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
        if not descriptors:
            connection.close()
            return
        with open(descriptors[0], "rb") as file:
            given = dict(os.fsdecode(pair).partition("=")[::2] for pair in file.read().split(b"\0") if pair)
        pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        cpus = os.sched_getaffinity(0)
        with contextlib.suppress(OSError):
            cpus = os.sched_getaffinity(pid)  # --numa-binding
        self._on_arrival(StandIn(connection, given, tuple(descriptors[1:]), tuple(cpus)))
