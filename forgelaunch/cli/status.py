"""`forgelaunch status`."""

import os
import shlex
import time
from dataclasses import replace

from forgelaunch import wire
from forgelaunch.cli import drawing, status_view, streams
from forgelaunch.diagnosis import hangs, waits
from forgelaunch.diagnosis.fault import FaultKind
from forgelaunch.runs import asking, folder, report
from forgelaunch.runs.report import HUNG, Report, Status
from forgelaunch.settings import kinds, layers
from forgelaunch.settings.schema import Settings

_MOST_RUNS = 20
_WATCH_S = 2.0
_REDRAW = b"\x1b[H\x1b[J"


def show(run: str | None, stalled_after: str, *, stacks: bool, as_json: bool, watch: bool) -> int:
    """With `watch`, again and again until the run has ended."""
    seconds, found = layers.convert(kinds.SECONDS, stalled_after, "--stalled-after"), folder.find(run)
    while True:
        answer = asking.current([found], thorough=stacks)[0]
        now = _judged(answer, seconds)
        if as_json:
            streams.write(1, (wire.dumps_public(now) + "\n" if watch else report.to_json(now)).encode())
        else:
            drawn = drawing.render(1, *status_view.described(now, stacks=stacks))
            streams.write(1, (_REDRAW if os.isatty(1) else b"\n") + drawn if watch else drawn)
        if not watch or answer.status is not Status.RUNNING or streams.has_lost_its_reader(1):
            return now.exit_code or 0
        time.sleep(_WATCH_S)


def list_runs(as_json: bool) -> int:
    runs = asking.current(folder.recent(_MOST_RUNS), thorough=False)
    runs = [_judged(each, Settings.hang_warning) for each in runs]
    if as_json:
        streams.write(1, report.to_json(runs).encode())
        return 0
    rows = [
        (
            r.run_id or "",
            status_view.when(r.started),
            r.status,
            r.slurm_job_id or "-",
            shlex.join(r.command)[:40] or "probe",
        )
        for r in runs
    ]
    drawing.show(1, drawing.table(["run", "started", "status", "job", "command"], rows))
    return 0


def _judged(now: Report, seconds: float) -> Report:
    """Where nobody waits for anybody, a pause must last longer before it is called a stall."""
    if now.status is not Status.RUNNING:
        return now
    if now.fault and now.fault.kind == FaultKind.HANG and hangs.common_doing(now.ranks) in hangs.EXPLAINED:
        return now
    named = now.fault is not None and (now.fault.hosts or any(map(waits.is_waiting, now.ranks)))
    if now.fault and (now.stalled_seconds or 0) >= (seconds if named else max(seconds, Settings.hang_warning)):
        return replace(now, status=Status.HUNG, exit_code=HUNG, faults=(now.fault,))
    return replace(now, fault=None)
