"""Each host by itself: what it finds once torch is imported, its folders, and the site's own checks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from forgelaunch.checks.checkup import Checkup
from forgelaunch.cluster.roster import Node, NodeState, Role
from forgelaunch.diagnosis import machines
from forgelaunch.host.devices import VISIBILITY
from forgelaunch.protocol import orders, updates
from forgelaunch.protocol.fault import Fault, FaultKind, Finding, folded, host_fault
from forgelaunch.protocol.updates import Ready
from forgelaunch.settings.schema import Settings


async def check_software(checkup: Checkup) -> list[Fault]:
    if not checkup.with_torch:
        return _judge(checkup, {})
    if _importing(checkup.nodes):
        checkup.announce("importing torch")
    await checkup.cluster.until(lambda: not _importing(checkup.nodes), math.inf)
    if not all(node.is_usable for node in checkup.nodes):
        return []
    return _judge(checkup, {node.name: node.ready for node in checkup.nodes})


def deadline_s(settings: Settings) -> float:
    return settings.join_timeout + settings.init_timeout


def overdue(checkup: Checkup, seconds: float) -> list[Fault]:
    said = f"has not finished importing torch after {seconds:g} s."
    fix = "Check the file system that holds the interpreter, and the GPU driver."
    return [host_fault(FaultKind.HOST, node.name, said, fix) for node in _importing(checkup.nodes)]


def _judge(checkup: Checkup, readies: dict[str, Ready]) -> list[Fault]:
    """Warn of what might hurt, and return what certainly would."""
    skipped = checkup.cluster.settings.skip_check
    inventories = {node.name: node.inventory for node in checkup.nodes}
    software = {host: each.software for host, each in readies.items()}
    several_hosts = checkup.thorough or len({each.machine_id for each in inventories.values()}) > 1

    findings: list[Finding] = []
    for host, each in inventories.items():
        findings += machines.host_findings(
            host, each.machine, readies.get(host, each).workers, several_hosts=several_hosts
        )
    findings += machines.gpu_findings(software)
    faults, warnings = [], []
    for finding in (each for each in findings if each.check not in skipped):
        if finding.fatal and (checkup.thorough or _uses_those_gpus(readies[finding.host])):
            faults.append(finding.fault())
        else:
            warnings.append(finding.warning())
    warnings = folded(warnings)
    if "mismatch" not in skipped:
        warnings += machines.mismatch_warnings({host: each.machine for host, each in inventories.items()}, software)
        warnings += machines.other_code({host: each.code for host, each in readies.items()})
    suspected = suspicions(readies)
    if checkup.thorough:
        faults += suspected
    else:
        warnings += (replace(each, kind=FaultKind.GPU, exclude=()) for each in folded(suspected))
    for warning in warnings:
        checkup.cluster.events.warn(warning)
    return faults


def suspicions(readies: Mapping[str, Ready]) -> list[Fault]:
    """What would keep a script that needs the GPUs from running. A run goes on, since its script may not."""
    some_use_gpus = any(each.backend == "nccl" for each in readies.values())
    said = "has no GPU that torch sees, unlike the others."
    fix = "Check the driver and LD_LIBRARY_PATH there. To run on CPUs, say --backend gloo."
    return [
        each.suspicion or host_fault(FaultKind.GPU, host, said, fix)
        for host, each in readies.items()
        if each.suspicion or (some_use_gpus and not each.software.gpu_count)
    ]


def _importing(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.state is NodeState.JOINED]


def _uses_those_gpus(ready: Ready) -> bool:
    """A job on the CPU is not refused for a bad GPU, and nor is one that may choose other GPUs."""
    return ready.backend == "nccl" and set(VISIBILITY).isdisjoint(ready.uncertain_variables)


async def check_site(checkup: Checkup) -> list[Fault]:
    """Once for each host and attempt, however many nodes it has, and never beside a script that runs."""
    settings, done = checkup.cluster.settings, checkup.measurements.site_checked
    idle = (node for node in checkup.nodes if not (checkup.dry_run and node.role is Role.ACTIVE))
    due: dict[str, Node] = {node.name: node for node in idle if node.name not in done}
    if settings.check and due:
        checkup.announce("running the site's checks")
    seconds = settings.join_timeout + orders.LONGEST_FOLDER_CHECKS_S + len(settings.check) * settings.check_timeout
    requests = dict.fromkeys(due.values(), orders.CheckHost())
    answers = await checkup.cluster.connections.ask(requests, seconds, wait_for_silent=True)
    faults = []
    for node in due.values():
        if isinstance(answer := answers.get(node), updates.Refused):
            faults.append(answer.fault.avoided_without([node.name]))
        elif answer is None and node.is_usable:
            said = f"did not get through the checks of folders and of --check in {seconds:g} s."
            faults.append(host_fault(FaultKind.HOST, node.name, said, "Check the file systems there."))
        elif answer:
            done.add(node.name)
    return faults
