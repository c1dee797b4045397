"""Everything before the script: the network, each host's own checks, and the gate."""

from collections.abc import Sequence
from dataclasses import replace

from forgelaunch.coordinator import bandwidth, isolation
from forgelaunch.coordinator.attempt import Attempt, Launch, ready
from forgelaunch.coordinator.cluster import Cluster, Member
from forgelaunch.coordinator.gates import Gates, Steps, passed
from forgelaunch.coordinator.network import Networks
from forgelaunch.diagnosis import machines, speed
from forgelaunch.diagnosis.evidence import Software, Speed
from forgelaunch.diagnosis.fault import Fault, folded, host_fault
from forgelaunch.errors import Faulted
from forgelaunch.runs.report import Health
from forgelaunch.settings.schema import Settings
from forgelaunch.text import count, listed


class Admission:
    def __init__(self, cluster: Cluster, networks: Networks, settings: Settings, *, thorough: bool) -> None:
        self._cluster, self._networks, self._settings = cluster, networks, settings
        self._thorough = thorough
        self._measure = thorough or settings.min_bandwidth is not None
        self._gates: Gates | None = None
        self._checked: set[Member] = set()
        self._measured = False
        self.health: Health | None = None
        self.libraries: dict[str, dict[str, str]] = {}
        self.bandwidths: dict[str, float] = {}

    async def await_torch(self, members: Sequence[Member]) -> None:
        def importing() -> list[Member]:
            return [member for member in members if not member.ready and not member.fault]

        self._cluster.view.progress("importing torch")
        seconds = self._settings.join_timeout + self._settings.init_timeout
        if not await self._cluster.until(lambda: not importing(), seconds):
            for member in importing():
                self._cluster.put_out(member, still_importing(member.name, seconds))

    def check_hosts(self, members: Sequence[Member]) -> list[Fault]:
        """Warn of what might hurt, and return what certainly would."""
        if self._checked.issuperset(members):
            return []
        self._checked.update(members)
        inventories = {member.name: member.inventory for member in members if member.inventory}
        software = {member.name: member.ready.software for member in members if member.ready}
        workers = {member.name: ready(member).workers for member in members if member.ready}
        found = {host: each.machine for host, each in inventories.items()}
        warnings = [
            warning
            for host, each in inventories.items()
            for warning in machines.warnings(
                host, each.machine, software.get(host, Software()), workers.get(host, each.workers)
            )
        ]
        for warning in (*folded(warnings), *machines.odd_ones(found, software)):
            self._cluster.warn(warning)
        faults = [fault for host, each in software.items() for fault in machines.gpu_faults(host, each)]
        backends = {member.name: member.ready.backend for member in members if member.ready}
        if len(set(backends.values())) > 1:
            fix = "Check the driver and LD_LIBRARY_PATH there. To run on CPUs, say --backend gloo."
            without = [host for host, backend in backends.items() if backend == "gloo"]
            faults += [
                host_fault("gpu", host, f"{host} has no GPU that torch sees, unlike the others.", fix)
                for host in without
            ]
        return faults

    async def pass_gate(self, attempt: Attempt, launch: Launch, restarts: int, *, release: bool) -> None:
        """Start `attempt` and take it through the gate. Raises Faulted."""
        settings, view = self._settings, self._cluster.view
        gates = self._gates = Gates(attempt, settings)
        health = None if settings.no_health and release else gates.new(measure=not release and self._measure)
        view.progress("running the health check" if health else "starting the workers")
        await attempt.start(launch, health, restarts)
        if health is None:
            await self._await_seats(attempt)
        else:
            steps = await gates.result(health)
            if attempt.broken():
                raise Faulted(*attempt.troubles)
            if not passed(steps):
                raise Faulted(
                    *(
                        gates.blame(steps)
                        or await self._networks.recheck(attempt.members)
                        or await isolation.isolate(gates, steps)
                    )
                )
            self._record(attempt, steps)
            if health.measure:
                await self._check_bandwidth(gates, steps)
        if release:
            attempt.release()

    def overdue(self) -> list[Fault]:
        """Whom the latest gate is waiting for, if that can be told."""
        steps = list(self._gates.attempt.steps.values()) if self._gates else []
        return self._gates.blame(steps[0]) if self._gates and steps else []

    def wants_bandwidth(self) -> bool:
        """A run measures in an attempt of its own, since trials take the workers' places."""
        return self._measure and not self._measured

    async def _await_seats(self, attempt: Attempt) -> None:
        seconds = self._settings.init_timeout
        await self._cluster.until(lambda: len(attempt.seated) == len(attempt.owners) or attempt.broken(), seconds)
        if attempt.broken():
            raise Faulted(*attempt.troubles)
        if late := dict.fromkeys(host for rank, host in attempt.hosts.items() if rank not in attempt.seated):
            raise Faulted(
                Fault("torchrun", f"torchrun started no workers on {listed(late)} in {seconds:g} s.", hosts=tuple(late))
            )

    def _record(self, attempt: Attempt, steps: Steps) -> None:
        first = attempt.members[0]
        by_size = zip(*(step.speeds for step in steps.values()), strict=False)
        self.health = Health(
            ready(first).backend, max(step.seconds for step in steps.values()), tuple(map(_mean, by_size))
        )
        self.libraries = {attempt.owners[rank].name: step.libraries for rank, step in steps.items()}
        names = dict.fromkeys(member.endpoint.interface for member in attempt.members if member.endpoint)
        where = f"{count(len(steps), 'rank')} on {count(len(self.libraries), 'node')}, {'/'.join(list(names)[:3])}"
        label = "" if self._thorough else "healthy: "  # a probe's verdict comes last
        self._cluster.view.say(
            f"{label}{self.health.backend} all-reduce in {self.health.seconds * 1000:.1f} ms ({where})"
        )

    async def _check_bandwidth(self, gates: Gates, steps: Steps) -> None:
        self._cluster.view.progress("measuring bandwidth")
        self.bandwidths = await bandwidth.measure(gates, steps, self._settings.min_bandwidth)
        faults, warnings = speed.blame(self.bandwidths, self._settings.min_bandwidth)
        for warning in warnings:
            self._cluster.warn(warning)
        if faults:
            raise Faulted(*faults)
        self._measured = True


def still_importing(host: str, seconds: float) -> Fault:
    fix = "Check the file system that holds the interpreter, and the GPU driver."
    return host_fault("host", host, f"{host} has not finished importing torch after {seconds:g} s.", fix)


def _mean(speeds: tuple[Speed, ...]) -> Speed:
    """As nccl-tests does it: the time is averaged over the ranks, and the bandwidths follow from that."""
    first, seconds = speeds[0], sum(each.seconds for each in speeds) / len(speeds)
    scale = first.seconds / seconds
    best = min(each.best_busbw for each in speeds)
    return replace(first, seconds=seconds, algbw=first.algbw * scale, busbw=first.busbw * scale, best_busbw=best)
