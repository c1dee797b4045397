"""The gate: a timed all-reduce among all ranks. A failure is repeated, and then narrowed down."""

from dataclasses import replace

from forgelaunch.diagnosis import gate, signatures
from forgelaunch.diagnosis.evidence import Speed
from forgelaunch.diagnosis.fault import Fault, FaultKind, folded, merged, unique
from forgelaunch.health import isolation, links
from forgelaunch.health.checkup import Checkup
from forgelaunch.health.gates import Gates, Patience, Steps, passed
from forgelaunch.runs.events import GatePassed
from forgelaunch.runs.report import Health
from forgelaunch.text import listed


async def check(checkup: Checkup) -> list[Fault]:
    gates = checkup.gates
    if gates.first is None:
        return []
    suspected = checkup.measurements.suspicions_about(checkup.nodes)
    names, unproven = {node.name for node in checkup.nodes}, checkup.measurements.awaiting_proof
    steps = await gates.result(gates.first, Patience.SUSPICIOUS if suspected and names & unproven else Patience.FULL)
    if not passed(steps):
        if suspected and not gate.shows_bad_hardware(steps):
            return [] if _script_may_differ(checkup, steps) else suspected
        _publish(gates, _suspicions(gates, steps))
        _publish(gates, await links.recheck(checkup.cluster, checkup.nodes))
        checkup.announce("repeating the health check")
        steps = await gates.repeat()
        if not passed(steps):
            return await _judge_failure(checkup, steps)
        _warn(gates, gates.findings, "The health check passed when it was repeated, so the job goes on.")
    gates.passed = steps
    unproven -= names
    _record(checkup, steps)
    return []


def overdue(checkup: Checkup, seconds: float) -> list[Fault]:
    gates, found = checkup.gates, checkup.gates.findings
    if not found and gates.first:
        steps = gates.so_far(gates.first)
        found = _suspicions(gates, steps) if gate.best_evidence(steps) else gates.blame(steps)
    return [replace(each, fix=f"{each.fix} A longer --timeout may narrow it down.".strip()) for each in found]


def _script_may_differ(checkup: Checkup, steps: Steps) -> bool:
    """If so, the gate's failure is only a warning."""
    uncertain = sorted({name for node in checkup.nodes for name in node.ready.uncertain_variables})
    if not uncertain or gate.shows_bad_hardware(steps):
        return False
    why = f"The script may set {listed(uncertain)} in a way that the health check cannot follow, so the job goes on."
    _warn(checkup.gates, _suspicions(checkup.gates, steps), why)
    return True


async def _judge_failure(checkup: Checkup, steps: Steps) -> list[Fault]:
    gates = checkup.gates
    if _script_may_differ(checkup, steps):
        return []
    if faults := gates.blame(steps):
        gates.findings = faults
        by_nccl = any(step.problem and "NCCL" in step.detail for step in steps.values())
        return await isolation.with_remedy(gates, faults) if by_nccl else faults
    bad_links = await links.recheck(checkup.cluster, checkup.nodes)
    return bad_links or await isolation.Isolation(gates, steps, lambda found: _publish(gates, found)).run()


def _suspicions(gates: Gates, steps: Steps) -> list[Fault]:
    return gates.blame(steps) or [gate.unexplained(steps, gates.attempt.hosts)]


def _publish(gates: Gates, findings: list[Fault]) -> None:
    """Say what is known, since finding out more can take minutes."""
    gates.findings = findings or gates.findings
    for fault in folded(findings)[:3]:
        known = signatures.find(fault.detail) or "NCCL WARN" in fault.detail
        line = f" NCCL says: {signatures.headline(fault.detail)}" if known and "NCCL" in fault.detail else ""
        gates.attempt.cluster.events.note(f"so far: {fault.summary}{line}")


def _warn(gates: Gates, faults: list[Fault], fix: str) -> None:
    if found := merged(folded(faults)):
        gates.attempt.cluster.events.warn(replace(found, kind=FaultKind.GATE, fix=fix, exclude=()))


def _record(checkup: Checkup, steps: Steps) -> None:
    hosts, measurements, events = checkup.gates.attempt.hosts, checkup.measurements, checkup.cluster.events
    used: dict[str, set[str]] = {host: set() for host in hosts.values()}
    for rank, step in steps.items():
        measurements.libraries[hosts[rank]] = step.libraries
        if len(steps) > 1:  # a single rank moves no data
            used[hosts[rank]].update(step.transports)
    transports = {host: tuple(sorted(each)) for host, each in used.items()}
    measurements.transports |= transports

    speeds = tuple(map(_mean, zip(*(step.speeds for step in steps.values()), strict=False)))
    health = Health(checkup.gates.backend, max(step.seconds for step in steps.values()), speeds)
    interfaces = unique(node.route.endpoint.interface for node in checkup.nodes if node.route)
    events.emit(GatePassed(health, len(steps), len(used), interfaces, tuple(sorted(set().union(*used.values())))))

    machines = {node.name: node.inventory.machine for node in checkup.nodes}
    if len(machines) > 1 and "transport" not in checkup.cluster.settings.skip_check:
        for warning in folded(gate.socket_fallbacks(transports, machines)):
            events.warn(warning)


def _mean(speeds: tuple[Speed, ...]) -> Speed:
    """As nccl-tests does it: the time is averaged over the ranks, and the bandwidths follow from that."""
    first, seconds = speeds[0], sum(each.seconds for each in speeds) / len(speeds)
    scale = first.seconds / seconds
    best = min(each.best_busbw for each in speeds)
    return replace(first, seconds=seconds, algbw=first.algbw * scale, busbw=first.busbw * scale, best_busbw=best)
