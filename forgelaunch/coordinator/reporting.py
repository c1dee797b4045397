"""The coordinator's knowledge as a report."""

from dataclasses import replace

from forgelaunch.coordinator.cluster import Member
from forgelaunch.coordinator.job import Coordinator
from forgelaunch.coordinator.outcome import Outcome
from forgelaunch.diagnosis.fault import merged
from forgelaunch.runs.report import NodeReport, Report


def final(base: Report, coordinator: Coordinator, result: Outcome) -> Report:
    return replace(
        so_far(base, coordinator),
        status=result.status,
        exit_code=result.exit_code,
        fault=merged(result.faults),
        faults=result.faults,
    )


async def live(base: Report, coordinator: Coordinator, *, stacks: bool) -> Report:
    """With each rank's state. A stalled job's `fault` says whom it waits for."""
    attempt, training, fault = coordinator.attempt, coordinator.training, None
    if training and training.stalled_s > 2:
        snapshots, fault = await training.diagnose()
    else:
        snapshots = await attempt.inspect(thorough=stacks) if attempt else []
    stalled = training.stalled_s if training else 0
    ranks = tuple(each if stacks else replace(each, stack="") for each in snapshots)
    return replace(so_far(base, coordinator), ranks=ranks, stalled_seconds=stalled, fault=fault if stalled else None)


def so_far(base: Report, coordinator: Coordinator) -> Report:
    cluster, active = coordinator.cluster, set(coordinator.active)
    in_order = [*coordinator.active, *(member for member in cluster.members if member not in active)]
    nodes: dict[str, NodeReport] = {}
    for member in cluster.members if base.command == () else in_order:
        role = "out" if member.fault else "spare" if active and member not in active else "active"
        node, same_host = _node(member, role, coordinator), nodes.get(member.name)
        # Under srun there may be a member for each task of a host.
        nodes[member.name] = (
            replace(node, workers=(node.workers or 0) + (same_host.workers or 0)) if same_host else node
        )
    links = coordinator.networks.links
    return replace(
        base,
        nodes=tuple(nodes.values()),
        health=coordinator.admission.health,
        warnings=tuple(cluster.warnings),
        attempts=tuple(coordinator.attempts),
        links_checked=len(links),
        bad_links=tuple(link for link in links if link.outcome != "ok"),
    )


def _node(member: Member, role: str, coordinator: Coordinator) -> NodeReport:
    ready, endpoint, admission = member.ready, member.endpoint, coordinator.admission
    node = NodeReport(
        member.name,
        ready.workers if ready else member.inventory.workers if member.inventory else member.host.slots,
        endpoint.interface if endpoint else None,
        endpoint.address if endpoint else None,
        role,
        libraries=admission.libraries.get(member.name, {}),
        busbw=admission.bandwidths.get(member.name),
        transports=admission.transports.get(member.name, ()),
    )
    if ready is None:
        return node
    found, start = ready.software, "warm" if ready.warm else "cold"
    driver = found.nvml.driver or None
    return replace(node, start=start, torch=found.torch, nccl=found.nccl or None, driver=driver, gpus=found.gpu_count)
