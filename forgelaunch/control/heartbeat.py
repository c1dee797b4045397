"""The heartbeat that every channel carries, in both directions."""

import asyncio
import collections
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
_RESTS_REMEMBERED = 8


def counters_every(ranks: int) -> int:
    """In a large job only every so many beats of a node carry its counters, to spare the coordinator."""
    return math.ceil(ranks / _RANKS_A_BEAT)


class CounterSchedule:
    """Which of a node's beats carry its counters.

    Nodes take turns while their ranks move. Ranks that rest for longer than they lately have are reported out of turn,
    so that a hang is seen as early in a large job as in a small one. The rest within each long step is no news.
    """

    def __init__(self, every: int = 1, turn: int = 0) -> None:
        self._every, self._beat = every, turn
        self._position: object = None
        self._beats_at_rest = 0
        self._recent_rests = collections.deque([0], maxlen=_RESTS_REMEMBERED)

    def is_due(self, position: object) -> bool:
        """Call this at each beat, with a value that changes whenever the ranks move."""
        self._beat += 1
        if position == self._position:
            self._beats_at_rest += 1
        else:
            self._recent_rests.append(self._beats_at_rest)
            self._position, self._beats_at_rest = position, 0
        has_turn = self._beat % self._every == 0
        rest_turns_unusual = self._beats_at_rest == max(self._recent_rests) + 1
        return has_turn or rest_turns_unusual


async def beats() -> AsyncIterator[None]:
    """Silence is counted in beats and not by the clock, so a pause of our own is never held against a peer."""
    while True:
        yield
        await asyncio.sleep(HEARTBEAT_S)
