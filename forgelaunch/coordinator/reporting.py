"""The roster as a report shows it."""

from dataclasses import replace

from forgelaunch.cluster.roster import Node, NodeState, Role, Roster
from forgelaunch.health.checkup import Measurements
from forgelaunch.runs.report import NodeReport

_ROLES = {Role.ACTIVE: "active", Role.SPARE: "spare", Role.CANDIDATE: "spare"}


def nodes(roster: Roster, measurements: Measurements, *, by_rank: bool) -> tuple[NodeReport, ...]:
    """With `by_rank` the active nodes lead, in the order of their ranks."""
    known = set(roster.nodes)
    leading = [node for node in roster.active if node in known] if by_rank else []
    reports: dict[str, NodeReport] = {}
    for node in dict.fromkeys([*leading, *roster.nodes]):
        report = _node(node, measurements)
        if same_host := reports.get(node.name):  # under srun there may be a node for each task of a host
            report = replace(report, workers=(report.workers or 0) + (same_host.workers or 0))
        reports[node.name] = report
    return tuple(reports.values())


def _node(node: Node, measurements: Measurements) -> NodeReport:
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
