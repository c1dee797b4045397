"""Starts the nodes of an allocation through its scheduler. They then dial the launcher."""

import asyncio
import os
import secrets
import sys
from collections.abc import Collection, Sequence

from forgelaunch.control import tcp
from forgelaunch.control.channel import Channel, ChannelClosed
from forgelaunch.control.envelope import Envelope
from forgelaunch.control.handshake import Dial
from forgelaunch.diagnosis.fault import Fault, FaultKind, host_fault, invariant, refusal
from forgelaunch.hosts.hostfile import Host
from forgelaunch.network import interfaces
from forgelaunch.schedulers.protocol import Scheduler
from forgelaunch.starters.headstart import NODE_MODULE, node_folder
from forgelaunch.starters.process import Process
from forgelaunch.starters.protocol import (
    Address,
    Arrived,
    Closure,
    Configure,
    Failed,
    NoticeReceived,
    StartingAgain,
    Tell,
)
from forgelaunch.text import ending_text
from forgelaunch.waiting import Tasks


class ScheduledStarter:
    def __init__(
        self, scheduler: Scheduler, hosts: Sequence[Host], configure: Configure, join_timeout: float, tasks: Tasks
    ) -> None:
        self._scheduler, self._hosts, self._configure = scheduler, hosts, configure
        self._join_timeout, self._tasks = join_timeout, tasks
        self._places = {host.name: place for place, host in enumerate(hosts)}
        self._wanted = set(self._places.values())
        self._arrived: set[int] = set()
        self._tell: Tell = lambda news: None
        self._listener: tcp.Listener | None = None
        """None once the join is over."""
        self._step: Process | None = None
        self._watching: asyncio.Task[None] | None = None
        self._ending: list[asyncio.Task[None]] = []

    def start(self, tell: Tell) -> None:
        self._tell, token = tell, secrets.token_hex(32)
        self._listener = tcp.Listener(0, token, self._admit, self._tasks)
        ticket = Dial((*interfaces.own_addresses(), "127.0.0.1"), self._listener.port, token, self._join_timeout)
        if self._wanted:
            self._watching = self._tasks.start(self._run_step(ticket))

    async def locate(self, place: int) -> Address | None:
        addresses = await interfaces.resolve_within(self._hosts[place].name)
        return (addresses[0], self._scheduler.daemon_port) if addresses else None

    async def give_up(self, places: Collection[int]) -> None:
        self._wanted.difference_update(places)
        if self._watching:
            self._watching.cancel()
        self._start_again()

    def end_join(self) -> None:
        if self._listener:
            self._listener.close()
        self._listener = None

    async def close(self, seconds: float, in_touch: Collection[int]) -> None:
        self.end_join()
        if self._watching:
            self._watching.cancel()
        if self._step:
            # It would wait for a task that is cut off, or that has not heard of the end.
            await self._step.end(seconds if self._wanted.issubset(in_touch) else min(seconds, 0.5))
        await asyncio.gather(*self._ending)

    def _start_again(self) -> None:
        """A step that cannot be launched on one node is aborted whole, so the others are started afresh."""
        self.end_join()
        self._arrived.clear()
        self._tell(StartingAgain())
        if self._step:
            self._ending.append(self._tasks.start(self._step.end(0)))
            self._step = None
        self.start(self._tell)

    async def _run_step(self, ticket: Dial) -> None:
        program, spoke = self._scheduler.start_program, asyncio.Event()
        try:
            step = self._step = await self._start_step(ticket, spoke)
        except OSError as error:
            fix = "Use --standalone to run on this host alone."
            self._tell(Failed(None, refusal(f"{program} cannot be run: {error.strerror}.", fix)))
            return
        ended = asyncio.ensure_future(step.wait())
        ended.add_done_callback(lambda _: spoke.set())
        while not ended.done():
            await spoke.wait()
            spoke.clear()
            if self._listener and self._step_is_aborted(step):
                self._start_again()
                return
        said = step.errors(1) or f"it {ending_text(ended.result())}"
        fault = Fault(FaultKind.LAUNCHER, f"{program} did not start the nodes: {said}", detail=step.errors())
        for place in sorted(self._wanted - self._arrived):
            self._tell(Failed(place, fault))

    async def _start_step(self, ticket: Dial, spoke: asyncio.Event) -> Process:
        names = [self._hosts[place].name for place in sorted(self._wanted)]
        command = await self._scheduler.start_command(names, node_folder(), [sys.executable, "-m", NODE_MODULE, "dial"])
        reading, writing = os.pipe()
        os.write(writing, Envelope(ticket).encode())
        os.close(writing)
        try:
            return Process.start(command.words, stdin=reading, variables=command.variables, on_errors=spoke.set)
        finally:
            os.close(reading)

    def _step_is_aborted(self, step: Process) -> bool:
        """Also tells of each host that the scheduler could not start a node on."""
        errors = self._scheduler.start_errors(step.errors(40))
        if errors.notice:
            self._tell(NoticeReceived(errors.notice))
            return True
        for place in sorted(self._wanted - self._arrived):
            name = self._hosts[place].name
            if name in errors.unlaunched or name in errors.exited:
                why = errors.unlaunched.get(name, "forgelaunch did not start")
                said = invariant(f": {self._scheduler.start_program} failed there: {why}")
                fix = (
                    "Check the scheduler's daemon, and that the interpreter and forgelaunch are at the same path there."
                )
                self._wanted.remove(place)
                self._tell(Failed(place, host_fault(FaultKind.HOST, name, said, fix, step.errors())))
        return bool(errors.unlaunched and self._wanted)

    async def _admit(self, channel: Channel) -> None:
        try:
            hello = await channel.receive_hello()
        except ChannelClosed:
            return
        place = self._places.get(hello.slurm_name)
        if place is None or place in self._arrived or place not in self._wanted:
            channel.abort()
            return
        self._arrived.add(place)
        config = self._configure(self._hosts[place], "srun")
        self._tell(Arrived(place, channel, hello, config, explain_closure=self._closure))

    async def _closure(self, how: str) -> Closure:
        if self._listener:
            await asyncio.sleep(0.2)  # the scheduler may be about to say that it aborted the step, and why
        return Closure(how)
