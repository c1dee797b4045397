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
_RANKS_A_BEAT = 1024


def counters_every(ranks: int) -> int:
    """In a large job only every so many beats of a node carry its counters, to spare the coordinator."""
    return math.ceil(ranks / _RANKS_A_BEAT)


class CounterSchedule:
    """Which of a node's beats carry its counters.

    Nodes take turns while their ranks move. Ranks that come to rest are reported out of turn, so that a hang is seen as
    early in a large job as in a small one.
    """

    def __init__(self, every: int = 1, turn: int = 0) -> None:
        self._every, self._beat = every, turn
        self._position: object = None
        self._is_reported = False

    def is_due(self, position: object) -> bool:
        """Call this at each beat, with a value that changes whenever the ranks move."""
        self._beat += 1
        has_moved, self._position = position != self._position, position
        if has_moved:
            self._is_reported = False
        has_turn = self._beat % self._every == 0
        has_come_to_rest = not has_moved and not self._is_reported
        self._is_reported |= has_turn or has_come_to_rest
        return has_turn or has_come_to_rest


async def beats() -> AsyncIterator[None]:
    """Silence is counted in beats and not by the clock, so a pause of our own is never held against a peer."""
    while True:
        yield
        await asyncio.sleep(HEARTBEAT_S)
