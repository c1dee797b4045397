"""The heartbeat that every channel carries, in both directions."""

import asyncio
from collections.abc import AsyncIterator

HEARTBEAT_S = 1.0
SILENT_S = 3.0  # a peer that has said nothing for this long is silent
WARNING_S = 15.0


async def beats() -> AsyncIterator[None]:
    """Silence is counted in beats and not by the clock, so a pause of our own is never held against a peer."""
    while True:
        yield
        await asyncio.sleep(HEARTBEAT_S)
