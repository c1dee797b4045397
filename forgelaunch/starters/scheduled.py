"""Starts the nodes of an allocation through its scheduler. They then dial the launcher."""

import asyncio
import collections
import contextlib
import os
import random
import secrets
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from forgelaunch.host import interfaces
from forgelaunch.protocol import tcp
from forgelaunch.protocol.channel import Channel, ChannelClosed, Envelope
from forgelaunch.protocol.fault import Fault, Faulted, FaultKind, host_fault, refusal
from forgelaunch.protocol.handshake import Dial, Hello
from forgelaunch.protocol.orders import GpuGrant
from forgelaunch.protocol.tcp import Tokens
from forgelaunch.settings.hostfile import Host
from forgelaunch.settings.schema import Settings
from forgelaunch.starters.headstart import NODE_MODULE, node_folder
from forgelaunch.starters.process import IMAGE_FIX, Process, node_command
from forgelaunch.starters.scheduler import NodeStart, Scheduler, Sharing, StartCommand
from forgelaunch.starters.starter import (
    Address,
    Arrived,
    Closure,
    Configure,
    Failed,
    NoticeReceived,
    StarterWarning,
    StartingAgain,
    StepCancelled,
    Tell,
)
from forgelaunch.text import ending_text
from forgelaunch.waiting import Tasks, wait_for

_SUCCESSOR_S = 3.0  # it is a fork of the task, and only has to call


