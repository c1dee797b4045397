"""What SLURM's variables say about the allocation and the step that this process is in."""

import os
import re
from collections.abc import Mapping

from forgelaunch.errors import BadInput
from forgelaunch.hosts import nodelist
from forgelaunch.schedulers.protocol import Step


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


def step(environ: Mapping[str, str]) -> Step:
    if is_heterogeneous(environ):
        raise BadInput("heterogeneous SLURM jobs need torchrun's flags: give --nnodes, --node-rank and --master-addr")
    hosts = step_hosts(environ)
    tasks = counts(environ, "SLURM_STEP_TASKS_PER_NODE", len(hosts))
    node, local = _number(environ, "SLURM_NODEID"), _number(environ, "SLURM_LOCALID")
    if node is None or local is None or node >= len(hosts) or local >= tasks[node]:
        raise BadInput(f"SLURM_NODEID={node} and SLURM_LOCALID={local} do not fit SLURM_STEP_NODELIST")
    return Step(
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


def gpu_count(text: str) -> int:
    """Read `4`, `a100:4` or `a100:2,v100:2`."""
    return sum(int(last) for item in text.split(",") if (last := item.rpartition(":")[2]).isdecimal())


def _number(environ: Mapping[str, str], name: str) -> int | None:
    return int(environ[name]) if environ.get(name, "").isdecimal() else None
