"""A probe: every check on every node, within a bound, and no script."""

import asyncio
import time
from dataclasses import dataclass

from forgelaunch.checks.checklist import Checklist
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import NodeState
from forgelaunch.cluster.start_orders import StartOrders
from forgelaunch.coordinator import ending, hang_watch, policy
from forgelaunch.coordinator.ending import Cause, Incident
from forgelaunch.coordinator.phases import Phases, Shape
from forgelaunch.coordinator.policy import Budget, Finish, Preemption
from forgelaunch.coordinator.signals import CutShort, Interruption
from forgelaunch.protocol.fault import Fault, FaultKind, internal_error
from forgelaunch.protocol.report import Report
from forgelaunch.starters.starter import Starter
from forgelaunch.text import listed


@dataclass(frozen=True)
class Bound:
    seconds: float
    on_gpus_s: float
    """A longer one, for a probe that finds GPUs."""


class Probe:
    def __init__(self, cluster: Cluster, starter: Starter, shape: Shape, starts: StartOrders, bound: Bound) -> None:
        self._cluster, self._starts, self._bound = cluster, starts, bound
        self._checklist = Checklist(cluster, thorough=True)
        self._phases = Phases(cluster, starter, shape, self._checklist)
        self._overdue: list[Fault] = []
        self.interruption = Interruption(cluster)

    async def run(self) -> Finish:
        cluster = self._cluster
        tasks = [cluster.tasks.start(cluster.silence.run(lambda: None)), cluster.tasks.start(self._keep_time())]
        try:
            faults = await self.interruption.unless_cut_short(self._check())
        except CutShort:
            faults = self._overdue
        except Exception as error:
            faults = [internal_error("in the launcher", error)]
        found_at = time.monotonic()
        await self._phases.close()
        faults = [*cluster.roster.unresolved, *faults]
        incident = ending.unhealthy(found_at, faults) if faults else Incident(found_at, Cause.FINISHED)
        outcome = policy.outcome_of(
            ending.conclude([incident], await self.interruption.stop_signal()), Budget(), Preemption.NONE
        )
        self._phases.record_attempt(outcome)
        self._phases.publish_nodes()
        for task in tasks:
            task.cancel()
        return Finish(outcome)

    async def live_report(self, stacks: bool) -> Report:
        return await hang_watch.report_now(self._cluster.events.report, self._phases.attempt, None, with_stacks=stacks)

    async def _check(self) -> list[Fault]:
        await self._phases.join(enough=1)
        if await self._phases.choose_all() and self._cluster.with_torch:
            return await self._phases.check_ranks(self._starts, then_train=False)
        return []

    async def _keep_time(self) -> None:
        seconds = self._bound.seconds
        await self._sleep_until(seconds)
        if any(node.last_ready and node.ready.backend == "nccl" for node in self._cluster.roster.nodes):
            seconds = max(seconds, self._bound.on_gpus_s)
            await self._sleep_until(seconds)
        self._overdue = self._blame(seconds)
        for node in list(self._cluster.connections.silent):
            self._cluster.connections.disconnect(node)
        self.interruption.cut_short()

    async def _sleep_until(self, seconds: float) -> None:
        """The rest of the bound is for cleaning up."""
        elapsed = time.time() - (self._cluster.events.report.started or time.time())
        await asyncio.sleep(max(0.8 * seconds, seconds - 2) - elapsed)

    def _blame(self, seconds: float) -> list[Fault]:
        """Whatever it was waiting for."""
        roster, silent = self._cluster.roster, self._cluster.connections.silent
        summary, fix = f"The probe did not finish in {seconds:g} s.", "--timeout sets the bound."
        if absent := roster.in_state(NodeState.EXPECTED) or [node for node in roster.usable() if node in silent]:
            hosts = tuple(node.name for node in absent)
            fault = Fault(FaultKind.ABSENT, f"{summary} There is no word from {listed(hosts)}.", fix, hosts=hosts)
            return [fault.avoided_without([node.name for node in absent if node.is_named])]
        return self._checklist.found_so_far(seconds) or [Fault(FaultKind.TIMEOUT, summary, fix)]
