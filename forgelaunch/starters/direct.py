"""Starts a node for each listed host: here without ssh, elsewhere with it."""

import asyncio
import getpass
from collections.abc import Callable, Sequence

from forgelaunch.control.channel import Channel, ChannelClosed
from forgelaunch.control.messages import Job
from forgelaunch.coordinator.cluster import Cluster, Member, lost
from forgelaunch.coordinator.join import Place
from forgelaunch.diagnosis.fault import host_fault
from forgelaunch.hosts.hostfile import Host
from forgelaunch.network import interfaces
from forgelaunch.settings.schema import Settings
from forgelaunch.starters import local, ssh
from forgelaunch.starters.process import Process, version_fault
from forgelaunch.text import ending_text

MOST_CONNECTING = 32
Describe = Callable[[Host, str], Job]  # given a host and how it is reached: "local", "ssh" or "srun"


class DirectStarter:
    def __init__(
        self,
        cluster: Cluster,
        members: Sequence[Member],
        describe: Describe,
        settings: Settings,
        *,
        local_only: bool = False,
    ) -> None:
        self._cluster, self._members, self._describe, self._settings = cluster, members, describe, settings
        self._local_only = local_only
        self._slots = asyncio.Semaphore(MOST_CONNECTING)
        self._tasks: dict[Member, asyncio.Task[None]] = {}
        self._processes: dict[Member, Process] = {}
        self._remote: set[Member] = set()

    async def start(self) -> None:
        self._tasks = {member: asyncio.create_task(self._run(member)) for member in self._members}

    async def locate(self, member: Member) -> Place | None:
        place = await ssh.real_place(member.host) if member in self._remote else None
        addresses = await interfaces.resolve_soon(place[0]) if place else []
        return (addresses[0], place[1]) if place and addresses else None

    async def give_up(self, members: Sequence[Member]) -> None:
        for member in members:
            self._tasks[member].cancel()
        await asyncio.gather(*(self._processes[member].end(0) for member in members if member in self._processes))

    def joined(self) -> None:
        pass

    async def close(self, seconds: float) -> None:
        for member, task in self._tasks.items():
            if not member.channel:
                task.cancel()
        # A local node is always waited for: its clean-up is done only when it has ended.
        waits = {member: seconds if member.channel or member not in self._remote else 0 for member in self._processes}
        await asyncio.gather(*(self._processes[member].end(wait) for member, wait in waits.items()))

    async def _run(self, member: Member) -> None:
        cluster, name = self._cluster, member.name
        async with self._slots:
            try:
                process, channel, job = await self._open(member)
            except OSError as error:
                cluster.lose(member, host_fault("host", name, f"{name} cannot be started: {error}"))
                return
            try:
                hello = await channel.receive_hello()
            except ChannelClosed:
                code = await process.ends_within(1)
                what = "ssh failed" if code == 255 else "forgelaunch did not start"
                fix = f"Check that `ssh {member.host.name} true` works without a prompt."
                fix = fix if code == 255 else "Check that the interpreter and forgelaunch are at the same path there."
                cluster.lose(
                    member, host_fault("host", name, f"{name}: {what}: {process.errors(1)}", fix, process.errors())
                )
                return
            except asyncio.CancelledError:
                channel.abort()
                raise
        if fault := version_fault(name, hello.version, hello.protocol):
            channel.abort()
            cluster.lose(member, fault)
            return
        channel.send(job)
        if why := await cluster.serve(member, channel):
            code = await process.ends_within(0.2)
            program = "ssh" if member in self._remote else "its node process"
            cluster.lose(member, lost(member, f"{program} {ending_text(code)}" if code else why, process.errors()))

    async def _open(self, member: Member) -> tuple[Process, Channel, Job]:
        host = member.host
        same_user = not host.user or host.user == getpass.getuser()
        here = self._local_only or (same_user and await interfaces.is_own_host(host.name))
        job = self._describe(host, "local" if here else "ssh")
        process, channel = await (local.start() if here else ssh.start(host, job.python, self._settings))
        self._processes[member] = process
        if not here:
            self._remote.add(member)
        return process, channel, job
