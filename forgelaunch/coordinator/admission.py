"""From hosts that are fit to workers that may start: the wait for torch, and the gate."""

from collections.abc import Sequence
from dataclasses import replace

from forgelaunch.coordinator import bandwidth, isolation
from forgelaunch.coordinator.attempt import Attempt, Launch, ready
from forgelaunch.coordinator.cluster import Cluster, Member
from forgelaunch.coordinator.gates import Gates, Steps, passed
from forgelaunch.coordinator.network import Networks
from forgelaunch.diagnosis import gate, signatures, speed
from forgelaunch.diagnosis.evidence import Speed
from forgelaunch.diagnosis.fault import Fault, folded, host_fault, merged
from forgelaunch.errors import Faulted
from forgelaunch.runs.report import Health
from forgelaunch.settings.schema import Settings
from forgelaunch.text import count, listed
from forgelaunch.worker.protocol import Gate


class Admission:
    def __init__(self, cluster: Cluster, networks: Networks, settings: Settings, *, thorough: bool) -> None:
        self._cluster, self._networks, self._settings = cluster, networks, settings
        self._thorough = thorough
        self._skip_gate = "all-reduce" in settings.skip_check
        wants_speeds = thorough or settings.min_bandwidth is not None
        self._measure = wants_speeds and not self._skip_gate and "bandwidth" not in settings.skip_check
        self._measured = False
        self._under_way: tuple[Gates, Gate] | None = None
        self._findings: list[Fault] = []
        self.health: Health | None = None
        self.libraries: dict[str, dict[str, str]] = {}
        self.transports: dict[str, tuple[str, ...]] = {}
        self.bandwidths: dict[str, float] = {}

    async def await_torch(self, members: Sequence[Member]) -> None:
        def importing() -> list[Member]:
            return [member for member in members if not member.ready and not member.fault]

        self._cluster.view.progress("importing torch")
        seconds = self._settings.join_timeout + self._settings.init_timeout
        if not await self._cluster.until(lambda: not importing(), seconds):
            for member in importing():
                self._cluster.put_out(member, still_importing(member.name, seconds))

    async def pass_gate(self, attempt: Attempt, launch: Launch, restarts: int, *, release: bool) -> None:
        """Start `attempt` and take it through the gate. Raises Faulted."""
        gates, skipped = Gates(attempt, self._settings), self._skip_gate or (self._settings.no_health and release)
        health = None if skipped else gates.new(measure=not release and self._measure)
        self._cluster.view.progress("running the health check" if health else "starting the workers")
        await attempt.start(launch, health, restarts)
        await self._await_seats(attempt)
        if health and (steps := await self._passing_steps(gates, health, release=release)):
            self._record(attempt, steps)
            if health.measure:
                await self._check_bandwidth(gates, steps)
        if release:
            attempt.release()

    def overdue(self) -> list[Fault]:
        """What has been found so far, for a probe whose time is up."""
        found = self._findings
        if not found and self._under_way:
            gates, health = self._under_way
            steps = gates.so_far(health)
            found = self._suspicions(gates, steps) if gate.best_evidence(steps) else gates.blame(steps)
        return [replace(each, fix=f"{each.fix} A longer --timeout may narrow it down.".strip()) for each in found]

    def wants_bandwidth(self) -> bool:
        """A run measures in an attempt of its own, since trials take the workers' places."""
        return self._measure and not self._measured

    async def _passing_steps(self, gates: Gates, health: Gate, *, release: bool) -> Steps | None:
        """None if the workers are to start though the gate has failed. Raises Faulted."""
        attempt = gates.attempt
        self._under_way, self._findings = (gates, health), []
        steps = await gates.result(health)
        self._under_way = None
        if attempt.broken():
            raise Faulted(*attempt.troubles)
        if passed(steps):
            return steps

        self._publish(self._suspicions(gates, steps))
        self._publish(await self._networks.recheck(attempt.members))
        self._cluster.view.progress("repeating the health check")
        steps, first_time = await gates.repeat(measure=health.measure), self._findings
        if passed(steps):
            self._findings = []
            self._warn(first_time, "The health check passed when it was repeated, so the job goes on.")
            return steps

        uncertain = sorted({name for member in attempt.members for name in ready(member).uncertain_variables})
        if uncertain and not gate.shows_bad_hardware(steps):
            why = f"The script may set {listed(uncertain)} in a way that the gate cannot follow, so the job goes on."
            self._warn(self._suspicions(gates, steps), why)
            if release:
                await gates.bypass()
            self._measured = True
            return None
        raise Faulted(*await self._diagnose(gates, steps))

    async def _diagnose(self, gates: Gates, steps: Steps) -> list[Fault]:
        if faults := gates.blame(steps):
            self._findings = faults
            by_nccl = any(step.problem and "NCCL" in step.detail for step in steps.values())
            return await isolation.with_remedy(gates, faults) if by_nccl else faults
        bad_links = await self._networks.recheck(gates.attempt.members)
        return bad_links or await isolation.Isolation(gates, steps, self._publish).run()

    def _suspicions(self, gates: Gates, steps: Steps) -> list[Fault]:
        return gates.blame(steps) or [gate.unexplained(steps, gates.attempt.hosts)]

    def _publish(self, findings: list[Fault]) -> None:
        """Say what is known, since finding out more can take minutes."""
        if not findings:
            return
        self._findings = findings
        for fault in folded(findings)[:3]:
            known = signatures.find(fault.detail) or "NCCL WARN" in fault.detail
            line = f" NCCL says: {signatures.headline(fault.detail)}" if known and "NCCL" in fault.detail else ""
            self._cluster.view.say(f"so far: {fault.summary}{line}")

    def _warn(self, faults: list[Fault], fix: str) -> None:
        if found := merged(folded(faults)):
            self._cluster.warn(replace(found, kind="gate", fix=fix, exclude=()))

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
        used: dict[str, set[str]] = {}
        for rank, step in steps.items():
            used.setdefault(attempt.owners[rank].name, set()).update(step.transports if len(steps) > 1 else ())
        self.transports = {host: tuple(sorted(each)) for host, each in used.items()}

        names = dict.fromkeys(member.endpoint.interface for member in attempt.members if member.endpoint)
        where = f"{count(len(steps), 'rank')} on {count(len(self.libraries), 'node')}, {'/'.join(list(names)[:3])}"
        if transports := tuple(sorted(set().union(*used.values()))):
            where += f", over {gate.transports_text(transports)}"
        label = "" if self._thorough else "healthy: "  # a probe's verdict comes last
        self._cluster.view.say(
            f"{label}{self.health.backend} all-reduce in {self.health.seconds * 1000:.1f} ms ({where})"
        )
        machines = {member.name: member.inventory.machine for member in attempt.members if member.inventory}
        if len(machines) > 1 and "transport" not in self._settings.skip_check:
            for warning in folded(gate.socket_fallbacks(self.transports, machines)):
                self._cluster.warn(warning)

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
