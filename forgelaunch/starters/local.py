"""A node on this host."""

from forgelaunch.control.channel import Channel
from forgelaunch.settings.schema import Settings
from forgelaunch.starters import headstart, wrapping
from forgelaunch.starters.process import Process


async def start(settings: Settings) -> tuple[Process, Channel]:
    """It is a process of its own so that it can clean up even after the launcher is killed. Raises OSError."""
    if settings.node_prefix:  # which may pass on no descriptor but the standard ones
        return await Process.start_with_channel(wrapping.node_command(settings))
    process, connection = headstart.take()
    return Process(process), await Channel.over(connection)
