"""The phases that a run and a probe share: join, choose the nodes, check the ranks, and close the attempt."""

import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from forgelaunch.checks.checklist import Checklist, Subject
from forgelaunch.checks.checkup import Measurements
from forgelaunch.cluster import join, roster
from forgelaunch.cluster.attempt import Attempt, AttemptState
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import Node, NodeState, Role, Roster
from forgelaunch.cluster.start_orders import StartOrders
from forgelaunch.coordinator import ending
from forgelaunch.coordinator.ending import Incident
from forgelaunch.coordinator.policy import Outcome
from forgelaunch.protocol import orders
from forgelaunch.protocol.fault import Fault, Faulted, FaultKind, Scope, folded, merged, unique
from forgelaunch.protocol.report import NodeReport, Report, Status
from forgelaunch.runs.events import AttemptEnded, NodesChanged
from forgelaunch.runs.paths import RunPaths
from forgelaunch.settings.kinds import SECONDS_OR_ZERO
from forgelaunch.starters.starter import Starter
from forgelaunch.text import listed

_LAST_CALL_S = 30.0  # torchrun's default
_SPARES_S = 10.0

_ROLES = {Role.ACTIVE: "active", Role.SPARE: "spare", Role.CANDIDATE: "spare"}


@dataclass(frozen=True, kw_only=True)
class Shape:
    """How many nodes the job needs, and how they come."""

    least: int
    most: int
    ranks_on_arrival: bool = False
    """Nodes arrive with no rank, and may go on arriving while the job runs."""
    started_by_hand: bool = False
    started_by_mpi: bool = False
    distinct_machines: bool = False
    """Two names for one machine are a mistake."""


