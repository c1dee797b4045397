"""Where a job runs and how its nodes get there, decided from the settings and the scheduler's variables alone."""

import hashlib
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from forgelaunch.cluster.join import duplicate_hosts
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.errors import BadInput
from forgelaunch.hosts import hostfile, selection
from forgelaunch.hosts.hostfile import Host, HostList
from forgelaunch.network import interfaces
from forgelaunch.node import devices
from forgelaunch.rendezvous.meeting import Meeting
from forgelaunch.schedulers import detection
from forgelaunch.schedulers.protocol import Scheduler, Step
from forgelaunch.settings.schema import Settings
from forgelaunch.text import count

MASTER_PORT, RENDEZVOUS_PORT = 29500, 29400  # torchrun's defaults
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


def make(settings: Settings, environ: Mapping[str, str]) -> Plan:
    scheduler = detection.detect(environ)
    return replace(_choose(settings, scheduler, environ), scheduler=scheduler)


def _choose(settings: Settings, scheduler: Scheduler | None, environ: Mapping[str, str]) -> Plan:
    listed = _listed_hosts(settings)
    step = scheduler.step() if scheduler and scheduler.in_step else None
    several_tasks = step is not None and sum(step.tasks) > 1
    if listed and several_tasks:
        raise BadInput("under srun the step gives the hosts, so leave out --hostfile and --hosts")
    if listed and (settings.standalone or settings.node_rank):
        raise BadInput("--hostfile and --hosts start every node, so they do not go with --standalone or --node-rank")
    if step and several_tasks and (plan := _as_tasks(settings, step, environ)):
        return plan

    allocation = None if step or settings.standalone else scheduler
    if listed:
        # Hosts that the scheduler cannot start on are reached by ssh.
        ours = set(allocation.hosts(required=False)) if allocation else set()
        by_scheduler = all(host.name in ours and not host.user for host in listed.hosts)
        return _started_by_us(settings, listed, "srun" if by_scheduler else "ssh")
    says_where = settings.node_rank is not None or settings.master_addr or settings.rdzv_endpoint
    if allocation and not says_where and (hosts := allocation.hosts()):
        return _started_by_us(settings, HostList(tuple(map(Host, hosts))), "srun")

    most = settings.nnodes[1] if settings.nnodes else None
    if most and most > 1 and not settings.standalone:
        plan = _by_hand(settings, environ)
    else:
        plan = _alone(settings, scheduler.node_name if scheduler else "")
    if allocation and most != 1 and (size := len(allocation.hosts(required=False))) > 1:
        summary = f"Only this one of the allocation's {size} nodes is started, as under torchrun."
        fix = "To have them all started, leave out --master-addr, --node-rank and --rdzv-endpoint."
        return replace(plan, notes=(Fault(FaultKind.HOSTFILE, summary, fix),))
    return plan


def _as_tasks(settings: Settings, step: Step, environ: Mapping[str, str]) -> Plan | None:
    """None where there is one task a node, and the flags say for themselves how those meet."""
    most = settings.nnodes[1] if settings.nnodes else None
    if settings.standalone:
        fits_nodes = len(step.hosts) == 1
    else:
        fits_nodes = most in (None, len(step.hosts) - settings.spares)
    if max(step.tasks) == 1 and not (fits_nodes and settings.node_rank is None):
        return None
    return _in_step(settings, step, environ, fits=fits_nodes or most == sum(step.tasks))


def _alone(settings: Settings, node_name: str) -> Plan:
    if settings.node_rank:
        raise BadInput(f"--node-rank {settings.node_rank} needs --nnodes {settings.node_rank + 1} or more")
    here = Host(node_name or socket.gethostname())
    plan = _started_by_us(settings, HostList((here,)), "local")
    static_port = _endpoint(settings)[1] if settings.rdzv_endpoint and settings.rdzv_backend == "static" else 0
    return replace(plan, store_port=static_port or plan.store_port)


def _listed_hosts(settings: Settings) -> HostList | None:
    if settings.hostfile:
        return hostfile.read(settings.hostfile)
    return hostfile.parse_flag(settings.hosts) if settings.hosts else None


def _started_by_us(settings: Settings, listed: HostList, way: Way) -> Plan:
    hosts = selection.select(listed.hosts, settings.include, settings.exclude)
    usable = len(hosts) - settings.spares
    least, most = settings.nnodes or (usable, usable)
    if usable < max(1, least):
        spares = f" and {count(settings.spares, 'spare')}" if settings.spares else ""
        raise BadInput(f"the job needs {count(max(1, least), 'node')}{spares}, but has {count(len(hosts), 'host')}")
    most = min(most, usable)
    hosts = hosts[:most] + hosts[usable:]
    own = [host.name for host in hosts if not host.user and interfaces.is_own_name(host.name)]
    if len(own) > 1 and way == "ssh":
        raise BadInput(duplicate_hosts(*own[:2]).summary)
    return Plan(
        way=way,
        hosts=hosts,
        least=least,
        most=most,
        store_port=settings.master_port or 0,
        notes=tuple(Fault(FaultKind.HOSTFILE, note) for note in listed.notes),
    )


