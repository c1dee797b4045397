"""The leader's half of the handshake: it starts its own node, and lets the followers in."""

import asyncio
import contextlib
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

from forgelaunch.errors import BadInput
from forgelaunch.host import interfaces
from forgelaunch.protocol import tcp
from forgelaunch.protocol.channel import SILENT_S, Channel, ChannelClosed
from forgelaunch.protocol.fault import Fault, refusal
from forgelaunch.protocol.handshake import Claim, Welcome
from forgelaunch.protocol.orders import Leave
from forgelaunch.protocol.report import Report, Status
from forgelaunch.settings.hostfile import Host
from forgelaunch.settings.schema import Settings
from forgelaunch.starters.direct import DirectStarter
from forgelaunch.starters.meeting import INSTANCE, Meeting
from forgelaunch.starters.starter import Address, Arrived, Configure, Failed, News, StarterWarning, Tell
from forgelaunch.waiting import Tasks, wait_for

_STRAY_S = 20.0


@dataclass(frozen=True)
class _Holder:
    """The follower that has a rank."""

    claim: Claim
    channel: Channel


class RendezvousLeader:
    """A starter."""

    def __init__(self, meeting: Meeting, configure: Configure, settings: Settings, run_id: str, tasks: Tasks) -> None:
        self._meeting, self._run_id, self._tasks = meeting, run_id, tasks
        self._own = DirectStarter([Host(meeting.host)], configure, settings, tasks, local_only=True)
        self._tell: asyncio.Future[Tell] = asyncio.get_running_loop().create_future()
        self._listener: tcp.Listener | None = None
        self._looking: asyncio.Task[None] | None = None
        self._holders: dict[int, _Holder] = {}
        self._is_joining = True
        self._own_place = meeting.rank or 0
        self.hosts: list[Host | None] = list(map(Host, meeting.names))
        """One for each place that is expected to be taken; None where its host is not known yet."""
        if not meeting.names:
            self.hosts = [None] * (1 if meeting.rank is None else meeting.nodes[1] + settings.spares)
            self.hosts[self._own_place] = Host(meeting.host)

    async def become_coordinator(self, meeting: Meeting) -> bool:
        """False if another launcher is the coordinator, which this one then has to follow. Raises BadInput."""
        if not await _is_eligible(meeting):
            return False
        for port in meeting.ports:
            # Another job may have the first port, or may have had it when this job's leader came.
            if meeting.rank is None and await _leader_answers(meeting, "127.0.0.1"):
                return False
            with contextlib.suppress(OSError):
                address = "127.0.0.1" if meeting.is_one_host else ""
                self._listener = tcp.Listener(address, port, meeting.tokens, self._admit, self._tasks)
                return True
        if meeting.rank is not None and not await _leader_answers(meeting, meeting.address):
            raise BadInput(f"port {meeting.ports[0]} is in use on this host; choose another --master-port")
        return False

    def start(self, tell: Tell) -> None:
        self._tell.set_result(tell)

        def tell_of_own_node(news: News) -> None:
            tell(replace(news, place=self._own_place) if isinstance(news, Arrived | Failed) else news)

        self._own.start(tell_of_own_node)
        if self._meeting.rank == 0 and not self._meeting.started_by:
            self._looking = self._tasks.start(self._detect_second_rank_0(tell))

    async def locate(self, place: int) -> Address | None:
        return None

    def last_words(self) -> str:
        return ""

    async def give_up(self, places: Collection[int]) -> None:
        pass

    def end_join(self) -> None:
        """With fixed ranks nobody else is expected, and the port goes to the workers' store."""
        self._is_joining = False
        self._meeting.tokens.end_join()
        if self._looking:
            self._looking.cancel()
        if self._listener and self._meeting.rank is not None:
            self._listener.close()

    async def close(self, seconds: float, in_touch: Collection[int]) -> None:
        self.end_join()
        if self._listener:
            self._listener.close()
        await self._own.close(seconds, in_touch)

    async def _detect_second_rank_0(self, tell: Tell) -> None:
        """If the master's address is another host's, the node there may think that it has rank 0 too."""
        while not await interfaces.is_own_host(self._meeting.address):
            with contextlib.suppress(OSError, ChannelClosed):
                channel = await self._meeting.dial(self._meeting.address)
                channel.send(self._meeting.claim())
                while not isinstance(answer := (await channel.receive()).message, Leave):
                    pass
                for fault in answer.report.faults:
                    tell(Failed(None, refusal(fault.summary, fault.fix, hosts=fault.hosts)))
                return
            await asyncio.sleep(1)

    async def _admit(self, channel: Channel) -> None:
        claim = None
        with contextlib.suppress(ChannelClosed, TimeoutError):
            claim = (await wait_for(channel.receive(), tcp.HANDSHAKE_S)).message
        if not isinstance(claim, Claim) or claim.instance == INSTANCE:
            channel.abort()
            return
        tell, meeting = await self._tell, self._meeting
        if claim.host != meeting.host:
            meeting.tokens.note_other_host()
        if claim.rank is not None and (holder := self._holders.get(claim.rank)):
            if holder.claim.instance == claim.instance:  # it was given up on, and has called again
                channel.abort()
                return
            await self._test_holder(claim.rank, holder)
        if fault := meeting.validate(claim, len(self.hosts), self._host_with(claim.rank)):
            # An elastic job goes on without the newcomer. So does any job, if that is a second job's leader.
            may_be_stray = claim.rank == self._own_place and not meeting.started_by
            if meeting.rank is not None and not may_be_stray:
                tell(Failed(None, fault))
            elif meeting.rank is not None and claim.host != meeting.host:
                self._tasks.start(self._fail_unless_others_come(tell, fault))
            channel.send(Leave(Report(status=Status.RUNNING).ended_by(fault)))
            await channel.close()
            return
        if claim.rank is not None:
            self._holders[claim.rank] = _Holder(claim, channel)
        arrived = Arrived(claim.rank, channel, claim, Welcome(self._run_id), "" if meeting.names else claim.host)
        tell(replace(arrived, vacate=partial(self._vacate, claim.rank), shares_name=bool(meeting.started_by)))

    async def _fail_unless_others_come(self, tell: Tell, fault: Fault) -> None:
        """Another host's node 0 is a stray, or far more often one of this job's nodes that has the wrong rank."""
        tell(StarterWarning(fault))
        await asyncio.sleep(_STRAY_S)
        if self._is_joining and not self._holders:
            tell(Failed(None, fault))

    def _host_with(self, rank: int | None) -> str:
        if rank == self._own_place:
            return self._meeting.host
        return self._holders[rank].claim.host if rank in self._holders else ""

    async def _test_holder(self, rank: int, holder: _Holder) -> None:
        """A pod can vanish without closing its connection. Returns once the holder has spoken, or has lost its rank."""
        asked_at = time.monotonic()
        while self._holders.get(rank) is holder and holder.channel.heard_at < asked_at:
            if holder.channel.is_silent and self._may_be_restarted():
                holder.channel.abort()
            if time.monotonic() - asked_at > 3 * SILENT_S:
                return
            await asyncio.sleep(0.05)

    def _vacate(self, rank: int | None) -> bool:
        if self._may_be_restarted() and rank is not None:
            self._holders.pop(rank, None)
        return self._may_be_restarted()

    def _may_be_restarted(self) -> bool:
        """Kubernetes restarts a pod that has ended. srun and mpirun never start a task again."""
        return self._is_joining and not self._meeting.started_by


async def _is_eligible(meeting: Meeting) -> bool:
    if meeting.leads is not None:
        return meeting.leads
    return any(await asyncio.gather(*(interfaces.is_own_host(address, 5) for address in meeting.addresses)))


async def _leader_answers(meeting: Meeting, address: str) -> bool:
    try:
        (await wait_for(meeting.dial(address), 3)).abort()
    except OSError as error:
        return isinstance(error, tcp.WrongSecret)
    return True
