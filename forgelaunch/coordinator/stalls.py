"""How long a job, and each of its ranks, has stood still."""

import time

from forgelaunch.coordinator.attempt import Attempt

_LONGEST_GAP_S = 3.0  # a longer one between two looks was a pause of our own


class Stalls:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._looked_at = time.monotonic()
        self._ticks = _Unchanged()
        self._activity = _Unchanged()
        self._counted_s = 0.0
        self.state: object = None
        """Changes whenever the job's counters move."""
        self.seconds = 0.0

    def look(self) -> None:
        attempt, now = self._attempt, time.monotonic()
        gap, self._looked_at = min(now - self._looked_at, _LONGEST_GAP_S), now
        progress, fates = attempt.progress.values(), attempt.fates.values()
        state = (
            sum(each.ticks for each in progress),
            sum(each.joined for each in progress),
            sum(bool(each.waiting) for each in progress if not each.ticks),
            sum(bool(fate.leaving) + bool(fate.exited) for fate in fates),
        )
        # Ranks that finish their own work after the last collective are not stalled.
        together = any(each.groups for each in progress) and not any(fate.exited for fate in fates)
        exiting = any(fate.leaving and not fate.exited for fate in fates)
        stalled = state == self.state and (self.someone_waits() or (state[0] and (together or exiting)))
        self.state, self._counted_s = state, self._counted_s + gap if stalled else 0
        for rank, each in attempt.progress.items():
            self._ticks.update(rank, each.ticks, gap)
            # What a rank runs once its script has ended does not advance the job.
            self._activity.update(rank, -1 if attempt.fates[rank].leaving else each.activity, gap)
        self.seconds = min(self._counted_s, self._idle_s())

    def of_rank(self, rank: int) -> float:
        return self._ticks.seconds[rank]

    def someone_waits(self) -> bool:
        fates, progress = self._attempt.fates, self._attempt.progress
        return any(each.waiting and rank in fates and not fates[rank].exited for rank, each in progress.items())

    def still_ranks(self, seconds: float) -> dict[int, int]:
        """The ranks whose ticks have not changed for `seconds`, if they make up a whole group in which one waits."""
        progress = self._attempt.progress
        still = {rank: progress[rank].ticks for rank, since in self._ticks.seconds.items() if since >= seconds}
        idle = (rank for rank in still if self._activity.seconds[rank] >= seconds)
        waiting = {group for rank in idle if progress[rank].waiting for group in progress[rank].groups}
        working = (group for rank, each in progress.items() if rank not in still for group in each.groups)
        return still if waiting and len(still) < len(progress) and waiting.difference(working) else {}

    def _idle_s(self) -> float:
        """For how long the job can have made no progress of a kind that torch does not count.

        While nobody waits in a collective, any rank that runs Python code may be making it. Once somebody does,
        the rank that it waits for may be running too, so all of them have to.
        """
        fates = self._attempt.fates
        idle = [seconds for rank, seconds in self._activity.seconds.items() if not fates[rank].exited]
        return (max if self.someone_waits() else min)(idle, default=0.0)


class _Unchanged:
    """For how many seconds a counter of each rank has had its value."""

    def __init__(self) -> None:
        self._values: dict[int, int] = {}
        self.seconds: dict[int, float] = {}

    def update(self, rank: int, value: int, gap: float) -> None:
        self.seconds[rank] = self.seconds[rank] + gap if self._values.get(rank) == value else 0
        self._values[rank] = value