class Phases:
    def __init__(self, cluster: Cluster, starter: Starter, shape: Shape, checklist: Checklist) -> None:
        self._cluster, self._starter, self._shape, self._checklist = cluster, starter, shape, checklist
        self._roster, self._settings = cluster.roster, cluster.settings
        self._attempts = 0
        self._newcomers: list[str] = []  # among the nodes that were last chosen
        self.attempt: Attempt | None = None

    async def join(self, *, enough: int) -> None:
        """With fewer than `enough` nodes left there is no use in waiting for the rest."""
        cluster, shape, settings = self._cluster, self._shape, self._settings
        cluster.events.phase("starting the nodes")
        if shape.ranks_on_arrival and shape.least == shape.most:
            self._roster.reserve(shape.least)
        self._starter.start(cluster.hear)
        last_call_s = SECONDS_OR_ZERO.convert(settings.rendezvous_option("last_call_timeout") or _LAST_CALL_S)
        if shape.ranks_on_arrival:
            await join.await_any(cluster, shape.least, shape.most + settings.spares, settings.join_timeout, last_call_s)
        else:
            spares_s = last_call_s if shape.started_by_hand else _SPARES_S
            await join.ListedJoin(cluster, self._starter, lambda: self._can_go_on(enough)).run(
                settings.join_timeout, spares_s
            )
        if shape.distinct_machines:
            join.refuse_duplicate_hosts(cluster)
        if shape.started_by_mpi:
            join.settle_mpi_tasks(cluster)
        self._starter.end_join()
        self.publish_nodes()

    async def choose_all(self) -> bool:
        """For a probe: check every node, and go on with those that pass. False if none can."""
        while self._can_go_on(1):
            nodes = self._roster.usable()
            if await self._pass(Subject.ALL_NODES, nodes) and await self._pass(Subject.CHOSEN_NODES, nodes):
                self._roster.assign(nodes)
                return True
        return False

    async def choose(self) -> bool:
        """Settle on the nodes of the next attempt. False if there are not enough good ones."""
        shape = self._shape
        while True:
            if shape.ranks_on_arrival and self._only_nodes_are_ruled_out():
                await join.await_any(self._cluster, shape.least, shape.most, self._settings.join_timeout, 0)
            if not self._can_go_on(shape.least):
                return False
            if await self._pass_links() and await self._try_placement():
                self.go_on_despite(self._roster.unresolved)
                return True

    async def check_ranks(self, starts: StartOrders, *, then_train: bool) -> list[Fault]:
        """Starts an attempt on the chosen nodes."""
        self.attempt = Attempt(self._cluster, self._roster.active, self._attempts)
        self._attempts += 1
        self.publish_nodes()
        faults = await self._checklist.check_ranks(self.attempt, starts, then_train=then_train)
        if faults and faults[0] in self._checklist.measurements.suspicions:
            return self._put_down_to(self._newcomers, faults, self.attempt.nodes)
        return faults

    async def close(self, *, spare_leftovers: bool = False) -> None:
        """Returns once no worker is left."""
        if attempt := self.attempt:
            if attempt.state is not AttemptState.STOPPING and not attempt.all_exited():
                await attempt.stop(signal.SIGTERM if attempt.script_started else signal.SIGKILL, self._grace_s())
            await attempt.close(spare_leftovers=spare_leftovers)

    def node_incidents(self) -> list[Incident]:
        """One for each unresolved fault that bears on the attempt, or on the job if it has no attempt."""
        unresolved, now = self._roster.unresolved, time.monotonic()
        if self.attempt is None:
            return [ending.unhealthy(now, unresolved)] if unresolved else []
        return [ending.unhealthy(node.failed_at, [node.fault]) for node in self.attempt.failed_nodes() if node.fault]

    def record_attempt(self, outcome: Outcome) -> None:
        if attempt := self.attempt:
            hosts, fault = unique(node.name for node in attempt.nodes), merged(outcome.faults)
            logs = RunPaths.attempt_name(attempt.number)
            status, code = outcome.status, outcome.exit_code
            self._cluster.events.emit(
                AttemptEnded(attempt.number, status, code, hosts, fault, logs, attempt.script_started)
            )
        self.attempt = None

    def go_on_despite(self, faults: Sequence[Fault], advice: str = "") -> None:
        """Warn of `faults`, and tell the candidates that they rule out to leave."""
        self._roster.resolve(faults)
        for fault in folded(faults):
            without = f"Going on without {listed(fault.exclude or fault.hosts)}." if fault.hosts else fault.fix
            self._cluster.events.warn(replace(fault, fix=advice or without))
        for node in self._roster.failed:
            if node.role is Role.CANDIDATE and node.fault and node.fault in faults:
                self._cluster.connections.send([node], orders.Leave(Report(status=Status.RUNNING).ended_by(node.fault)))
        if faults:
            self.publish_nodes()

    def publish_nodes(self) -> None:
        nodes = node_reports(self._roster, self._checklist.measurements, by_rank=not self._checklist.thorough)
        if nodes != self._cluster.events.report.nodes:
            self._cluster.events.emit(NodesChanged(nodes))

    def _grace_s(self) -> float:
        return self._settings.shutdown_timeout if self.attempt and self.attempt.script_started else 0

    def _can_go_on(self, enough: int) -> bool:
        standing = len(self._roster.nodes) - len(self._roster.in_state(NodeState.FAILED))
        return standing >= enough and self._only_nodes_are_ruled_out()

    def _only_nodes_are_ruled_out(self) -> bool:
        return all(fault.scope is Scope.NODE for fault in self._roster.unresolved)

    async def _pass(self, subject: Subject, nodes: Sequence[Node]) -> bool:
        faults = await self._checklist.check_nodes(subject, nodes)
        self._roster.record(faults)
        return not faults and all(node.is_usable for node in nodes)

    async def _pass_links(self) -> bool:
        nodes = self._roster.usable()
        faults = await self._checklist.check_nodes(Subject.ALL_NODES, nodes)
        self._roster.record(self._put_down_to(_extras(nodes), faults, nodes))
        return not faults and all(node.is_usable for node in nodes)

    def _put_down_to(self, extras: Sequence[str], faults: list[Fault], nodes: Sequence[Node]) -> list[Fault]:
        """A fault of the network that rules out nobody may still be one that only the spares and newcomers bring."""
        if not extras or len(nodes) - len(extras) < self._shape.least:
            return faults
        return [fault if _is_about_nodes_or_input(fault) else fault.avoided_without(extras) for fault in faults]

    async def _try_placement(self) -> bool:
        """False if a node has failed or has changed meanwhile, so that the choice has to be made again."""
        eligible = self._eligible()
        try:
            sizes = self._place(eligible)
            if not await self._pass(Subject.CHOSEN_NODES, list(sizes)):
                return False
            if sizes != self._place(eligible):  # a node's size is certain only once it has imported torch
                return False
        except Faulted as error:
            if unknown := [node for node in eligible if node.is_usable and not node.last_ready]:
                await self._pass(Subject.CHOSEN_NODES, unknown)  # these spares may be larger than they seem
            else:
                self._roster.record(error.faults)
            return False
        too_large = [node for node, size in sizes.items() if size != self._size_of(node)]
        for node in too_large:
            self._cluster.prepare(node, sizes[node])
        if too_large or len(sizes) < self._shape.least:
            return False
        self._newcomers = _extras(list(sizes))
        self._roster.assign(list(sizes))
        return True

    def _eligible(self) -> list[Node]:
        """The nodes whose links have been checked, with the spares that are likeliest to be of use first."""
        nodes = [node for node in self._roster.usable() if node.route]
        # After the first attempt, a newcomer that has yet to import torch does not hold the others up.
        tried = [node for node in nodes if node.last_ready or node.role is not Role.CANDIDATE]
        if self._attempts and len(tried) >= self._shape.least:
            nodes = tried
        silent = self._cluster.connections.silent
        suspected = {host for fault in self._checklist.measurements.suspicions for host in fault.exclude}

        def is_doubtful(node: Node) -> bool:
            return node in silent or not node.last_ready or node.name in suspected

        return sorted(nodes, key=lambda node: node.role is Role.SPARE and is_doubtful(node))

    def _place(self, eligible: Sequence[Node]) -> dict[Node, int]:
        """Raises Faulted."""
        usable = [node for node in eligible if node.is_usable]
        return roster.place_nodes(self._roster.active, usable, self._shape.most, self._size_of)

    def _size_of(self, node: Node) -> int:
        """0 where any size will do."""
        if self._shape.least < self._shape.most:
            return 0
        if known := node.last_ready or node.last_inventory:
            return known.workers
        return 0 if self._settings.nproc_per_node else node.host.slots or 0


