"""The gate's deadlines, and further gates among chosen ranks: trials."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from forgelaunch.control import messages as m
from forgelaunch.coordinator.attempt import Attempt
from forgelaunch.coordinator.cluster import Member
from forgelaunch.diagnosis import gate
from forgelaunch.diagnosis.evidence import GateStage, GateStep
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.errors import Faulted
from forgelaunch.settings.schema import Settings
from forgelaunch.worker.protocol import Gate

Steps = dict[int, GateStep]
_SETTLE_S = 0.5


def passed(steps: Steps) -> bool:
    return all(step.stage == "passed" for step in steps.values())


class Gates:
    def __init__(self, attempt: Attempt, settings: Settings) -> None:
        self.attempt = attempt
        self._init_s, self._health_s = settings.init_timeout, settings.health_timeout
        self._numbers = itertools.count()
        self._waited: dict[str, float] = {}

    def new(self, *, measure: bool) -> Gate:
        # Its own time-outs are longer than ours, so that a rank that only waits never looks like one that failed.
        return Gate(f"{self.attempt.number}-{next(self._numbers)}", 2 * (self._init_s + self._health_s) + 30, measure)

    async def result(self, which: Gate) -> Steps:
        """How far each rank got by the deadlines."""
        attempt, steps = self.attempt, self.attempt.steps[which.name]

        def any_problem() -> bool:
            return attempt.broken() or any(step.problem for step in steps.values())

        async def all_reach(stage: GateStage, seconds: float) -> bool:
            self._waited[which.name] = seconds
            return await attempt.cluster.until(
                lambda: all(gate.reached(step, stage) for step in steps.values()) or any_problem(), seconds
            )

        stages: list[tuple[GateStage, float]] = [
            ("formed", self._init_s),
            ("verified", self._health_s),
            ("passed", self._health_s),
        ]
        for stage, seconds in stages:
            if not await all_reach(stage, seconds):
                for each in await attempt.inspect(thorough=False):
                    if each.state == "stopped" and each.rank in steps:
                        steps[each.rank] = replace(steps[each.rank], problem="stopped")
                break
            if any_problem():
                await attempt.cluster.until(
                    lambda: all(s.problem or s.stage == "passed" for s in steps.values()), _SETTLE_S
                )
                break
        return dict(steps)

    def blame(self, steps: Steps) -> list[Fault]:
        seconds = self._waited.get(next(iter(steps.values())).gate, 0)
        return gate.blame(steps, self.attempt.hosts, self.attempt.nccl_version, seconds)

    def hurry(self) -> None:
        """For isolation, where each round may run to its deadline. A group that was going to form has formed."""
        self._init_s = min(self._init_s, 2 * self._health_s + 5)

    async def trials(
        self, groups: Sequence[Sequence[int]], variables: Mapping[str, str] | None = None, *, measure: bool = False
    ) -> list[Steps]:
        """One round: a gate in each group of ranks, all at once. The groups must not overlap."""
        await self.attempt.stop()
        self.attempt.stopping = False
        if self.attempt.broken():
            raise Faulted(*self.attempt.troubles)
        started = []
        for ranks in groups:
            started.append(trial := self.new(measure=measure))
            self.attempt.expect(trial, ranks)
            seats: dict[Member, dict[str, int]] = {}
            for place, rank in enumerate(ranks):
                seats.setdefault(self.attempt.owners[rank], {})[str(rank)] = place
            for member, own in seats.items():
                member.send(m.Trial(trial, len(ranks), own, dict(variables or {})))
        results = await asyncio.gather(*map(self.result, started))
        if self.attempt.broken():
            raise Faulted(*self.attempt.troubles)
        return results

    def ranks_by_host(self) -> dict[str, list[int]]:
        ranks: dict[str, list[int]] = {}
        for rank, host in sorted(self.attempt.hosts.items()):
            ranks.setdefault(host, []).append(rank)
        return ranks
