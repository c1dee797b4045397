"""Abstract sockets for a node's own processes.

They need no temp folder, which may be emptied in mid-run. Since they have no permissions either, each sender's user is
checked.
"""

import asyncio
import contextlib
import os
import re
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence

from forgelaunch import linux
from forgelaunch.linux import CREDENTIALS
from forgelaunch.protocol import local
from forgelaunch.protocol.local import LocalMessage

_CALL_S = 0.5


class Connection:
    """To the template, to torchrun or to a worker. `on_message` gets None once the other side has gone."""

    def __init__(self, connection: socket.socket, on_message: Callable[[LocalMessage | None, list[int]], None]) -> None:
        self.socket, self._on_message = connection, on_message
        self.is_open = True
        asyncio.get_running_loop().add_reader(connection, self._read)

    def send(self, message: LocalMessage, descriptors: Sequence[int] = ()) -> bool:
        return self.is_open and local.send(self.socket, message, descriptors)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            asyncio.get_running_loop().remove_reader(self.socket)
            self.socket.close()

    def _read(self) -> None:
        message, descriptors = local.receive(self.socket)
        if message is None:
            self.close()
        self._on_message(message, descriptors)


def new_name(prefix: str = "forgelaunch-") -> str:
    return prefix + secrets.token_hex(12)


def bound(kind: socket.SocketKind, prefix: str = "forgelaunch-") -> socket.socket:
    new = socket.socket(socket.AF_UNIX, kind)
    new.bind("\0" + new_name(prefix))
    if kind == socket.SOCK_DGRAM:
        new.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        new.setblocking(False)
    else:
        new.listen(4096)
    return new


def name_of(bound: socket.socket) -> str:
    """Without the leading null byte."""
    return os.fsdecode(bound.getsockname()[1:])


def listening(prefix: str) -> list[str]:
    """The names on this host that begin with `prefix`."""
    return sorted(set(re.findall(rf"@({re.escape(prefix)}[\w-]+)$", linux.read("/proc/net/unix"), re.M)))


def call(name: str) -> socket.socket | None:
    """None unless a process of this user's listens there. Anybody can take an abstract name."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with contextlib.suppress(OSError):
        connection.settimeout(_CALL_S)
        connection.connect("\0" + name)
        connection.settimeout(None)
        if linux.own_peer(connection) is not None:
            return connection
    connection.close()
    return None


@contextlib.contextmanager
def raising(flag: str) -> Iterator[None]:
    """For the workers to see, with `local.is_raised`."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as raised:
        with contextlib.suppress(OSError):  # it is raised already
            raised.bind("\0" + flag)
        yield


def own_datagram(inbox: socket.socket, most_bytes: int) -> tuple[bytes, int]:
    """With its sender's id. It is empty if it came from another user. Raises BlockingIOError."""
    data, ancillary, _, _ = inbox.recvmsg(most_bytes, socket.CMSG_SPACE(CREDENTIALS.size))
    senders = (CREDENTIALS.unpack(value) for _, kind, value in ancillary if kind == socket.SCM_CREDENTIALS)
    return next(((data, pid) for pid, uid, _ in senders if uid == os.getuid()), (b"", 0))
