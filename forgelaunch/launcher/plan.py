"""Where a job runs and how its nodes get there, decided from the settings and from what started this process."""

import shutil
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from forgelaunch.cluster.join import duplicate_hosts
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.errors import BadInput
from forgelaunch.history import store
from forgelaunch.hosts import hostfile, selection
from forgelaunch.hosts.hostfile import Host, HostList
from forgelaunch.launcher import task_layout
from forgelaunch.network import interfaces
from forgelaunch.rendezvous import planning
from forgelaunch.rendezvous.meeting import Meeting
from forgelaunch.schedulers.allocations import Allocation
from forgelaunch.schedulers.detection import Surroundings
from forgelaunch.schedulers.protocol import Scheduler, Step
from forgelaunch.settings.schema import Settings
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
    named, step = _named_hosts(settings), _step(settings, around)
    if named and step and step.size > 1:
        raise BadInput(f"under {step.program} its tasks give the hosts, so leave out --hostfile and --hosts")
    if named and (settings.standalone or settings.node_rank):
        raise BadInput("--hostfile and --hosts start every node, so they do not go with --standalone or --node-rank")
    if step and task_layout.is_one_job(settings, step):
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


def _step(settings: Settings, around: Surroundings) -> Step | None:
    """One that cannot be read does not matter where torchrun's flags say all that is needed."""
    try:
        return around.step()
    except BadInput:
        if settings.standalone or (settings.nnodes and (settings.nnodes[1] == 1 or settings.says_where_to_meet())):
            return None
        raise


def _named_hosts(settings: Settings) -> HostList | None:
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
    hosts = selection.select(named.hosts, settings.include, settings.exclude, is_local=way == "local")
    usable = len(hosts) - settings.spares
    least, most = settings.nnodes or (usable, usable)
    if usable < max(1, least):
        spares = f" and {count(settings.spares, 'spare')}" if settings.spares else ""
        raise BadInput(f"the job needs {count(max(1, least), 'node')}{spares}, but has {count(len(hosts), 'host')}")
    most = min(most, usable)
    in_order, notes = hosts[:most] + hosts[usable:] + hosts[most:usable], list(named.notes)
    if settings.avoid_bad_hosts:
        in_order = selection.with_bad_ones_last(in_order, _marks(settings, notes), [most, most + settings.spares])
    return Plan(
        way=way,
        hosts=in_order[: most + settings.spares],
        least=least,
        most=most,
        store_port=settings.master_port or 0,
        notes=tuple(Fault(FaultKind.HOSTFILE, note) for note in notes),
    )


def _marks(settings: Settings, notes: list[str]) -> dict[str, int]:
    root = store.location(settings.history_dir)
    try:
        return {host: each.marks for host, each in call_within(lambda: store.marked(root), _HISTORY_S).items()}
    except TimeoutError:
        notes.append(f"The hosts' history in {root} does not answer, so no host is avoided.")
        return {}


def _as_torchrun(settings: Settings, around: Surroundings, environ: Mapping[str, str]) -> Plan:
    """This host alone, or as one of the nodes that the flags describe."""
    if settings.nnodes and settings.nnodes[1] > 1 and not settings.standalone:
        meeting = planning.by_flags(settings, environ)
        # With fixed ranks the store takes the port over after the join. Otherwise the coordinator keeps it.
        return _self_started(settings, meeting, 0 if meeting.rank is None else meeting.ports[0])
    if settings.node_rank and settings.rdzv_backend == "static" and not settings.standalone:
        raise BadInput(f"--node-rank {settings.node_rank} needs --nnodes {settings.node_rank + 1} or more")
    here = Host((around.scheduler.node_name if around.scheduler else "") or socket.gethostname())
    plan = _started_by_us(settings, HostList((here,)), "local")
    static_port = planning.endpoint(settings)[1] if settings.rdzv_endpoint and settings.rdzv_backend == "static" else 0
    return replace(plan, store_port=static_port or plan.store_port)


def _as_task(settings: Settings, step: Step, around: Surroundings, environ: Mapping[str, str]) -> Plan:
    task_layout.check(settings, step, environ)
    plan = _self_started(settings, planning.of_step(settings, step, around, environ), settings.master_port or 0)
    plan = plan.noting(*task_layout.notes(step, environ))
    if task_layout.shares_hosts(step):
        return replace(plan, one_worker=True, task_variables=task_layout.variables(step, environ))
    return plan


def _self_started(settings: Settings, meeting: Meeting, store_port: int) -> Plan:
    if settings.include or settings.exclude:
        raise BadInput("--include and --exclude need forgelaunch to start the nodes; start only the nodes you want")
    least, most = meeting.nodes
    return Plan(way="self", hosts=(Host(meeting.host),), least=least, most=most, meeting=meeting, store_port=store_port)


def _unused_hosts(settings: Settings, around: Surroundings, step: Step | None) -> list[Fault]:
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