def _extras(nodes: Sequence[Node]) -> list[str]:
    return [node.name for node in nodes if node.role is not Role.ACTIVE]


def _is_about_nodes_or_input(fault: Fault) -> bool:
    return fault.scope is Scope.NODE or fault.kind == FaultKind.INPUT


def node_reports(roster: Roster, measurements: Measurements, *, by_rank: bool) -> tuple[NodeReport, ...]:
    """With `by_rank` the active nodes lead, in the order of their ranks."""
    known = set(roster.nodes)
    leading = [node for node in roster.active if node in known] if by_rank else []
    reports: dict[str, NodeReport] = {}
    for node in dict.fromkeys([*leading, *roster.nodes]):
        report = _node_report(node, measurements)
        if same_host := reports.get(node.name):  # under srun there may be a node for each task of a host
            report = replace(report, workers=(report.workers or 0) + (same_host.workers or 0))
        reports[node.name] = report
    return tuple(reports.values())


def _node_report(node: Node, measurements: Measurements) -> NodeReport:
    known = node.last_ready or node.last_inventory
    report = NodeReport(
        node.name,
        known.workers if known else node.host.slots,
        role="out" if node.state is NodeState.FAILED else _ROLES[node.role],
        libraries=measurements.libraries.get(node.name, {}),
        busbw=measurements.bandwidths.get(node.name),
        transports=measurements.transports.get(node.name, ()),
    )
    if node.route:
        report = replace(report, interface=node.route.endpoint.interface, address=node.route.endpoint.address)
    if node.last_ready is None:
        return report
    software, start = node.ready.software, node.last_start
    if start:
        report = replace(report, imported_ahead=start.imported_ahead, imports_ended_at=start.imports_ended_at or None)
    return replace(
        report,
        start="warm" if (start or node.ready).warm else "cold",
        torch=software.torch,
        nccl=software.nccl or None,
        driver=software.nvml.driver or None,
        gpus=software.gpu_count,
    )
