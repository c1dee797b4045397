"""Where in a SLURM job this process is, and what SLURM's variables say about its allocation and its step.

The variables alone cannot tell the place. sbatch, salloc and srun each pass their caller's variables on, so a batch
script can have those of a step that is long gone, and a step those of the terminal that it was started from.
"""

import enum
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from forgelaunch import linux
from forgelaunch.errors import BadInput
from forgelaunch.settings import nodelist
from forgelaunch.starters.scheduler import JobStep

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch, extern and interactive steps
_STEP_IN_TITLE = re.compile(r"slurmstepd: \[(\d+)\.(\w+)")
_STEP_IN_CGROUP = re.compile(r"(?:/job_(\d+))?/step_(\w+)")  # SLURM 26.05 no longer puts the job's id there


def job_id(environ: Mapping[str, str]) -> str:
    """The id by which scontrol knows this one job. An array's bare id would stand for all of its tasks."""
    if "SLURM_ARRAY_JOB_ID" in environ and "SLURM_ARRAY_TASK_ID" in environ:
        return f"{environ['SLURM_ARRAY_JOB_ID']}_{environ['SLURM_ARRAY_TASK_ID']}"
    return environ.get("SLURM_JOB_ID", "")


def is_heterogeneous(environ: Mapping[str, str]) -> bool:
    return environ.get("SLURM_HET_SIZE", "1") != "1"


def allocation(environ: Mapping[str, str]) -> list[str]:
    """The job's hosts; none outside a job."""
    if is_heterogeneous(environ):
        raise BadInput("heterogeneous SLURM jobs are not supported: use one component, or name hosts with --hosts")
    names = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", "")
    return nodelist.expand(names) if "SLURM_JOB_ID" in environ else []


def step_hosts(environ: Mapping[str, str]) -> list[str]:
    return nodelist.expand(environ.get("SLURM_STEP_NODELIST", ""))


def step(environ: Mapping[str, str]) -> JobStep:
    if is_heterogeneous(environ):
        raise BadInput("heterogeneous SLURM jobs need torchrun's flags: give --nnodes, --node-rank and --master-addr")
    hosts = step_hosts(environ)
    tasks = counts(environ, "SLURM_STEP_TASKS_PER_NODE", len(hosts))
    node, local = _number(environ, "SLURM_NODEID"), _number(environ, "SLURM_LOCALID")
    if node is None or local is None or node >= len(hosts) or local >= tasks[node]:
        raise BadInput(f"SLURM_NODEID={node} and SLURM_LOCALID={local} do not fit SLURM_STEP_NODELIST")
    return JobStep(
        program="srun",
        identity=".".join(environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID")),
        size=sum(tasks),
        rank=sum(tasks[:node]) + local,
        local_size=tasks[node],
        local_rank=local,
        names=tuple(host for host, number in zip(hosts, tasks, strict=True) for _ in range(number)),
        origin=environ.get("SLURM_LAUNCH_NODE_IPADDR", ""),
        gpus_on_node=_number(environ, "SLURM_GPUS_ON_NODE"),
        is_wrapped=_number(environ, "SLURM_TASK_PID") not in (None, os.getpid()),
    )


def counts(environ: Mapping[str, str], name: str, hosts: int) -> tuple[int, ...]:
    """Read `2(x3),1` as 2, 2, 2, 1."""
    text = environ.get(name, "")
    items = [re.fullmatch(r"([0-9]{1,6})(?:\(x([0-9]{1,6})\))?", item) for item in text.split(",")]
    runs = [(int(item[1]), int(item[2] or 1)) for item in items if item]
    if len(runs) != len(items) or sum(times for _, times in runs) != hosts:
        raise BadInput(f"{name}={text!r} does not give one count for each of {hosts} hosts")
    return tuple(number for number, times in runs for _ in range(times))


def _number(environ: Mapping[str, str], name: str) -> int | None:
    return int(environ[name]) if environ.get(name, "").isdecimal() else None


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
class SlurmTask:
    """What the kernel shows of the process that SLURM started. A container or hidepid can hide any of it."""

    job: str = ""
    step: str = ""
    """A number, `batch` or `interactive`."""
    runs_batch_script: bool = False
    has_job_control: bool = False
    """It has a terminal, and a shell has given this process a group of its own."""


def observe_task(environ: Mapping[str, str]) -> SlurmTask | None:
    """None if SLURM started no task."""
    if not (pid := environ.get("SLURM_TASK_PID", "")).isdecimal():
        return None
    task = linux.process_status(int(pid))
    title = linux.read(f"/proc/{task.parent}/cmdline") if task else ""
    named = _STEP_IN_TITLE.match(title) or _STEP_IN_CGROUP.search(linux.read("/proc/self/cgroup"))
    nearest = task or linux.process_status(os.getpid())
    first_group = task.group if task else os.getsid(0)
    return SlurmTask(
        job=(named[1] or "") if named else "",
        step=named[2] if named else "",
        runs_batch_script="/slurm_script\0" in linux.read(f"/proc/{pid}/cmdline"),
        has_job_control=bool(nearest and nearest.has_terminal) and os.getpgrp() != first_group,
    )


def decide_place(environ: Mapping[str, str], task: SlurmTask | None) -> Place:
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


def _is_of_another_job(environ: Mapping[str, str], task: SlurmTask) -> bool:
    """The components of a heterogeneous job have ids of their own."""
    return task.job not in ("", environ.get("SLURM_JOB_ID")) and not is_heterogeneous(environ)


def _step_contradicts_job(environ: Mapping[str, str]) -> bool:
    """A batch script is task 0, and has fresh values of the first of each pair. In a step each pair agrees."""
    pairs = (("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), ("SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"))
    differ = any(environ.get(own, environ.get(steps)) != environ.get(steps) for own, steps in pairs)
    elsewhere = step_hosts(environ)[:1] != [environ.get("SLURMD_NODENAME")]
    return environ.get("SLURM_PROCID") == "0" and (differ or elsewhere)
