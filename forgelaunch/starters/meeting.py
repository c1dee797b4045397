"""Where nodes that start themselves meet, by torchrun's flags or by their step, and whether one may join."""

import contextlib
import hashlib
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from forgelaunch import __version__, files
from forgelaunch.errors import BadInput
from forgelaunch.host import interfaces
from forgelaunch.protocol import tcp
from forgelaunch.protocol.channel import Channel
from forgelaunch.protocol.fault import Fault, FaultKind, Scope, refusal, unique
from forgelaunch.protocol.handshake import PROTOCOL, Claim, version_fault
from forgelaunch.protocol.tcp import Tokens
from forgelaunch.settings.schema import Settings
from forgelaunch.starters.scheduler import JobStep
from forgelaunch.starters.surroundings import Surroundings
from forgelaunch.text import count
from forgelaunch.waiting import call_within

INSTANCE = secrets.token_hex(8)
"""By this, a launcher knows a call from itself."""

MASTER_PORT, RENDEZVOUS_PORT = 29500, 29400  # torchrun's defaults
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

_TOKEN_FILE = "token-1"  # the number is the version of the format
_HOME_S = 10.0
_APART_S = 3.0  # about as long as torch's import, which runs meanwhile
_SHARED_S = 300.0


@dataclass(frozen=True, kw_only=True)
class Meeting:
    addresses: tuple[str, ...]
    """Those that the leader may have. The token tells which one is right."""
    ports: tuple[int, ...]
    """The leader listens on the first that is free."""
    tokens: Tokens
    host: str
    rank: int | None
    """None where ranks are given out on arrival."""
    nodes: tuple[int, int]
    names: tuple[str, ...] = ()
    """The host of each rank, where the scheduler says."""
    leads: bool | None = None
    """Whether this launcher is the leader. None if that depends on whether the address is this host's."""
    started_by: str = ""
    """srun or mpirun, if the launchers are their tasks."""
    is_one_host: bool = False
    look_up: Callable[[], Awaitable[str]] | None = None
    """Asks the scheduler for the leader's address. Thousands of nodes must not all do that at every start."""

    @property
    def address(self) -> str:
        """The one to speak of."""
        return self.addresses[0]

    async def with_schedulers_address(self) -> "Meeting":
        found = await self.look_up() if self.look_up else ""
        return replace(self, addresses=(*self.addresses, found) if found else self.addresses, look_up=None)

    async def dial(self, address: str) -> Channel:
        """Raises OSError."""
        resolved = await interfaces.resolve_within(address, 5)
        return await tcp.dial([(each, port) for each in resolved for port in self.ports], self.tokens)

    def claim(self) -> Claim:
        return Claim(self.host, self.rank, self.nodes, INSTANCE, __version__, PROTOCOL)

    def validate(self, claim: Claim, places: int, holder: str) -> Fault | None:
        """Why `claim` cannot be granted. `holder` is the host that already has the rank, if any."""
        fix = "Give every node the same --nnodes, and a --node-rank of its own."
        if fault := version_fault(claim.host, claim):
            return replace(fault, kind=FaultKind.INPUT, exclude=(), scope=Scope.JOB)
        if claim.nodes != self.nodes or (claim.rank is None) != (self.rank is None):
            summary = f"{claim.host} and {self.host} were started with different --nnodes or --rdzv-backend."
            return refusal(summary, fix, hosts=(self.host, claim.host))
        if claim.rank is None:
            return None
        if not 0 <= claim.rank < places:
            return refusal(f"{claim.host} claims node rank {claim.rank} of {places}.", fix, hosts=(claim.host,))
        if holder:
            summary = f"{holder} and {claim.host} both claim node rank {claim.rank}."
            return refusal(summary, fix, hosts=unique((holder, claim.host)))
        return None


class OnlyTorchrunCanMeet(BadInput):
    """The nodes are to meet through a plug-in of torch's, such as etcd."""


