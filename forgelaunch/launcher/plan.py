"""Where a job runs and how its nodes get there, decided from the settings and from what started this process."""

import shutil
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from forgelaunch.cluster.join import duplicate_hosts
from forgelaunch.errors import BadInput
from forgelaunch.host import devices, interfaces
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.runs import history
from forgelaunch.settings import hostfile
from forgelaunch.settings.hostfile import Host, HostList
from forgelaunch.settings.schema import Settings
from forgelaunch.starters.meeting import Meeting, meeting_by_flags, meeting_endpoint, meeting_of_step
from forgelaunch.starters.scheduler import JobStep, Scheduler
from forgelaunch.starters.surroundings import Allocation, Surroundings
from forgelaunch.text import count, listed
from forgelaunch.waiting import call_within

_HISTORY_S = 5.0
Way = Literal["local", "ssh", "srun", "self"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    way: Way
    hosts: tuple[Host, ...]
    """Spares included. For nodes that start themselves, only this one."""
    least: int = 1
    most: int = 1
    meeting: Meeting | None = None
    store_port: int = 0
    one_worker: bool = False
    task_variables: dict[str, str] = field(default_factory=dict)
    notes: tuple[Fault, ...] = ()
    scheduler: Scheduler | None = None

    @property
    def is_one_host(self) -> bool:
        return self.meeting.is_one_host if self.meeting else len(self.hosts) == 1

    def noting(self, *notes: Fault) -> "Plan":
        return replace(self, notes=(*self.notes, *notes))


def make(settings: Settings, around: Surroundings, environ: Mapping[str, str]) -> Plan:
    """Raises BadInput."""
    plan = _choose(settings, around, environ)
    if settings.srun_arg and plan.way != "srun":
        plan = plan.noting(Fault(FaultKind.HOSTFILE, "--srun-arg has no effect, since forgelaunch calls no srun here."))
    if (prefix := settings.prefix_words()) and plan.way in ("local", "self") and not shutil.which(prefix[0]):
        raise BadInput(f"--node-prefix: there is no program {prefix[0]}")
    return replace(plan, scheduler=around.scheduler)


def _choose(settings: Settings, around: Surroundings, environ: Mapping[str, str]) -> Plan:
    named, step = named_hosts(settings), _step(settings, around)
    if named and step and step.size > 1:
        raise BadInput(f"under {step.program} its tasks give the hosts, so leave out --hostfile and --hosts")
    if named and (settings.standalone or settings.node_rank):
        raise BadInput("--hostfile and --hosts start every node, so they do not go with --standalone or --node-rank")
    if step and is_one_job(settings, step):
        return _as_task(settings, step, around, environ)

    may_use_allocation = not step and not settings.standalone
    scheduler = around.scheduler if may_use_allocation else None
    if named:
        granted = _among_granted(named, scheduler.hosts(required=False)) if scheduler else None
        return _through_scheduler(settings, granted, scheduler) if granted and scheduler else _by_ssh(settings, named)
    if may_use_allocation and not settings.says_where_to_meet():
        is_one_node = settings.nnodes == (1, 1)
        if scheduler and (hosts := scheduler.hosts(required=not is_one_node)):
            return _through_scheduler(settings, HostList(tuple(map(Host, hosts))), scheduler)
        if around.allocation and not (is_one_node and not settings.spares):
            return _in_allocation(settings, around.allocation)
    return _as_torchrun(settings, around, environ).noting(*_unused_hosts(settings, around, step))


def _step(settings: Settings, around: Surroundings) -> JobStep | None:
    """One that cannot be read does not matter where torchrun's flags say all that is needed."""
    try:
        return around.step()
    except BadInput:
        if settings.standalone or (settings.nnodes and (settings.nnodes[1] == 1 or settings.says_where_to_meet())):
            return None
        raise


def named_hosts(settings: Settings) -> HostList | None:
    if settings.hostfile:
        return hostfile.read(settings.hostfile)
    return hostfile.parse_flag(settings.hosts) if settings.hosts else None


def _among_granted(named: HostList, granted: list[str]) -> HostList | None:
    """The `named` hosts as the scheduler spells them, with or without a domain. None unless it has granted all."""
    spellings = {name.lower().partition(".")[0]: name for name in granted} | {name.lower(): name for name in granted}
    hosts = []
    for host in named.hosts:
        name = spellings.get(host.name.lower()) or spellings.get(host.name.lower().partition(".")[0])
        if not name or host.user:
            return None
        hosts.append(replace(host, name=name))
    return replace(named, hosts=tuple(hosts)) if len({host.name for host in hosts}) == len(hosts) else None


def _through_scheduler(settings: Settings, named: HostList, scheduler: Scheduler) -> Plan:
    plan = _started_by_us(settings, named, "srun")
    # `sbatch --signal` without `B:` warns only the steps, so a job that is to be requeued keeps one if it can.
    awaits_warning = settings.requeue and scheduler.in_batch_script and shutil.which(scheduler.start_program)
    if [host.name for host in plan.hosts] == [scheduler.node_name] and not settings.srun_arg and not awaits_warning:
        return replace(plan, way="local")
    return plan


def _in_allocation(settings: Settings, allocation: Allocation) -> Plan:
    if allocation.is_task:
        raise BadInput(
            f"{allocation.scheduler} has started forgelaunch as a task, and each task would start the whole job. "
            "Call it once from the job script, or give --nnodes, --node-rank and --master-addr, or --standalone"
        )
    if not allocation.hosts:
        raise BadInput(
            f"this is a {allocation.scheduler} job, but ${allocation.source} gives no hosts; name them with --hosts, "
            "or use --standalone"
        )
    plan = _by_ssh(settings, HostList(tuple(map(Host, allocation.hosts))))
    is_here = len(plan.hosts) == 1 and interfaces.is_own_name(plan.hosts[0].name.partition(".")[0])
    return replace(plan, way="local") if is_here else plan


def _by_ssh(settings: Settings, named: HostList) -> Plan:
    plan = _started_by_us(settings, named, "ssh")
    own = interfaces.own_names(host.name for host in plan.hosts if not host.user)
    if len(own) > 1:
        raise BadInput(duplicate_hosts(*own[:2]).summary)
    if settings.ssh_env == "all" and (others := [f"{host.user}@{host.name}" for host in plan.hosts if host.user]):
        summary = f"Only the variables for paths, torch and the network are sent to {listed(others)}."
        fix = "A user's name may mean another account. --forward-env 'HF_*' sends more."
        return plan.noting(Fault(FaultKind.ENVIRONMENT, summary, fix))
    return plan


def _started_by_us(settings: Settings, named: HostList, way: Way) -> Plan:
    hosts = hostfile.select(named.hosts, settings.include, settings.exclude, is_local=way == "local")
    usable = len(hosts) - settings.spares
    least, most = settings.nnodes or (usable, usable)
    if usable < max(1, least):
        spares = f" and {count(settings.spares, 'spare')}" if settings.spares else ""
        raise BadInput(f"the job needs {count(max(1, least), 'node')}{spares}, but has {count(len(hosts), 'host')}")
    most = min(most, usable)
    in_order, notes = hosts[:most] + hosts[usable:] + hosts[most:usable], list(named.notes)
    if settings.avoid_bad_hosts:
        in_order = hostfile.with_bad_ones_last(in_order, _marks(settings, notes), [most, most + settings.spares])
    return Plan(
        way=way,
        hosts=in_order[: most + settings.spares],
        least=least,
        most=most,
        store_port=settings.master_port or 0,
        notes=tuple(Fault(FaultKind.HOSTFILE, note) for note in notes),
    )


def _marks(settings: Settings, notes: list[str]) -> dict[str, int]:
    root = history.location(settings.history_dir)
    try:
        return {host: each.marks for host, each in call_within(lambda: history.read_marked(root), _HISTORY_S).items()}
    except TimeoutError:
        notes.append(f"The hosts' history in {root} does not answer, so no host is avoided.")
        return {}


def _as_torchrun(settings: Settings, around: Surroundings, environ: Mapping[str, str]) -> Plan:
    """This host alone, or as one of the nodes that the flags describe."""
    if settings.nnodes and settings.nnodes[1] > 1 and not settings.standalone:
        meeting = meeting_by_flags(settings, environ)
        # With fixed ranks the store takes the port over after the join. Otherwise the coordinator keeps it.
        return _self_started(settings, meeting, 0 if meeting.rank is None else meeting.ports[0])
    if settings.node_rank and settings.rdzv_backend == "static" and not settings.standalone:
        raise BadInput(f"--node-rank {settings.node_rank} needs --nnodes {settings.node_rank + 1} or more")
    here = Host((around.scheduler.node_name if around.scheduler else "") or socket.gethostname())
    plan = _started_by_us(settings, HostList((here,)), "local")
    static_port = meeting_endpoint(settings)[1] if settings.rdzv_endpoint and settings.rdzv_backend == "static" else 0
    return replace(plan, store_port=static_port or plan.store_port)


def _as_task(settings: Settings, step: JobStep, around: Surroundings, environ: Mapping[str, str]) -> Plan:
    _check_task_layout(settings, step, environ)
    plan = _self_started(settings, meeting_of_step(settings, step, around, environ), settings.master_port or 0)
    plan = plan.noting(*_task_notes(step, environ))
    if shares_hosts(step):
        return replace(plan, one_worker=True, task_variables=_task_variables(step, environ))
    return plan


def _self_started(settings: Settings, meeting: Meeting, store_port: int) -> Plan:
    if settings.include or settings.exclude:
        raise BadInput("--include and --exclude need forgelaunch to start the nodes; start only the nodes you want")
    least, most = meeting.nodes
    return Plan(way="self", hosts=(Host(meeting.host),), least=least, most=most, meeting=meeting, store_port=store_port)


def _unused_hosts(settings: Settings, around: Surroundings, step: JobStep | None) -> list[Fault]:
    """A warning if the job has more hosts than this launch will use, and the user may not have meant that."""
    size = len(around.hosts())
    if size < 2 or settings.standalone or settings.nnodes == (1, 1):
        return []
    if step is None:
        summary = f"Only this one of the allocation's {size} nodes is started, as under torchrun."
        fix = "To have them all started, leave out --master-addr, --node-rank and --rdzv-endpoint."
        return [Fault(FaultKind.HOSTFILE, summary, fix)]
    if step.size == 1 and step.is_wrapped and not settings.nnodes:
        summary = f"Only one of the allocation's {size} nodes is used, since {step.program} has started one task."
        fix = "To use them all, call forgelaunch from the batch script. --standalone says that one is meant."
        return [Fault(FaultKind.HOSTFILE, summary, fix)]
    return []


def shares_hosts(step: JobStep) -> bool:
    """If so, each task is one worker. Under mpirun, a task that is alone on its host learns this only at the join."""
    return step.local_size > 1 or len(step.hosts) < len(step.names)


def is_one_job(settings: Settings, step: JobStep) -> bool:
    """False where the flags say for themselves how the tasks meet, or that they do not."""
    if step.size == 1 or settings.standalone:
        return False
    if not step.names:
        return not _flags_describe_the_nodes(settings, step)
    if shares_hosts(step):
        return True
    return settings.node_rank is None and _most_nodes(settings) in (None, step.size - settings.spares)


def _flags_describe_the_nodes(settings: Settings, step: JobStep) -> bool:
    """mpirun is also used only to get a torchrun line to each host, or to each socket."""
    if (_most_nodes(settings) or 1) == 1:
        return False
    if settings.node_rank is not None:
        return True
    is_one_worker = shares_hosts(step) and settings.nproc_per_node in (None, "1", str(step.local_size))
    return settings.rdzv_backend == "c10d" and bool(settings.rdzv_endpoint) and not is_one_worker


def _check_task_layout(settings: Settings, step: JobStep, environ: Mapping[str, str]) -> None:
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


def _task_variables(step: JobStep, environ: Mapping[str, str]) -> dict[str, str]:
    """Where tasks share hosts. A task that is bound to its own GPUs finds the first of them at index 0."""
    local_rank = 0 if _is_bound(step, environ) else step.local_rank
    return {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(step.local_size)}


def _task_notes(step: JobStep, environ: Mapping[str, str]) -> list[Fault]:
    if not _is_bound(step, environ):
        return []
    summary = "Each task sees only its own GPUs, so every worker has LOCAL_RANK=0, and NCCL may not reach a peer GPU."
    fix = "Work that is meant for one rank of each host then runs in all. One task a node avoids both."
    return [Fault(FaultKind.ENVIRONMENT, summary, fix)]


def _is_bound(step: JobStep, environ: Mapping[str, str]) -> bool:
    return 0 < len(devices.listing(environ).entries) < step.local_size


def _most_nodes(settings: Settings) -> int | None:
    return settings.nnodes[1] if settings.nnodes else None
