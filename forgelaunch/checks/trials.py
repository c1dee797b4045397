"""The health check's deadlines, and trials: repeats of it among chosen ranks."""

import asyncio
import enum
import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar, cast

from forgelaunch.cluster.attempt import Attempt
from forgelaunch.cluster.roster import Node
from forgelaunch.diagnosis import all_reduce
from forgelaunch.protocol import orders
from forgelaunch.protocol.evidence import HealthCheckStage, HealthCheckStep
from forgelaunch.protocol.fault import Fault, Faulted
from forgelaunch.protocol.local import HealthCheck
from forgelaunch.settings.schema import Settings

RankSteps = dict[int, HealthCheckStep]
_SETTLE_S = 0.5
# A first all-reduce gets this many times --health-timeout. NCCL connects its peers in it.
_FIRST_CALL_FACTOR = {"nccl": 6, "gloo": 2}
# Where a link has failed its check, a stage gets this many times --health-timeout. NCCL's set-up is far slower.
_SUSPICIOUS_FACTOR = {"nccl": 3, "gloo": 0.4}
_RANKS_A_SECOND = 50
_MARGIN = 3  # how many times longer than another trial a stage may take

T = TypeVar("T")


class Patience(enum.Enum):
    FULL = enum.auto()
    """The deadlines that the settings give."""
    MEASURED = enum.auto()
    """Shorter, once a like check has shown how long a stage takes. Each round of isolation may run to its deadline."""
    SHORT = enum.auto()
    """Short even without a measurement, for trials whose failure blames nobody."""
    SUSPICIOUS = enum.auto()
    """Short, since a link has already failed its check."""


def passed(steps: RankSteps) -> bool:
    return all(step.stage == "passed" for step in steps.values())


class Deadlines:
    """How long a health check may take to reach each stage from the one before."""

    def __init__(self, settings: Settings, backend: str, ranks: int) -> None:
        init, health = settings.init_timeout, settings.health_timeout
        first_call = max(health, min(init, _FIRST_CALL_FACTOR[backend] * health))
        self.full: dict[HealthCheckStage, float] = {
            "device-ready": settings.device_timeout or init,
            "formed": init,
            "connected": first_call,
            "verified": health,
            "passed": first_call + health,  # measuring makes a first call at each size
        }
        self._least = 2 * health + 5
        short_s = min(init, _SUSPICIOUS_FACTOR[backend] * health + ranks / _RANKS_A_SECOND)
        # Only the stages that need the network are cut short. A rank that has yet to arrive may be importing torch.
        self._suspicious: dict[HealthCheckStage, float] = {
            "arrived": 2 * short_s,
            "formed": short_s,
            "connected": short_s,
        }
        self._slowest: dict[tuple[HealthCheckStage, int], float] = {}

    def record(self, stage: HealthCheckStage, span: int, seconds: float) -> None:
        """Only health checks of the same `span` are alike: 0 is one rank, 1 is one host, and 2 is several hosts."""
        self._slowest[stage, span] = max(seconds, self._slowest.get((stage, span), 0))

    def allowed(self, stage: HealthCheckStage, span: int, patience: Patience) -> float:
        measured = self._slowest.get((stage, span))
        if patience is Patience.SUSPICIOUS:
            return self._suspicious.get(stage) or self.full[stage]
        if patience is Patience.FULL or (patience is Patience.MEASURED and measured is None):
            return self.full[stage]
        return min(self.full[stage], max(self._least, _MARGIN * (measured or 0)))


