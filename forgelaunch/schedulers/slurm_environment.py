"""What SLURM's variables say about the allocation and the step that this process is in."""

import re
from collections.abc import Mapping

from forgelaunch.errors import BadInput
from forgelaunch.hosts import nodelist
from forgelaunch.schedulers.protocol import Step

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch, extern and interactive steps


def job_id(environ: Mapping[str, str]) -> str:
    """The id by which scontrol knows this one job. An array's bare id would stand for all of its tasks."""
    if "SLURM_ARRAY_JOB_ID" in environ and "SLURM_ARRAY_TASK_ID" in environ:
        return f"{environ['SLURM_ARRAY_JOB_ID']}_{environ['SLURM_ARRAY_TASK_ID']}"
    return environ.get("SLURM_JOB_ID", "")


def in_step(environ: Mapping[str, str]) -> bool:
    number = environ.get("SLURM_STEP_ID", "")
    # Under `srun --pty bash` only the first task has a shell, so the others will never start us.
    return number.isdecimal() and int(number) < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in environ


def is_heterogeneous(environ: Mapping[str, str]) -> bool:
    return environ.get("SLURM_HET_SIZE", "1") != "1"


def allocation(environ: Mapping[str, str]) -> list[str]:
    """The job's hosts; none outside a job."""
    if is_heterogeneous(environ):
        raise BadInput("heterogeneous SLURM jobs are not supported: use one component, or name hosts with --hosts")
    names = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", "")
    return nodelist.expand(names) if "SLURM_JOB_ID" in environ else []


def granted_gpus(shown: str) -> dict[str, int]:
    """The GPUs on each host, from the output of `scontrol --details show job`."""
    granted: dict[str, int] = {}
    for names, resources in re.findall(r"^\s+Nodes=(\S+) .*GRES=(\S*)", shown, re.M):
        items = re.sub(r"\(.*?\)", "", resources).split(",")
        gpus = gpu_count(",".join(item for item in items if item.removeprefix("gres/").startswith("gpu")))
        granted |= dict.fromkeys(nodelist.expand(names), gpus)
    return granted


def step(environ: Mapping[str, str]) -> Step:
    if is_heterogeneous(environ):
        raise BadInput("heterogeneous SLURM jobs are not supported: use one component")
    hosts = tuple(nodelist.expand(environ.get("SLURM_STEP_NODELIST", "")))
    tasks = counts(environ, "SLURM_STEP_TASKS_PER_NODE", len(hosts))
    node, local = environ.get("SLURM_NODEID", ""), environ.get("SLURM_LOCALID", "")
    if not (node.isdecimal() and local.isdecimal() and int(node) < len(hosts)):
        raise BadInput(f"SLURM_NODEID={node!r} and SLURM_LOCALID={local!r} do not fit SLURM_STEP_NODELIST")
    identity = ".".join(environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
    gpus = environ.get("SLURM_GPUS_ON_NODE", "")
    return Step(identity, hosts, tasks, int(node), int(local), int(gpus) if gpus.isdecimal() else None)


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
