"""Putting a SLURM job back in the queue."""

import os
import re
import signal
from dataclasses import replace

from forgelaunch.coordinator.cluster import View
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.hosts import nodelist, slurm
from forgelaunch.runs.report import PREEMPTED, Report
from forgelaunch.starters.process import output_of

_SCONTROL_S = 20


async def decide(ended: Report, *, warned: bool, most: int) -> tuple[Report, bool]:
    """The report as it stands with --requeue, and whether to requeue."""
    job = slurm.job_id(os.environ)
    bad_nodes = ended.status == "unhealthy" and bool(ended.faults) and all(fault.exclude for fault in ended.faults)
    # scancel and the time limit both send SIGTERM. Only the clock tells them apart.
    timed_out = warned and job and ended.exit_code == 128 + signal.SIGTERM and await _out_of_time(job)
    if not (ended.status == "preempted" or timed_out or bad_nodes):
        return ended, False
    preempted = replace(ended, status="preempted", exit_code=PREEMPTED)
    done = os.environ.get("SLURM_RESTART_COUNT", "0")
    if job and (not done.isdecimal() or int(done) < most):
        return preempted, True
    why = f"it has been requeued {done} times, and --max-requeues is {most}" if job else "this is not a SLURM job"
    kept = ended if bad_nodes else preempted
    return replace(kept, warnings=(*kept.warnings, Fault("requeue", f"The job is not requeued: {why}."))), False


async def requeue(ended: Report, view: View) -> None:
    """SLURM answers by ending the job, so this comes last."""
    job, bad = slurm.job_id(os.environ), ended.fault.exclude if ended.fault else ()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # for scontrol too
    earlier = (await _show(job)).get("ExcNodeList", "(null)") if bad else "(null)"
    code, said = await output_of("scontrol", "requeue", job, seconds=_SCONTROL_S)
    if bad and not code:  # only a pending job can be given hosts to avoid
        hosts = nodelist.compress([*([] if earlier == "(null)" else nodelist.expand(earlier)), *bad])
        code, said = await output_of("scontrol", "update", f"JobId={job}", f"ExcNodeList={hosts}", seconds=_SCONTROL_S)
    if code:
        view.warn(Fault("requeue", f"scontrol failed for job {job}: {said}", "Submit it with sbatch --requeue."))
    else:
        view.say(f"job {job} is requeued" + (f", without {nodelist.compress(bad)}" if bad else ""))


async def _show(job: str) -> dict[str, str]:
    _, text = await output_of("scontrol", "--oneliner", "show", "job", job, seconds=_SCONTROL_S)
    return dict(reversed(re.findall(r"(\w+)=(\S*)", text)))


async def _out_of_time(job: str) -> bool:
    shown = await _show(job)
    used, limit = (_seconds(shown.get(key, "")) for key in ("RunTime", "TimeLimit"))
    return shown.get("JobState") == "TIMEOUT" or shown.get("Reason") == "TimeLimit" or 0 < limit <= used


def _seconds(text: str) -> int:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)
    days, hours, minutes, seconds = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