class HealthChecks:
    """An attempt's first health check, and any that follow it."""

    def __init__(
        self, attempt: Attempt, settings: Settings, *, skipped: bool, measure: bool, has_imports: bool
    ) -> None:
        self.attempt, self.measure, self._has_imports = attempt, measure, has_imports
        self.backend = "nccl" if all(node.ready.backend == "nccl" for node in attempt.nodes) else "gloo"
        self._deadlines = Deadlines(settings, self.backend, len(attempt.owners))
        self._check_arithmetic = "arithmetic" not in settings.skip_check
        self._numbers = itertools.count()
        self._waited: dict[str, float] = {}
        self.first = None if skipped else self._new(measure=measure)
        self.passed: RankSteps | None = None
        """The health check that all ranks have passed together."""
        self.findings: list[Fault] = []
        """The best account so far of a health check that failed."""

    async def result(self, which: HealthCheck, patience: Patience = Patience.FULL) -> RankSteps:
        """How far each rank got by the deadlines. Raises Faulted if the attempt has broken."""
        attempt, steps = self.attempt, self.attempt.steps[which.name]
        at_the_store: list[HealthCheckStage] = ["arrived"] if patience is Patience.SUSPICIOUS else []
        for stage in (*at_the_store, *self._deadlines.full):
            if not await self._all_reach(which, stage, patience):
                for each in (await attempt.inspect(thorough=False)).snapshots:
                    if each.state == "stopped" and each.rank in steps:
                        steps[each.rank] = replace(steps[each.rank], problem="stopped")
                break
            if self._has_problem(steps):
                await attempt.cluster.until(lambda: all(map(_has_ended, steps.values())), _SETTLE_S)
                break
        self._raise_if_broken()
        return self.so_far(which)

    def so_far(self, which: HealthCheck) -> RankSteps:
        """Each rank's step, with what it has printed."""
        steps, logs = dict(self.attempt.steps[which.name]), self.attempt.check_logs[which.name]
        for rank in logs.keys() & steps.keys():
            steps[rank] = replace(steps[rank], detail=f"{logs[rank]}\n{steps[rank].detail}".strip())
        return steps

    def blame(self, steps: RankSteps) -> list[Fault]:
        seconds = self._waited.get(next(iter(steps.values())).check, 0)
        return all_reduce.blame(steps, self.attempt.hosts, self.backend, self.attempt.nccl_version, seconds)

    async def repeat(self) -> RankSteps:
        """The whole job's health check once more, unchanged."""
        await self._clear()
        again = self._new(measure=self.measure)
        self._start(again, sorted(self.attempt.owners), {})
        return await self.result(again)

    async def trials(
        self,
        groups: Sequence[Sequence[int]],
        patience: Patience = Patience.MEASURED,
        variables: Mapping[str, str] | None = None,
        *,
        measure: bool = False,
    ) -> list[RankSteps]:
        """One round: a health check in each group of ranks, all at once. The groups must not overlap."""
        await self._clear()
        started = [self._new(measure=measure) for _ in groups]
        for trial, ranks in zip(started, groups, strict=True):
            self._start(trial, ranks, dict(variables or {}))
        results = await asyncio.gather(*(self.result(each, patience) for each in started), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return cast(list[RankSteps], results)

    def ranks_by_host(self) -> dict[str, list[int]]:
        ranks: dict[str, list[int]] = {}
        for rank, host in sorted(self.attempt.hosts.items()):
            ranks.setdefault(host, []).append(rank)
        return ranks

    def _new(self, *, measure: bool) -> HealthCheck:
        # Its own time-outs are longer than ours, so that a rank that only waits never looks like one that failed.
        seconds = sum(self._deadlines.full.values()) + 30
        name = f"{self.attempt.number}-{next(self._numbers)}"
        return HealthCheck(name, self.backend, seconds, measure, check_arithmetic=measure and self._check_arithmetic)

    async def _clear(self) -> None:
        await self.attempt.end_health_checks()
        if self._has_imports:
            await self.attempt.await_imports()
        self._raise_if_broken()

    def _raise_if_broken(self) -> None:
        if self.attempt.is_broken():
            raise Faulted(*self.attempt.errors)

    def _start(self, which: HealthCheck, ranks: Sequence[int], variables: dict[str, str]) -> None:
        self.attempt.expect(which, ranks)
        positions: dict[Node, dict[str, int]] = {}
        for position, rank in enumerate(ranks):
            positions.setdefault(self.attempt.owners[rank], {})[str(rank)] = position
        for node, own in positions.items():
            self.attempt.send([node], orders.Trial(which, len(ranks), own, variables))

    async def _all_reach(self, which: HealthCheck, stage: HealthCheckStage, patience: Patience) -> bool:
        """False if the deadline passes first, and no rank has reported a problem."""
        steps = self.attempt.steps[which.name]
        nodes = {self.attempt.owners[rank] for rank in steps}
        span = 0 if len(steps) == 1 else min(2, len(nodes))

        def settled() -> bool:
            return all(all_reduce.reached(step, stage) for step in steps.values()) or self._has_problem(steps)

        began, waited = time.monotonic(), 0.0
        # In steps of a second, since another trial of this round may shorten the deadline.
        while (left := self._deadlines.allowed(stage, span, patience) - waited) > 0:
            if await self.attempt.cluster.until(settled, min(1, left), nodes):
                if not self._has_problem(steps):
                    self._deadlines.record(stage, span, time.monotonic() - began)
                return True
            waited += min(1, left)
            self._waited[which.name] = waited
        return False

    def _has_problem(self, steps: RankSteps) -> bool:
        return self.attempt.is_broken() or any(step.problem for step in steps.values())


def _has_ended(step: HealthCheckStep) -> bool:
    return bool(step.problem) or step.stage == "passed"


def rounds(items: Sequence[T]) -> list[list[tuple[T, T]]]:
    """The first few rounds of a tournament: in each, no item is in two pairs. Up to 8 items, all pairs meet."""
    size = len(items) + len(items) % 2
    result = []
    for turn in range(min(size - 1, 7)):
        circle = [0, *(1 + (seat + turn) % (size - 1) for seat in range(size - 1))]
        seats = (sorted((circle[i], circle[-1 - i])) for i in range(size // 2))
        result.append([(items[a], items[b]) for a, b in seats if b < len(items)])
    return result
