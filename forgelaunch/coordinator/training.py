"""An attempt whose script runs: waiting for it to end, stopping its workers, and saying what happened."""

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from forgelaunch.checks import hosts
from forgelaunch.checks.checklist import Checklist
from forgelaunch.cluster.attempt import Attempt
from forgelaunch.cluster.roster import Node, NodeState, Role
from forgelaunch.cluster.silence import Standstill
from forgelaunch.coordinator import ending
from forgelaunch.coordinator.ending import Cause, Incident
from forgelaunch.coordinator.hang_watch import Discovery, Examination, HangLimit, HangWatch, diagnose_in_thread, examine
from forgelaunch.coordinator.mistakes import FailOn
from forgelaunch.coordinator.phases import Phases, Shape
from forgelaunch.coordinator.policy import Preemption
from forgelaunch.coordinator.signals import Interruption
from forgelaunch.diagnosis import exits, failures, hangs, hardware
from forgelaunch.diagnosis.failures import Failure
from forgelaunch.protocol import orders, updates
from forgelaunch.protocol.evidence import Progress, Snapshot
from forgelaunch.protocol.fault import Fault, FaultKind, merged
from forgelaunch.protocol.report import PREEMPTED

_OTHERS_S = 1.0  # for the other ranks to raise the same error, before they are stopped
_SLOW_STOP_S, _SLOW_TO_STOP_NODES = 2.5, 1000

_STUCK_LOOK_S = 0.3

_RETRY_S = 60.0


class Newcomers:
    def __init__(
        self, attempt: Attempt, phases: Phases, checklist: Checklist, shape: Shape, preemption: Callable[[], Preemption]
    ) -> None:
        self._attempt, self._phases, self._checklist, self._preemption = attempt, phases, checklist, preemption
        self._cluster, self._roster = attempt.cluster, attempt.cluster.roster
        self._has_room = shape.ranks_on_arrival and len(attempt.nodes) < shape.most
        self.one_is_fit = False

    async def watch(self) -> None:
        """Runs until it is cancelled, or one is fit."""
        while True:
            await self._cluster.until(lambda: self._bystanders_faults() or self._waiting(), math.inf)
            self._phases.go_on_despite(self._bystanders_faults(), "It had no ranks, so the job goes on.")
            if (node := self._waiting()) and await self._is_fit(node):
                self.one_is_fit = True
                self._cluster.changes.notify()
                return

    def _waiting(self) -> Node | None:
        if not self._has_room or self._preemption() is Preemption.WARNED:
            return None
        return next((node for node in self._roster.in_state(NodeState.READY) if node.role is not Role.ACTIVE), None)

    def _bystanders_faults(self) -> list[Fault]:
        if not self._roster.unresolved:
            return []
        own = [node.fault for node in self._attempt.nodes if node.fault]
        return [fault for fault in self._roster.unresolved if fault not in own]

    async def _is_fit(self, node: Node) -> bool:
        faults = await self._checklist.dry_run([*self._attempt.nodes, node])
        if own := merged([fault for fault in faults if node.name in fault.hosts]):
            self._roster.mark_failed(node, replace(own, exclude=(node.name,)))
        elif faults:  # they are the running nodes', and would keep the job from starting again
            for fault in faults:
                self._cluster.events.warn(replace(fault, fix=f"The job goes on, and {node.name} has to wait."))
            await asyncio.sleep(_RETRY_S)
        return not faults and node.is_usable


