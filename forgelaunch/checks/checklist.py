"""The list of checks, and running those that are due."""

import enum
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from forgelaunch.checks import health_check, hosts, links
from forgelaunch.checks.checkup import Checkup, Measurements
from forgelaunch.checks.trials import HealthChecks
from forgelaunch.cluster.attempt import Attempt
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import Node
from forgelaunch.cluster.start_orders import StartOrders
from forgelaunch.protocol.fault import Fault, Faulted, Scope
from forgelaunch.settings.schema import Settings
from forgelaunch.waiting import wait_for


class Subject(enum.Enum):
    ALL_NODES = enum.auto()
    """Spares too."""
    CHOSEN_NODES = enum.auto()
    RANKS = enum.auto()


class Repeat(enum.Enum):
    EACH_ATTEMPT = enum.auto()
    FOR_NEW_NODES = enum.auto()


@dataclass(frozen=True)
class Check:
    name: str
    subject: Subject
    repeat: Repeat
    run: Callable[[Checkup], Awaitable[list[Fault]]]
    """It may raise Faulted as well."""
    deadline_s: Callable[[Settings], float] = lambda settings: math.inf
    """A check whose steps each have a deadline needs none for the whole."""
    overdue: Callable[[Checkup, float], list[Fault]] = lambda checkup, seconds: []
    """Whom it was waiting for when its time, or a probe's, was up."""


_BANDWIDTH = Check("bandwidth", Subject.RANKS, Repeat.FOR_NEW_NODES, health_check.check_bandwidth)
CHECKS = (
    Check("links", Subject.ALL_NODES, Repeat.FOR_NEW_NODES, links.check),
    Check("site", Subject.CHOSEN_NODES, Repeat.EACH_ATTEMPT, hosts.check_site),
    Check("hosts", Subject.CHOSEN_NODES, Repeat.EACH_ATTEMPT, hosts.check_software, hosts.deadline_s, hosts.overdue),
    Check(
        "all-reduce", Subject.RANKS, Repeat.EACH_ATTEMPT, health_check.check_all_reduce, overdue=health_check.overdue
    ),
    _BANDWIDTH,
)


class Checklist:
    def __init__(self, cluster: Cluster, *, thorough: bool) -> None:
        self._cluster, self.thorough = cluster, thorough
        self._passed: dict[Check, set[Node]] = {check: set() for check in CHECKS}
        self._under_way: tuple[Check, Checkup] | None = None
        self.measurements = Measurements()

    async def check_nodes(self, subject: Subject, nodes: Sequence[Node]) -> list[Fault]:
        return await self._run(subject, self._checkup(nodes))

    async def dry_run(self, nodes: Sequence[Node]) -> list[Fault]:
        """The checks that need no ranks, with nothing changed by them."""
        checkup = self._checkup(nodes, dry_run=True)
        return await self._run(Subject.ALL_NODES, checkup) or await self._run(Subject.CHOSEN_NODES, checkup)

    async def check_ranks(self, attempt: Attempt, starts: StartOrders, *, then_train: bool) -> list[Fault]:
        """Start `attempt`. If there is no fault and it is to train, its workers then wait to be released."""
        settings = self._cluster.settings
        self.measurements.site_checked.clear()
        wants_speeds = self.thorough or settings.min_bandwidth is not None
        measure = wants_speeds and "bandwidth" not in settings.skip_check and self._is_due(_BANDWIDTH, attempt.nodes)
        is_needed = measure or not then_train or self.measurements.suspicions_about(attempt.nodes)
        skipped = "all-reduce" in settings.skip_check or (settings.no_health and not is_needed)
        health_checks = HealthChecks(attempt, settings, skipped=skipped, measure=measure, has_imports=then_train)
        self._cluster.events.phase("starting the workers" if skipped else "running the health check")
        await attempt.start(starts, health_checks.first)
        if attempt.is_broken():
            return list(attempt.errors)
        checkup = self._checkup(attempt.nodes, health_checks=health_checks)
        if not then_train:
            return await self._run(Subject.RANKS, checkup)
        starting = self._cluster.tasks.start(attempt.start_workers(starts.store_port))
        try:
            if not (faults := await self._run(Subject.RANKS, checkup)) and not attempt.is_broken():
                self._cluster.events.phase("importing the script's modules")
                await attempt.await_workers()
            return faults or list(attempt.errors)
        finally:
            starting.cancel()

    def found_so_far(self, seconds: float) -> list[Fault]:
        """By a check that was cut short after `seconds`."""
        if self._under_way is None:
            return []
        check, checkup = self._under_way
        return check.overdue(checkup, seconds)

    def unfinished_findings(self) -> list[Fault]:
        """What a health check that failed had shown, if its diagnosis was cut short."""
        health_checks = self._under_way[1].attempt_checks if self._under_way else None
        return health_checks.findings if health_checks and not health_checks.passed else []

    def _checkup(
        self, nodes: Sequence[Node], *, dry_run: bool = False, health_checks: HealthChecks | None = None
    ) -> Checkup:
        return Checkup(
            cluster=self._cluster,
            nodes=nodes,
            measurements=self.measurements,
            thorough=self.thorough,
            with_torch=self._cluster.with_torch,
            dry_run=dry_run,
            attempt_checks=health_checks,
        )

    def _is_due(self, check: Check, nodes: Sequence[Node]) -> bool:
        return check.repeat is Repeat.EACH_ATTEMPT or not self._passed[check].issuperset(nodes)

    async def _run(self, subject: Subject, checkup: Checkup) -> list[Fault]:
        """Stops at the first check that finds a fault, or during which a node fails."""
        for check in CHECKS:
            if check.subject is not subject or not self._is_due(check, checkup.nodes):
                continue
            if not checkup.dry_run:
                self._under_way = check, checkup
            faults = await self._run_one(check, checkup)
            self._under_way = None
            intact = all(node.is_usable for node in checkup.nodes)
            if intact and not checkup.dry_run and all(fault.scope is Scope.NODE for fault in faults):
                blamed = {host for fault in faults for host in fault.exclude}
                self._passed[check].update(node for node in checkup.nodes if node.route and node.name not in blamed)
            if faults or not intact:
                return faults
        return []

    async def _run_one(self, check: Check, checkup: Checkup) -> list[Fault]:
        seconds, silent = check.deadline_s(self._cluster.settings), self._cluster.connections.silent
        try:
            return await wait_for(check.run(checkup), seconds, lambda: not silent.isdisjoint(checkup.nodes))
        except Faulted as error:
            return list(error.faults)
        except TimeoutError:
            return check.overdue(checkup, seconds)