class ScheduledStarter:
    def __init__(
        self, scheduler: Scheduler, hosts: Sequence[Host], configure: Configure, settings: Settings, tasks: Tasks
    ) -> None:
        self._scheduler, self._hosts, self._configure = scheduler, hosts, configure
        self._settings, self._tasks = settings, tasks
        self._is_wrapped = bool(settings.node_prefix or settings.srun_arg)
        self._places = {host.name: place for place, host in enumerate(hosts)}
        self._wanted = set(self._places.values())
        self._arrived: set[int] = set()
        self._tell: Tell = lambda news: None
        self._listener: tcp.Listener | None = None
        self._is_joining = True
        self._sharing = Sharing.GIVE_UP
        self._successors: dict[int, asyncio.Queue[Channel]] = collections.defaultdict(asyncio.Queue)
        self._steps: list[Process] = []
        self._watching: list[asyncio.Task[None]] = []
        self._ending: list[asyncio.Task[None]] = []

    def start(self, tell: Tell) -> None:
        self._tell = tell
        if self._wanted:
            self._watching = [self._tasks.start(self._start_steps())]

    async def locate(self, place: int) -> Address | None:
        addresses = await interfaces.resolve_within(self._hosts[place].name)
        return (addresses[0], self._scheduler.daemon_port) if addresses else None

    def last_words(self) -> str:
        return next(filter(None, (step.errors(1) for step in self._steps)), "")

    async def give_up(self, places: Collection[int]) -> None:
        self._wanted.difference_update(places)
        self._start_again()

    def end_join(self) -> None:
        """The port stays open, for a node that a task starts in place of one that has died."""
        self._is_joining = False

    async def close(self, seconds: float, in_touch: Collection[int]) -> None:
        self._stop_watching()
        # A step would wait for a task that is cut off, or that has not heard of the end.
        seconds = seconds if self._wanted.issubset(in_touch) else min(seconds, 0.5)
        await asyncio.gather(*(step.end(seconds) for step in self._steps), *self._ending)

    def _stop_watching(self) -> None:
        if self._listener:
            self._listener.close()
        for task in self._watching:
            task.cancel()

    def _start_again(self) -> None:
        """A step that cannot be launched on one node is aborted whole, so the others are started afresh."""
        self._stop_watching()
        self._arrived.clear()
        self._tell(StartingAgain())
        self._ending += [self._tasks.start(step.end(0)) for step in self._steps]
        self._steps = []
        self.start(self._tell)

    async def _start_steps(self) -> None:
        if self._ending:  # or they would be taken for another's steps that hold the resources
            await asyncio.wait(self._ending)
        names, flags = [self._hosts[place].name for place in sorted(self._wanted)], self._settings.srun_arg
        if self._is_wrapped:  # a container takes the working folder along, so the step starts there
            program = node_command(self._settings, "dial")
        else:
            flags, program = (f"--chdir={node_folder()}",), [sys.executable, "-m", NODE_MODULE, "dial"]
        start = await self._scheduler.node_start(names, flags, program, self._sharing)
        try:
            ticket = await self._listen(start)
            for command in start.commands:
                self._start_step(command, start, ticket)
        except Faulted as error:
            self._tell(Failed(None, error.faults[0]))
            return
        if start.warning:
            self._tell(StarterWarning(start.warning))

    async def _listen(self, start: NodeStart) -> Dial:
        """Raises Faulted."""
        first, last = self._settings.launcher_port or await self._scheduler.open_ports() or (0, 0)
        token = secrets.token_hex(32)
        # A container may have a loopback of its own.
        is_here = [host.name for host in self._hosts] == [self._scheduler.node_name] and not self._is_wrapped
        admit = partial(self._admit, start=start)
        for port in random.sample(range(first, last + 1), last + 1 - first):
            with contextlib.suppress(OSError):
                self._listener = tcp.Listener("127.0.0.1" if is_here else "", port, Tokens(token), admit, self._tasks)
                addresses = (*([] if is_here else interfaces.own_addresses()), "127.0.0.1")
                return Dial(addresses, self._listener.port, token, self._settings.join_timeout)
        raise Faulted(refusal(f"No port from {first} to {last} is free on this host.", "Choose a --launcher-port."))

    def _start_step(self, command: StartCommand, start: NodeStart, ticket: Dial) -> None:
        """Raises Faulted."""
        program, spoke = self._scheduler.start_program, asyncio.Event()
        reading, writing = os.pipe()
        os.write(writing, Envelope(ticket).encode())
        os.close(writing)
        try:
            step = Process.start(command.words, stdin=reading, variables=start.variables, on_errors=spoke.set)
        except OSError as error:
            fix = (
                f"If this is a container, put {program} outside it: `{program} --container-image=IMAGE forgelaunch run`"
                f" or `{program} apptainer exec IMAGE forgelaunch run`. --standalone runs on this host alone."
            )
            raise Faulted(refusal(f"{program} cannot be run: {error.strerror}.", fix)) from None
        finally:
            os.close(reading)
        self._steps.append(step)
        self._watching.append(self._tasks.start(self._watch(step, command.hosts, spoke)))

    async def _watch(self, step: Process, hosts: Sequence[str], spoke: asyncio.Event) -> None:
        ended = asyncio.ensure_future(step.wait())
        ended.add_done_callback(lambda _: spoke.set())
        while not ended.done():
            await spoke.wait()
            spoke.clear()
            if self._is_joining and self._step_is_aborted(step):
                self._start_again()
                return
        if not self._is_joining and ended.result() > 0:  # it was not killed itself, but has seen all its tasks end
            self._tell(StepCancelled(tuple(self._places[host] for host in hosts)))
        said = step.errors(1) or f"it {ending_text(ended.result())}"
        summary = f"{self._scheduler.start_program} did not start the nodes: {said}"
        fault = Fault(FaultKind.LAUNCHER, summary, IMAGE_FIX if self._is_wrapped else "", step.errors())
        for place in sorted(self._wanted.intersection(map(self._places.get, hosts)) - self._arrived):
            self._tell(Failed(place, fault))

    def _step_is_aborted(self, step: Process) -> bool:
        """Also tells of each host that the scheduler could not start a node on."""
        errors = self._scheduler.start_errors(step.errors(40))
        if errors.notice:
            self._tell(NoticeReceived(errors.notice))
            return True
        if errors.next_try and self._sharing is Sharing.GIVE_UP:
            self._sharing = errors.next_try
            return True
        fix = "Check the scheduler's daemon, and that the interpreter and forgelaunch are at the same path there."
        for place in sorted(self._wanted - self._arrived):
            name = self._hosts[place].name
            if name in errors.unlaunched or name in errors.exited:
                why = errors.unlaunched.get(name, "forgelaunch did not start")
                said = f"cannot be started: {self._scheduler.start_program} failed there: {why}"
                advice = IMAGE_FIX if self._is_wrapped and name in errors.exited else fix
                self._wanted.remove(place)
                self._tell(Failed(place, host_fault(FaultKind.HOST, name, said, advice, step.errors())))
        return bool(errors.unlaunched and self._wanted)

    async def _admit(self, channel: Channel, start: NodeStart) -> None:
        try:
            hello = await channel.receive_hello()
        except ChannelClosed:
            return
        place = self._place_of(hello)
        if place in self._arrived and not self._is_joining:
            self._successors[place].put_nowait(channel)
            return
        if place is None or place in self._arrived or place not in self._wanted:
            channel.abort()
            return
        self._arrived.add(place)
        host = self._hosts[place]
        config = self._configure(host, "srun")
        grant = GpuGrant(start.gpus.get(host.name, 0), is_claimed=start.gpus_are_claimed)
        config = replace(config, forwarded=config.forwarded | start.restored, grant=grant)
        successor = partial(self._await_successor, place)
        self._tell(Arrived(place, channel, hello, config, explain_closure=self._closure, start_successor=successor))

    async def _await_successor(self, place: int) -> Channel | None:
        with contextlib.suppress(TimeoutError):
            return await wait_for(self._successors[place].get(), _SUCCESSOR_S)
        return None

    def _place_of(self, hello: Hello) -> int | None:
        """A container with a clean environment does not know the scheduler's name for its host."""
        names = [hello.slurm_name] if hello.slurm_name else [hello.hostname, hello.hostname.partition(".")[0]]
        return next((self._places[name] for name in names if name in self._places), None)

    async def _closure(self, how: str) -> Closure:
        if self._is_joining:
            await asyncio.sleep(0.2)  # the scheduler may be about to say that it aborted the step, and why
        return Closure(how)
