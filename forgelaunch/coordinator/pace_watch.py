"""Following how fast an attempt goes, and warning if it could go faster. Nothing here ever ends or evicts anything."""

import asyncio
import collections
import time
from collections.abc import Iterable

from forgelaunch.cluster.attempt import Attempt
from forgelaunch.control import orders, updates
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.pace import data_wait, resuming, slowdown, straggler
from forgelaunch.pace.evidence import PART_S, PARTS, RankPace, RankProfile

_LOOK_S, _RANKS_A_SECOND = 2.0, 1000
_ANSWER_S, _PROFILE_ANSWER_S = 2.0, 10.0
_PROFILE_S = (PARTS - straggler.EARLY_PARTS) * PART_S - 2 * _LOOK_S
_PROFILE_IS_FRESH_S = 40.0
_REST_S = 60.0  # after a suspicion that came to nothing. It doubles, as frames are not to be looked at all the time.
_MOST_ALIKE = 5
_MOST_READINGS = 60


class PaceWatch:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._cluster = attempt, attempt.cluster
        self._history = slowdown.History()
        self._warned: set[tuple[FaultKind, tuple[int, ...]]] = set()
        self._slowdowns = 0
        self.paces: dict[int, RankPace] = {}
        """A node that does not answer keeps its last."""
        self.measured_at = time.monotonic()
        self.step_times: collections.deque[float] = collections.deque(maxlen=_MOST_READINGS)

    async def measure(self) -> None:
        attempt, connections = self._attempt, self._cluster.connections
        heard = [node for node in attempt.nodes if node not in connections.silent]
        answers = await connections.ask(dict.fromkeys(heard, orders.MeasurePace()), _ANSWER_S, wait_for_silent=False)
        for node, answer in answers.items():
            if isinstance(answer, updates.Paces):
                self.paces |= {pace.rank: pace for pace in answer.ranks if attempt.owners.get(pace.rank) is node}
                self.measured_at = time.monotonic()
        self._warn_once(resuming.warning(self.paces.values(), attempt.hosts))

    async def follow(self) -> None:
        """Runs until it is cancelled."""
        investigating = self._cluster.tasks.start(self._investigate_stragglers())
        try:
            while True:
                await self._pause()
                await self.measure()
                self._warn_once(data_wait.warning(self.paces.values(), self._attempt.hosts))
                await self._compare_with_earlier()
        finally:
            investigating.cancel()

    async def _pause(self) -> None:
        await asyncio.sleep(max(_LOOK_S, len(self._attempt.owners) / _RANKS_A_SECOND))

    async def _investigate_stragglers(self) -> None:
        rest_s = _REST_S
        while True:
            await self._pause()
            found = straggler.suspect(self.paces.values(), straggler.EARLY_PARTS)
            if found is None or not self._is_news(found):
                continue
            profiles = await self._profile([found.suspects[0].rank, *(each.rank for each in found.peers)], _PROFILE_S)
            if not await self._confirm(profiles, found.suspects[0].rank):
                await asyncio.sleep(rest_s)
                rest_s = min(2 * rest_s, 3600)

    def _is_news(self, found: straggler.Suspicion) -> bool:
        rank = found.suspects[0].rank
        return not any(kind == FaultKind.STRAGGLER and rank in ranks for kind, ranks in self._warned)

    async def _confirm(self, profiles: dict[int, RankProfile], rank: int) -> bool:
        """Whether the suspicion lasts for long enough."""
        until = time.monotonic() + max(_PROFILE_IS_FRESH_S, 2 * PARTS * self.paces[rank].recent_step_s)
        while time.monotonic() < until:
            warning = straggler.warning(self.paces.values(), profiles, self._attempt.hosts)
            if warning and rank in warning.ranks:
                self._warn_once(warning)
                return True
            await asyncio.sleep(_LOOK_S / 4 * max(1, len(self.paces) / _RANKS_A_SECOND))
        return False

    async def _compare_with_earlier(self) -> None:
        if (now := slowdown.reading(self.paces.values(), time.time())) is None:
            return
        self.step_times.append(now.step_s)
        if self._slowdowns < _MOST_ALIKE and (found := self._history.take(now)):
            self._slowdowns += 1
            profiles, paces = await self._profile(self._attempt.owners, 0), self.paces.values()
            suspicion = straggler.suspect(paces, straggler.EARLY_PARTS)
            explains = suspicion and 2 * suspicion.slower >= found.now.step_s / found.before.step_s - 1
            warning = slowdown.warning(
                found, paces, profiles.values(), suspicion if explains else None, self._attempt.hosts
            )
            self._cluster.events.warn(warning)

    async def _profile(self, ranks: Iterable[int], seconds: float) -> dict[int, RankProfile]:
        requests = {self._attempt.owners[rank]: orders.TakeProfile(seconds) for rank in ranks}
        answers = await self._cluster.connections.ask(requests, seconds + _PROFILE_ANSWER_S, wait_for_silent=False)
        profiles = (answer for answer in answers.values() if isinstance(answer, updates.Profiles))
        return {each.rank: each for answer in profiles for each in answer.ranks if each.rank in self._attempt.owners}

    def _warn_once(self, warning: Fault | None) -> None:
        if warning is None:
            return
        earlier = [ranks for kind, ranks in self._warned if kind == warning.kind]
        is_covered = any(not ranks or set(ranks) & set(warning.ranks) for ranks in earlier)
        self._warned.add((warning.kind, warning.ranks))
        if not is_covered and len(earlier) < _MOST_ALIKE:
            self._cluster.events.warn(warning)
