"""`forgelaunch status`."""

import shlex
import time
from dataclasses import replace

from rich.console import RenderableType

from forgelaunch.cli import drawing, streams, verdict
from forgelaunch.diagnosis import waits
from forgelaunch.diagnosis.evidence import Snapshot
from forgelaunch.diagnosis.stacks import in_full
from forgelaunch.runs import asking, folder, report
from forgelaunch.runs.report import HUNG, Report, Status
from forgelaunch.settings import kinds, layers
from forgelaunch.settings.schema import Settings

_MOST_RUNS = 20
_MOST_RANKS = 64


def show(run: str | None, stalled_after: str, *, stacks: bool, as_json: bool) -> int:
    seconds = layers.convert(kinds.SECONDS, stalled_after, "--stalled-after")
    now = _judged(asking.current([folder.find(run)], thorough=stacks)[0], seconds)
    if as_json:
        streams.write(1, report.to_json(now).encode())
    else:
        drawing.show(1, *_described(now, stacks))
    return now.exit_code or 0


def list_runs(as_json: bool) -> int:
    runs = asking.current(folder.recent(_MOST_RUNS), thorough=False)
    runs = [_judged(each, Settings.hang_warning) for each in runs]
    if as_json:
        streams.write(1, report.to_json(runs).encode())
        return 0
    rows = [
        (r.run_id or "", _when(r), r.status, r.slurm_job_id or "-", shlex.join(r.command)[:40] or "probe") for r in runs
    ]
    drawing.show(1, drawing.table(["run", "started", "status", "job", "command"], rows))
    return 0


def _judged(now: Report, seconds: float) -> Report:
    """Where nobody waits for anybody, a pause must last longer before it is called a stall."""
    if now.status is not Status.RUNNING:
        return now
    named = now.fault is not None and (now.fault.hosts or any(map(waits.is_waiting, now.ranks)))
    if now.fault and (now.stalled_seconds or 0) >= (seconds if named else max(seconds, Settings.hang_warning)):
        return replace(now, status=Status.HUNG, exit_code=HUNG, faults=(now.fault,))
    return replace(now, fault=None)


def _described(now: Report, stacks: bool) -> list[RenderableType]:
    code = f" (exit status {now.exit_code})" if now.ended else ""
    heading = f"Run {now.run_id}: {now.status}{code}\n{shlex.join(now.command) or 'probe'}, started {_when(now)}"
    parts: list[RenderableType] = [drawing.plain(heading, "bold")]
    if now.ranks:
        culprits = set(now.fault.ranks if now.fault else ())
        shown = sorted(
            sorted(now.ranks, key=lambda each: each.rank not in culprits)[:_MOST_RANKS], key=lambda each: each.rank
        )
        parts += ["", drawing.table(["rank", "host", "pid", "state", "collectives", "CPU", "memory"], map(_row, shown))]
        if len(now.ranks) > len(shown):
            parts.append(drawing.plain(f"... and {len(now.ranks) - len(shown)} more; --json has them all"))
    if stacks and now.ranks:
        parts += ["", drawing.verbatim(in_full(now.ranks))]
        now = replace(now, faults=tuple(replace(fault, detail="") for fault in now.faults))
    parts += ["", *verdict.verdict(replace(now, run_dir=None)), drawing.verbatim(f"Logs: {now.run_dir}", "dim")]
    return parts


def _row(each: Snapshot) -> list[str]:
    state = f"in {each.progress.waiting}" if waits.is_waiting(each) else each.state
    issued = sum(each.progress.groups.values())
    return [
        str(each.rank),
        each.host,
        str(each.pid),
        state,
        str(issued),
        f"{each.cpu_percent:.0f}%",
        f"{each.memory_bytes >> 20} MiB",
    ]


def _when(run: Report) -> str:
    return time.strftime("%m-%d %H:%M", time.localtime(run.started or 0))
