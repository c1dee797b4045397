"""The nodes as the coordinator knows them: who is there, who is out, and what each has said."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from forgelaunch import linux
from forgelaunch.control import messages as m
from forgelaunch.control.channel import HEARTBEAT_S, Channel, ChannelClosed
from forgelaunch.diagnosis.fault import Fault, host_fault
from forgelaunch.hosts.hostfile import Host
from forgelaunch.network.choice import Endpoint
from forgelaunch.text import signal_name
from forgelaunch.waiting import patiently

T = TypeVar("T")
_MOST_WARNINGS_ALIKE = 3


class View(Protocol):
    """Where the coordinator's words go. Only `cli` draws."""

    def say(self, text: str) -> None: ...
    def progress(self, text: str) -> None: ...
    def warn(self, warning: Fault) -> None: ...


@dataclass(eq=False)
class Member:
    host: Host
    name: str
    channel: Channel | None = None
    inventory: m.Inventory | None = None
    ready: m.Ready | None = None
    endpoint: Endpoint | None = None
    rails: tuple[str, ...] = ()
    """Further interfaces that are proven, for NCCL to use beside the endpoint's."""
    fault: Fault | None = None
    """Why it is out of the job."""
    stop_signal: int = 0
    replies: dict[type, object] = field(default_factory=dict)

    def send(self, message: object) -> None:
        if self.channel:
            self.channel.send(message)

    def prepare(self, workers: int = 0) -> None:
        self.ready = None
        self.send(m.Prepare(workers))


class Cluster:
    def __init__(self, view: View, heartbeat_timeout: float, *, with_torch: bool = True) -> None:
        self.view = view
        self.members: list[Member] = []
        self.faults: list[Fault] = []
        """Those that the job has not got past."""
        self.warnings: list[Fault] = []
        self.on_evidence: Callable[[Member, object], None] = lambda member, message: None
        self.on_output: Callable[[Member, m.Output], None] = lambda member, output: None
        self.on_notice: Callable[[int, Member | None], None] = lambda number, member: None
        self._heartbeat_timeout = heartbeat_timeout
        self._with_torch = with_torch
        self._waiters: set[asyncio.Event] = set()

    def healthy(self) -> list[Member]:
        return [member for member in self.members if member.inventory and not member.fault]

    def add(self, host: Host, name: str = "") -> Member:
        self.members.append(Member(host, name or host.name))
        return self.members[-1]

    async def serve(self, member: Member, channel: Channel) -> str | None:
        """Take a node's messages until its channel closes. Returns why, unless the closing was our doing."""
        member.channel = channel
        try:
            while member.channel is channel:
                message = await channel.receive()
                if member.channel is channel:
                    self._take(member, message)
                    self.changed()
                if isinstance(message, m.Output):
                    await asyncio.sleep(0)  # a flood must leave the other nodes their turn
        except ChannelClosed as error:
            if member.channel is channel:
                return str(error)
        return None

    def lose(self, member: Member, fault: Fault) -> None:
        self.disconnect(member)
        self.put_out(member, fault)

    def disconnect(self, member: Member) -> None:
        if member.channel:
            member.channel.abort()
        member.channel = None
        self.changed()

    def put_out(self, member: Member, fault: Fault) -> None:
        if not member.fault:
            member.fault = fault
            self.faults.append(fault)
        self.changed()

    def condemn(self, faults: Sequence[Fault]) -> None:
        """Record `faults`, and put out the hosts whose absence would avoid them."""
        self.faults += faults
        by_host = {host: fault for fault in reversed(faults) for host in fault.exclude}
        for member in self.members:
            member.fault = member.fault or by_host.get(member.name)
        self.changed()

    def warn(self, warning: Fault) -> None:
        alike = [each for each in self.warnings if (each.kind, each.fix) == (warning.kind, warning.fix)]
        if warning not in alike and (len(alike) < _MOST_WARNINGS_ALIKE or not warning.hosts):
            self.warnings.append(warning)
            self.view.warn(warning)

    def changed(self) -> None:
        for waiter in self._waiters:
            waiter.set()

    async def until(self, condition: Callable[[], object], seconds: float) -> bool:
        async def watch() -> None:
            while True:
                news.clear()
                began = time.process_time()
                if condition():
                    return
                # A condition looks at every node. Pausing as long as it took keeps a large join linear.
                if (cost := time.process_time() - began) > 2e-4:
                    await asyncio.sleep(min(5 * cost, 0.05))
                await news.wait()

        if not condition():
            self._waiters.add(news := asyncio.Event())
            try:
                with contextlib.suppress(TimeoutError):
                    await patiently(watch(), seconds)
            finally:
                self._waiters.discard(news)
        return bool(condition())

    async def ask(self, questions: dict[Member, object], reply: type[T], seconds: float) -> dict[Member, T]:
        """The replies of those that answer in time and are not lost meanwhile."""
        for member, question in questions.items():
            member.replies.pop(reply, None)
            member.send(question)
        await self.until(lambda: all(reply in member.replies or not member.channel for member in questions), seconds)
        return {member: found for member in questions if isinstance(found := member.replies.get(reply), reply)}

    def broadcast(self, members: Iterable[Member], message: object) -> None:
        line = m.CODEC.encode(message)
        for member in members:
            if member.channel:
                member.channel.send_encoded(line)

    async def keep_heartbeat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self.broadcast(self.members, m.Pulse())
            for member in self.members:
                if member.channel:
                    member.channel.silent_beats += 1
                    if member.channel.silent_beats * HEARTBEAT_S > self._heartbeat_timeout:
                        self.lose(member, lost(member, f"it has been silent for {self._heartbeat_timeout:g} s"))

    def _take(self, member: Member, message: object) -> None:
        match message:
            case m.Output():
                self.on_output(member, message)
            case m.Inventory():
                member.inventory = message
                if self._with_torch:
                    member.prepare()
            case m.Ready():
                member.ready = message
            case m.Warn(warning):
                self.warn(warning)
            case m.Unfit(fault):
                self.put_out(member, fault)
            case m.Signalled(number) if number in linux.NOTICE_SIGNALS:
                self.on_notice(number, member)
            case m.Signalled(number):
                member.stop_signal = member.stop_signal or number
                self.put_out(member, lost(member, f"its forgelaunch was stopped by {signal_name(number)}"))
            case m.Outcomes() | m.Snapshots() | m.Stopped() | m.Closed() | m.StoreOpen():
                member.replies[type(message)] = message
            case _:
                self.on_evidence(member, message)


def lost(member: Member, how: str, detail: str = "") -> Fault:
    fix = "Check that the host is up and reachable, and its kernel log. --spares replaces a lost host."
    return host_fault("lost", member.name, f"{member.name} was lost: {how}.", fix, detail)
