"""A node on this host."""

import socket
import sys

from forgelaunch.control.channel import Channel
from forgelaunch.starters.process import NODE_MODULE, Process, node_folder


async def start() -> tuple[Process, Channel]:
    """It is a process of its own so that it can clean up even after the launcher is killed."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", NODE_MODULE, str(theirs.fileno())]
        process = await Process.start(command, stdin=None, keep=[theirs.fileno()], folder=node_folder())
    return process, await Channel.over(ours)
