"""A launcher whose coordinator is elsewhere."""

import asyncio
import math
from dataclasses import replace
from functools import partial

from forgelaunch.launcher.context import Context
from forgelaunch.notifications import hooks
from forgelaunch.rendezvous.calling import TakeLead
from forgelaunch.rendezvous.follower import Follower
from forgelaunch.rendezvous.meeting import Meeting
from forgelaunch.runs.events import Ended
from forgelaunch.runs.report import UNHEALTHY, Report, Status
from forgelaunch.starters import local


async def follow(context: Context, meeting: Meeting, take_lead: TakeLead) -> Report | None:
    """None if this launcher is to lead after all."""
    asked, records = context.asked, context.records
    context.announce_start(None)
    follower = Follower(
        meeting,
        await local.start(asked.settings),
        asked.node_config(asked.plan.hosts[0], "local"),
        context.events,
        start_node=partial(local.start, asked.settings),
        open_folder=partial(records.open, leads=False),
        show=partial(context.show_output, meeting.host),
    )
    context.handle_signals(follower.interrupt, follower.notice)
    bound_s = 0.8 * asked.bound.seconds if asked.bound else math.inf
    verdict = await follower.follow(min(asked.settings.join_timeout, bound_s), take_lead)
    if verdict is None:
        return None
    if records.folder:
        verdict = replace(verdict, run_dir=str(records.folder))
    # srun and mpirun signal every task and put their output on one screen, and the coordinator has the fuller story.
    is_task = bool(meeting.started_by)
    if follower.heard_verdict or not (is_task and follower.interrupted):
        records.store_as_follower(verdict)
    if not (is_task and (follower.heard_verdict or verdict.status is Status.INTERRUPTED)):
        context.show_verdict(verdict)
    if follower.lost_coordinator and asked.entry and meeting.rank in (1, None):  # one is enough, where ranks say which
        await _tell_hooks_of_end(context, verdict)
    return verdict


async def _tell_hooks_of_end(context: Context, verdict: Report) -> None:
    """The coordinator has gone, and cannot."""
    listening = hooks.subscribe(context.asked.settings, context.events, context.tasks)
    context.events.emit(Ended(verdict.status, verdict.exit_code or UNHEALTHY, verdict.fault, verdict.faults))
    await asyncio.gather(*(hook.close() for hook in listening))
