"""A run's step time and memory over its whole length, in a bounded number of moments. Pure."""

import statistics
from collections.abc import Mapping

from forgelaunch.protocol.report import Moment

_MOST_MOMENTS = 120
_ALL_RANKS, _EXTREMES = 32, 4


class Course:
    def __init__(self) -> None:
        self.moments: list[Moment] = []
        self._gap_s = 0.0

    def add(self, now: float, step_s: float | None, memory: Mapping[str, int]) -> None:
        """The newest is always there. The others are thinned as the run grows."""
        if not memory:
            return
        ranks = sorted(memory, key=memory.__getitem__)
        kept = ranks if len(ranks) <= _ALL_RANKS else ranks[:_EXTREMES] + ranks[-_EXTREMES:]
        median = int(statistics.median(memory.values()))
        if len(self.moments) > 1 and self.moments[-1].time - self.moments[-2].time < self._gap_s:
            self.moments.pop()
        self.moments.append(
            Moment(round(now, 1), step_s, median, {rank: memory[rank] for rank in sorted(kept, key=int)})
        )
        if len(self.moments) > _MOST_MOMENTS:
            self.moments = self.moments[::2]
            self._gap_s = (now - self.moments[0].time) / len(self.moments)
