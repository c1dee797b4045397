"""The leader's half of the handshake: it starts its own node, and lets the followers in."""

import asyncio
import contextlib
from collections.abc import Collection

from forgelaunch.control import tcp
from forgelaunch.control.channel import Channel, ChannelClosed
from forgelaunch.control.handshake import Claim, Welcome
from forgelaunch.control.orders import Finish
from forgelaunch.diagnosis.fault import refusal
from forgelaunch.errors import BadInput
from forgelaunch.hosts.hostfile import Host
from forgelaunch.network import interfaces
from forgelaunch.rendezvous.meeting import INSTANCE, Meeting
from forgelaunch.runs.report import BAD_INPUT, Report, Status
from forgelaunch.settings.schema import Settings
from forgelaunch.starters.direct import DirectStarter
from forgelaunch.starters.protocol import Address, Arrived, Configure, Failed, Tell
from forgelaunch.waiting import Tasks, wait_for


class RendezvousLeader:
    """A starter."""

    def __init__(self, meeting: Meeting, configure: Configure, settings: Settings, run_id: str, tasks: Tasks) -> None:
        self._meeting, self._run_id, self._tasks = meeting, run_id, tasks
        self._own = DirectStarter([Host(meeting.host)], configure, settings, tasks, local_only=True)
        self._tell: asyncio.Future[Tell] = asyncio.get_running_loop().create_future()
        self._listener: tcp.Listener | None = None
        self._looking: asyncio.Task[None] | None = None
        self._taken = {0: meeting.host}
        self.hosts: list[Host | None] = [Host(meeting.host)]
        """One for each place that is expected to be taken; None where its host is not known yet."""
        if meeting.names:
            self.hosts += map(Host, meeting.names[1:])
        elif meeting.rank is not None:
            self.hosts += [None] * (meeting.nodes[1] + settings.spares - 1)

    async def become_coordinator(self) -> bool:
        """False if another launcher is the coordinator, which this one then has to follow."""
        meeting = self._meeting
        for port in meeting.ports if await self._is_eligible() else ():
            with contextlib.suppress(OSError):
                self._listener = tcp.Listener(port, meeting.token, self._admit, self._tasks)
                return True
        if meeting.rank == 0 and not await self._another_leader_answers():
            raise BadInput(f"port {meeting.ports[0]} is in use on this host; choose another --master-port")
        return False

    def start(self, tell: Tell) -> None:
        self._tell.set_result(tell)
        self._own.start(tell)
        if self._meeting.rank == 0 and not self._meeting.names:
            self._looking = self._tasks.start(self._detect_second_rank_0(tell))

    async def locate(self, place: int) -> Address | None:
        return None

    async def give_up(self, places: Collection[int]) -> None:
        pass

    def end_join(self) -> None:
        """With fixed ranks nobody else is expected, and the port goes to the workers' store."""
        if self._looking:
            self._looking.cancel()
        if self._listener and self._meeting.rank is not None:
            self._listener.close()

    async def close(self, seconds: float, in_touch: Collection[int]) -> None:
        self.end_join()
        if self._listener:
            self._listener.close()
        await self._own.close(seconds, in_touch)

    async def _is_eligible(self) -> bool:
        meeting = self._meeting
        if meeting.rank is not None:
            return meeting.rank == 0
        if meeting.serves is not None:
            return meeting.serves
        return await interfaces.is_own_host(meeting.address, 5)

    async def _another_leader_answers(self) -> bool:
        try:
            (await wait_for(self._meeting.dial(), 3)).abort()
        except OSError:
            return False
        return True

    async def _detect_second_rank_0(self, tell: Tell) -> None:
        """If the master's address is another host's, the node there may think that it has rank 0 too."""
        while not await interfaces.is_own_host(self._meeting.address):
            with contextlib.suppress(OSError, ChannelClosed):
                channel = await self._meeting.claim_place()
                while not isinstance(answer := (await channel.receive()).message, Finish):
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
        tell = await self._tell
        if fault := self._meeting.validate(claim, len(self.hosts), self._taken):
            if self._meeting.rank is not None:  # an elastic job goes on without the newcomer
                tell(Failed(None, fault))
            channel.send(Finish(Report(status=Status.FAILED, exit_code=BAD_INPUT, fault=fault, faults=(fault,))))
            await channel.close()
            return
        if claim.rank is not None:
            self._taken[claim.rank] = claim.host
        own_name = "" if self._meeting.names else claim.host
        tell(Arrived(claim.rank, channel, claim, Welcome(self._run_id), own_name))
