"""Where in a SLURM job this process is.

The variables alone cannot tell. sbatch, salloc and srun each pass their caller's variables on, so a batch script can
have those of a step that is long gone, and a step those of the terminal that it was started from.
"""

import enum
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from forgelaunch import linux
from forgelaunch.schedulers import slurm_environment

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch, extern and interactive steps
_STEP_IN_TITLE = re.compile(r"slurmstepd: \[(\d+)\.(\w+)")
_STEP_IN_CGROUP = re.compile(r"(?:/job_(\d+))?/step_(\w+)")  # SLURM 26.05 no longer puts the job's id there


class Place(enum.Enum):
    OUTSIDE = enum.auto()
    """The job did not start this process, as after salloc on a login node."""
    BATCH_SCRIPT = enum.auto()
    INTERACTIVE_STEP = enum.auto()
    """salloc's shell on the first node, which holds no resources."""
    PTY_SHELL = enum.auto()
    """Typed in `srun --pty bash`. That step holds resources, and its other tasks will never start us."""
    TASK = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Task:
    """What the kernel shows of the process that SLURM started. A container or hidepid can hide any of it."""

    job: str = ""
    step: str = ""
    """A number, `batch` or `interactive`."""
    runs_batch_script: bool = False
    has_job_control: bool = False
    """It has a terminal, and a shell has given this process a group of its own."""


def observe(environ: Mapping[str, str]) -> Task | None:
    """None if SLURM started no task."""
    if not (pid := environ.get("SLURM_TASK_PID", "")).isdecimal():
        return None
    task = linux.process_status(int(pid))
    title = linux.read(f"/proc/{task.parent}/cmdline") if task else ""
    named = _STEP_IN_TITLE.match(title) or _STEP_IN_CGROUP.search(linux.read("/proc/self/cgroup"))
    nearest = task or linux.process_status(os.getpid())
    first_group = task.group if task else os.getsid(0)
    return Task(
        job=(named[1] or "") if named else "",
        step=named[2] if named else "",
        runs_batch_script="/slurm_script\0" in linux.read(f"/proc/{pid}/cmdline"),
        has_job_control=bool(nearest and nearest.has_terminal) and os.getpgrp() != first_group,
    )


def decide(environ: Mapping[str, str], task: Task | None) -> Place:
    if task and _is_of_another_job(environ, task):
        return Place.OUTSIDE
    if task and (task.step == "batch" or task.runs_batch_script):
        return Place.BATCH_SCRIPT
    number = environ.get("SLURM_STEP_ID", "")
    if not number.isdecimal() or int(number) >= _FIRST_SPECIAL_STEP:
        if "SLURMD_NODENAME" not in environ:
            return Place.OUTSIDE
        return Place.INTERACTIVE_STEP if number and "SLURM_PTY_PORT" in environ else Place.BATCH_SCRIPT
    if task and not task.step and _step_contradicts_job(environ):
        return Place.BATCH_SCRIPT
    if task and task.has_job_control and "SLURM_PTY_PORT" in environ:
        return Place.PTY_SHELL
    return Place.TASK


def _is_of_another_job(environ: Mapping[str, str], task: Task) -> bool:
    """The components of a heterogeneous job have ids of their own."""
    return task.job not in ("", environ.get("SLURM_JOB_ID")) and not slurm_environment.is_heterogeneous(environ)


def _step_contradicts_job(environ: Mapping[str, str]) -> bool:
    """A batch script is task 0, and has fresh values of the first of each pair. In a step each pair agrees."""
    pairs = (("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), ("SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"))
    differ = any(environ.get(own, environ.get(steps)) != environ.get(steps) for own, steps in pairs)
    elsewhere = slurm_environment.step_hosts(environ)[:1] != [environ.get("SLURMD_NODENAME")]
    return environ.get("SLURM_PROCID") == "0" and (differ or elsewhere)
