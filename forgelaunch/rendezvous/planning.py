"""Where nodes that start themselves will meet: from torchrun's flags, or from the step that they are tasks of."""

import hashlib
import os
import socket
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from forgelaunch.errors import BadInput
from forgelaunch.rendezvous import home_token
from forgelaunch.rendezvous.meeting import Meeting
from forgelaunch.schedulers.detection import Surroundings
from forgelaunch.schedulers.protocol import Step
from forgelaunch.settings.schema import Settings
from forgelaunch.text import count

MASTER_PORT, RENDEZVOUS_PORT = 29500, 29400  # torchrun's defaults
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class OnlyTorchrunCanMeet(BadInput):
    """The nodes are to meet through a plug-in of torch's, such as etcd."""


def by_flags(settings: Settings, environ: Mapping[str, str]) -> Meeting:
    assert settings.nnodes
    most = settings.nnodes[1]
    ranked = settings.rdzv_backend != "c10d" and (settings.rdzv_backend == "static" or settings.node_rank is not None)
    address, port = endpoint(settings)
    rank = settings.node_rank or 0
    identity = f"job {settings.rdzv_id or 'none'}"
    if _has_plug_in(settings) and not settings.master_addr:
        raise OnlyTorchrunCanMeet(
            f"the launchers cannot find each other through --rdzv-backend {settings.rdzv_backend}. Use --rdzv-backend "
            "c10d with the first node as --rdzv-endpoint, or keep the backend and name that node in --master-addr"
        )
    if ranked and rank >= most + settings.spares:
        raise BadInput(f"--node-rank {rank} does not fit --nnodes {most}: ranks count from 0")
    if not port:
        raise BadInput("several nodes cannot meet on port 0; give --master-port, or a port in --rdzv-endpoint")
    return Meeting(
        addresses=(address,),
        # Several jobs may share one c10d endpoint, or one server of a plug-in's.
        ports=(port, *_ports_of(f"{identity} at {port}")) if settings.rdzv_id and not ranked else (port,),
        tokens=home_token.tokens(identity, environ, settings.join_timeout),
        host=socket.gethostname(),
        rank=rank if ranked else None,
        nodes=settings.nnodes,
        leads=rank == 0 if ranked else _is_host(settings),
    )


def of_step(settings: Settings, step: Step, around: Surroundings, environ: Mapping[str, str]) -> Meeting:
    """Each task brings a node of its own."""
    most = step.size - settings.spares
    if most < 1:
        raise BadInput(f"{count(settings.spares, 'spare')} leave no node to run on")
    counts_tasks = settings.nnodes is not None and settings.nnodes[1] == most and len(step.hosts) in (0, step.size)
    meeting = Meeting(
        addresses=(),
        ports=_ports_of(step.identity),
        tokens=home_token.tokens(f"step {step.identity} of {os.getuid()}", environ, settings.join_timeout),
        host=step.names[step.rank] if step.names else socket.gethostname(),
        rank=step.rank,
        nodes=(settings.nnodes[0] if settings.nnodes and counts_tasks else most, most),
        names=step.names,
        started_by=step.program,
    )
    if step.local_size == step.size:
        return replace(meeting, addresses=("127.0.0.1",), leads=step.rank == 0, is_one_host=True)
    return _under_srun(meeting, settings, step, around) if step.names else _under_mpi(meeting, settings, step, around)


def endpoint(settings: Settings) -> tuple[str, int]:
    """Where the flags say that the nodes meet. A plug-in's endpoint is a server of its own, so it is not that."""
    default = RENDEZVOUS_PORT if settings.rdzv_backend == "c10d" else MASTER_PORT
    if not settings.rdzv_endpoint or _has_plug_in(settings):
        address = (settings.master_addr or "127.0.0.1").strip("[]")
        return address, default if settings.master_port is None else settings.master_port
    text = settings.rdzv_endpoint.strip()
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        return text.strip("[]"), default
    if not host or not port.isdecimal() or int(port) > 65535:
        raise BadInput(f"--rdzv-endpoint must be HOST or HOST:PORT, not {text!r}")
    return host.strip("[]"), int(port)


def _ports_of(identity: str) -> tuple[int, ...]:
    """Below the ephemeral range, and different for each job that shares the host."""
    digest = hashlib.sha256(identity.encode(errors="surrogateescape")).digest()
    return tuple(20000 + int.from_bytes(digest[i : i + 2], "big") % 9000 for i in (0, 2, 4))


def _under_srun(meeting: Meeting, settings: Settings, step: Step, around: Surroundings) -> Meeting:
    """The first task leads. SLURM's name for its host is only an alias, so every address that may be its is called."""
    first = step.names[0]
    addresses = [first, _named_host(settings), step.origin, "127.0.0.1" if meeting.host == first else ""]
    look_up = partial(around.scheduler.address_of, first) if around.scheduler else None
    return replace(meeting, addresses=tuple(filter(None, addresses)), leads=step.rank == 0, look_up=look_up)


def _under_mpi(meeting: Meeting, settings: Settings, step: Step, around: Surroundings) -> Meeting:
    """The first task on the named host leads, whatever its rank."""
    address, look_up = _named_host(settings), None
    if address in _LOOPBACK:
        raise BadInput(f"mpirun's tasks are on several hosts, so they cannot meet at {address}; give --master-addr")
    if not address and (hosts := around.hosts()):
        address = hosts[0]
        look_up = partial(around.scheduler.address_of, address) if around.scheduler else None
    if not address and around.allocation:  # its list is only on the first host, which is where mpirun runs
        address = step.origin
    if not address:
        raise BadInput(
            f"mpirun has started {step.size} tasks, and nothing says where they meet; give --master-addr with the "
            "name of one of their hosts"
        )
    return replace(meeting, addresses=(address,), leads=False if step.local_rank else None, look_up=look_up)


def _named_host(settings: Settings) -> str:
    """Empty if the flags name none."""
    names_one = settings.master_addr or (settings.rdzv_endpoint and not _has_plug_in(settings))
    return endpoint(settings)[0] if names_one else ""


def _has_plug_in(settings: Settings) -> bool:
    return settings.rdzv_backend not in ("static", "c10d")


def _is_host(settings: Settings) -> bool | None:
    text = settings.rendezvous_option("is_host")
    return None if text is None else text.lower() in ("1", "true", "t", "yes", "y")
