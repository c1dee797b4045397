"""Following how fast the job goes: the report's `performance`, and warnings if it could go faster."""

import asyncio
import collections
import contextlib
import statistics
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import replace

from forgelaunch.cluster.attempt import Attempt
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.coordinator.course import Course
from forgelaunch.coordinator.stalls import Stalls
from forgelaunch.diagnosis import goodput, slowdown, straggler
from forgelaunch.protocol import orders, updates
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.protocol.pace import PART_S, PARTS, RankPace, RankProfile
from forgelaunch.protocol.report import Performance, RankPerformance
from forgelaunch.runs.events import Measured, Progressed

_LOOK_S, _LONGEST_LOOK_S = 1.0, 60.0
_PULSE_S = 2.0

_MEASURE_S, _RANKS_A_SECOND = 2.0, 1000
_ANSWER_S, _PROFILE_ANSWER_S = 2.0, 10.0
_PROFILE_S = (PARTS - straggler.EARLY_PARTS) * PART_S - 2 * _MEASURE_S
_PROFILE_IS_FRESH_S = 40.0
_REST_S = 60.0  # after a suspicion that came to nothing. It doubles, as frames are not to be looked at all the time.
_MOST_ALIKE = 5
_MOST_READINGS = 60


class PerformanceReport:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._events = cluster, cluster.events
        self._launched_at = time.monotonic()
        self._start = Performance()
        self._first: Attempt | None = None
        self._has_told_of_start = False
        self._earlier: list[goodput.Stretch] = []
        self._watch: PaceWatch | None = None
        self._hosts: dict[int, str] = {}
        self._course = Course()
        self._is_measuring = False
        self._stalls: Stalls | None = None
        self._earlier_debugging_s = 0.0

    @contextlib.asynccontextmanager
    async def following(self, attempt: Attempt, stalls: Stalls) -> AsyncIterator[None]:
        """For as long as the attempt's script runs."""
        self._earlier, self._hosts = self._stretches(), attempt.hosts
        self._earlier_debugging_s, self._stalls = self._debugging_s(), stalls
        self._first = None if self._watch else attempt
        self._watch, self._is_measuring = PaceWatch(attempt, self._course), not self._cluster.settings.no_performance
        self._publish(with_ranks=False)  # at once, so that a slow start is told in the start's one line
        tasks = [self._cluster.tasks.start(each) for each in (self._publish_now_and_then(), self._pulse(stalls))]
        if self._is_measuring:
            tasks.append(self._cluster.tasks.start(self._watch.follow()))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
        await self._measure()
        self._is_measuring = False
        self._publish(with_ranks=True)
        self._tell_progress(stalls)

    async def live(self) -> Performance | None:
        await self._measure()
        return self.current(with_ranks=True) if self._watch else None

    def current(self, *, with_ranks: bool) -> Performance:
        if attempt := self._first:
            joins = {node.name: node.join_s for node in attempt.nodes}
            self._start = attempt.times.performance(joins, attempt.progress, attempt.hosts)
        stretches, now = self._stretches(), time.monotonic() - self._launched_at
        ranks = tuple(self._of_ranks(self._watch)) if self._watch and with_ranks else ()
        known = replace(self._start, ranks=ranks, course=tuple(self._course.moments) if with_ranks else ())
        if not (self._watch and stretches):
            return known
        last = self.last_stretch()
        losses = goodput.losses(stretches, now, self._debugging_s())
        return replace(
            known,
            steps=last.steps if last else 0,
            step_seconds=(last.step_s or None) if last else None,
            goodput=round(goodput.goodput(stretches, now), 3),
            lost_seconds={cause: round(max(0, s), 2) for cause, s in losses.items()},
            recent_step_seconds=tuple(self._watch.step_times) if with_ranks else (),
        )

    def last_stretch(self) -> goodput.Stretch | None:
        """The steps of the attempt that runs, or ran last."""
        watch = self._watch
        return goodput.stretch(watch.paces.values(), watch.measured_at - self._launched_at) if watch else None

    async def _measure(self) -> None:
        if self._watch and self._is_measuring:
            await self._watch.measure()

    def _debugging_s(self) -> float:
        return self._earlier_debugging_s + (self._stalls.debugging_s if self._stalls else 0)

    def _stretches(self) -> list[goodput.Stretch]:
        last = self.last_stretch()
        return [*self._earlier, last] if last else self._earlier

    def _of_ranks(self, watch: "PaceWatch") -> Iterator[RankPerformance]:
        """A live run's shares are those of the last minute. They are 0 until two steps have been timed."""
        for rank, host in sorted(self._hosts.items()):
            pace, peak = watch.paces.get(rank) or RankPace(rank=rank, steps=0), watch.peaks.get(str(rank))
            shares = pace.recent if self._is_measuring else pace.overall
            compute = round(shares.compute, 3) if pace.step_s else 0.0
            if pace.steps or peak:
                step_s = pace.step_s or None
                yield RankPerformance(rank, host, pace.steps, step_s, compute, shares.waiting, shares.input, peak)

    async def _publish_now_and_then(self) -> None:
        """Often at first, while the phases of the start end."""
        waited = 0.0
        while True:
            self._publish(with_ranks=False)
            has_stepped = "first_step" in self._start.phases
            pause = _LONGEST_LOOK_S if has_stepped else min(max(_LOOK_S, waited / 10), _LONGEST_LOOK_S)
            await asyncio.sleep(pause)
            waited += pause

    async def _pulse(self, stalls: Stalls) -> None:
        while self._cluster.settings.metrics_file:
            await asyncio.sleep(_PULSE_S)
            self._tell_progress(stalls)

    def _tell_progress(self, stalls: Stalls) -> None:
        stretches, now = self._stretches(), time.monotonic()
        moments = [stalls.progressed_at, self._launched_at + stretches[-1].ended if stretches else None]
        moved_at = max(filter(None, moments), default=None)
        step_times = [each.step_s for each in stretches if each.step_s]
        step_times += self._watch.step_times if self._watch and self._is_measuring else ()
        progressed = Progressed(
            steps=sum(each.steps for each in stretches),
            step_seconds=step_times[-1] if step_times else None,
            goodput=goodput.goodput(stretches, now - self._launched_at) if stretches else None,
            at=moved_at and round(time.time() - (now - moved_at), 1),
        )
        self._events.emit(progressed)

    def _publish(self, *, with_ranks: bool) -> None:
        performance = self.current(with_ranks=with_ranks)
        if performance != self._events.report.performance:
            self._events.emit(Measured(performance))
        hosts = len(self._cluster.roster.active)
        if not self._has_told_of_start and (text := goodput.slow_start_text(performance, hosts)):
            self._has_told_of_start = True
            self._events.note(text)


