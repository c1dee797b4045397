"""Telling where the job's first start went."""

import asyncio

from forgelaunch.cluster import start_times
from forgelaunch.cluster.attempt import Attempt
from forgelaunch.runs.events import Measured

_LOOK_S, _LONGEST_LOOK_S = 1.0, 30.0


class StartReport:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._events = attempt, attempt.cluster.events
        self._has_spoken = False

    async def follow(self) -> None:
        """Until every rank has taken a step, which in some scripts none ever does."""
        attempt, waited = self._attempt, 0.0
        while True:
            self.publish()
            if sum(each.first_step_s is not None for each in attempt.progress.values()) == len(attempt.owners):
                return
            pause = min(max(_LOOK_S, waited / 10), _LONGEST_LOOK_S)
            await asyncio.sleep(pause)
            waited += pause

    def publish(self) -> None:
        attempt = self._attempt
        joins = {node.name: node.join_s for node in attempt.nodes}
        performance = attempt.times.performance(joins, attempt.progress, attempt.hosts)
        if performance == self._events.report.performance:
            return
        self._events.emit(Measured(performance))
        if not self._has_spoken and (text := start_times.slow_start_text(performance)):
            self._has_spoken = True
            self._events.note(text)
