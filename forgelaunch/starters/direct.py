"""Starts a node for each listed host: here without ssh, elsewhere with it."""

import asyncio
import getpass
from collections.abc import Collection, Sequence
from functools import partial

from forgelaunch.control.channel import ChannelClosed
from forgelaunch.diagnosis.fault import Fault, FaultKind, host_fault, invariant
from forgelaunch.hosts.hostfile import Host
from forgelaunch.network import interfaces
from forgelaunch.settings.schema import Settings
from forgelaunch.starters import local, ssh
from forgelaunch.starters.process import Process
from forgelaunch.starters.protocol import Address, Arrived, Closure, Configure, Failed, Tell, Way
from forgelaunch.text import ending_text
from forgelaunch.waiting import Tasks

MOST_CONNECTING = 32
_SSH_FAILED = 255


class DirectStarter:
    def __init__(
        self, hosts: Sequence[Host], configure: Configure, settings: Settings, tasks: Tasks, *, local_only: bool = False
    ) -> None:
        self._hosts, self._configure, self._settings, self._tasks = hosts, configure, settings, tasks
        self._local_only = local_only
        self._slots = asyncio.Semaphore(MOST_CONNECTING)
        self._starting: list[asyncio.Task[None]] = []
        self._processes: dict[int, Process] = {}
        self._remote: set[int] = set()

    def start(self, tell: Tell) -> None:
        self._starting = [self._tasks.start(self._start(place, tell)) for place in range(len(self._hosts))]

    async def locate(self, place: int) -> Address | None:
        found = await ssh.real_place(self._hosts[place]) if place in self._remote else None
        if found is None:
            return None
        name, port = found
        addresses = await interfaces.resolve_within(name)
        return (addresses[0], port) if addresses else None

    async def give_up(self, places: Collection[int]) -> None:
        for place in places:
            self._starting[place].cancel()
        await asyncio.gather(*(self._processes[place].end(0) for place in places if place in self._processes))

    def end_join(self) -> None:
        pass

    async def close(self, seconds: float, in_touch: Collection[int]) -> None:
        for task in self._starting:
            task.cancel()

        def time_for(place: int) -> float:
            """A local node is always waited for: its clean-up is done only when it has ended."""
            return seconds if place in in_touch or place not in self._remote else 0

        await asyncio.gather(*(process.end(time_for(place)) for place, process in self._processes.items()))

    async def _start(self, place: int, tell: Tell) -> None:
        """A login that is stuck gives up its slot after a while, and is still waited for."""
        await self._slots.acquire()
        connecting = asyncio.ensure_future(self._connect(place))
        try:
            try:
                await asyncio.wait([connecting], timeout=self._settings.connect_timeout)
            finally:
                self._slots.release()
            tell(await connecting)
        finally:
            connecting.cancel()

    async def _connect(self, place: int) -> Arrived | Failed:
        host = self._hosts[place]
        way = await self._way_to(host)
        config = self._configure(host, way)
        try:
            process, channel = await (ssh.start(host, config.python, self._settings) if way == "ssh" else local.start())
        except OSError as error:
            return Failed(place, host_fault(FaultKind.HOST, host.name, invariant(f" cannot be started: {error}")))
        self._processes[place] = process
        if way == "ssh":
            self._remote.add(place)
        try:
            hello = await channel.receive_hello()
        except ChannelClosed:
            return Failed(place, await _start_failure(host, process))
        except asyncio.CancelledError:
            channel.abort()
            raise
        return Arrived(place, channel, hello, config, explain_closure=partial(_closure, process, way))

    async def _way_to(self, host: Host) -> Way:
        same_user = not host.user or host.user == getpass.getuser()
        return "local" if self._local_only or (same_user and await interfaces.is_own_host(host.name)) else "ssh"


async def _start_failure(host: Host, process: Process) -> Fault:
    if await process.ends_within(1) == _SSH_FAILED:
        what, fix = "ssh failed", f"Check that `ssh {host.name} true` works without a prompt."
    else:
        what, fix = (
            "forgelaunch did not start",
            "Check that the interpreter and forgelaunch are at the same path there.",
        )
    return host_fault(FaultKind.HOST, host.name, invariant(f": {what}: {process.errors(1)}"), fix, process.errors())


async def _closure(process: Process, way: Way, how: str) -> Closure:
    if code := await process.ends_within(0.2):
        how = f"{'ssh' if way == 'ssh' else 'its node process'} {ending_text(code)}"
    return Closure(how, process.errors())