def meeting_by_flags(settings: Settings, environ: Mapping[str, str]) -> Meeting:
    assert settings.nnodes
    most = settings.nnodes[1]
    ranked = settings.rdzv_backend != "c10d" and (settings.rdzv_backend == "static" or settings.node_rank is not None)
    address, port = meeting_endpoint(settings)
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
        tokens=job_tokens(identity, environ, settings.join_timeout),
        host=socket.gethostname(),
        rank=rank if ranked else None,
        nodes=settings.nnodes,
        leads=rank == 0 if ranked else _is_host(settings),
    )


def meeting_of_step(settings: Settings, step: JobStep, around: Surroundings, environ: Mapping[str, str]) -> Meeting:
    """Each task brings a node of its own."""
    most = step.size - settings.spares
    if most < 1:
        raise BadInput(f"{count(settings.spares, 'spare')} leave no node to run on")
    counts_tasks = settings.nnodes is not None and settings.nnodes[1] == most and len(step.hosts) in (0, step.size)
    meeting = Meeting(
        addresses=(),
        ports=_ports_of(step.identity),
        tokens=job_tokens(f"step {step.identity} of {os.getuid()}", environ, settings.join_timeout),
        host=step.names[step.rank] if step.names else socket.gethostname(),
        rank=step.rank,
        nodes=(settings.nnodes[0] if settings.nnodes and counts_tasks else most, most),
        names=step.names,
        started_by=step.program,
    )
    if step.local_size == step.size:
        return replace(meeting, addresses=("127.0.0.1",), leads=step.rank == 0, is_one_host=True)
    return _under_srun(meeting, settings, step, around) if step.names else _under_mpi(meeting, settings, step, around)


def meeting_endpoint(settings: Settings) -> tuple[str, int]:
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


def _under_srun(meeting: Meeting, settings: Settings, step: JobStep, around: Surroundings) -> Meeting:
    """The first task leads. SLURM's name for its host is only an alias, so every address that may be its is called."""
    first = step.names[0]
    addresses = [first, _named_host(settings), step.origin, "127.0.0.1" if meeting.host == first else ""]
    look_up = partial(around.scheduler.address_of, first) if around.scheduler else None
    return replace(meeting, addresses=tuple(filter(None, addresses)), leads=step.rank == 0, look_up=look_up)


def _under_mpi(meeting: Meeting, settings: Settings, step: JobStep, around: Surroundings) -> Meeting:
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
    return meeting_endpoint(settings)[0] if names_one else ""


def _has_plug_in(settings: Settings) -> bool:
    return settings.rdzv_backend not in ("static", "c10d")


def _is_host(settings: Settings) -> bool | None:
    text = settings.rendezvous_option("is_host")
    return None if text is None else text.lower() in ("1", "true", "t", "yes", "y")


def job_tokens(identity: str, environ: Mapping[str, str], join_timeout: float) -> Tokens:
    """`identity` is part of the secret too, so that one user's jobs stay apart."""
    if given := environ.get("FORGELAUNCH_TOKEN"):
        return Tokens(f"{given} {identity}", identity)
    path = files.user_folder("STATE", environ) / _TOKEN_FILE
    try:
        secret, is_shared = call_within(lambda: (_read_or_create(path), bool(files.network_disk(str(path)))), _HOME_S)
    except OSError:
        return Tokens(secrets.token_hex(32), identity, public_after_s=0)
    shared_s = min(_SHARED_S, join_timeout / 2)
    return Tokens(f"{secret} {identity}", identity, shared_s if is_shared else min(_APART_S, shared_s / 2), shared_s)


def _read_or_create(path: Path) -> str:
    """Of nodes that create it at once, one wins: a link is atomic even on NFS, and replaces nothing."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            draft.touch(0o600, exist_ok=False)
            draft.write_text(secrets.token_hex(32))
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    if (about := path.stat()).st_uid != os.getuid() or about.st_mode & 0o077:
        raise PermissionError(f"{path} is not private")
    return path.read_bytes().hex()
