"""accelerate's --config_file, --mixed_precision and --num_processes, as settings of ours."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forgelaunch.errors import BadInput
from forgelaunch.launcher.plan import Plan, named_hosts
from forgelaunch.protocol import codec
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.settings.layers import Resolved
from forgelaunch.settings.schema import Origin, Settings
from forgelaunch.starters.meeting import MASTER_PORT
from forgelaunch.starters.process import NOT_FOUND, python_with
from forgelaunch.starters.surroundings import Surroundings
from forgelaunch.text import count, last_lines

_QUERY = Path(__file__).with_name("accelerate_query.py")
_QUERY_S = 600  # it imports torch, perhaps from a slow disk


@dataclass(frozen=True)
class AccelerateConfig:
    """What accelerate makes of its file."""

    variables: dict[str, str]
    num_processes: int | None
    num_machines: int
    machine_rank: int
    main_process_ip: str | None
    main_process_port: int | None
    rdzv_backend: str | None
    hostfile: str | None
    use_cpu: bool
    include: str | None = None
    exclude: str | None = None

    @property
    def host_filter(self) -> dict[str, str]:
        """As a setting. accelerate passes only one of the two on."""
        return {"exclude": self.exclude} if self.exclude else {"include": self.include} if self.include else {}


def read(settings: Settings) -> AccelerateConfig | None:
    """Raises BadInput."""
    if (path := settings.config_file) is None:
        if settings.accelerate_arg:
            raise BadInput("--accelerate-arg needs --config_file")
        return None
    if not os.path.isfile(path):
        raise BadInput(f"--config_file: there is no file {path}")
    given = {"config_file": path, "mixed_precision": settings.mixed_precision, "num_processes": settings.num_processes}
    flags = [*(f"--{name}={value}" for name, value in given.items() if value), *settings.accelerate_arg]
    command = python_with("accelerate", settings, "-", *flags)
    try:
        done = subprocess.run(command, input=_QUERY.read_bytes(), capture_output=True, timeout=_QUERY_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BadInput(f"accelerate cannot be asked about {path}: {error}") from None
    if done.returncode:
        errors = done.stderr.decode(errors="replace")
        if "No module named 'accelerate'" in errors or done.returncode == NOT_FOUND:
            raise BadInput("--config_file needs accelerate, which the workers' interpreter does not have")
        raise BadInput(f"accelerate refuses {path}: {_message(errors)}")
    try:
        return codec.load(AccelerateConfig, codec.parse(done.stdout.splitlines()[-1]))
    except codec.WireError as error:
        raise BadInput(f"{path} has a value of the wrong type: {error}") from None


def with_config(resolved: Resolved, config: AccelerateConfig | None, around: Surroundings) -> Resolved:
    """Flags and variables of ours beat the file."""
    settings = resolved.settings
    if config is None:
        precision = {"ACCELERATE_MIXED_PRECISION": settings.mixed_precision} if settings.mixed_precision else {}
        return resolved.with_defaults({"env": precision}, Origin("--mixed-precision"))
    values: dict[str, Any] = {"env": config.variables}
    if config.use_cpu:
        values["backend"] = "gloo"
    names_hosts = settings.hosts or settings.hostfile or settings.standalone
    is_placed = around.mpi_step or around.hosts()
    if config.num_machines > 1 and not names_hosts and (settings.node_rank is not None or not is_placed):
        values |= _machines(config, settings)
    elif config.host_filter and not (settings.include or settings.exclude):
        values |= _for_named_hosts(config.host_filter, settings)
    return resolved.with_defaults(values, Origin(str(settings.config_file)))


def with_workers(resolved: Resolved, config: AccelerateConfig | None, plan: Plan) -> tuple[Resolved, Plan]:
    """accelerate counts the whole job's workers, and torchrun each node's. Raises BadInput."""
    settings, nodes = resolved.settings, plan.most
    slots = [host.slots or 0 for host in plan.hosts[:nodes]]
    is_filtered = config is not None and config.host_filter and (settings.include or settings.exclude)
    if is_filtered and all(slots) and settings.num_processes in (None, sum(slots)):
        return resolved, plan  # DeepSpeed then takes every slot that is left
    if total := settings.num_processes:
        each = "1" if plan.one_worker else settings.nproc_per_node
        if total % nodes or (each and each != str(total // nodes)):
            how = f"of {each} each" if each else "equally"
            raise BadInput(f"--num_processes {total} cannot be spread over {count(nodes, 'node')} {how}")
        return resolved.with_defaults({"nproc_per_node": str(total // nodes)}, Origin("--num-processes")), plan
    if config is None or config.num_processes is None or settings.nproc_per_node:
        return resolved, plan
    workers = 1 if plan.one_worker else max(1, config.num_processes // config.num_machines)
    if workers * nodes != config.num_processes:
        summary = (
            f"{settings.config_file} has num_processes: {config.num_processes} and num_machines: "
            f"{config.num_machines}, but the job has {count(nodes, 'node')}, and so {count(workers * nodes, 'worker')}."
        )
        plan = plan.noting(Fault(FaultKind.HOSTFILE, summary, "--num_processes sets the total."))
    return resolved.with_defaults({"nproc_per_node": str(workers)}, Origin(str(settings.config_file))), plan


def _machines(config: AccelerateConfig, settings: Settings) -> dict[str, Any]:
    """For a job on several machines that nothing else places."""
    nodes = {"nnodes": (config.num_machines, config.num_machines)}
    if config.hostfile and settings.node_rank is None:
        # With a filter, accelerate gives DeepSpeed no number of machines.
        return {**(config.host_filter or nodes), "hostfile": os.path.abspath(config.hostfile)}
    address = settings.master_addr or config.main_process_ip
    if not address and not settings.rdzv_endpoint:
        raise BadInput(f"{settings.config_file} is for several machines, but has no main_process_ip; give --hosts")
    meeting = {"master_addr": address, "master_port": config.main_process_port or MASTER_PORT}
    return {**nodes, **meeting, "node_rank": config.machine_rank, "rdzv_backend": config.rdzv_backend or "static"}


def _for_named_hosts(host_filter: dict[str, str], settings: Settings) -> dict[str, str]:
    """The filter was written for the file's own list, and may speak of other hosts than the user has named."""
    if settings.hostfile and not os.path.isfile(settings.hostfile):  # a pipe can be read only once, by the plan
        return host_filter
    if not (named := named_hosts(settings)):
        return {}
    ((setting, text),) = host_filter.items()
    names = {host.name.lower() for host in named.hosts}
    parts = [part for part in text.split("@") if part.partition(":")[0].lower() in names]
    return {setting: "@".join(parts)} if parts else {}


def _message(errors: str) -> str:
    """The exception that ends a traceback. YAML's takes several lines, and its last is indented."""
    after_frames = errors.rpartition('\n  File "')[2].splitlines()[1:]
    message = [line for line in after_frames if not line.startswith("    ")]
    return " ".join(" ".join(message).split())[:400] or last_lines(errors, 1)