class PaceWatch:
    def __init__(self, attempt: Attempt, course: Course) -> None:
        self._attempt, self._cluster, self._course = attempt, attempt.cluster, course
        self._history = slowdown.PaceHistory()
        self._warned: set[tuple[FaultKind, tuple[int, ...]]] = set()
        self._slowdowns = 0
        self.paces: dict[int, RankPace] = {}
        """A node that does not answer keeps its last."""
        self.peaks: dict[str, int] = {}
        self.measured_at = time.monotonic()
        self.step_times: collections.deque[float] = collections.deque(maxlen=_MOST_READINGS)

    async def measure(self) -> None:
        attempt, connections = self._attempt, self._cluster.connections
        heard = [node for node in attempt.nodes if node not in connections.silent]
        answers = await connections.ask(dict.fromkeys(heard, orders.MeasurePace()), _ANSWER_S, wait_for_silent=False)
        memory: dict[str, int] = {}
        for node, answer in answers.items():
            if isinstance(answer, updates.Paces):
                memory |= answer.memory_bytes
                self.paces |= {pace.rank: pace for pace in answer.ranks if attempt.owners.get(pace.rank) is node}
                self.peaks |= answer.peak_memory_bytes
                self.measured_at = time.monotonic()
        step_times = [pace.recent_step_s for pace in self.paces.values() if pace.recent_step_s]
        self._course.add(time.time(), statistics.median(step_times) if step_times else None, memory)

    async def follow(self) -> None:
        """Runs until it is cancelled."""
        investigating = self._cluster.tasks.start(self._investigate_stragglers())
        try:
            while True:
                await self._pause()
                await self.measure()
                self._warn_once(slowdown.data_wait_warning(self.paces.values(), self._attempt.hosts))
                await self._compare_with_earlier()
        finally:
            investigating.cancel()

    async def _pause(self) -> None:
        await asyncio.sleep(max(_MEASURE_S, len(self._attempt.owners) / _RANKS_A_SECOND))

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
            await asyncio.sleep(_MEASURE_S / 4 * max(1, len(self.paces) / _RANKS_A_SECOND))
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
            warning = slowdown.slowdown_warning(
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
