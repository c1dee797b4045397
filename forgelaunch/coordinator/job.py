"""A run from its first node to its verdict: attempts, each followed by what the policy decides."""

import asyncio
import contextlib
import gc
import time
from dataclasses import replace

from forgelaunch.checks.checklist import Checklist
from forgelaunch.cluster.attempt import Attempt, AttemptState
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import NodeState
from forgelaunch.cluster.silence import Standstill
from forgelaunch.cluster.start_orders import StartOrders
from forgelaunch.coordinator import ending, hang_watch, policy
from forgelaunch.coordinator.code import CodeWatch
from forgelaunch.coordinator.ending import Cause, Ending, Incident
from forgelaunch.coordinator.hang_watch import HangLimit
from forgelaunch.coordinator.mistakes import FailOn, MistakeWatch
from forgelaunch.coordinator.performance import PerformanceReport
from forgelaunch.coordinator.phases import Phases, Shape
from forgelaunch.coordinator.policy import Budget, Finish, Members, Preemption, Regroup, Replace, Requeue, Restart
from forgelaunch.coordinator.signals import CutShort, Interruption, Notices
from forgelaunch.coordinator.training import Newcomers, Training
from forgelaunch.protocol import orders
from forgelaunch.protocol.fault import Fault, internal_error, merged, refusal
from forgelaunch.protocol.report import Report, Status
from forgelaunch.runs import folder
from forgelaunch.runs.events import Restarted, ScriptStarted, TrainingSeen
from forgelaunch.starters.scheduler import Scheduler
from forgelaunch.starters.starter import Starter
from forgelaunch.text import signal_name
from forgelaunch.waiting import in_thread

_OBJECTS_A_COLLECTION = 100_000  # at Python's 700, a large job's evidence is scanned again and again as it arrives
_RECALL_S = 5.0


