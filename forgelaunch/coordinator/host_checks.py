"""What each host has found out about itself, as faults and warnings."""

from collections.abc import Sequence

from forgelaunch.control.messages import Ready
from forgelaunch.coordinator.cluster import Cluster, Member
from forgelaunch.diagnosis import gpus, machines
from forgelaunch.diagnosis.fault import Fault, Finding, folded, host_fault
from forgelaunch.node.devices import VISIBILITY
from forgelaunch.settings.schema import Settings


class HostChecks:
    def __init__(self, cluster: Cluster, settings: Settings, *, probe: bool) -> None:
        self._cluster, self._skipped, self._probe = cluster, settings.skip_check, probe
        self._checked: dict[Member, Ready | None] = {}

    def check(self, members: Sequence[Member]) -> list[Fault]:
        """Warn of what might hurt, and return what certainly would. A node looks again before each attempt."""
        if all(member in self._checked and self._checked[member] is member.ready for member in members):
            return []
        self._checked |= {member: member.ready for member in members}
        inventories = {member.name: member.inventory for member in members if member.inventory}
        readies = {member.name: member.ready for member in members if member.ready}
        software = {host: each.software for host, each in readies.items()}
        several = len({each.machine_id for each in inventories.values()}) > 1

        findings: list[Finding] = []
        for host, each in inventories.items():
            workers = readies.get(host, each).workers
            findings += machines.findings(host, each.machine, workers, several_hosts=several or self._probe)
        findings += gpus.findings(software)
        faults, warnings = [], []
        for finding in (each for each in findings if each.check not in self._skipped):
            if finding.fatal and self._uses_those_gpus(readies[finding.host]):
                faults.append(finding.fault())
            else:
                warnings.append(finding.warning())
        warnings = folded(warnings)
        if "mismatch" not in self._skipped:
            warnings += machines.odd_ones({host: each.machine for host, each in inventories.items()}, software)
        for warning in warnings:
            self._cluster.warn(warning)
        return faults + _without_gpus(readies)

    def _uses_those_gpus(self, ready: Ready) -> bool:
        """A job on the CPU is not refused for a bad GPU, and nor is one that may choose other GPUs."""
        return self._probe or (ready.backend == "nccl" and set(VISIBILITY).isdisjoint(ready.uncertain_variables))


def _without_gpus(readies: dict[str, Ready]) -> list[Fault]:
    if len({each.backend for each in readies.values()}) < 2:
        return []
    fix = "Check the driver and LD_LIBRARY_PATH there. To run on CPUs, say --backend gloo."
    without = (host for host, each in readies.items() if each.backend == "gloo")
    return [host_fault("gpu", host, f"{host} has no GPU that torch sees, unlike the others.", fix) for host in without]