class Training:
    def __init__(
        self,
        attempt: Attempt,
        interruption: Interruption,
        newcomers: Newcomers,
        preemption: Callable[[], Preemption],
        hang_grace_s: float,
        hang_limit: HangLimit,
        fail_on: FailOn,
    ) -> None:
        self._attempt, self._interruption, self._newcomers = attempt, interruption, newcomers
        self._preemption, self._hang_grace_s, self._fail_on = preemption, hang_grace_s, fail_on
        self._cluster, self._shutdown_s = attempt.cluster, attempt.cluster.settings.shutdown_timeout
        self.hang_watch = HangWatch(attempt, preemption, hang_limit)

    def standstill(self) -> Standstill:
        """A stall that the ranks we hear of explain is not held against a silent node."""
        stalls = self.hang_watch.stalls
        return Standstill(0 if stalls.has_own_explanation() else stalls.seconds, stalls.quiet_s)

    async def run(self, *, will_restart: bool) -> list[Incident]:
        """Returns with the workers ended. The nodes' own faults are in the roster."""
        incidents = await self._run_to_an_end(will_restart)
        first, *later = [await self._unless_hardware_explains(each) for each in incidents]
        return [ending.without_torchrun(first, self._attempt.lost_torchruns), *later]

    async def _unless_hardware_explains(self, incident: Incident) -> Incident:
        """A rank's own error comes at once, while a hang, or a time-out, began when the job stopped moving."""
        if incident.cause not in (Cause.FAILED, Cause.HUNG):
            return incident
        attempt, connections = self._attempt, self._cluster.connections
        heard = dict.fromkeys((node for node in attempt.nodes if node not in connections.silent), orders.AskHardware())
        answers = await connections.ask(heard, orders.HARDWARE_S + 1, wait_for_silent=False)
        events = {node.name: each.events for node, each in answers.items() if isinstance(each, updates.HardwareEvents)}
        is_sudden = incident.cause is Cause.FAILED and self._has_own_failure()
        began = incident.at if is_sudden else min(incident.at, self.hang_watch.stalls.progressed_at or incident.at)
        now = time.monotonic()
        faults = hardware.blame(events, now - began + hardware.SLACK_S, incident.faults, now - incident.at)
        if not faults and not any(each.has_steps for each in attempt.progress.values()):
            suspected = hosts.suspicions({node.name: node.ready for node in attempt.nodes})
            faults = hardware.borne_out(suspected, incident.faults)
        return ending.unhealthy(incident.at, faults) if faults else incident

    async def _run_to_an_end(self, will_restart: bool) -> list[Incident]:
        attempt = self._attempt
        while True:
            discovery = await self._await_news()
            if attempt.all_finished():
                return [Incident(time.monotonic(), Cause.FINISHED)]
            if discovery and discovery.incident:
                await self._stop_for(discovery.incident, discovery.examination)
                return [discovery.incident]
            if (incident := self._fail_on.incident) and not attempt.failing:
                # A script that saves when it is told to stop would put these weights in place of good ones.
                number = signal.SIGKILL if incident.faults[0].kind == FaultKind.NOT_FINITE else signal.SIGTERM
                await _stop_scripts(attempt, number, self._shutdown_s)
                return [incident]
            if not attempt.failing:
                return await self._stop_healthy_ranks()
            examination = discovery.examination if discovery else await self._gather_evidence(will_restart)
            cause = await self._likely_cause(examination)
            with self._announcing_slow_stop(cause):
                await self._wait(lambda: not self._exit_handlers_run(), self._shutdown_s)
                if attempt.failing:  # an exit handler can overrule the script's status
                    return await self._stop_after_failure(examination, cause)

    def _has_news(self) -> bool:
        attempt = self._attempt
        ended = attempt.failing or attempt.all_exited() or attempt.is_broken()
        return bool(ended or self._newcomers.one_is_fit or self._interruption.number or self._fail_on.incident)

    async def _await_news(self) -> Discovery | None:
        watching = asyncio.ensure_future(self.hang_watch.run())
        watching.add_done_callback(lambda _: self._cluster.changes.notify())
        admitting = self._cluster.tasks.start(self._newcomers.watch())
        try:
            await self._cluster.until(lambda: watching.done() or self._has_news(), math.inf)
            return watching.result() if watching.done() else None
        finally:
            watching.cancel()
            admitting.cancel()

    async def _stop_for(self, incident: Incident, examination: Examination) -> None:
        if incident.cause is not Cause.HUNG:
            await _stop_scripts(self._attempt, signal.SIGTERM, self._shutdown_s)
            return
        for node in examination.unheard:  # the user has said how long a stall may last
            self._cluster.connections.disconnect(node)
        with self._announcing_slow_stop(merged(incident.faults)):
            await _stop_scripts(self._attempt, signal.SIGTERM, self._hang_grace_s)

    async def _stop_healthy_ranks(self) -> list[Incident]:
        attempt, now = self._attempt, time.monotonic()
        for_newcomer = self._newcomers.one_is_fit and not attempt.is_broken()
        incident = Incident(now, Cause.NEW_NODE) if for_newcomer else ending.unhealthy(now, attempt.errors)
        await _stop_scripts(attempt, self._interruption.number or signal.SIGTERM, self._shutdown_s)
        return [incident, *await self._own_failures()]

    async def _gather_evidence(self, will_restart: bool) -> Examination:
        """The ranks are examined only if none has failed by itself."""
        attempt = self._attempt

        def all_have_ended() -> bool:
            return all(result.script_ended or result.exited for result in attempt.results.values())

        if await self._is_saving_for_preemption():
            await _await_exits(attempt, self._shutdown_s, self._is_interrupted)
        else:
            await self._wait(lambda: all_have_ended() or (will_restart and self._has_own_failure()), _OTHERS_S)
        if self._has_own_failure() or attempt.is_broken() or self._is_interrupted():
            return Examination()
        return await examine(attempt)

    async def _is_saving_for_preemption(self) -> bool:
        """A rank that has saved its part may exit before the others have saved theirs."""
        if self._preemption() is Preemption.NONE or not (failure := await self._blame(Examination())):
            return False
        expected = self._preemption() is Preemption.WARNED or failure.exit_code == PREEMPTED
        return expected and not failures.is_bug(failure.fault)

    async def _likely_cause(self, examination: Examination) -> Fault | None:
        failure = await self._blame(examination)
        return merged(examination.outside_faults()) or (failure.fault if failure else None)

    @contextlib.contextmanager
    def _announcing_slow_stop(self, cause: Fault | None) -> Iterator[None]:
        """Ranks that can save may take long over it, as does any large job, and the cause is known already."""
        text = f"stopping: {cause.headline}" if cause else "stopping"
        seconds = 0 if len(self._attempt.nodes) >= _SLOW_TO_STOP_NODES else _SLOW_STOP_S
        note = asyncio.get_running_loop().call_later(seconds, self._cluster.events.note, text)
        try:
            yield
        finally:
            note.cancel()

    async def _stop_after_failure(self, examination: Examination, cause: Fault | None) -> list[Incident]:
        attempt = self._attempt
        culprits = cause.ranks if cause and cause.kind == FaultKind.HANG else ()
        hung = [each for each in examination.snapshots if each.rank in culprits]
        await _stop_scripts(attempt, self._interruption.number or signal.SIGTERM, self._shutdown_s, hung)
        broken = [ending.unhealthy(time.monotonic(), attempt.errors)] if attempt.is_broken() else []
        if self._has_own_failure() or broken:
            return broken + await self._own_failures()
        if examination.bad_links:
            return [ending.unhealthy(attempt.failed_at, examination.bad_links)]
        return await self._failure_incident(examination)

    def _exit_handlers_run(self) -> bool:
        """The other ranks are left alone meanwhile, as under torchrun, since a save in the background may need them."""
        attempt = self._attempt
        for rank in attempt.failing:
            result = attempt.results[rank]
            is_running = not result.exited and attempt.owners[rank] in self._cluster.connections.connected
            has_work = result.script_ended is not None and result.script_ended.has_exit_work
            if is_running and has_work and not result.abort_due and not attempt.progress[rank].blocked:
                return True
        return False

    async def _own_failures(self) -> list[Incident]:
        return await self._failure_incident(Examination()) if self._has_own_failure() else []

    async def _failure_incident(self, examination: Examination) -> list[Incident]:
        at = self._attempt.failed_at
        if failure := await self._blame(examination):
            return [
                Incident(at, Cause.FAILED, failure.exit_code, (failure.fault,), lasting_error=failure.lasting_error)
            ]
        return [ending.unhealthy(at, ())]

    def _has_own_failure(self) -> bool:
        return any(exits.is_root(self._attempt.results[rank]) for rank in self._attempt.failing)

    async def _blame(self, examination: Examination) -> Failure | None:
        """None if the only ranks to fail were those that their nodes had stopped."""
        results, version = list(self._attempt.results.values()), self._attempt.nccl_version
        if not any(map(exits.code_of, results)):
            return None
        try:
            return await diagnose_in_thread(lambda: failures.blame(results, examination.snapshots, version))
        except Exception as error:
            self._cluster.events.warn_of_error(error)
            return failures.undiagnosed(results)

    def _is_interrupted(self) -> bool:
        return bool(self._interruption.number)

    async def _wait(self, condition: Callable[[], bool], seconds: float) -> None:
        await self._cluster.until(lambda: condition() or self._is_interrupted(), seconds)


