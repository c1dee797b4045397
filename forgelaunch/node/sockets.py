"""Abstract sockets for a node's own processes.

They need no temp folder, which may be emptied in mid-run. Since they have no permissions either, each sender's user is
checked.
"""

import os
import secrets
import socket

from forgelaunch.linux import CREDENTIALS


def bound(kind: socket.SocketKind) -> tuple[socket.socket, str]:
    """A new socket, and its name without the leading null byte."""
    name = f"forgelaunch-{secrets.token_hex(16)}"
    new = socket.socket(socket.AF_UNIX, kind)
    if kind == socket.SOCK_DGRAM:
        new.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    new.bind("\0" + name)
    new.setblocking(False)
    return new, name


def own_datagram(inbox: socket.socket, most_bytes: int) -> tuple[bytes, int]:
    """With its sender's id. It is empty if it came from another user. Raises BlockingIOError."""
    data, ancillary, _, _ = inbox.recvmsg(most_bytes, socket.CMSG_SPACE(CREDENTIALS.size))
    senders = (CREDENTIALS.unpack(value) for _, kind, value in ancillary if kind == socket.SCM_CREDENTIALS)
    return next(((data, pid) for pid, uid, _ in senders if uid == os.getuid()), (b"", 0))
