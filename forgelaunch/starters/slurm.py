"""Starts the nodes of an allocation with srun: one task a node, holding all of its GPUs and CPUs."""

import asyncio
import os
import re
import secrets
import sys
from collections.abc import Mapping, Sequence

from forgelaunch.control import tcp
from forgelaunch.control.channel import Channel, ChannelClosed
from forgelaunch.control.messages import CODEC, Dial
from forgelaunch.coordinator.cluster import Cluster, Member, lost
from forgelaunch.coordinator.join import Place
from forgelaunch.diagnosis.fault import Fault, host_fault
from forgelaunch.hosts import nodelist
from forgelaunch.hosts.slurm import Allocation
from forgelaunch.network import interfaces
from forgelaunch.starters.direct import Describe
from forgelaunch.starters.process import NODE_MODULE, Process, node_folder, version_fault
from forgelaunch.text import ending_text

_SLURMD_PORT = 6818
# srun takes these as options, and they describe the layout that the batch script asked for, not ours.
_LAYOUT = re.compile(
    r"(SLURM|SRUN)_(NTASKS.*|NPROCS|CPUS_PER_(TASK|GPU)|[GT]\w+_PER_TASK|(CPU|GPU|MEM|TRES)_BIND.*|DISTRIBUTION"
    r"|HOSTFILE|LABELIO|EXPORT_ENV|EXACT|STD(IN|OUT|ERR)MODE|GPUS|PTY_.*|KILL_BAD_EXIT|WAIT)"
)
_FAILED_ON = re.compile(r"failed on node (\S+?): (.*)")


def command(hosts: Sequence[str], gpus: int) -> list[str]:
    return [
        "srun",
        f"--nodes={len(hosts)}",
        f"--ntasks={len(hosts)}",
        "--ntasks-per-node=1",
        f"--nodelist={nodelist.compress(hosts)}",
        *([f"--gpus-per-node={gpus}"] if gpus else []),
        *("--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=all", "--job-name=forgelaunch"),
        # One node's end must not end the step: what follows from it is the coordinator's decision.
        *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
        f"--chdir={node_folder()}",
        *(sys.executable, "-m", NODE_MODULE, "dial"),
    ]


def srun_environment(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not _LAYOUT.fullmatch(name)}


class SlurmStarter:
    def __init__(self, cluster: Cluster, allocation: Allocation, describe: Describe, join_timeout: float) -> None:
        self._cluster, self._allocation, self._describe, self._join_timeout = (
            cluster,
            allocation,
            describe,
            join_timeout,
        )
        self._members = {member.name: member for member in cluster.members}
        self._listener: tcp.Listener | None = None
        self._steps: list[Process] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._retired: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        token = secrets.token_hex(32)
        self._listener = tcp.Listener(0, token, self._admit)
        ticket = Dial((*interfaces.own_addresses(), "127.0.0.1"), self._listener.port, token, self._join_timeout)
        # Hosts with the same number of GPUs share a step.
        groups: dict[int, list[Member]] = {}
        for member in self._cluster.members:
            if not member.fault:
                groups.setdefault(self._allocation.gpus.get(member.name, 0), []).append(member)
        self._tasks = [asyncio.create_task(self._run(members, gpus, ticket)) for gpus, members in groups.items()]

    async def locate(self, member: Member) -> Place | None:
        addresses = await interfaces.resolve_soon(member.name)
        return (addresses[0], _SLURMD_PORT) if addresses else None

    async def give_up(self, members: Sequence[Member]) -> None:
        """srun aborts a whole step that it cannot launch on one node, so the others are started afresh."""
        self._abandon()
        await self.start()

    def joined(self) -> None:
        if self._listener:
            self._listener.close()

    async def close(self, seconds: float) -> None:
        self.joined()
        for task in self._tasks:
            task.cancel()
        # srun would wait for a task that is cut off, or that has not heard of the end.
        orderly = all(member.channel or member.stop_signal for member in self._members.values())
        await asyncio.gather(
            *(step.end(seconds if orderly else min(seconds, 1)) for step in self._steps), *self._retired
        )

    def _abandon(self) -> None:
        self.joined()
        for task in self._tasks:
            if task is not asyncio.current_task():
                task.cancel()
        for member in self._cluster.members:
            self._cluster.disconnect(member)
            if not member.fault:
                member.inventory = member.ready = None
        self._retired += [asyncio.create_task(step.end(0)) for step in self._steps]
        self._steps = []

    async def _run(self, members: list[Member], gpus: int, ticket: Dial) -> None:
        cluster, spoke = self._cluster, asyncio.Event()
        reading, writing = os.pipe()
        os.write(writing, CODEC.encode(ticket))
        os.close(writing)
        try:
            names = [member.name for member in members]
            step = await Process.start(
                command(names, gpus), stdin=reading, variables=srun_environment(os.environ), on_errors=spoke.set
            )
        except OSError as error:
            cluster.condemn(
                [Fault("input", f"srun cannot be run: {error.strerror}.", "Use --standalone for this host alone.")]
            )
            return
        finally:
            os.close(reading)
        self._steps.append(step)
        ended = asyncio.create_task(step.wait())
        ended.add_done_callback(lambda _: spoke.set())
        while not ended.done():
            await spoke.wait()
            spoke.clear()
            if self._note_failures(step, members):
                self._abandon()
                await self.start()
                return
        said = step.errors(1) or f"it {ending_text(ended.result())}"
        for member in members:
            if not member.inventory and not member.channel:
                cluster.lose(
                    member, host_fault("host", member.name, f"{member.name}: srun failed: {said}", detail=step.errors())
                )

    def _note_failures(self, step: Process, members: list[Member]) -> bool:
        """Put out the hosts that srun says it could not start on. True if the step is lost with them."""
        errors = step.errors(40)
        unlaunched = dict(_FAILED_ON.findall(errors))
        exited = [
            name for names in re.findall(r"error: (\S+): tasks? [\d,-]+: ", errors) for name in nodelist.expand(names)
        ]
        for member in members:
            if not member.inventory and not member.fault and (member.name in unlaunched or member.name in exited):
                what = unlaunched.get(member.name, "forgelaunch did not start")
                self._cluster.lose(
                    member,
                    host_fault(
                        "host",
                        member.name,
                        f"{member.name}: srun failed there: {what}",
                        "Check slurmd, and that the interpreter is there.",
                        step.errors(),
                    ),
                )
        return bool(unlaunched) and any(not member.fault for member in members)

    async def _admit(self, channel: Channel) -> None:
        try:
            hello = await channel.receive_hello()
        except ChannelClosed:
            return
        member = self._members.get(hello.slurm_name)
        if member is None or member.channel or member.fault:
            channel.abort()
        elif fault := version_fault(member.name, hello.version, hello.protocol):
            channel.abort()
            self._cluster.lose(member, fault)
        else:
            channel.send(self._describe(member.host, "srun"))
            if why := await self._cluster.serve(member, channel):
                await asyncio.sleep(0.2)  # srun may be about to say that it aborted the step, and why
                if member.channel is channel:
                    self._cluster.lose(member, lost(member, why, self._steps[0].errors(4) if self._steps else ""))
