"""One launch, from what the user asked for to the verdict."""

import asyncio
import resource
from collections.abc import Callable, Sequence

from forgelaunch import linux
from forgelaunch.launcher import following, leading, signals
from forgelaunch.launcher.console import Console
from forgelaunch.launcher.context import Context
from forgelaunch.launcher.invocation import Invocation
from forgelaunch.launcher.records import Records
from forgelaunch.rendezvous.leader import RendezvousLeader
from forgelaunch.rendezvous.meeting import Meeting
from forgelaunch.runs import folder
from forgelaunch.runs.report import Report, Status
from forgelaunch.runs.stream import Consumer, EventStream
from forgelaunch.starters import headstart
from forgelaunch.starters.direct import DirectStarter
from forgelaunch.starters.protocol import Starter
from forgelaunch.starters.scheduled import ScheduledStarter
from forgelaunch.waiting import Tasks


async def launch(
    asked: Invocation, console: Console, views: Sequence[Consumer], show_verdict: Callable[[Report], None]
) -> Report:
    settings, plan = asked.settings, asked.plan
    linux.raise_limit(resource.RLIMIT_NOFILE)  # a few descriptors for each host
    events = EventStream(folder.new_run_id(), asked.secrets())
    for view in views:
        events.subscribe(view)
    tasks = Tasks(events.warn_of_error)
    tasks.catch_callback_errors()
    context = Context(asked, events, tasks, console, Records(settings, events), show_verdict)

    if plan.way not in ("local", "self") or settings.node_prefix:
        headstart.discard()  # this host may not be among the nodes, and the others are slower anyway
    if plan.meeting is None:
        ended = await leading.lead(context, _starter(context), plan.hosts)
    else:
        ended = await _lead_or_follow(context, plan.meeting)

    # A reader that pauses gets all the output, as it would from torchrun, unless the user wants an end.
    impatient = asyncio.Event()
    signals.handle(settings, lambda _: impatient.set(), lambda _: None)
    if context.was_signalled or ended.status is Status.INTERRUPTED:
        impatient.set()
    await context.records.close()
    await console.flush(impatient)
    return ended


async def _lead_or_follow(context: Context, meeting: Meeting) -> Report:
    asked = context.asked
    leader = RendezvousLeader(meeting, asked.node_config, asked.settings, context.events.run_id, context.tasks)
    leads = await leader.become_coordinator(meeting)
    if not leads and (verdict := await following.follow(context, meeting, leader.become_coordinator)):
        return verdict
    return await leading.lead(context, leader, leader.hosts)


def _starter(context: Context) -> Starter:
    asked, plan = context.asked, context.asked.plan
    if plan.way == "srun" and plan.scheduler:
        return ScheduledStarter(plan.scheduler, plan.hosts, asked.node_config, asked.settings, context.tasks)
    return DirectStarter(plan.hosts, asked.node_config, asked.settings, context.tasks, local_only=plan.way == "local")
