"""How long a job, and each of its ranks, has stood still, by the word of the nodes that are heard."""

import time
from typing import NamedTuple

from forgelaunch.cluster.attempt import Attempt
from forgelaunch.protocol.evidence import Progress

_LONGEST_GAP_S = 3.0  # a longer one between two looks was a pause of our own
_NOT_COUNTED = -1


class Counters(NamedTuple):
    """Sums over the ranks."""

    ticks: int
    joined: int
    waiting_to_join: int
    endings: int


class Stalls:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._looked_at = time.monotonic()
        self._progress: dict[int, Progress] = {}
        self._ticks = _Unchanged()
        self._activity = _Unchanged()
        self._counted_s = 0.0
        self._last_ticks = 0
        self.state: Counters | None = None
        """Changes whenever the job's counters move."""
        self.seconds = 0.0
        """For how long the job has stood still when it should have moved."""
        self.progressed_at: float | None = None
        """When a collective was last issued or completed. None before the first."""
        self.debugging_s = 0.0
        """For how long, in all, a rank has been at a breakpoint."""
        self.quiet_s = 0.0
        """For how long the counters have not moved. Unlike a stall, that may be quite in order."""

    def look(self) -> None:
        attempt, now = self._attempt, time.monotonic()
        gap, self._looked_at = min(now - self._looked_at, _LONGEST_GAP_S), now
        silent = attempt.cluster.connections.silent
        self._progress = dict(attempt.progress)
        if silent:
            self._progress = {rank: each for rank, each in self._progress.items() if attempt.owners[rank] not in silent}
        if attempt.paused_readers - silent:  # ranks that wait for their reader hold up the others, and are not hung
            self._ticks, self._activity, self.state = _Unchanged(), _Unchanged(), None
        self._ticks.update({rank: each.ticks for rank, each in self._progress.items()}, gap)
        # What a rank runs once its script has ended does not advance the job.
        ended = {rank for rank, result in attempt.results.items() if result.script_ended}
        self._activity.update(
            {rank: _NOT_COUNTED if rank in ended else each.activity for rank, each in self._progress.items()}, gap
        )

        self.debugging_s += gap * any(each.doing == "debugger" for each in self._progress.values())
        state, before = self._summary(), self.state
        self.state = state
        if state.ticks != self._last_ticks:
            self.progressed_at, self._last_ticks = now, state.ticks
        self.quiet_s = self.quiet_s + gap if state == before else 0
        self._counted_s = self._counted_s + gap if state == before and self._should_be_moving() else 0
        self.seconds = min(self._counted_s, self._idle_s()) if self._counted_s else 0

    def of_rank(self, rank: int) -> float:
        return self._ticks.seconds.get(rank, 0)

    def someone_waits(self) -> bool:
        results = self._attempt.results
        return any(each.waiting and not results[rank].exited for rank, each in self._progress.items())

    def has_own_explanation(self) -> bool:
        """Whether ranks wait while another that we hear of is busy elsewhere, as with a checkpoint."""
        results = self._attempt.results
        elsewhere = (not each.waiting and not results[rank].exited for rank, each in self._progress.items())
        return self.someone_waits() and any(elsewhere)

    def is_compiling(self) -> bool:
        """Whether all ranks that wait for no other are."""
        results = self._attempt.results
        someone_builds = False
        for rank, each in self._progress.items():
            if not each.waiting and not results[rank].exited:
                if each.doing != "compiling":
                    return False
                someone_builds |= not each.build_lock
        return someone_builds

    def still_ranks(self, seconds: float) -> dict[int, int]:
        """The ranks whose ticks have not changed for `seconds`, if they make up a whole group in which one waits."""
        progress = self._progress
        still = {rank: progress[rank].ticks for rank, since in self._ticks.seconds.items() if since >= seconds}
        idle = (rank for rank in still if self._activity.seconds[rank] >= seconds)
        waiting = {group for rank in idle if progress[rank].waiting for group in progress[rank].groups}
        working = (group for rank, each in progress.items() if rank not in still for group in each.groups)
        return still if waiting and len(still) < len(progress) and waiting.difference(working) else {}

    def _summary(self) -> Counters:
        progress, results = self._attempt.progress.values(), self._attempt.results.values()
        return Counters(
            sum(each.ticks for each in progress),
            sum(each.joined for each in progress),
            sum(bool(each.waiting) for each in progress if not each.ticks),
            sum(bool(result.script_ended) + bool(result.exited) for result in results),
        )

    def _should_be_moving(self) -> bool:
        """Ranks that finish their own work after the last collective are not stalled."""
        if self.someone_waits():
            return True
        progress, results = self._progress.values(), self._attempt.results
        is_frozen = any(each.is_frozen for each in progress)
        if is_frozen and any(result.exited for result in results.values()):
            return True
        running = [each for rank, each in self._progress.items() if not results[rank].exited]
        if running and all(each.build_lock for each in running):  # none of them is making that build
            return True
        if not any(each.ticks for each in progress):
            return False
        exiting = (rank for rank, each in self._progress.items() if each.exiting or results[rank].script_ended)
        if any(not results[rank].exited for rank in exiting):
            return True
        return any(each.groups for each in progress) and not any(result.exited for result in results.values())

    def _idle_s(self) -> float:
        """For how long the job can have made no progress of a kind that torch does not count.

        While nobody waits in a collective, any rank that runs Python code may be making it. Once somebody does,
        the rank that it waits for may be running too, so all of them have to.
        """
        results = self._attempt.results
        idle = [seconds for rank, seconds in self._activity.seconds.items() if not results[rank].exited]
        return max(idle, default=0.0) if self.someone_waits() else min(idle, default=0.0)


class _Unchanged:
    """For how many seconds a counter of each rank has had its value."""

    def __init__(self) -> None:
        self._values: dict[int, int] = {}
        self.seconds: dict[int, float] = {}

    def update(self, values: dict[int, int], gap: float) -> None:
        before = self._values
        self.seconds = {
            rank: self.seconds[rank] + gap if before.get(rank) == new else 0 for rank, new in values.items()
        }
        self._values = values
