"""A node on this host."""

from forgelaunch.control.channel import Channel
from forgelaunch.starters import headstart
from forgelaunch.starters.process import Process


async def start() -> tuple[Process, Channel]:
    """It is a process of its own so that it can clean up even after the launcher is killed."""
    process, connection = headstart.take()
    return Process(process), await Channel.over(connection)
