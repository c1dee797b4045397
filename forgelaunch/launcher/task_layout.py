"""What it means for the workers that srun or mpirun has started us on every host, or once for every GPU. Pure."""

from collections.abc import Mapping

from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.errors import BadInput
from forgelaunch.node import devices
from forgelaunch.schedulers.protocol import Step
from forgelaunch.settings.schema import Settings
from forgelaunch.text import count


def shares_hosts(step: Step) -> bool:
    """If so, each task is one worker. Under mpirun, a task that is alone on its host learns this only at the join."""
    return step.local_size > 1 or len(step.hosts) < len(step.names)


def is_one_job(settings: Settings, step: Step) -> bool:
    """False where the flags say for themselves how the tasks meet, or that they do not."""
    if step.size == 1 or settings.standalone:
        return False
    if not step.names:
        return not _flags_describe_the_nodes(settings, step)
    if shares_hosts(step):
        return True
    return settings.node_rank is None and _most_nodes(settings) in (None, step.size - settings.spares)


def _flags_describe_the_nodes(settings: Settings, step: Step) -> bool:
    """mpirun is also used only to get a torchrun line to each host, or to each socket."""
    if (_most_nodes(settings) or 1) == 1:
        return False
    if settings.node_rank is not None:
        return True
    is_one_worker = shares_hosts(step) and settings.nproc_per_node in (None, "1", str(step.local_size))
    return settings.rdzv_backend == "c10d" and bool(settings.rdzv_endpoint) and not is_one_worker


def check(settings: Settings, step: Step, environ: Mapping[str, str]) -> None:
    """Raises BadInput."""
    program, here, workers = step.program, step.local_size, settings.nproc_per_node or ""
    if step.names and _most_nodes(settings) not in (None, len(step.hosts) - settings.spares, step.size):
        raise BadInput(f"--nnodes contradicts {program}, which runs on {count(len(step.hosts), 'node')}")
    if not shares_hosts(step):
        return
    if workers.isdecimal() and workers not in ("1", str(here)):
        raise BadInput(f"--nproc-per-node {workers} contradicts {program}'s {here} tasks here, each of them one worker")
    if settings.spares:
        raise BadInput(f"--spares needs one task a node; ask {program} for that, or call forgelaunch without it")
    too_few = step.gpus_on_node is not None and step.gpus_on_node < here
    if _is_bound(step, environ) and too_few and settings.backend != "gloo":
        visible = count(len(devices.listing(environ).entries), "GPU")
        raise BadInput(f"{program} runs {here} tasks here, each as one worker, but this one sees only {visible}")


def variables(step: Step, environ: Mapping[str, str]) -> dict[str, str]:
    """Where tasks share hosts. A task that is bound to its own GPUs finds the first of them at index 0."""
    local_rank = 0 if _is_bound(step, environ) else step.local_rank
    return {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(step.local_size)}


def notes(step: Step, environ: Mapping[str, str]) -> list[Fault]:
    if not _is_bound(step, environ):
        return []
    summary = "Each task sees only its own GPUs, so every worker has LOCAL_RANK=0, and NCCL may not reach a peer GPU."
    fix = "Work that is meant for one rank of each host then runs in all. One task a node avoids both."
    return [Fault(FaultKind.ENVIRONMENT, summary, fix)]


def _is_bound(step: Step, environ: Mapping[str, str]) -> bool:
    return 0 < len(devices.listing(environ).entries) < step.local_size


def _most_nodes(settings: Settings) -> int | None:
    return settings.nnodes[1] if settings.nnodes else None
