"""The job from first node to verdict: join, choose the network, gate, train, and perhaps again."""

import asyncio
import signal
from dataclasses import dataclass, replace

from forgelaunch.control import messages as m
from forgelaunch.coordinator import join, outcome, shutdown
from forgelaunch.coordinator.admission import Admission, still_importing
from forgelaunch.coordinator.attempt import Attempt, Launch
from forgelaunch.coordinator.cluster import Cluster, Member
from forgelaunch.coordinator.host_checks import HostChecks
from forgelaunch.coordinator.join import Starter
from forgelaunch.coordinator.lineup import line_up
from forgelaunch.coordinator.network import Networks
from forgelaunch.coordinator.notices import Notices
from forgelaunch.coordinator.outcome import Outcome
from forgelaunch.coordinator.training import Training
from forgelaunch.diagnosis import failures
from forgelaunch.diagnosis.fault import Fault, folded, merged
from forgelaunch.errors import Faulted
from forgelaunch.runs.report import PREEMPTED, AttemptReport
from forgelaunch.text import count, listed, signal_name

_LAST_CALL_S = 30.0  # torchrun's default


@dataclass(frozen=True, kw_only=True)
class Shape:
    """How many nodes the job needs, and what it is for."""

    least: int
    most: int
    unnamed: bool = False
    """Nodes arrive with no rank, and may go on arriving while the job runs."""
    distinct: bool = False
    """Two names for one machine are a mistake."""
    probe: bool = False
    quick: bool = False
    hang_grace_s: float = 1.0


