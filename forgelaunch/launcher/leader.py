"""A launcher that is the job's coordinator."""

import asyncio
import contextlib
import os
import signal
import time
from dataclasses import replace

from forgelaunch.control import messages as m
from forgelaunch.coordinator import reporting
from forgelaunch.coordinator.attempt import Launch
from forgelaunch.coordinator.cluster import Cluster
from forgelaunch.coordinator.job import Coordinator, Shape
from forgelaunch.coordinator.join import Starter
from forgelaunch.launcher import requeue, signals
from forgelaunch.launcher.records import Records
from forgelaunch.launcher.request import Request, terminal
from forgelaunch.runs import asking, folder
from forgelaunch.runs.report import Report

_GOODBYE_S = 5.0


async def lead(
    request: Request, cluster: Cluster, starter: Starter, records: Records, base: Report
) -> tuple[Report, bool]:
    """The final report, and whether the job is to be requeued."""
    coordinator = _coordinator(request, cluster, starter, base)
    settings, loop = request.settings, asyncio.get_running_loop()
    signals.handle(settings, coordinator.interrupt, lambda number: coordinator.notices.receive(number, None))
    loop.add_signal_handler(signal.SIGWINCH, lambda: cluster.broadcast(coordinator.active, terminal()))
    for note in request.plan.notes:
        cluster.warn(note)
    if request.plan.way in ("ssh", "srun") and os.isatty(0) and request.entry:
        _relay_typing(coordinator)
    if request.timeout_s:
        _bound_probe(coordinator, request.timeout_s, request.gpu_timeout_s, base.started or 0)
    answering = asyncio.create_task(_answer_questions(coordinator, records, base))
    try:
        result = await coordinator.run()
        ended, again = replace(reporting.final(base, coordinator, result), ended=time.time()), False
        if settings.requeue and request.entry:
            ended, again = await requeue.decide(
                ended, warned=coordinator.notices.warned(forever=True), most=settings.max_requeues
            )
        ended = records.without_secrets(ended)
        records.write(ended)
        # Only launchers elsewhere need the report, and a large job's node list is not for each of them.
        brief = replace(ended, nodes=ended.nodes[:256], attempts=ended.attempts[-16:] if len(ended.nodes) < 256 else ())
        cluster.broadcast(
            cluster.members, m.Finish(brief if request.plan.way == "self" else Report(status=ended.status))
        )
    finally:
        answering.cancel()
        loop.remove_reader(0)
    goodbye = min(_GOODBYE_S, 0.1 * request.timeout_s) if request.timeout_s else _GOODBYE_S
    await asyncio.gather(
        starter.close(goodbye), cluster.until(lambda: not any(each.channel for each in cluster.members), goodbye)
    )
    return ended, again


def _coordinator(request: Request, cluster: Cluster, starter: Starter, base: Report) -> Coordinator:
    plan, settings = request.plan, request.settings
    unnamed = plan.meeting is not None and plan.meeting.rank is None
    # A hung rank rarely acts on SIGTERM, so it gets the usual time only if the user has asked for it.
    patient = "shutdown_timeout" in request.resolved.origins
    shape = Shape(
        least=plan.least,
        most=plan.most,
        unnamed=unnamed,
        distinct=plan.way == "ssh",
        probe=request.entry is None,
        quick=request.quick,
        hang_grace_s=settings.shutdown_timeout if patient else 1.0,
    )
    if request.timeout_s:  # one host that never arrives must leave time to check the others
        settings = replace(settings, join_timeout=min(settings.join_timeout, request.timeout_s / 2))
    run_id = base.run_id or ""
    run_folder = base.run_dir or str(folder.runs_root() / run_id)
    return Coordinator(
        cluster,
        starter,
        shape,
        Launch(settings, run_id, run_folder, plan.store_port, unnamed and plan.least < plan.most),
    )


def _bound_probe(coordinator: Coordinator, seconds: float, on_gpus_s: float, started: float) -> None:
    def expire() -> None:
        on_gpus = any(member.ready and member.ready.backend == "nccl" for member in coordinator.cluster.members)
        if on_gpus and on_gpus_s > seconds:
            _bound_probe(coordinator, on_gpus_s, on_gpus_s, started)
        else:
            coordinator.expire(seconds)

    # The rest of the bound is for cleaning up.
    asyncio.get_running_loop().call_later(max(0.8 * seconds, seconds - 2) - (time.time() - started), expire)


def _relay_typing(coordinator: Coordinator) -> None:
    """For a breakpoint on a rank 0 that is on another host. A local one reads the terminal itself."""
    loop = asyncio.get_running_loop()

    def typed() -> None:
        attempt = coordinator.attempt
        local = attempt and attempt.owners[0].inventory and attempt.owners[0].inventory.reads_stdin
        with contextlib.suppress(OSError):
            if attempt and attempt.released and not local and not _in_background():
                attempt.owners[0].send(m.Input(data := os.read(0, 4096)))
                if data:
                    return
        loop.remove_reader(0)
        loop.call_later(1, loop.add_reader, 0, typed)

    loop.add_reader(0, typed)


def _in_background() -> bool:
    """Reading the terminal from there would stop this process."""
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:  # it is not our controlling terminal
        return False


async def _answer_questions(coordinator: Coordinator, records: Records, base: Report) -> None:
    """Serve `forgelaunch status`, and keep the stored report in step with the job."""
    stored = None
    while True:
        state = len(coordinator.attempts), bool(coordinator.training), len(coordinator.cluster.warnings)
        if state != stored:
            stored = state
            records.write(records.without_secrets(reporting.so_far(base, coordinator)))
        await asyncio.sleep(asking.POLL_S)
        # In a thread, since a shared home folder can stall.
        if records.folder and (questions := await asyncio.to_thread(asking.questions, records.folder)):
            now = await reporting.live(base, coordinator, stacks=any(questions.values()))
            for question in questions:
                asking.answer(question, records.without_secrets(now))
