"""The answer to `forgelaunch status`: the report so far, with each rank as it is now."""

from dataclasses import replace

from forgelaunch.cluster.attempt import Attempt
from forgelaunch.coordinator.hang_watch import HangWatch
from forgelaunch.diagnosis import stacks
from forgelaunch.runs.report import Report

_STALL_S = 2.0


async def report(so_far: Report, attempt: Attempt | None, watch: HangWatch | None, *, with_stacks: bool) -> Report:
    """A stalled job's `fault` says whom it waits for."""
    snapshots, fault = [], None
    if watch and watch.stalls.seconds > _STALL_S:
        examination, fault = await watch.diagnose()
        snapshots = examination.snapshots
    elif attempt:
        snapshots = (await attempt.inspect(thorough=with_stacks)).snapshots
    if with_stacks:
        snapshots = [replace(each, stack=stacks.text(each.stacks)) for each in snapshots]
    return replace(so_far, ranks=tuple(snapshots), stalled_seconds=watch.stalls.seconds if watch else 0, fault=fault)
