"""Following what the ranks see of their training, and --fail-on, which turns a warning into the attempt's end."""

import asyncio
import contextlib
import json
import math
import time
import zlib
from collections.abc import AsyncIterator
from dataclasses import replace

from forgelaunch.cluster.attempt import Attempt
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.coordinator.ending import Cause, Incident
from forgelaunch.diagnosis import replicas
from forgelaunch.diagnosis.mistakes import QUIET_S, Divergence, Judge
from forgelaunch.diagnosis.replicas import Copy
from forgelaunch.protocol import orders, updates
from forgelaunch.protocol.fault import Fault
from forgelaunch.protocol.training import Trained
from forgelaunch.runs.events import TrainingSeen

_ANSWER_S = 5.0
_MOST_LISTING_BYTES = 16 << 20


class MistakeWatch:
    def __init__(self, attempt: Attempt, earlier: Trained | None) -> None:
        self._attempt, self._cluster = attempt, attempt.cluster
        self._judge = Judge(attempt.hosts, earlier)
        self._is_ending = False

    @contextlib.asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """For as long as the attempt's script runs. A rank's last observations come before the news of its end."""
        task = self._cluster.tasks.start(self._follow())
        try:
            yield
            self._is_ending = True
            self._cluster.changes.notify()
            await asyncio.wait([task])
        finally:
            task.cancel()

    async def _follow(self) -> None:
        attempt, judge = self._attempt, self._judge
        while not self._is_ending:
            await self._cluster.until(self._has_news, QUIET_S / 5 if judge.is_waiting else math.inf)
            await self._look(time.monotonic())
        await self._look(math.inf, has_finished=attempt.all_finished())

    def _has_news(self) -> bool:
        return bool(self._attempt.observations) or self._is_ending

    async def _look(self, now: float, *, has_finished: bool = False) -> None:
        attempt, events = self._attempt, self._cluster.events
        observations, attempt.observations = attempt.observations, []
        for each in observations:
            self._judge.take(each, time.monotonic())
        for found in self._judge.findings(now, has_finished=has_finished):
            events.warn(found if isinstance(found, Fault) else await self._warning_of(found))
        if self._judge.trained != (events.report.trained or Trained()):
            events.emit(TrainingSeen(self._judge.trained))

    async def _warning_of(self, found: Divergence) -> Fault:
        usual, odd = await asyncio.gather(*(self._parameters(side[0]) for side in found.began.sides()[:2]))
        name = next((name for (name, one), (_, other) in zip(usual, odd, strict=False) if one != other), "")
        return replicas.warning(found.began, found.now, name, self._attempt.hosts)

    async def _parameters(self, copy: Copy) -> list[tuple[str, int]]:
        """Each one's name and checksum. None if the node does not say."""
        node, check = self._attempt.owners[copy.rank], copy.check
        request = {node: orders.ListParameters(copy.rank, check.optimizer, check.steps)}
        answer = (await self._cluster.connections.ask(request, _ANSWER_S, wait_for_silent=False)).get(node)
        if not (isinstance(answer, updates.Parameters) and answer.listing):
            return []
        return list(json.loads(zlib.decompressobj().decompress(answer.listing, _MOST_LISTING_BYTES))[copy.part.key])


class FailOn:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.incident: Incident | None = None
        """Of the first such warning since the last attempt ended."""
        cluster.events.on_warning = self._take
        for warning in cluster.events.report.warnings:
            self._take(warning)

    def applied_to(self, incidents: list[Incident]) -> list[Incident]:
        """At an attempt's end. A warning that comes only then fails it all the same."""
        own, self.incident = self.incident, None
        if own is None or any(each.at == own.at for each in incidents):
            return incidents
        return [own, *(each for each in incidents if each.cause is not Cause.FINISHED)]

    def _take(self, warning: Fault) -> None:
        if warning.kind in self._cluster.settings.fail_on and self.incident is None:
            fault = replace(warning, summary=f"{warning.summary}\n--fail-on {warning.kind} has ended the attempt.")
            self.incident = Incident(time.monotonic(), Cause.FAILED, 1, (fault,))
            self._cluster.changes.notify()
