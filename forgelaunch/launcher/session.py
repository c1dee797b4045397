"""One launch, from the request to the verdict."""

import os
import resource
import time
from collections.abc import Callable
from dataclasses import replace

from forgelaunch import linux
from forgelaunch.coordinator.cluster import Cluster, View
from forgelaunch.coordinator.join import Starter
from forgelaunch.hosts import slurm
from forgelaunch.launcher import leader, requeue
from forgelaunch.launcher.console import Console
from forgelaunch.launcher.follower import Follower
from forgelaunch.launcher.records import Records
from forgelaunch.launcher.request import Request
from forgelaunch.runs import folder
from forgelaunch.runs.report import Report
from forgelaunch.starters import headstart
from forgelaunch.starters.direct import DirectStarter
from forgelaunch.starters.meeting import MeetingStarter
from forgelaunch.starters.slurm import SlurmStarter

_STALLED_READER_S = 10.0


async def launch(request: Request, console: Console, view: View, show: Callable[[Report], None]) -> Report:
    settings, plan = request.settings, request.plan
    linux.raise_limit(resource.RLIMIT_NOFILE)  # a few descriptors for each host
    cluster = Cluster(view, settings.heartbeat_timeout, with_torch=not request.quick)
    cluster.on_output = lambda member, output: console.take(member.name, output, member.send)
    records = Records(settings, cluster.warn)
    console.on_log_error = records.complain
    run_id = folder.new_run_id()
    base = Report(
        status="running",
        run_id=run_id,
        command=request.command(),
        slurm_job_id=slurm.job_id(os.environ) or None,
        slurm_task_job_id=os.environ.get("SLURM_JOB_ID"),
        started=time.time(),
        launcher=folder.this_process(),
    )

    starter = _starter(request, cluster, run_id)
    again = False
    if plan.meeting and isinstance(starter, MeetingStarter) and not await starter.take_chair():
        follower = Follower(request, plan.meeting, console, view, records, base)
        ended = await follower.follow()
        # srun puts every task's output on one screen, where one verdict is enough.
        silent = bool(plan.meeting.names) and (follower.heard_verdict or ended.status == "interrupted")
    else:
        # A probe may run every minute, so it keeps a folder only when asked to.
        console.logs = records.open(run_id) if request.entry or settings.run_dir else None
        base = replace(base, run_dir=str(records.folder) if records.folder else None)
        ended, again = await leader.lead(request, cluster, starter, records, base)
        silent = False
    if not silent:
        show(ended)
    if again:
        await console.flush(1)
        await requeue.requeue(ended, view)
    records.close()
    await console.flush(1 if ended.status == "interrupted" else _STALLED_READER_S)
    return ended


def _starter(request: Request, cluster: Cluster, run_id: str) -> Starter:
    plan, settings = request.plan, request.settings
    if plan.meeting:
        return MeetingStarter(cluster, plan.meeting, request.job, settings, run_id)
    members = [cluster.add(host) for host in plan.hosts]
    if plan.way != "local":
        headstart.discard()  # this host may not be among them, and the others are slower anyway
    if plan.way == "srun":
        return SlurmStarter(cluster, request.job, settings.join_timeout)
    return DirectStarter(cluster, members, request.job, settings, local_only=plan.way == "local")
