"""The heartbeat that every channel carries, in both directions."""

import asyncio
import math
from collections.abc import AsyncIterator

from forgelaunch.control.envelope import Envelope
from forgelaunch.control.updates import Heartbeat

HEARTBEAT_S = 1.0
SILENT_S = 3.0  # a peer that has said nothing for this long is silent
WARNING_S = 15.0
BARE = Envelope(Heartbeat()).encode()
"""A beat that says only that its sender is alive."""
_RANKS_A_BEAT = 12_000


def counters_every(ranks: int) -> int:
    """In a very large job only every so many beats of a node carry its counters, to spare the coordinator."""
    return math.ceil(ranks / _RANKS_A_BEAT)


async def beats() -> AsyncIterator[None]:
    """Silence is counted in beats and not by the clock, so a pause of our own is never held against a peer."""
    while True:
        yield
        await asyncio.sleep(HEARTBEAT_S)
