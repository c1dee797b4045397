"""Starts a node for each listed host: here without ssh, elsewhere with it."""

import asyncio
import contextlib
import getpass
import random
import socket
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from forgelaunch import linux
from forgelaunch.host import interfaces
from forgelaunch.protocol.channel import Channel, ChannelClosed
from forgelaunch.protocol.fault import Fault, FaultKind, host_fault, was_woken
from forgelaunch.protocol.local import Sponsor
from forgelaunch.settings.hostfile import Host
from forgelaunch.settings.schema import Settings
from forgelaunch.starters import ssh
from forgelaunch.starters.process import IMAGE_FIX, Process, start_local_node
from forgelaunch.starters.starter import Address, Arrived, Closure, Configure, Failed, StarterWarning, StartMethod, Tell
from forgelaunch.text import ending_text
from forgelaunch.waiting import Tasks, wait_for

MOST_CONNECTING = 32
_REDIAL_S, _LONGEST_REDIAL_S = 0.25, 2.0
_SUCCESSOR_S = 30.0
_PATIENCE_S = 8.0  # with a server that drops our calls, and lets no other host's through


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
        self._last_arrival = time.monotonic()
        self._listener: socket.socket | None = None
        self._tell: Tell = lambda news: None

    def start(self, tell: Tell) -> None:
        self._tell = tell
        self._starting = [self._tasks.start(self._start(place, tell)) for place in range(len(self._hosts))]

    async def locate(self, place: int) -> Address | None:
        found = await ssh.real_place(self._hosts[place]) if place in self._remote else None
        if found is None:
            return None
        name, port = found
        addresses = await interfaces.resolve_within(name)
        return (addresses[0], port) if addresses else None

    def last_words(self) -> str:
        return ""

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
        connecting = asyncio.ensure_future(self._connect_despite_drops(place))
        try:
            try:
                await asyncio.wait([connecting], timeout=self._settings.connect_timeout)
            finally:
                self._slots.release()
            tell(await connecting)
        finally:
            connecting.cancel()

    async def _connect_despite_drops(self, place: int) -> Arrived | Failed:
        began, pause = time.monotonic(), _REDIAL_S
        while isinstance(news := await self._connect(place), Failed):
            is_hopeless = time.monotonic() - max(began, self._last_arrival) > _PATIENCE_S
            if is_hopeless or place not in self._remote or not ssh.was_dropped(news.fault.detail):
                return news
            await asyncio.sleep(random.uniform(0.5, 1.5) * pause)
            pause = min(2 * pause, _LONGEST_REDIAL_S)
        self._last_arrival = time.monotonic()
        return news

    async def _connect(self, place: int) -> Arrived | Failed:
        host, settings = self._hosts[place], self._settings
        way = await self._way_to(host)
        config = self._configure(host, way)
        if way == "ssh":
            config = replace(config, sponsor=Sponsor(port=self._sign_of_life()))
        try:
            process, channel = await (ssh.start(host, settings) if way == "ssh" else start_local_node(settings))
        except OSError as error:
            return Failed(place, host_fault(FaultKind.HOST, host.name, f"cannot be started: {error}"))
        self._processes[place] = process
        was_stopped = False

        def note_waking() -> None:
            nonlocal was_stopped
            was_stopped = True
            self._tell(StarterWarning(was_woken(socket.gethostname(), f"ssh to {host.name}")))

        if way == "ssh":
            self._remote.add(place)
            process.wake_when_stopped(note_waking)
        try:
            hello = await channel.receive_hello()
        except ChannelClosed:
            if was_stopped:  # its time-out ran on meanwhile, which is no fault of the host's
                await process.end(0)
                return await self._connect(place)
            return Failed(place, await _start_failure(host, process, settings))
        except asyncio.CancelledError:
            channel.abort()
            raise
        explain, start_successor = partial(self._closure, place, way), partial(self._start_successor, place)
        return Arrived(place, channel, hello, config, explain_closure=explain, start_successor=start_successor)

    async def _start_successor(self, place: int) -> Channel | None:
        await self._processes[place].end(0)
        try:
            news = await wait_for(self._connect_despite_drops(place), _SUCCESSOR_S)
        except TimeoutError:
            return None
        return news.channel if isinstance(news, Arrived) else None

    async def _closure(self, place: int, way: StartMethod, how: str) -> Closure:
        process = self._processes[place]
        if code := await process.ends_within(0.2):
            how = f"{'ssh' if way == 'ssh' else 'its node process'} {ending_text(code)}"
        return Closure(how, process.errors(), is_ours=way == "local" or (code or 0) < 0)

    def _sign_of_life(self) -> int:
        """A port that only takes calls. A host that has lost its ssh learns there whether to wait for us."""
        if self._listener is None:
            listener = self._listener = linux.listen()
            listener.setblocking(False)
            asyncio.get_running_loop().add_reader(listener, _hang_up, listener)
        return int(self._listener.getsockname()[1])

    async def _way_to(self, host: Host) -> StartMethod:
        same_user = not host.user or host.user == getpass.getuser()
        return "local" if self._local_only or (same_user and await interfaces.is_own_host(host.name)) else "ssh"


async def _start_failure(host: Host, process: Process, settings: Settings) -> Fault:
    check_ssh = f"Check that `ssh {host.name} true` works without a prompt."
    may_be_ssh = await process.ends_within(1) == ssh.FAILED
    if settings.node_prefix:  # Apptainer fails with the same status as ssh
        what, fix = "forgelaunch did not start", f"{check_ssh} {IMAGE_FIX}" if may_be_ssh else IMAGE_FIX
    elif may_be_ssh:
        what, fix = "ssh failed", check_ssh
    else:
        what, fix = (
            "forgelaunch did not start",
            "Check that the interpreter and forgelaunch are at the same path there.",
        )
    return host_fault(
        FaultKind.HOST, host.name, f"cannot be started: {what}: {process.errors(1)}", fix, process.errors()
    )


def _hang_up(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        listener.accept()[0].close()
