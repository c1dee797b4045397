"""The gate's deadlines, and further gates among chosen ranks: trials."""

import asyncio
import enum
import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from forgelaunch.control import messages as m
from forgelaunch.coordinator.attempt import Attempt, ready
from forgelaunch.coordinator.cluster import Member
from forgelaunch.diagnosis import gate
from forgelaunch.diagnosis.evidence import GateStage, GateStep
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.errors import Faulted
from forgelaunch.settings.schema import Settings
from forgelaunch.worker.protocol import Gate

Steps = dict[int, GateStep]
_SETTLE_S = 0.5
# A first all-reduce gets this many times --health-timeout. NCCL connects its peers in it.
_FIRST_CALL_FACTOR = {"nccl": 6, "gloo": 2}
_MARGIN = 3  # how many times longer than another trial a stage may take


class Patience(enum.Enum):
    FULL = enum.auto()
    """The deadlines that the settings give."""
    MEASURED = enum.auto()
    """Shorter, once a like gate has shown how long a stage takes. Each round of isolation may run to its deadline."""
    SHORT = enum.auto()
    """Short even without a measurement, for trials whose failure blames nobody."""


def passed(steps: Steps) -> bool:
    return all(step.stage == "passed" for step in steps.values())


class Deadlines:
    """How long a gate may take to reach each stage from the one before."""

    def __init__(self, settings: Settings, backend: str) -> None:
        init, health = settings.init_timeout, settings.health_timeout
        first_call = max(health, min(init, _FIRST_CALL_FACTOR[backend] * health))
        self.full: dict[GateStage, float] = {
            "device-ready": settings.device_timeout or init,
            "formed": init,
            "connected": first_call,
            "verified": health,
            "passed": first_call + health,  # measuring makes a first call at each size
        }
        self._least = 2 * health + 5
        self._slowest: dict[tuple[GateStage, int], float] = {}

    def record(self, stage: GateStage, span: int, seconds: float) -> None:
        """Only gates of the same `span` are alike: 0 is one rank, 1 is one host, and 2 is several hosts."""
        self._slowest[stage, span] = max(seconds, self._slowest.get((stage, span), 0))

    def allowed(self, stage: GateStage, span: int, patience: Patience) -> float:
        measured = self._slowest.get((stage, span))
        if patience is Patience.FULL or (patience is Patience.MEASURED and measured is None):
            return self.full[stage]
        return min(self.full[stage], max(self._least, _MARGIN * (measured or 0)))


class Gates:
    def __init__(self, attempt: Attempt, settings: Settings) -> None:
        self.attempt = attempt
        self._backend = ready(attempt.members[0]).backend
        self._deadlines = Deadlines(settings, self._backend)
        self._check_arithmetic = "arithmetic" not in settings.skip_check
        self._numbers = itertools.count()
        self._waited: dict[str, float] = {}

    def new(self, *, measure: bool) -> Gate:
        # Its own time-outs are longer than ours, so that a rank that only waits never looks like one that failed.
        seconds = sum(self._deadlines.full.values()) + 30
        name = f"{self.attempt.number}-{next(self._numbers)}"
        return Gate(name, seconds, measure, check_arithmetic=measure and self._check_arithmetic)

    async def result(self, which: Gate, patience: Patience = Patience.FULL) -> Steps:
        """How far each rank got by the deadlines."""
        attempt, steps = self.attempt, self.attempt.steps[which.name]
        for stage in self._deadlines.full:
            if not await self._all_reach(which, stage, patience):
                for each in await attempt.inspect(thorough=False):
                    if each.state == "stopped" and each.rank in steps:
                        steps[each.rank] = replace(steps[each.rank], problem="stopped")
                break
            if self._has_problem(steps):
                await attempt.cluster.until(
                    lambda: all(s.problem or s.stage == "passed" for s in steps.values()), _SETTLE_S
                )
                break
        return self.so_far(which)

    def so_far(self, which: Gate) -> Steps:
        """Each rank's step, with what it has printed."""
        steps, logs = dict(self.attempt.steps[which.name]), self.attempt.gate_logs[which.name]
        for rank in logs.keys() & steps.keys():
            steps[rank] = replace(steps[rank], detail=f"{logs[rank]}\n{steps[rank].detail}".strip())
        return steps

    def blame(self, steps: Steps) -> list[Fault]:
        seconds = self._waited.get(next(iter(steps.values())).gate, 0)
        return gate.blame(steps, self.attempt.hosts, self._backend, self.attempt.nccl_version, seconds)

    async def repeat(self, *, measure: bool) -> Steps:
        """The whole job's gate once more, unchanged."""
        await self._clear()
        again = self.new(measure=measure)
        self._start(again, sorted(self.attempt.owners), {}, may_release=True)
        return (await self._results([again], Patience.FULL))[0]

    async def bypass(self) -> None:
        """Start the workers again, with no gate."""
        await self._clear()
        self._start(None, sorted(self.attempt.owners), {}, may_release=True)

    async def trials(
        self,
        groups: Sequence[Sequence[int]],
        patience: Patience = Patience.MEASURED,
        variables: Mapping[str, str] | None = None,
        *,
        measure: bool = False,
    ) -> list[Steps]:
        """One round: a gate in each group of ranks, all at once. The groups must not overlap."""
        await self._clear()
        started = [self.new(measure=measure) for _ in groups]
        for trial, ranks in zip(started, groups, strict=True):
            self._start(trial, ranks, dict(variables or {}), may_release=False)
        return await self._results(started, patience)

    def ranks_by_host(self) -> dict[str, list[int]]:
        ranks: dict[str, list[int]] = {}
        for rank, host in sorted(self.attempt.hosts.items()):
            ranks.setdefault(host, []).append(rank)
        return ranks

    async def _clear(self) -> None:
        await self.attempt.stop()
        self.attempt.stopping = False
        if self.attempt.broken():
            raise Faulted(*self.attempt.troubles)

    def _start(self, which: Gate | None, ranks: Sequence[int], variables: dict[str, str], *, may_release: bool) -> None:
        if which:
            self.attempt.expect(which, ranks)
        seats: dict[Member, dict[str, int]] = {}
        for place, rank in enumerate(ranks):
            seats.setdefault(self.attempt.owners[rank], {})[str(rank)] = place
        for member, own in seats.items():
            member.send(m.Trial(which, len(ranks), own, variables, may_release))

    async def _results(self, started: Sequence[Gate], patience: Patience) -> list[Steps]:
        results = await asyncio.gather(*(self.result(each, patience) for each in started))
        if self.attempt.broken():
            raise Faulted(*self.attempt.troubles)
        return results

    async def _all_reach(self, which: Gate, stage: GateStage, patience: Patience) -> bool:
        """False if the deadline passes first, and no rank has reported a problem."""
        steps = self.attempt.steps[which.name]
        span = 0 if len(steps) == 1 else min(2, len({self.attempt.owners[rank] for rank in steps}))

        def settled() -> bool:
            return all(gate.reached(step, stage) for step in steps.values()) or self._has_problem(steps)

        began, waited = time.monotonic(), 0.0
        # In steps of a second, since another trial of this round may shorten the deadline.
        while (left := self._deadlines.allowed(stage, span, patience) - waited) > 0:
            if await self.attempt.cluster.until(settled, min(1, left)):
                if not self._has_problem(steps):
                    self._deadlines.record(stage, span, time.monotonic() - began)
                return True
            waited += min(1, left)
            self._waited[which.name] = waited
        return False

    def _has_problem(self, steps: Steps) -> bool:
        return self.attempt.broken() or any(step.problem for step in steps.values())
