"""The report's `performance`: where the first start went, and how the attempts have used the time since."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from forgelaunch.cluster import start_times
from forgelaunch.cluster.attempt import Attempt
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.coordinator.pace_watch import PaceWatch
from forgelaunch.coordinator.stalls import Stalls
from forgelaunch.pace import goodput
from forgelaunch.pace.evidence import RankPace
from forgelaunch.runs.events import Measured, Progressed
from forgelaunch.runs.report import Performance, RankPerformance

_LOOK_S, _LONGEST_LOOK_S = 1.0, 60.0
_PULSE_S = 2.0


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
        self._is_measuring = False
        self._stalls: Stalls | None = None
        self._earlier_debugging_s = 0.0

    @contextlib.asynccontextmanager
    async def following(self, attempt: Attempt, stalls: Stalls) -> AsyncIterator[None]:
        """For as long as the attempt's script runs."""
        self._earlier, self._hosts = self._stretches(), attempt.hosts
        self._earlier_debugging_s, self._stalls = self._debugging_s(), stalls
        self._first = None if self._watch else attempt
        self._watch, self._is_measuring = PaceWatch(attempt), not self._cluster.settings.no_performance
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
        if not (self._watch and stretches):
            return self._start
        last = self.last_stretch()
        paces = sorted(self._watch.paces.values(), key=lambda pace: pace.rank) if with_ranks else []
        losses = goodput.losses(stretches, now, self._debugging_s())
        return replace(
            self._start,
            steps=last.steps if last else 0,
            step_seconds=(last.step_s or None) if last else None,
            goodput=round(goodput.goodput(stretches, now), 3),
            lost_seconds={cause: round(max(0, s), 2) for cause, s in losses.items()},
            recent_step_seconds=tuple(self._watch.step_times) if with_ranks else (),
            ranks=tuple(map(self._of_rank, paces)),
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

    def _of_rank(self, pace: RankPace) -> RankPerformance:
        """A live run's shares are those of the last minute."""
        shares, host = pace.recent if self._is_measuring else pace.overall, self._hosts[pace.rank]
        return RankPerformance(
            pace.rank, host, pace.steps, pace.step_s or None, round(shares.compute, 3), shares.waiting, shares.input
        )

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
        if not self._has_told_of_start and (text := start_times.slow_start_text(performance, hosts)):
            self._has_told_of_start = True
            self._events.note(text)
