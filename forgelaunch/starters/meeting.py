"""Where nodes start themselves, one of them coordinates, and this lets the others in."""

import asyncio
import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from forgelaunch import __version__
from forgelaunch.control import tcp
from forgelaunch.control.channel import Channel, ChannelClosed
from forgelaunch.control.messages import Claim, Finish, Welcome
from forgelaunch.coordinator.cluster import Cluster, Member, lost
from forgelaunch.coordinator.join import Place
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.errors import BadInput
from forgelaunch.hosts.hostfile import Host
from forgelaunch.network import interfaces
from forgelaunch.runs.report import BAD_INPUT, Report
from forgelaunch.settings.schema import Settings
from forgelaunch.starters.direct import Describe, DirectStarter
from forgelaunch.starters.process import version_fault
from forgelaunch.waiting import patiently

_INSTANCE = secrets.token_hex(8)


@dataclass(frozen=True, kw_only=True)
class Meeting:
    address: str
    ports: tuple[int, ...]
    """The coordinator listens on the first that is free."""
    token: str
    host: str
    rank: int | None
    """None where ranks are given out on arrival."""
    nodes: tuple[int, int]
    names: tuple[str, ...] = ()
    """The host of each rank, where SLURM says."""
    serves: bool | None = None
    """torchrun's is_host."""

    def claim(self) -> Claim:
        return Claim(self.host, self.rank, self.nodes, _INSTANCE, __version__)

    async def call(self) -> Channel:
        """Raises OSError."""
        addresses = await interfaces.resolve_soon(self.address, 5)
        channel = await tcp.dial([(address, port) for address in addresses for port in self.ports], self.token)
        channel.send(self.claim())
        return channel


class MeetingStarter:
    def __init__(self, cluster: Cluster, meeting: Meeting, describe: Describe, settings: Settings, run_id: str) -> None:
        self._cluster, self._meeting, self._run_id = cluster, meeting, run_id
        self._listener: tcp.Listener | None = None
        self._rival: asyncio.Task[None] | None = None
        self._claimed = {cluster.add(Host(meeting.host))}
        self._own = DirectStarter(cluster, cluster.members[:1], describe, settings, local_only=True)
        if meeting.rank is not None:
            for rank in range(1, len(meeting.names) or meeting.nodes[1] + settings.spares):
                name = meeting.names[rank] if meeting.names else f"node rank {rank}"
                cluster.add(Host(name))

    async def take_chair(self) -> bool:
        """Whether this launcher is the coordinator. If it is not, it has to call the one that is."""
        meeting = self._meeting
        if meeting.rank is None:
            eligible = await interfaces.is_own_host(meeting.address, 5) if meeting.serves is None else meeting.serves
        else:
            eligible = meeting.rank == 0
        for port in meeting.ports if eligible else ():
            with contextlib.suppress(OSError):
                self._listener = tcp.Listener(port, meeting.token, self._admit)
                return True
        if meeting.rank == 0 and not await self._has_rival():
            raise BadInput(f"port {meeting.ports[0]} is in use on this host; choose another --master-port")
        return False

    async def start(self) -> None:
        await self._own.start()
        if self._meeting.rank == 0 and not self._meeting.names:
            self._rival = asyncio.create_task(self._look_for_rival())

    async def locate(self, member: Member) -> Place | None:
        return None

    async def give_up(self, members: Sequence[Member]) -> None:
        pass

    def joined(self) -> None:
        """With fixed ranks nobody else is expected, and the port goes to the workers' store."""
        if self._rival:
            self._rival.cancel()
        if self._listener and self._meeting.rank is not None:
            self._listener.close()

    async def close(self, seconds: float) -> None:
        self.joined()
        if self._listener:
            self._listener.close()
        await self._own.close(seconds)

    async def _has_rival(self) -> bool:
        try:
            addresses = await interfaces.resolve_soon(self._meeting.address)
            places = [(address, port) for address in addresses for port in self._meeting.ports]
            (await patiently(tcp.dial(places, self._meeting.token), 2)).abort()
        except OSError:
            return False
        return True

    async def _look_for_rival(self) -> None:
        """If the master's address is another host's, the node there may think that it has rank 0 too."""
        while not await interfaces.is_own_host(self._meeting.address):
            with contextlib.suppress(OSError, ChannelClosed):
                channel = await self._meeting.call()
                while not isinstance(answer := await channel.receive(), Finish):
                    pass
                self._cluster.condemn(answer.report.faults)
                return
            await asyncio.sleep(1)

    async def _admit(self, channel: Channel) -> None:
        claim = None
        with contextlib.suppress(ChannelClosed, TimeoutError):
            claim = await patiently(channel.receive(), tcp.HANDSHAKE_S)
        if not isinstance(claim, Claim) or claim.instance == _INSTANCE:
            channel.abort()
        elif fault := self._objection(claim):
            if self._meeting.rank is not None:  # an elastic job goes on without the newcomer
                self._cluster.condemn([fault])
            channel.send(Finish(Report(status="failed", exit_code=BAD_INPUT, fault=fault, faults=(fault,))))
            await channel.close()
        else:
            member = self._seat(claim)
            channel.send(Welcome(self._run_id))
            if why := await self._cluster.serve(member, channel):
                self._cluster.lose(member, lost(member, why))

    def _objection(self, claim: Claim) -> Fault | None:
        meeting, members = self._meeting, self._cluster.members
        fix = "Give every node the same --nnodes, and a --node-rank of its own."
        if fault := version_fault(claim.host, claim.version):
            return replace(fault, kind="input", exclude=())
        if claim.nodes != meeting.nodes or (claim.rank is None) != (meeting.rank is None):
            summary = f"{claim.host} and {meeting.host} were started with different --nnodes or --rdzv-backend."
            return Fault("input", summary, fix, hosts=(meeting.host, claim.host))
        if claim.rank is not None and not 0 <= claim.rank < len(members):
            return Fault(
                "input", f"{claim.host} claims node rank {claim.rank} of {len(members)}.", fix, hosts=(claim.host,)
            )
        if claim.rank is not None and members[claim.rank] in self._claimed:
            other = members[claim.rank].host.name
            summary = f"{other} and {claim.host} both claim node rank {claim.rank}."
            return Fault("input", summary, fix, hosts=tuple(dict.fromkeys((other, claim.host))))
        return None

    def _seat(self, claim: Claim) -> Member:
        members = self._cluster.members
        if claim.rank is None:
            members[:] = [each for each in members if each.channel or not each.fault]  # one that left may return
        member = self._cluster.add(Host("")) if claim.rank is None else members[claim.rank]
        if not self._meeting.names:
            taken = {each.name for each in members}
            names = (claim.host, *(f"{claim.host}#{number}" for number in range(2, len(members) + 2)))
            member.host, member.name = Host(claim.host), next(name for name in names if name not in taken)
        self._claimed.add(member)
        return member
