"""One attempt across its nodes: starting it, collecting its evidence, and ending it."""

import asyncio
import collections
import itertools
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from forgelaunch.control import messages as m
from forgelaunch.coordinator.cluster import Cluster, Member, lost
from forgelaunch.diagnosis import gate
from forgelaunch.diagnosis.evidence import Exited, Fate, GateStep, Leaving, Logged, Progress, Snapshot
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.hosts import hostfile
from forgelaunch.hosts.hostfile import Host
from forgelaunch.network import choice
from forgelaunch.node.children import KILL_S
from forgelaunch.settings.schema import Settings
from forgelaunch.worker.protocol import Gate

_CLEAN_UP_S = 2 * KILL_S + 10  # more than a node's own bounds on killing and sweeping
_INSPECT_S = 2.5


@dataclass(frozen=True)
class Launch:
    """What each attempt of a job is started with."""

    settings: Settings
    run_id: str
    run_folder: str
    store_port: int = 0
    dynamic: bool = False
    """Whether torchrun's elastic rendezvous forms each round, and so gives out the ranks."""


class Attempt:
    def __init__(self, cluster: Cluster, members: Sequence[Member], number: int) -> None:
        self.cluster, self.members, self.number = cluster, members, number
        self.owners = dict(enumerate(member for member in members for _ in range(ready(member).workers)))
        self.seated: set[int] = set()
        self.steps: dict[str, dict[int, GateStep]] = {}
        self.gate_logs: dict[str, dict[int, str]] = {}
        self.fates = {rank: Fate(rank, member.name, order=0) for rank, member in self.owners.items()}
        self.progress: dict[int, Progress] = {}
        self.troubles: list[Fault] = []
        self.released = self.failing = self.stopping = False
        self.alarm = False
        """Set when a rank prints a line of torch's watchdog."""
        self._inside = set(members)
        self._events = itertools.count(1)
        self._inspecting = asyncio.Lock()
        cluster.on_evidence = self._take

    @property
    def hosts(self) -> dict[int, str]:
        return {rank: member.name for rank, member in self.owners.items()}

    @property
    def nccl_version(self) -> str:
        return ready(self.members[0]).software.nccl

    def broken(self) -> bool:
        return bool(self.troubles) or any(member.fault for member in self.members)

    def all_exited(self) -> bool:
        return all(fate.exited for fate in self.fates.values())

    async def start(self, launch: Launch, health: Gate | None, restarts: int) -> None:
        """The first node opens the store, and the others then learn its port."""
        first, settings = self.members[0], launch.settings
        assert first.endpoint
        slots = collections.Counter(member.host.name for member in self.owners.values())
        common = m.Start(
            attempt=self.number,
            rendezvous_flags=(),
            address=first.endpoint.address,
            port=launch.store_port,
            serves_store=True,
            variables={
                "TORCHELASTIC_RESTART_COUNT": str(restarts),
                "TORCHELASTIC_MAX_RESTARTS": str(settings.max_restarts),
                "TORCHELASTIC_RUN_ID": settings.rdzv_id or launch.run_id,
                "FORGELAUNCH_RUN_ID": launch.run_id,
                **(
                    {"TORCHELASTIC_SIGNALS_TO_HANDLE": settings.signals_to_handle} if settings.signals_to_handle else {}
                ),
            },
            hostfile=hostfile.render((Host(name, number) for name, number in slots.items()), compact=True),
            run_folder=launch.run_folder,
            gate=health,
        )
        if health:
            self.expect(health, list(self.owners))
        first.replies.pop(m.StoreOpen, None)
        first.send(self._start_for(0, common, launch))
        await self.cluster.until(lambda: m.StoreOpen in first.replies or self.broken(), settings.init_timeout)
        if isinstance(opened := first.replies.get(m.StoreOpen), m.StoreOpen):
            for index, member in enumerate(self.members[1:], 1):
                member.send(self._start_for(index, replace(common, port=opened.port, serves_store=False), launch))
        elif not self.broken():
            self.cluster.put_out(first, lost(first, f"its torchrun opened no store in {settings.init_timeout:g} s"))

    def expect(self, health: Gate, ranks: Sequence[int]) -> None:
        self.steps[health.name] = {rank: GateStep(health.name, rank) for rank in ranks}
        self.gate_logs[health.name] = {}

    def doom(self, rank: int) -> None:
        """Take the rank as aborted, without waiting for torch to do it."""
        self.fates[rank] = replace(self.fates[rank], doomed=True, order=self.fates[rank].order or next(self._events))
        self.failing = True

    def release(self) -> None:
        self.released = True
        self.cluster.broadcast(self.members, m.Release())

    async def inspect(self, *, thorough: bool) -> list[Snapshot]:
        """The ranks of the nodes that answer promptly."""
        async with self._inspecting:
            answers = await self.cluster.ask(dict.fromkeys(self.members, m.Inspect(thorough)), m.Snapshots, _INSPECT_S)
        found = [replace(each, host=member.name) for member, answer in answers.items() for each in answer.snapshots]
        for each in found:
            self._take_progress(each.rank, each.progress.brief())
        return sorted((each for each in found if each.rank in self.owners), key=lambda each: each.rank)

    async def stop(self, number: int = signal.SIGKILL, seconds: float = 0) -> None:
        self.stopping = True
        await self._have_all(m.Stop(number, seconds), m.Stopped, seconds + _CLEAN_UP_S)

    async def close(self) -> None:
        await self._have_all(m.Close(), m.Closed, _CLEAN_UP_S)

    async def _have_all(self, order: object, reply: type[object], seconds: float) -> None:
        answers = await self.cluster.ask(dict.fromkeys(self.members, order), reply, seconds)
        for member in self.members:
            if member not in answers and member.channel:
                self.cluster.lose(member, lost(member, "it did not finish stopping its workers"))

    def _start_for(self, index: int, common: m.Start, launch: Launch) -> m.Start:
        member, settings = self.members[index], launch.settings
        assert member.inventory and member.endpoint
        store = (f"[{common.address}]" if ":" in common.address else common.address) + ":{port}"
        flags = [f"--rdzv-endpoint={store}", f"--node-rank={index}", f"--rdzv-id={settings.rdzv_id or 'none'}"]
        if settings.rdzv_backend not in ("static", "c10d"):  # a plug-in, with a server of its own
            flags = [f"--rdzv-backend={settings.rdzv_backend}", f"--rdzv-endpoint={settings.rdzv_endpoint or ''}"]
            flags += [f"--rdzv-conf={settings.rdzv_conf or ''}", f"--rdzv-id={launch.run_id}-{self.number}"]
        elif launch.dynamic:
            flags[1:2] = ["--rdzv-backend=c10d", "--rdzv-conf=is_host=0"]
        flags += [f"--nnodes={len(self.members)}", f"--local-addr={member.endpoint.address}"]
        variables = common.variables | choice.exports(member.inventory.offer, member.endpoint, member.rails)
        return replace(common, rendezvous_flags=tuple(flags), variables=variables)

    def _take(self, member: Member, message: object) -> None:
        if member not in self._inside:
            return
        match message:
            case m.Pulse(progress):
                for name, each in progress.items():
                    self._take_progress(int(name) if name.isdecimal() else -1, each)
            case Logged(rank, text, name) if name in self.gate_logs:
                self.gate_logs[name][rank] = text
            case Logged(rank, text, "", alarm) if rank in self.fates:
                self.fates[rank] = replace(self.fates[rank], logged=text)
                self.alarm |= alarm
            case m.Seated(rank) if rank in self.owners:
                self.seated.add(rank)
                self.owners[rank], self.fates[rank] = member, Fate(rank, member.name, order=0)
            case GateStep(name, rank) if rank in self.steps.get(name, ()):
                self.steps[name][rank] = gate.advanced(self.steps[name][rank], message)
            case Leaving(rank, code) | Exited(rank, code) if rank in self.fates:
                fate = self.fates[rank]
                # A rank that left well and then crashed has failed only now.
                if not fate.order or (code and not (fate.leaving and fate.leaving.code) and not self.stopping):
                    fate = replace(fate, order=next(self._events), late=self.stopping)
                self.fates[rank] = (
                    replace(fate, leaving=message) if isinstance(message, Leaving) else replace(fate, exited=message)
                )
                if isinstance(message, Leaving):
                    self._take_progress(rank, message.progress.brief())
                self.failing |= bool(code)
            case m.Trouble(fault) if not self.stopping:
                self.troubles.append(fault)

    def _take_progress(self, rank: int, progress: Progress) -> None:
        if rank not in self.fates:
            return
        self.progress[rank] = progress
        # A script that destroys its groups on the way out must not lose what their watchdog had found.
        if progress.groups and progress.watchdog != self.fates[rank].watchdog:
            self.fates[rank] = replace(self.fates[rank], watchdog=progress.watchdog)


def ready(member: Member) -> m.Ready:
    assert member.ready
    return member.ready