class Coordinator:
    def __init__(self, cluster: Cluster, starter: Starter, shape: Shape, launch: Launch) -> None:
        self.cluster, self._starter, self._shape, self._launch = cluster, starter, shape, launch
        self._settings = settings = launch.settings
        self.networks = Networks(cluster, settings, every_pair=shape.probe)
        self._host_checks = HostChecks(cluster, settings, probe=shape.probe)
        self.admission = Admission(cluster, self.networks, settings, thorough=shape.probe)
        self.notices = Notices(self._deliver)
        cluster.on_notice = self.notices.receive
        self.attempt: Attempt | None = None
        self.training: Training | None = None
        self.active: list[Member] = []
        self.attempts: list[AttemptReport] = []
        self._restarts = self._runs = 0
        self._interruption: Outcome | None = None
        self._work: asyncio.Task[Outcome] | None = None

    async def run(self) -> Outcome:
        """Returns once no worker is left."""
        heartbeat = asyncio.create_task(self.cluster.keep_heartbeat())
        self._work = asyncio.create_task(self._conduct())
        try:
            await asyncio.wait([self._work])
            result = self._interruption or self._work.result()
            if self.attempt:
                number = result.exit_code - 128 if result.status == "interrupted" else signal.SIGTERM
                await shutdown.stop(self.attempt, number, self._settings.shutdown_timeout)
                await self._close(result)
        finally:
            heartbeat.cancel()
        return replace(result, faults=tuple(folded(result.faults)))

    def interrupt(self, number: int) -> None:
        """The first time, the workers get their time to stop. A second Ctrl-C forces."""
        if not self._interruption:
            self.cluster.view.say(
                f"{signal_name(number)}: stopping" + (" (Ctrl-C again to force)" * (number == signal.SIGINT))
            )
            self._end_with(outcome.interrupted(number))
        elif number == signal.SIGINT:
            self.cluster.broadcast(self.cluster.members, m.Stop(signal.SIGKILL, 0))

    def expire(self, seconds: float) -> None:
        """A probe's time is up: blame whatever it was waiting for."""
        waiting = [member for member in self.cluster.members if not member.fault]
        absent = tuple(member.name for member in waiting if not member.inventory)
        silent = [member for member in waiting if member.channel and member.channel.silent_beats > 2]
        slow = [] if self._shape.quick else [member for member in waiting if member.inventory and not member.ready]
        overdue = Fault("timeout", f"The probe did not finish in {seconds:g} s.", "--timeout sets the bound.")
        if hosts := absent or tuple(member.name for member in silent):
            summary = f"{overdue.summary} There is no word from {listed(hosts)}."
            faults = [Fault("absent", summary, overdue.fix, hosts=hosts, exclude=hosts)]
        else:
            faults = [still_importing(member.name, seconds) for member in slow] or self.admission.overdue() or [overdue]
        for member in silent:
            self.cluster.disconnect(member)
        self._end_with(outcome.unhealthy(self.cluster.faults + faults))

    def _end_with(self, result: Outcome) -> None:
        if self._work and self._work.cancel():
            self._interruption = result

    def _deliver(self, number: int) -> None:
        if self.attempt and self.attempt.released:
            self.cluster.broadcast(self.attempt.members, m.Notify(number))
        elif self._settings.requeue and not self._shape.probe:
            self._end_with(Outcome("preempted", PREEMPTED))  # there is nothing to save yet
        else:
            self.cluster.view.say(f"{signal_name(number)} came while no script was running, and was not passed on")

    async def _conduct(self) -> Outcome:
        await self._gather()
        while True:
            result = await self._attempt() if await self._select() else outcome.unhealthy([])
            result = await self._in_context(result)
            ran = self.attempt is not None and self.attempt.released
            if self.attempt:
                await self._close(result)
                if self._go_again(result, ran):
                    continue
            return result

    async def _gather(self) -> None:
        cluster, shape, settings = self.cluster, self._shape, self._settings
        cluster.view.progress("starting the nodes")
        await self._starter.start()
        if shape.unnamed:
            last_call = float(settings.rendezvous_option("last_call_timeout") or _LAST_CALL_S)
            await join.gather_unnamed(
                cluster, shape.least, shape.most + settings.spares, settings.join_timeout, last_call
            )
        else:
            await join.gather(cluster, self._starter, settings.join_timeout, self._can_go_on)
        if shape.distinct:
            join.refuse_twins(cluster)
        self._starter.joined()

    def _can_go_on(self) -> bool:
        standing = sum(not member.fault for member in self.cluster.members)
        needed = 1 if self._shape.probe else self._shape.least
        return standing >= needed and all(fault.exclude for fault in self.cluster.faults)

    async def _select(self) -> bool:
        """Settle on the nodes of the next attempt. False if there are not enough good ones."""
        cluster, shape = self.cluster, self._shape
        while True:
            if shape.unnamed and self.attempts and all(fault.exclude for fault in cluster.faults):
                await join.gather_unnamed(cluster, shape.least, shape.most, self._settings.join_timeout, 0)
            if not self._can_go_on():
                return False
            members = cluster.healthy()
            if not all(member.endpoint for member in members):
                if len(members) > 1:
                    cluster.view.progress(f"checking the links between {len(members)} nodes")
                cluster.condemn(await self.networks.choose(members))
            elif not shape.quick and not all(member.ready for member in members):
                await self.admission.await_torch(members)
            elif faults := self._host_checks.check(members):
                cluster.condemn(faults)
            elif self._line_up(members):
                break
        if not shape.probe:
            for fault in folded(cluster.faults):
                cluster.warn(replace(fault, fix=f"Going on without {listed(fault.exclude)}."))
            cluster.faults.clear()
        return True

    def _line_up(self, healthy: list[Member]) -> bool:
        """Whether the nodes are set. A spare that is larger than the host it replaces must first be prepared again."""
        before = self.active or self.cluster.members[: self._shape.most]
        try:
            sizes = line_up(before, healthy, self._shape.most, self._size_of)
        except Faulted as error:
            self.cluster.condemn(error.faults)
            return False
        self.active = healthy if self._shape.probe else list(sizes)
        too_large = [member for member, size in sizes.items() if size != self._size_of(member)]
        for member in too_large:
            member.prepare(sizes[member])
        return not too_large

    def _size_of(self, member: Member) -> int:
        if self._shape.probe or self._shape.least < self._shape.most:
            return 0
        known = member.ready or member.inventory
        return known.workers if known else 0 if self._settings.nproc_per_node else member.host.slots or 0

    async def _attempt(self) -> Outcome:
        if self._shape.quick:
            return outcome.OK
        attempt = self.attempt = Attempt(self.cluster, self.active, len(self.attempts))
        only_check = self._shape.probe or self.admission.wants_bandwidth()
        try:
            await self.admission.pass_gate(attempt, self._launch, self._runs, release=not only_check)
        except Faulted as error:
            await attempt.stop()
            return outcome.unhealthy(list(error.faults))
        if only_check:
            await attempt.stop()
            return outcome.OK if self._shape.probe else outcome.REGROUP
        self._runs += 1
        self.cluster.view.progress("")
        self.training = Training(attempt, self.networks, self._settings, self._shape.hang_grace_s)
        will_restart = self._restarts < self._settings.max_restarts
        return await self.training.watch(will_restart=will_restart, preempted=self._preempted, newcomer=self._newcomer)

    def _newcomer(self) -> bool:
        room = self._shape.unnamed and len(self.active) < self._shape.most
        return room and any(member.ready and member not in self.active for member in self.cluster.healthy())

    def _preempted(self) -> bool:
        return self.notices.warned(forever=self._settings.requeue)

    async def _in_context(self, result: Outcome) -> Outcome:
        """What `result` means, given what has happened to the job as a whole."""
        cluster, members = self.cluster, self.active or self.cluster.members
        signalled = result != outcome.OK and any(member.stop_signal for member in members)
        # A scheduler signals every node at once, and that is no fault of the first one heard from.
        if signalled and await cluster.until(lambda: all(member.stop_signal for member in members), 0.5):
            return outcome.interrupted(members[0].stop_signal)
        if result.status == "unhealthy" or (self._shape.probe and cluster.faults):
            result = outcome.unhealthy([*cluster.faults, *result.faults])
        warned = self._preempted() and self._runs and not any(map(failures.is_bug, result.faults))
        if warned and (self._settings.requeue or result.exit_code == PREEMPTED):
            return Outcome("preempted", PREEMPTED)
        return result

    async def _close(self, result: Outcome) -> None:
        attempt = self.attempt
        assert attempt
        await attempt.close()
        self.attempt = self.training = None
        hosts = tuple(dict.fromkeys(member.name for member in attempt.members))
        logs = f"attempt-{attempt.number}"
        self.attempts.append(
            AttemptReport(attempt.number, result.status, result.exit_code, hosts, merged(folded(result.faults)), logs)
        )

    def _go_again(self, result: Outcome, ran: bool) -> bool:
        cluster, settings, shape = self.cluster, self._settings, self._shape
        if result != outcome.REGROUP and (shape.probe or result.status in ("ok", "interrupted", "preempted")):
            return False
        may_restart = ran and self._restarts < settings.max_restarts
        if result.unhealable or self._preempted():
            if may_restart:
                why = "a restart would fail in the same way" if result.unhealable else "the job is being preempted"
                cluster.view.say(f"not restarting: {why}")
            return False
        out = {host for fault in result.faults for host in fault.exclude}
        left = sum(member.name not in out for member in cluster.healthy())
        may_wait = shape.unnamed and (shape.least < shape.most or may_restart)
        if result == outcome.REGROUP:
            if ran:
                cluster.view.say("a node has joined: starting again with it")
        elif out and all(fault.exclude for fault in result.faults) and (left >= shape.least or may_wait):
            self._restarts += left < shape.least == shape.most
            cluster.condemn([fault for fault in result.faults if fault not in cluster.faults])
        elif may_restart and not any(member.fault or not member.channel for member in self.active):
            self._restarts += 1
            for fault in result.faults:
                cluster.view.warn(fault)
            cluster.view.say(f"restarting ({self._restarts} of {count(settings.max_restarts, 'restart')})")
        else:
            return False
        for member in cluster.healthy():
            if member.ready:  # ask again, so that the attempt runs the code that is now on disk
                member.prepare()
        return True