async def _stop_scripts(attempt: Attempt, number: int, seconds: float, hung: Sequence[Snapshot] = ()) -> None:
    """Signal `number`, then SIGKILL after `seconds`. `hung` shows where each culprit of a hang was."""
    with _killing_stuck_ranks(attempt, hung):
        await attempt.stop(number, seconds)


async def _await_exits(attempt: Attempt, seconds: float, give_up: Callable[[], bool]) -> None:
    """With no signal sent."""
    with _killing_stuck_ranks(attempt, ()):
        await attempt.cluster.until(lambda: attempt.all_exited() or give_up(), seconds)


@contextlib.contextmanager
def _killing_stuck_ranks(attempt: Attempt, hung: Sequence[Snapshot]) -> Iterator[None]:
    """A rank that waits on the GPU runs no signal handler, and NCCL does not tell it of a dead peer on its host."""

    async def keep_looking() -> None:
        while True:
            await asyncio.sleep(_STUCK_LOOK_S)
            for rank in await _stuck_ranks(attempt, hung):
                attempt.send([attempt.owners[rank]], orders.Kill(rank))

    looking = attempt.cluster.tasks.start(keep_looking())
    try:
        yield
    finally:
        looking.cancel()


async def _stuck_ranks(attempt: Attempt, hung: Sequence[Snapshot]) -> set[int]:
    connected, results = attempt.cluster.connections.connected, attempt.results
    lost = {rank for rank, node in attempt.owners.items() if node not in connected}
    running = {rank for rank, result in results.items() if not result.exited} - lost
    dead = (results.keys() - running) | attempt.failing
    hung_at = {each.rank: each.stacks.main for each in hung}
    blocked = any(attempt.progress.get(rank, Progress()).blocked for rank in running)
    if not (dead and blocked) and running.isdisjoint(hung_at):
        return set()
    snapshots = [*(await attempt.inspect(thorough=True)).snapshots, *map(attempt.last_known, lost)]
    # A culprit that has moved is acting on the signal.
    stuck = {each.rank for each in snapshots if hung_at.get(each.rank) == each.stacks.main}
    return (stuck | await diagnose_in_thread(lambda: hangs.stranded(snapshots, dead | stuck))) & running
