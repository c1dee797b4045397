"""Finding the templates that earlier launches have kept on this host."""

import contextlib
import hashlib
import os

from forgelaunch import linux
from forgelaunch.control.orders import NodeConfig
from forgelaunch.node import sockets
from forgelaunch.worker import protocol
from forgelaunch.worker.protocol import Describe, Description

_ANSWER_S = 10.0


def prefix(config: NodeConfig | None = None) -> str:
    """Of this user's templates, or of those for one interpreter, folder and script."""
    own = f"forgelaunch-warm-{os.getuid()}-"
    if config is None or config.entry is None:
        return own
    identity = (config.python, config.folder, config.entry.kind, config.entry.target, config.start, *config.preload)
    return f"{own}{hashlib.sha256(ascii(identity).encode()).hexdigest()[:24]}-"


def describe_all(*, stop: bool) -> list[Description]:
    """With `stop`, each ends once no launch uses it. This blocks."""
    found = []
    for connection in filter(None, map(sockets.call, sockets.listening(prefix()))):
        with connection, contextlib.suppress(ValueError):  # another version of forgelaunch
            connection.settimeout(_ANSWER_S)
            if not linux.is_stopped(linux.own_peer(connection) or 0) and protocol.send(connection, Describe(stop)):
                found.append(protocol.receive(connection)[0])
    return [each for each in found if isinstance(each, Description)]
