"""A launcher that is the job's coordinator."""

import asyncio
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import Role
from forgelaunch.cluster.start_orders import StartOrders
from forgelaunch.coordinator.job import Job
from forgelaunch.coordinator.phases import Shape
from forgelaunch.coordinator.policy import NOT_IN_SLURM, Finish, Requeue
from forgelaunch.coordinator.probe import Probe
from forgelaunch.launcher import kept_hosts, provenance, stdin
from forgelaunch.launcher.context import Context
from forgelaunch.launcher.invocation import Invocation, relays_typing, terminal
from forgelaunch.protocol import orders
from forgelaunch.protocol.fault import merged
from forgelaunch.protocol.report import Report
from forgelaunch.runs import folder, hooks
from forgelaunch.runs.events import Ended
from forgelaunch.runs.history import HistoryRecorder
from forgelaunch.settings import nodelist
from forgelaunch.settings.hostfile import Host
from forgelaunch.starters.scheduler import Scheduler
from forgelaunch.starters.starter import Starter

_GOODBYE_S = 5.0
_HANG_GRACE_S = 1.0
_LATE_ANSWER_S = 2.0
_MOST_NODES_SENT, _MOST_ATTEMPTS_SENT = 256, 16


async def lead(context: Context, starter: Starter, hosts: Sequence[Host | None]) -> Report:
    """`hosts` holds those that are expected, with None for one whose name is not known yet."""
    asked, events, records = context.asked, context.events, context.records
    if asked.entry or asked.settings.run_dir:  # a probe may run every minute, so it keeps a folder only when asked to
        await records.open(events.run_id, leads=True)
    records.record_events()
    listeners = Listeners(context)
    context.announce_start(records.folder)
    if asked.settings.run_dir and records.folder and records.folder.name == events.run_id:
        events.note(f"a live run has {asked.settings.run_dir}, so this one's folder is {records.folder}")
    for warning in asked.notes():
        events.warn(warning)

    cluster = _cluster(context, hosts)
    watching = context.tasks.start(records.watch_disk())
    asking = [context.tasks.start(each) for each in (_ask_scheduler(context), provenance.record(asked, events))]
    decision = await (_probe(context, cluster, starter) if asked.bound else _run(context, cluster, starter))
    await asyncio.wait(asking, timeout=_LATE_ANSWER_S)
    for task in (*asking, watching):
        task.cancel()
    await records.drain()  # so that the report tells of a disk that has failed
    outcome = decision.outcome
    events.emit(Ended(outcome.status, outcome.exit_code, merged(outcome.faults), outcome.faults))
    ended = events.report

    def is_hurried() -> bool:
        return context.was_signalled or isinstance(decision, Requeue)

    if _is_under_mpi(asked):  # which kills every task as soon as one has failed
        context.show_verdict(ended)
        await listeners.close(is_hurried)
        await _flush(context)
        await _dismiss_nodes(asked, cluster, starter, ended)
    else:
        await _dismiss_nodes(asked, cluster, starter, ended)
        context.show_verdict(ended)
        await listeners.close(is_hurried)
    if isinstance(decision, Requeue) and asked.plan.scheduler:
        await _requeue(context, asked.plan.scheduler, decision.exclude)
    return ended


def _cluster(context: Context, hosts: Sequence[Host | None]) -> Cluster:
    asked, settings, plan = context.asked, context.asked.settings, context.asked.plan
    if asked.bound:  # one host that never arrives must leave time to check the others
        settings = replace(settings, join_timeout=min(settings.join_timeout, asked.bound.seconds / 2))
    cluster = Cluster(settings, context.events, context.tasks, context.show_output, with_torch=not asked.quick)
    for place, host in enumerate(hosts):
        cluster.roster.expect(host, Role.ACTIVE if asked.bound or place < plan.most else Role.SPARE)
    return cluster


def _is_under_mpi(asked: Invocation) -> bool:
    return asked.plan.meeting is not None and asked.plan.meeting.started_by == "mpirun"


def _shape(asked: Invocation) -> Shape:
    plan = asked.plan
    return Shape(
        least=plan.least,
        most=plan.most,
        ranks_on_arrival=plan.meeting is not None and plan.meeting.rank is None,
        started_by_hand=plan.meeting is not None and not plan.meeting.started_by,
        started_by_mpi=_is_under_mpi(asked),
        distinct_machines=plan.way == "ssh",
    )


def _start_orders(context: Context) -> StartOrders:
    shape, run_id = _shape(context.asked), context.events.run_id
    return StartOrders(
        settings=context.asked.settings,
        run_id=run_id,
        run_folder=str(context.records.folder or folder.runs_root() / run_id) if context.asked.entry else "",
        store_port=context.asked.plan.store_port,
        elastic_rendezvous=shape.ranks_on_arrival and shape.least < shape.most,
    )


async def _probe(context: Context, cluster: Cluster, starter: Starter) -> Finish:
    assert context.asked.bound
    probe = Probe(cluster, starter, _shape(context.asked), _start_orders(context), context.asked.bound)
    receive = context.handle_signals(probe.interruption.receive, lambda number: None)
    records = context.records
    helpers = list(
        map(context.tasks.start, (records.answer_questions(probe.live_report), records.take_signals(receive)))
    )
    try:
        return await probe.run()
    finally:
        for task in helpers:
            task.cancel()