def _by_hand(settings: Settings, environ: Mapping[str, str]) -> Plan:
    assert settings.nnodes
    _refuse_selection(settings)
    least, most = settings.nnodes
    ranked = settings.rdzv_backend != "c10d" and (settings.rdzv_backend == "static" or settings.node_rank is not None)
    address, port = _endpoint(settings)
    rank = settings.node_rank or 0
    if ranked and rank >= most + settings.spares:
        raise BadInput(f"--node-rank {rank} does not fit --nnodes {most}: ranks count from 0")
    if not port:
        raise BadInput("several nodes cannot meet on port 0; give --master-port, or a port in --rdzv-endpoint")
    is_host = settings.rendezvous_option("is_host")
    meeting = Meeting(
        address=address,
        ports=(port,),
        token=environ.get("FORGELAUNCH_TOKEN") or f"job {settings.rdzv_id or 'none'}",
        host=socket.gethostname(),
        rank=rank if ranked else None,
        nodes=(least, most),
        serves=None if is_host is None else is_host.lower() in ("1", "true", "t", "yes", "y"),
    )
    # With fixed ranks the store takes the port over after the join. Otherwise the coordinator keeps it.
    store_port = port if ranked else 0
    return Plan(way="self", hosts=(Host(meeting.host),), least=least, most=most, meeting=meeting, store_port=store_port)


def _endpoint(settings: Settings) -> tuple[str, int]:
    """Where the nodes meet. A plug-in's endpoint is a server of its own, so there it is --master-addr."""
    default = RENDEZVOUS_PORT if settings.rdzv_backend == "c10d" else MASTER_PORT
    if not settings.rdzv_endpoint or settings.rdzv_backend not in ("static", "c10d"):
        address = (settings.master_addr or "127.0.0.1").strip("[]")
        return address, default if settings.master_port is None else settings.master_port
    text = settings.rdzv_endpoint.strip()
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        return text.strip("[]"), default
    if not host or not port.isdecimal() or int(port) > 65535:
        raise BadInput(f"--rdzv-endpoint must be HOST or HOST:PORT, not {text!r}")
    return host.strip("[]"), int(port)


def _in_step(settings: Settings, step: Step, environ: Mapping[str, str], *, fits: bool) -> Plan:
    """srun has started us on every node, or once for every GPU. Each task then brings its own workers."""
    _refuse_selection(settings)
    by_task, here = max(step.tasks) > 1, step.tasks[step.node_index]
    if not fits:
        raise BadInput(f"--nnodes or --standalone contradicts srun, which runs on {count(len(step.hosts), 'node')}")
    if by_task and (settings.nproc_per_node or "").isdecimal() and settings.nproc_per_node not in ("1", str(here)):
        raise BadInput(
            f"--nproc-per-node {settings.nproc_per_node} contradicts srun's {here} tasks here, each of them one worker"
        )
    if by_task and settings.spares:
        raise BadInput("--spares needs one task a node; call forgelaunch without srun, or use --ntasks-per-node=1")
    names = tuple(host for host, tasks in zip(step.hosts, step.tasks, strict=True) for _ in range(tasks))
    most = len(names) - settings.spares
    if most < 1:
        raise BadInput(f"{count(settings.spares, 'spare')} leave no node to run on")
    least = settings.nnodes[0] if settings.nnodes and not by_task else most
    digest = hashlib.sha256(step.identity.encode()).digest()
    meeting = Meeting(
        address=step.hosts[0],
        # Below the ephemeral range, and different for each step that shares the host.
        ports=tuple(20000 + int.from_bytes(digest[i : i + 2], "big") % 9000 for i in (0, 2, 4)),
        token=environ.get("FORGELAUNCH_TOKEN") or f"step {step.identity} of {os.getuid()}",
        host=step.hosts[step.node_index],
        rank=sum(step.tasks[: step.node_index]) + step.local_index,
        nodes=(least, most),
        names=names,
    )
    plan = Plan(
        way="self",
        hosts=(Host(meeting.host),),
        least=least,
        most=most,
        meeting=meeting,
        store_port=settings.master_port or 0,
    )
    if not by_task:
        return plan
    visible = len(devices.listing(environ).entries)
    too_few = step.gpus_on_node is not None and step.gpus_on_node < here
    if 0 < visible < here and too_few and settings.backend != "gloo":
        raise BadInput(f"srun runs {here} tasks here, each as one worker, but there are only {visible} GPUs")
    variables = {
        # A task that is bound to its own GPUs finds the first of them at index 0.
        "LOCAL_RANK": str(0 if 0 < visible < here else step.local_index),
        "LOCAL_WORLD_SIZE": str(here),
        "GROUP_RANK": str(step.node_index),
        "GROUP_WORLD_SIZE": str(len(step.hosts)),
    }
    return replace(plan, one_worker=True, task_variables=variables)


def _refuse_selection(settings: Settings) -> None:
    if settings.include or settings.exclude:
        raise BadInput("--include and --exclude need forgelaunch to start the nodes; start only the nodes you want")