class Job:
    def __init__(
        self,
        cluster: Cluster,
        starter: Starter,
        shape: Shape,
        starts: StartOrders,
        scheduler: Scheduler | None,
        hang_grace_s: float,
    ) -> None:
        """`hang_grace_s` is the time that the ranks of a hung attempt get to stop."""
        self._cluster, self._shape, self._starts = cluster, shape, starts
        self._scheduler, self._hang_grace_s = scheduler, hang_grace_s
        self._settings = settings = cluster.settings
        self._checklist = Checklist(cluster, thorough=False)
        self._phases = Phases(cluster, starter, shape, self._checklist)
        self._training: Training | None = None
        self._recalling: asyncio.Task[None]
        self._performance = PerformanceReport(cluster)
        self._hang_limit, self._fail_on = HangLimit(settings), FailOn(cluster)
        self._trained_on: frozenset[str] = frozenset()
        self._budget = Budget(
            max_restarts=settings.max_restarts,
            give_up_after=settings.give_up_after,
            requeue=settings.requeue,
            max_requeues=settings.max_requeues,
            requeues=scheduler.requeues if scheduler else None,
        )
        self.interruption = Interruption(cluster)
        self._notices = Notices(self._deliver_notice)
        cluster.subscribe_to_notices(self._notices.receive)

    @property
    def attempt(self) -> Attempt | None:
        return self._phases.attempt

    async def run(self) -> Finish | Requeue:
        """Returns once no worker is left."""
        gc.set_threshold(_OBJECTS_A_COLLECTION)
        heartbeat = self._cluster.tasks.start(self._cluster.silence.run(self._standstill))
        try:
            self._recalling = self._cluster.tasks.start(self._recall_requeue())
            ended = await self._run_attempt(first=True)
            await asyncio.wait([self._recalling])
            while True:
                preemption = await self._final_preemption(ended)
                decision = policy.decide(ended, self._members(), self._budget, preemption)
                self._phases.record_attempt(policy.outcome_of(ended, self._budget, preemption))
                if isinstance(decision, Finish | Requeue):
                    return self._finish(decision)
                self._prepare_next_attempt(decision, ended)
                starts, before = self._budget.script_starts, ended
                ended = await self._run_attempt(first=False)
                if ended.cause is Cause.INTERRUPTED and self._budget.script_starts == starts:
                    ended = replace(ended, faults=before.faults)  # the job had not yet recovered from these
        finally:
            heartbeat.cancel()

    async def live_report(self, stacks: bool) -> Report:
        watch = self._training.hang_watch if self._training else None
        so_far = replace(self._cluster.events.report, performance=await self._performance.live())
        return await hang_watch.report_now(so_far, self.attempt, watch, with_stacks=stacks)

    async def _run_attempt(self, *, first: bool) -> Ending:
        try:
            incidents = await self.interruption.unless_cut_short(self._check(first=first))
            if not (incidents or self._fail_on.incident):
                incidents = await self._train()
        except CutShort:
            for finding in self._checklist.unfinished_findings():
                self._cluster.events.warn(finding)
            incidents = [] if self.interruption.number else [Incident(time.monotonic(), Cause.NOTICE)]
        except Exception as error:
            incidents = [ending.unhealthy(time.monotonic(), [internal_error("in the launcher", error)])]
        self._training = None
        finished = not self._fail_on.incident and any(each.cause is Cause.FINISHED for each in incidents)
        if self._settings.tee and self.attempt and self.attempt.all_exited():
            with contextlib.suppress(CutShort):
                await self.interruption.unless_cut_short(self.attempt.await_output())
        await self._phases.close(spare_leftovers=finished and self._settings.leave_running)
        incidents = [*self._phases.node_incidents(), *self._fail_on.applied_to(incidents)]
        return ending.conclude(incidents, await self.interruption.stop_signal())

    async def _check(self, *, first: bool) -> list[Incident]:
        """Returns no incident if the workers may start the script."""
        if first:
            await self._phases.join(enough=self._shape.least)
        if not await self._phases.choose():
            await self._hear_every_node()
            return [ending.unhealthy(time.monotonic(), self._cluster.roster.unresolved)]
        starts = replace(self._starts, script_starts=self._budget.script_starts)
        faults = await self._phases.check_ranks(starts, then_train=True)
        assert self.attempt
        faults = faults or _without_debug_rank(self._settings.debug_rank, len(self.attempt.owners))
        return [ending.unhealthy(time.monotonic(), faults)] if faults or self.attempt.is_broken() else []

    async def _hear_every_node(self) -> None:
        """A requeue would exclude the first nodes to fail, though the others may be about to fail alike."""
        roster = self._cluster.roster
        if self._settings.requeue and self._scheduler:
            await self._cluster.until(lambda: not roster.in_state(NodeState.JOINED), self._settings.init_timeout)

    async def _recall_requeue(self) -> None:
        """What the job's last run had trained, and why it was requeued if its script never started."""
        if not ((scheduler := self._scheduler) and scheduler.requeues):
            return
        with contextlib.suppress(TimeoutError):
            now = self._cluster.events.report
            runs = await in_thread(lambda: folder.before_requeue(scheduler.job_id, now), _RECALL_S)
            requeued = next((run for run in runs if run.status == Status.PREEMPTED), None)
            if requeued and self._settings.requeue and not any(each.script_started for each in requeued.attempts):
                self._budget = replace(self._budget, requeued_for=requeued.faults)
            last = next((run for run in runs if run.command == now.command), None)
            if last and last.trained and last.status != Status.OK:
                self._cluster.events.emit(TrainingSeen(last.trained))
            if last and last.provenance:
                self._cluster.events.add_provenance(code=last.provenance.code)

    async def _train(self) -> list[Incident]:
        attempt, events = self.attempt, self._cluster.events
        assert attempt
        if not self._recalling.done():
            await asyncio.wait([self._recalling])
        attempt.release()
        self._budget = replace(self._budget, script_starts=self._budget.script_starts + 1)
        self._trained_on = frozenset(node.name for node in attempt.nodes)
        events.phase("")
        self._phases.publish_nodes()
        events.emit(ScriptStarted(attempt.number))
        newcomers = Newcomers(attempt, self._phases, self._checklist, self._shape, self._preemption)
        training = self._training = Training(
            attempt, self.interruption, newcomers, self._preemption, self._hang_grace_s, self._hang_limit, self._fail_on
        )
        mistakes, code = MistakeWatch(attempt, events.report.trained), CodeWatch(attempt)
        async with (
            self._performance.following(attempt, training.hang_watch.stalls),
            mistakes.following(),
            code.following(),
        ):
            incidents = await training.run(will_restart=self._budget.restarts < self._budget.max_restarts)
        stretch, renew_after_s = self._performance.last_stretch(), self._settings.renew_restarts_after
        self._budget = policy.budget_after(self._budget, stretch, renew_after_s)
        return incidents

    def _members(self) -> Members:
        usable = set(self._cluster.roster.usable()).intersection(self._cluster.connections.connected)
        nodes = self.attempt.nodes if self.attempt else ()
        active = frozenset(node.name for node in nodes)
        could_shrink = self._shape.ranks_on_arrival and bool(self._trained_on)
        return Members(
            least=self._shape.least,
            most=self._shape.most,
            active=active,
            lost=frozenset(node.name for node in nodes if node not in usable),
            spares=len(usable.difference(nodes)),
            newcomers=active - self._trained_on if could_shrink else frozenset(),
            more_may_come=self._shape.ranks_on_arrival,
            hosts=frozenset(node.name for node in self._cluster.roster.nodes),
        )

    def _prepare_next_attempt(self, decision: Restart | Replace | Regroup, ended: Ending) -> None:
        if isinstance(decision, Restart) or (isinstance(decision, Replace) and decision.uses_restart):
            self._budget = replace(self._budget, restarts=self._budget.restarts + 1)
        self._budget = replace(self._budget, last_error=ended.lasting_error)
        restarts, most, fault = self._budget.restarts, self._budget.max_restarts, merged(ended.faults)
        events = self._cluster.events
        match decision:
            case Restart():
                events.emit(Restarted("failure", restarts, most, fault))
            case Replace(faults):
                self._cluster.roster.record(faults)
                events.emit(Restarted("bad-node", restarts, most, fault))
            case Regroup():
                events.emit(Restarted("new-node", restarts, most))
        # Each is asked again, so that the attempt runs the code that is now on disk, on GPUs that are still well.
        for node in self._cluster.roster.in_state(NodeState.READY):
            self._cluster.prepare(node)

    def _finish(self, decision: Finish | Requeue) -> Finish | Requeue:
        events, roster = self._cluster.events, self._cluster.roster
        explained = {host for fault in decision.outcome.faults for host in fault.hosts}
        explained |= {node.name for node in roster.failed if node.stop_signal}
        aside = [fault for fault in roster.unresolved if fault.hosts and explained.isdisjoint(fault.hosts)]
        self._phases.go_on_despite(aside, "That is not what ended the job.")
        if isinstance(decision, Finish) and decision.note:
            events.note(decision.note)
        if isinstance(decision, Finish) and decision.warning:
            events.warn(decision.warning)
        self._phases.publish_nodes()
        return decision

    def _standstill(self) -> Standstill | None:
        if self._training and self.attempt and self.attempt.state is AttemptState.TRAINING:
            return self._training.standstill()
        return None

    def _preemption(self) -> Preemption:
        if not self._notices.have_come(ever=self._settings.requeue):
            return Preemption.NONE
        return Preemption.WARNED if self._scheduler or self._settings.requeue else Preemption.SIGNALLED

    async def _final_preemption(self, ended: Ending) -> Preemption:
        preemption = self._preemption()
        may_be_the_time_limit = self._settings.requeue and preemption is Preemption.WARNED and ended.stop_signal
        if may_be_the_time_limit and self._scheduler and await self._scheduler.is_out_of_time():
            return Preemption.OUT_OF_TIME
        return preemption

    def _deliver_notice(self, number: int) -> bool:
        """False if it has no effect."""
        if self.attempt and self.attempt.script_started:
            self.attempt.send(self.attempt.nodes, orders.Notify(number))
        elif self._settings.requeue:
            self.interruption.cut_short()  # there is nothing to save yet
        else:
            self._cluster.events.note(f"{signal_name(number)} came while no script was running, and was not passed on")
            return False
        return True


def _without_debug_rank(rank: int | None, size: int) -> list[Fault]:
    if rank is None or rank < size:
        return []
    return [refusal(f"--debug-rank {rank} names no rank: the job's last is {size - 1}.")]