async def _run(context: Context, cluster: Cluster, starter: Starter) -> Finish | Requeue:
    asked, loop = context.asked, asyncio.get_running_loop()
    # A hung rank rarely acts on SIGTERM, so it gets the usual time only if the user has asked for it.
    hang_grace_s = asked.settings.shutdown_timeout if "shutdown_timeout" in asked.resolved.origins else _HANG_GRACE_S
    job = Job(cluster, starter, _shape(asked), _start_orders(context), asked.plan.scheduler, hang_grace_s)
    receive = context.handle_signals(job.interruption.receive, lambda number: cluster.notice(number, None))
    loop.add_signal_handler(signal.SIGWINCH, lambda: cluster.connections.send(cluster.roster.active, terminal()))
    helpers = [context.tasks.start(context.records.answer_questions(job.live_report))]
    helpers.append(context.tasks.start(context.records.take_signals(receive)))
    if (asked.plan.way != "local" or asked.settings.node_prefix) and relays_typing(asked.settings):
        helpers.append(context.tasks.start(stdin.relay_typing(job, lambda: context.console.typing_rank)))
    elif stdin.is_piped():
        helpers.append(context.tasks.start(stdin.relay_piped(job)))
    try:
        return await job.run()
    finally:
        for task in helpers:
            task.cancel()


async def _dismiss_nodes(asked: Invocation, cluster: Cluster, starter: Starter, ended: Report) -> None:
    connections, cluster.has_ended = cluster.connections, True
    connections.send(connections.connected, orders.Leave(_for_followers(ended, asked)))
    heard = [node for node in cluster.roster.nodes if node in connections.connected and node not in connections.silent]
    told = [*heard, *(node for node in cluster.roster.failed if node.stop_signal)]
    seconds = min(_GOODBYE_S, 0.1 * asked.bound.seconds) if asked.bound else _GOODBYE_S
    await asyncio.gather(
        starter.close(seconds, {node.place for node in told if node.place is not None}),
        cluster.until(lambda: not any(node in connections.connected for node in heard), seconds),
    )


def _for_followers(ended: Report, asked: Invocation) -> Report:
    """Only launchers elsewhere need the report, and a large job's lists are not for each of them."""
    if asked.plan.way != "self":
        return Report(status=ended.status)
    if len(ended.nodes) >= _MOST_NODES_SENT:
        return replace(ended, nodes=ended.nodes[:_MOST_NODES_SENT], attempts=())
    return replace(ended, attempts=ended.attempts[-_MOST_ATTEMPTS_SENT:])


async def _flush(context: Context) -> None:
    at_once = asyncio.Event()
    at_once.set()
    await asyncio.gather(context.records.drain(), context.console.flush(at_once))


async def _ask_scheduler(context: Context) -> None:
    """For what the user should learn at the start. The job does not wait for the answers."""
    asked, scheduler = context.asked, context.asked.plan.scheduler
    warnings = []
    if asked.entry and asked.settings.requeue:
        warnings.append(await scheduler.requeue_warning() if scheduler else NOT_IN_SLURM)
    if scheduler and asked.plan.way != "srun" and not asked.settings.standalone:
        warnings.append(await scheduler.unused_gpus_warning())
    for warning in filter(None, warnings):
        context.events.warn(warning)


async def _requeue(context: Context, scheduler: Scheduler, exclude: Sequence[str]) -> None:
    """The scheduler answers by ending the job, so the report and the verdict are out before that."""
    await _flush(context)
    if warning := await scheduler.requeue(exclude):
        context.events.warn(warning)
    else:
        without = f", without {nodelist.compress(exclude)}" if exclude else ""
        context.events.note(f"job {scheduler.job_id} is requeued{without}")


class _Listener(Protocol):
    async def close(self) -> None: ...


class Listeners:
    def __init__(self, context: Context) -> None:
        settings, stream = context.asked.settings, context.events
        self._all: list[_Listener] = [HistoryRecorder(settings.history_dir, stream, context.tasks)]
        if context.asked.entry:
            self._all += hooks.subscribe(settings, stream, context.tasks)
        if context.asked.entry and settings.keep_warm:
            self._all.append(kept_hosts.KeptHostsRecorder(settings, context.asked.plan.hosts, stream))
        if context.asked.entry and settings.metrics_file:
            from forgelaunch.runs.metrics import MetricsFile  # its library takes a while to load

            self._all.append(MetricsFile(settings.metrics_file, stream))

    async def close(self, is_hurried: Callable[[], bool]) -> None:
        """Each has a bound of its own. Only a webhook that has asked for a long pause can be hurried."""
        closing = asyncio.gather(*(each.close() for each in self._all))
        await asyncio.wait([closing], timeout=2 * hooks.DELIVERY_S + _LATE_ANSWER_S)
        while not (closing.done() or is_hurried()):
            await asyncio.wait([closing], timeout=_LATE_ANSWER_S)
