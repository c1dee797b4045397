"""How long a job, and each of its ranks, has stood still."""

import time

from forgelaunch.coordinator.attempt import Attempt

_LONGEST_GAP_S = 3.0  # a longer one between two looks was a pause of our own


class Stalls:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._looked_at = time.monotonic()
        self._ranks: dict[int, tuple[int, float]] = {}  # its ticks, and the seconds since they changed
        self.state: object = None
        """Changes whenever the job moves."""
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
        self.state, self.seconds = state, self.seconds + gap if stalled else 0
        for rank, each in attempt.progress.items():
            ticks, seconds = self._ranks.get(rank, (-1, 0))
            self._ranks[rank] = each.ticks, seconds + gap if ticks == each.ticks else 0

    def of_rank(self, rank: int) -> float:
        return self._ranks[rank][1]

    def someone_waits(self) -> bool:
        fates, progress = self._attempt.fates, self._attempt.progress
        return any(each.waiting and rank in fates and not fates[rank].exited for rank, each in progress.items())

    def still_ranks(self, seconds: float) -> dict[int, int]:
        """Those that have not moved for `seconds`, with their ticks, if one waits and they make up a whole group."""
        progress = self._attempt.progress
        still = {rank: ticks for rank, (ticks, since) in self._ranks.items() if since >= seconds}
        waiting = {group for rank in still if progress[rank].waiting for group in progress[rank].groups}
        working = (group for rank, each in progress.items() if rank not in still for group in each.groups)
        return still if waiting and len(still) < len(progress) and waiting.difference(working) else {}
