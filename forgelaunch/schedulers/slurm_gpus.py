"""The GPUs that SLURM has granted a job, and the flags with which a step gets them all. Pure.

What a step inherits depends on how the job asked, and on SLURM's version. The tests run each way on 22.05 and 24.11.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from forgelaunch.hosts import nodelist
from forgelaunch.schedulers.protocol import Sharing
from forgelaunch.schedulers.slurm_environment import gpu_count

OVERLAP = "--overlap"
_GPU_FLAG = re.compile(r"-G|--(gpus|ntasks-per-gpu)|--(gres|tres-per-task)(=.*(gpu|none)|$)")


@dataclass(frozen=True)
class Grant:
    gpus: dict[str, int] = field(default_factory=dict)
    """By host."""
    per_node: tuple[str, ...] = ()
    """What the job asked for on each node, as --gres spells it."""


def read_grant(shown: str) -> Grant:
    """From the output of `scontrol --details show job`."""
    gpus: dict[str, int] = {}
    for names, resources in re.findall(r"^\s+Nodes=(\S+) .*GRES=(\S*)", shown, re.M):
        gpus |= dict.fromkeys(nodelist.expand(names), _gpus_among(_items(resources)))
    per_node = re.search(r"^\s+TresPerNode=(\S+)", shown, re.M)
    return Grant(gpus, _items(per_node[1]) if per_node else ())


def claim(grant: Grant, hosts: Sequence[str]) -> list[str]:
    """The flags for one step on `hosts`. Without --overlap it waits for any other step that holds the GPUs."""
    counts = [grant.gpus.get(host, 0) for host in hosts]
    if set(counts) <= {0, _gpus_among(grant.per_node)}:
        return [OVERLAP]
    if len(set(counts)) == 1:
        # --gres replaces all that the step would have inherited, such as local scratch space.
        others = [item for item in grant.per_node if not _is_gpu(item)]
        return ["--gres=" + ",".join([f"gpu:{counts[0]}", *others]), OVERLAP]
    return [f"--gpus={sum(counts)}"]  # together with --overlap, this hands out too few


def claim_on_one_host(grant: Grant, host: str, major_version: int) -> list[str]:
    """As `claim`, for a job whose hosts differ. There 22.05 refuses a --gres above their average."""
    flags = claim(grant, [host])
    return [f"--gpus={grant.gpus[host]}", OVERLAP] if major_version < 23 and flags != [OVERLAP] else flags


def claim_by_variables(environ: Mapping[str, str]) -> list[str]:
    """For a step on all of the job's hosts, when scontrol cannot be asked."""
    tasks, tasks_per_gpu = (gpu_count(environ.get(name, "")) for name in ("SLURM_NTASKS", "SLURM_NTASKS_PER_GPU"))
    per_task = gpu_count(environ.get("SLURM_GPUS_PER_TASK", ""))
    per_task = per_task or _gpus_among(_items(environ.get("SLURM_TRES_PER_TASK", "")))
    total = gpu_count(environ.get("SLURM_GPUS", "")) or tasks * per_task
    if not total and tasks_per_gpu:
        total = tasks // tasks_per_gpu
    return [f"--gpus={total}"] if total else [OVERLAP]


def with_sharing(words: Sequence[str], sharing: Sharing) -> list[str]:
    """Before SLURM 26.05.3, --overlap can lose the GPUs of a socket on which the job has no core."""
    ours = {Sharing.GIVE_UP: ["--immediate=1"], Sharing.WAIT: [], Sharing.SHARE: [OVERLAP]}[sharing]
    if OVERLAP not in words:
        return list(words)
    place = words.index(OVERLAP)
    return [*words[:place], *ours, *words[place + 1 :]]


def chooses_gpus(srun_flags: Sequence[str]) -> bool:
    return any(_GPU_FLAG.match(flag) for flag in srun_flags)


def _items(resources: str) -> tuple[str, ...]:
    """Read `gres/gpu=2`, `gres:gpu:2` and `gpu:2(IDX:0,2)` all as `gpu:2`."""
    items = re.sub(r"\(.*?\)", "", resources).replace("=", ":").split(",")
    return tuple(re.sub("^gres[:/]", "", item) for item in items if item)


def _is_gpu(item: str) -> bool:
    return item.partition(":")[0] == "gpu"


def _gpus_among(items: Sequence[str]) -> int:
    return gpu_count(",".join(filter(_is_gpu, items)))
