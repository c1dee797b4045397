"""The socket on which torchrun's stand-ins hand over what each real worker is to have."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Callable

from forgelaunch import linux
from forgelaunch.node import sockets
from forgelaunch.values import frozen


@frozen()
class StandIn:
    """`worker/standin.py` is the other end."""

    connection: socket.socket
    pid: int
    environment: dict[str, str]
    outputs: tuple[int, ...]
    """Its standard output and error."""
    cpus: tuple[int, ...]

    def reject(self) -> None:
        for descriptor in self.outputs:
            os.close(descriptor)
        self.dismiss(1)

    def guard(self, worker: int) -> None:
        """Have it kill this worker if the node dies. 0 means none."""
        with contextlib.suppress(OSError):
            self.connection.send(worker.to_bytes(4, sys.byteorder, signed=True), socket.MSG_DONTWAIT)

    def dismiss(self, status: int) -> None:
        self.guard(-1 - status)
        asyncio.get_running_loop().remove_reader(self.connection)
        self.connection.close()


class StandInListener:
    def __init__(self, on_arrival: Callable[[StandIn], None]) -> None:
        self._on_arrival = on_arrival
        self._socket, self.name = sockets.bound(socket.SOCK_STREAM)
        self._socket.listen(4096)
        asyncio.get_running_loop().add_reader(self._socket, self._accept)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()

    def _accept(self) -> None:
        connection, _ = self._socket.accept()
        if (pid := linux.own_peer(connection)) is None:
            connection.close()
        else:
            asyncio.get_running_loop().add_reader(connection, self._receive, connection, pid)

    def _receive(self, connection: socket.socket, pid: int) -> None:
        asyncio.get_running_loop().remove_reader(connection)
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
        if not descriptors:
            connection.close()
            return
        with open(descriptors[0], "rb") as file:
            given = dict(os.fsdecode(pair).partition("=")[::2] for pair in file.read().split(b"\0") if pair)
        cpus = os.sched_getaffinity(0)
        with contextlib.suppress(OSError):
            cpus = os.sched_getaffinity(pid)  # --numa-binding
        self._on_arrival(StandIn(connection, pid, given, tuple(descriptors[1:]), tuple(cpus)))
