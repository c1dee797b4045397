"""Starts the nodes of an allocation with srun: one task a node, holding all of its GPUs and CPUs."""

import asyncio
import os
import re
import secrets
import signal
import sys
from collections.abc import Mapping, Sequence

from forgelaunch.control import tcp
from forgelaunch.control.channel import Channel, ChannelClosed
from forgelaunch.control.messages import CODEC, Dial
from forgelaunch.coordinator.cluster import Cluster, Member, lost
from forgelaunch.coordinator.join import Place
from forgelaunch.diagnosis.fault import Fault, host_fault
from forgelaunch.hosts import nodelist, slurm
from forgelaunch.linux import NOTICE_SIGNALS
from forgelaunch.network import interfaces
from forgelaunch.starters.direct import Describe
from forgelaunch.starters.headstart import NODE_MODULE, node_folder
from forgelaunch.starters.process import Process, output_of, version_fault
from forgelaunch.text import ending_text

_SLURMD_PORT = 6818
# srun takes these as options, and they describe the layout that the batch script asked for, not ours.
_LAYOUT = re.compile(
    r"(SLURM|SRUN)_(NTASKS.*|NPROCS|CPUS_PER_(TASK|GPU)|[GT]\w+_PER_TASK|(CPU|GPU|MEM|TRES)_BIND.*|DISTRIBUTION"
    r"|HOSTFILE|LABELIO|EXPORT_ENV|EXACT|STD(IN|OUT|ERR)MODE|GPUS|PTY_.*|KILL_BAD_EXIT|WAIT)"
)
_NOT_LAUNCHED = re.compile(r"failed on node (\S+?): (.*)")
_TASK_ENDED = re.compile(r"error: (\S+): tasks? [\d,-]+: ")


def command(hosts: Sequence[str], gpus: int) -> list[str]:
    return [
        "srun",
        *(f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", "--ntasks-per-node=1"),
        f"--nodelist={nodelist.compress(hosts)}",
        # Given both of these, SLURM 22.05 hands out too few GPUs.
        f"--gpus={gpus}" if gpus else "--overlap",
        *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=all", "--job-name=forgelaunch"),
        # One node's end must not end the step: what follows from it is the coordinator's decision.
        *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
        f"--chdir={node_folder()}",
        *(sys.executable, "-m", NODE_MODULE, "dial"),
    ]


class SlurmStarter:
    def __init__(self, cluster: Cluster, describe: Describe, join_timeout: float) -> None:
        self._cluster, self._describe, self._join_timeout = cluster, describe, join_timeout
        self._members = {member.name: member for member in cluster.members}
        self._listener: tcp.Listener | None = None
        self._step: Process | None = None
        self._task: asyncio.Task[None] | None = None
        self._retired: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        token = secrets.token_hex(32)
        self._listener = tcp.Listener(0, token, self._admit)
        ticket = Dial((*interfaces.own_addresses(), "127.0.0.1"), self._listener.port, token, self._join_timeout)
        if members := [member for member in self._cluster.members if not member.fault]:
            self._task = asyncio.create_task(self._run(members, ticket))

    async def locate(self, member: Member) -> Place | None:
        addresses = await interfaces.resolve_soon(member.name)
        return (addresses[0], _SLURMD_PORT) if addresses else None

    async def give_up(self, members: Sequence[Member]) -> None:
        """srun aborts a whole step that it cannot launch on one node, so the others are started afresh."""
        self.joined()
        if self._task and self._task is not asyncio.current_task():
            self._task.cancel()
        for member in self._cluster.members:
            self._cluster.disconnect(member)
            if not member.fault:
                member.inventory = member.ready = None
        if self._step:
            self._retired.append(asyncio.create_task(self._step.end(0)))
            self._step = None
        await self.start()

    def joined(self) -> None:
        if self._listener:
            self._listener.close()

    async def close(self, seconds: float) -> None:
        self.joined()
        if self._task:
            self._task.cancel()
        # srun would wait for a task that is cut off, or that has not heard of the end.
        orderly = all(member.channel or member.stop_signal for member in self._members.values())
        if self._step:
            await self._step.end(seconds if orderly else min(seconds, 0.5))
        await asyncio.gather(*self._retired)

    async def _run(self, members: list[Member], ticket: Dial) -> None:
        names, spoke = [member.name for member in members], asyncio.Event()
        gpus = await _gpus_to_claim(names, os.environ)
        variables = {name: value for name, value in os.environ.items() if not _LAYOUT.fullmatch(name)}
        reading, writing = os.pipe()
        os.write(writing, CODEC.encode(ticket))
        os.close(writing)
        try:
            step = Process.start(command(names, gpus), stdin=reading, variables=variables, on_errors=spoke.set)
        except OSError as error:
            fix = "Use --standalone to run on this host alone."
            self._cluster.condemn([Fault("input", f"srun cannot be run: {error.strerror}.", fix)])
            return
        finally:
            os.close(reading)
        self._step, ended = step, asyncio.create_task(step.wait())
        ended.add_done_callback(lambda _: spoke.set())
        while not ended.done():
            await spoke.wait()
            spoke.clear()
            if self._note_failures(step, members):
                await self.give_up(())
                return
        said = step.errors(1) or f"it {ending_text(ended.result())}"
        failed = Fault("launcher", f"srun did not start the nodes: {said}", detail=step.errors())
        for member in members:
            if not member.inventory and not member.channel:
                self._cluster.lose(member, failed)

    def _note_failures(self, step: Process, members: list[Member]) -> bool:
        """Put out the hosts that srun says it could not start on. True if the step is lost with them."""
        errors = step.errors(40)
        notice = next((each for each in NOTICE_SIGNALS if f": {signal.strsignal(each)}" in errors), None)
        if notice and not all(member.inventory or member.fault for member in members):
            self._cluster.on_notice(notice, None)  # it came before a task could catch it, which is no host's fault
            return True
        unlaunched = dict(_NOT_LAUNCHED.findall(errors))
        exited = {name for names in _TASK_ENDED.findall(errors) for name in nodelist.expand(names)}
        for member in members:
            if not member.inventory and not member.fault and (member.name in unlaunched or member.name in exited):
                summary = (
                    f"{member.name}: srun failed there: {unlaunched.get(member.name, 'forgelaunch did not start')}"
                )
                fix = "Check slurmd, and that the interpreter and forgelaunch are at the same path there."
                self._cluster.lose(member, host_fault("host", member.name, summary, fix, step.errors()))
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
                if not member.endpoint:
                    await asyncio.sleep(0.2)  # srun may be about to say that it aborted the step, and why
                if member.channel is channel:
                    self._cluster.lose(member, lost(member, why))


async def _gpus_to_claim(hosts: Sequence[str], environ: Mapping[str, str]) -> int:
    """A step inherits GPUs that were asked for by the node. Those asked for by task or by job must be claimed."""
    if not any(name in environ for name in ("SLURM_GPUS", "SLURM_GPUS_PER_TASK")):
        return 0
    _, shown = await output_of("scontrol", "--details", "show", "job", slurm.job_id(environ), seconds=20)
    granted = slurm.granted_gpus(shown)
    return sum(granted.get(host, 0) for host in hosts)
