"""Finding the templates that earlier launches have kept on this host."""

import contextlib
import os
import re
import socket

from forgelaunch import linux
from forgelaunch.control.orders import NodeConfig
from forgelaunch.warm.lessons import digest_of
from forgelaunch.worker.protocol import Keep

_CONNECT_S = 0.5


def terms(config: NodeConfig, variables: dict[str, str], number: int) -> Keep:
    """There is one template for each interpreter, folder and script. It finds out itself whether it still fits."""
    assert config.entry
    identity = (config.python, config.folder, config.entry.kind, config.entry.target, config.start, *config.preload)
    address = _prefix() + digest_of(identity)
    return Keep(address, f"kept-{number}", config.keep_warm, variables)


def addresses() -> list[str]:
    """This user's."""
    return sorted(set(re.findall(rf"@({_prefix()}\w+)$", linux.read("/proc/net/unix"), re.M)))


def connect(address: str) -> socket.socket | None:
    """None unless a process of this user's listens there. Anybody can take an abstract name."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with contextlib.suppress(OSError):
        connection.settimeout(_CONNECT_S)
        connection.connect("\0" + address)
        connection.settimeout(None)
        keeper = linux.own_peer(connection)
        if keeper and not linux.is_stopped(keeper):
            return connection
    connection.close()
    return None


def _prefix() -> str:
    return f"forgelaunch-warm-{os.getuid()}-"
