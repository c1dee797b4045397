"""One launch, from what the user asked for to the verdict."""

import asyncio
import math
import os
import resource
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

from forgelaunch import linux
from forgelaunch.host import devices
from forgelaunch.launcher import leading
from forgelaunch.launcher.console import Console
from forgelaunch.launcher.context import Context, handle_signals
from forgelaunch.launcher.invocation import Invocation
from forgelaunch.launcher.records import Records
from forgelaunch.protocol.local import Entry
from forgelaunch.protocol.report import UNHEALTHY, Report, Status
from forgelaunch.runs import folder, hooks
from forgelaunch.runs.events import Consumer, Ended, EventStream
from forgelaunch.settings.layers import Resolved
from forgelaunch.settings.schema import OPTIONS, Settings, flag
from forgelaunch.starters import headstart
from forgelaunch.starters.direct import DirectStarter
from forgelaunch.starters.follower import Follower, TakeLead
from forgelaunch.starters.leader import RendezvousLeader
from forgelaunch.starters.meeting import Meeting
from forgelaunch.starters.process import start_local_node
from forgelaunch.starters.scheduled import ScheduledStarter
from forgelaunch.starters.starter import Starter
from forgelaunch.waiting import Tasks

_NEED_OUR_NODES = (
    "config_file",
    "num_processes",
    "mixed_precision",
    "node_prefix",
    "interface",
    "interfaces",
    "detach",
)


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
    handle_signals(settings, lambda _: impatient.set(), lambda _: None)
    if context.was_signalled or ended.status is Status.INTERRUPTED:
        impatient.set()
    await context.records.close()
    await console.flush(impatient)
    return ended


async def _lead_or_follow(context: Context, meeting: Meeting) -> Report:
    asked = context.asked
    leader = RendezvousLeader(meeting, asked.node_config, asked.settings, context.events.run_id, context.tasks)
    leads = await leader.become_coordinator(meeting)
    if not leads and (verdict := await _follow_leader(context, meeting, leader.become_coordinator)):
        return verdict
    return await leading.lead(context, leader, leader.hosts)


def _starter(context: Context) -> Starter:
    asked, plan = context.asked, context.asked.plan
    if plan.way == "srun" and plan.scheduler:
        return ScheduledStarter(plan.scheduler, plan.hosts, asked.node_config, asked.settings, context.tasks)
    return DirectStarter(plan.hosts, asked.node_config, asked.settings, context.tasks, local_only=plan.way == "local")


async def _follow_leader(context: Context, meeting: Meeting, take_lead: TakeLead) -> Report | None:
    """None if this launcher is to lead after all."""
    asked, records = context.asked, context.records
    context.announce_start(None)
    follower = Follower(
        meeting,
        await start_local_node(asked.settings),
        asked.node_config(asked.plan.hosts[0], "local"),
        context.events,
        start_node=partial(start_local_node, asked.settings),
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


def can_hand_over(settings: Settings) -> bool:
    """Whether the workers would be the same."""
    return not any(getattr(settings, name) for name in _NEED_OUR_NODES)


def _torchrun_command(resolved: Resolved, entry: Entry) -> list[str]:
    """With those of torchrun's flags that were given, in whatever way."""
    settings, flags = resolved.settings, []
    for name in (name for name, option in OPTIONS.items() if option.torchrun and name in resolved.origins):
        value = getattr(settings, name)
        if isinstance(value, bool):
            flags += [flag(name)] * value
        elif value is not None:
            flags.append(f"{flag(name)}={_text(value)}")
    if not settings.nproc_per_node and (gpus := devices.listing({**os.environ, **settings.env}).entries):
        flags.append(f"--nproc-per-node={len(gpus)}")
    return [settings.interpreter(), "-m", "torch.distributed.run", *flags, entry.target, *entry.arguments]


def hand_over_to_torchrun(resolved: Resolved, entry: Entry) -> NoReturn:
    settings, words = resolved.settings, _torchrun_command(resolved, entry)
    variables = {**os.environ, **settings.env}
    if settings.library_path:
        folders = (*settings.library_path, variables.get("LD_LIBRARY_PATH", ""))
        variables["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    os.execvpe(words[0], words, variables)


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return ":".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
