"""Nodes that answer the real coordinator as real ones would, with no ranks behind them. For bench_scale.py.

The job is a mesh: tensor parallelism within each node, and data parallelism and sharding across the nodes. One rank is
slow from the start, and another can be made to hang. Addresses are only ever reported, and never dialled.
"""

import asyncio
import contextlib
import gc
import itertools
import time
from dataclasses import dataclass
from multiprocessing.synchronize import Event

from forgelaunch import __version__
from forgelaunch.diagnosis.all_reduce import STAGES
from forgelaunch.protocol import codec, evidence, orders, tcp, updates
from forgelaunch.protocol.channel import BARE_BEAT, HEARTBEAT_S, Channel, ChannelClosed, CounterSchedule, Envelope
from forgelaunch.protocol.evidence import Frame, History, Operation, Progress, Snapshot, Stacks
from forgelaunch.protocol.handshake import PROTOCOL, Hello
from forgelaunch.protocol.network import Interface, Offer
from forgelaunch.protocol.pace import PART_S, PARTS, RankPace, RankProfile, Shares, Site, SiteShare
from forgelaunch.protocol.tcp import Tokens
from forgelaunch.protocol.training import Habits, Observation, Observed, Outset, Part, WeightCheck
from forgelaunch.worker.training.weights import is_due

WORKERS, TOKEN = 8, Tokens("benchmark")
_SHARDS = 16
_LIBRARY = tuple(
    Frame(f"/opt/env/lib/python3.11/site-packages/torch/nn/layer{depth}.py", 100 + depth, "forward", "return self.f(x)")
    for depth in range(24)
)


@dataclass(frozen=True)
class Scenario:
    nodes: int
    port: int
    hang: Event
    """Once it is set, the first attempt hangs."""
    fails_check: bool
    step_s: float
    checks_training: bool

    @property
    def slow_rank(self) -> int:
        return self.nodes * WORKERS // 3

    @property
    def bad_rank(self) -> int:
        """It fails the health check, or hangs."""
        return self.nodes * WORKERS - 3


class Job:
    """What all ranks share."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.attempt, self.released_at, self.steps, self.is_hung = scenario, None, 0.0, 0, False

    async def train(self) -> None:
        while True:
            await asyncio.sleep(self.scenario.step_s)
            self.is_hung = self.attempt == 0 and self.scenario.hang.is_set()
            self.steps += self.attempt is not None and not self.is_hung

    def groups(self, rank: int) -> dict[str, int]:
        node, place = divmod(rank, WORKERS)
        issued = self.steps + (self.is_hung and rank != self.scenario.bad_rank)
        return {
            "0": issued,
            f"1/{node}": 40 * self.steps,
            f"2/{node // _SHARDS}-{place}": 12 * self.steps,
            f"3/{node % _SHARDS}-{place}": self.steps,
        }

    def progress(self, rank: int, *, thorough: bool = False) -> Progress:
        groups, waits = self.groups(rank), self.is_hung and rank != self.scenario.bad_rank
        pending = (Operation("0", groups["0"], "all_reduce", 1, "Float", state="scheduled"),)
        finished = tuple(Operation(*each, "all_gather", 1 << 20, "BFloat16") for each in list(groups.items())[1:])
        return Progress(
            ticks=2 * sum(groups.values()) + 1,
            waiting="all_reduce" if waits else "",
            joined=True,
            groups=groups,
            pending=pending if thorough and waits else (),
            history=History(groups, finished) if thorough else None,
            activity=self.steps,
            blocked=waits,
            group_s=1.25,
            first_step_s=2.5,
            has_steps=True,
        )

    def snapshot(self, rank: int, *, thorough: bool) -> Snapshot:
        line = Frame("/home/user/train.py", 41 if rank == self.scenario.bad_rank else 57, "train", "step()")
        stacks = Stacks((line, *_LIBRARY), others=(_LIBRARY[:5], _LIBRARY[5:10])) if thorough else Stacks()
        return Snapshot(rank, "", "running", self.progress(rank, thorough=thorough), pid=rank, stacks=stacks)

    def pace(self, rank: int) -> RankPace:
        seconds, waiting = time.monotonic() - self.released_at, 0.03 if rank == self.scenario.slow_rank else 0.25
        parts = min(PARTS, int(seconds / PART_S))
        return RankPace(
            rank=rank,
            steps=self.steps,
            step_s=self.scenario.step_s,
            recent_step_s=self.scenario.step_s,
            stepping_s=seconds,
            role="alike",
            overall=Shares(waiting, 0.01),
            recent=Shares(waiting, 0.01),
            waits=(waiting,) * parts,
            inputs=(0.01,) * parts,
        )

    def weights(self, rank: int, steps: int) -> Observation:
        """Its replicas are in the other shard groups. A few parameters are in no wrapper."""
        node, place = divmod(rank, WORKERS)
        shard, copies = node % _SHARDS * WORKERS + place, self.scenario.nodes // _SHARDS
        parts = [Part(f"mesh:{shard:x}:5f0e1c22", "mesh", 10**9 + shard + steps, 10**9, 10**9, 10**9, copies, 0.1234)]
        unwrapped = (("rest::7d1c09aa", "rest"), ("0", "single"), ("1", "single"))
        parts += [Part(key, basis, 10**9 + steps, 10**9, 10**9, 10**9, moved=0.1234) for key, basis in unwrapped]
        check = WeightCheck(
            optimizer="3ab41f07:1",
            steps=steps,
            step=steps,
            parts=tuple(parts),
            habits=Habits(10**9 + node),
            on_gpu=True,
            rates=(3e-4,),
            all_rates=10**9,
            outset=None if steps else Outset(10**9 + shard, 10**9, has_loaded=True, resumed_from=100),
        )
        return Observation(rank, check=check)

    def profile(self, rank: int) -> RankProfile:
        function = "augment_batch" if rank == self.scenario.slow_rank else "train"
        return RankProfile(rank=rank, sites=(SiteShare(Site("train.py", 41, function), "compute", 0.25),))


class Node:
    def __init__(self, index: int, job: Job, channel: Channel) -> None:
        self._index, self._job, self._channel = index, job, channel
        self._ranks = range(index * WORKERS, (index + 1) * WORKERS)
        self._attempt: int | None = None
        self._last_counters: tuple[object, bytes] = None, b""
        self._evidence: bytes | None = None
        self._first_step = self._checked = 0
        self._schedule: CounterSchedule | None = None
        """None while no script runs."""

    async def serve(self) -> None:
        offer = Offer((Interface("ib0", True, (f"10.1.{self._index >> 8}.{self._index & 255}/16",)),))
        machine = evidence.Machine(cpus=64)
        self._channel.send(Hello(PROTOCOL, __version__, str(self._index)))
        self._channel.send(updates.Inventory(f"machine-{self._index}", offer, 1, "0" * 32, machine, WORKERS))
        with contextlib.suppress(ChannelClosed):
            while True:
                self._obey(await self._channel.receive())

    def beat(self) -> None:
        if self._schedule and self._job.scenario.checks_training:
            self._send_checks()
        if self._schedule and self._schedule.is_due((self._job.steps, self._job.is_hung)):
            self._channel.send_encoded(self._counters())
        else:
            self._channel.send_encoded(BARE_BEAT)

    def _send_checks(self) -> None:
        while self._checked < self._job.steps - self._first_step:
            if is_due(self._checked, is_small=False):
                self._tell(Observed(tuple(self._job.weights(rank, self._checked) for rank in self._ranks)))
            self._checked += 1

    def _counters(self) -> bytes:
        """All nodes share one core here, so what has not changed is not made again."""
        if (state := (self._attempt, self._job.steps, self._job.is_hung)) != self._last_counters[0]:
            beat = updates.Heartbeat({str(rank): self._job.progress(rank) for rank in self._ranks})
            self._last_counters = state, Envelope(beat, attempt=self._attempt).encode()
        return self._last_counters[1]

    def prepare_evidence(self) -> None:
        """Real nodes would all do this at once when they are asked. These share a core, so they do it ahead of time."""
        self._evidence = codec.dumps_briefly(self._answer(orders.Inspect(thorough=True))).encode()

    def _tell(self, update: updates.Update) -> None:
        self._channel.send(update, attempt=self._attempt)

    def _obey(self, envelope: Envelope) -> None:
        match order := envelope.message:
            case orders.Start():
                self._attempt = envelope.attempt
                self._tell(updates.StoreOpen(1, is_for_health_checks=True))
                self._pass_gate(order.check.name)
            case orders.Trial(gate):
                self._pass_gate(gate.name)
            case orders.Release(every):
                self._schedule = CounterSchedule(every, turn=self._index)
                self._first_step, self._checked = self._job.steps, 0
                self._job.attempt, self._job.released_at = self._attempt, time.monotonic()
            case orders.TakeProfile(seconds):
                reply = updates.Profiles(tuple(map(self._job.profile, self._ranks)))
                asyncio.get_running_loop().call_later(seconds, self._reply, envelope, reply)
            case orders.Inspect(thorough=True) if self._evidence and self._job.is_hung:
                self._channel.send_encoded(b'["Snapshots",%b,%d,null]\n' % (self._evidence, envelope.request))
            case orders.SendCounters():
                self._channel.send_encoded(self._counters())
                self._reply(envelope, updates.Done())
            case _ if isinstance(order, orders.Requests):
                self._reply(envelope, self._answer(order))

    def _reply(self, envelope: Envelope, reply: updates.Reply) -> None:
        self._channel.send(reply, request=envelope.request)

    def _pass_gate(self, name: str) -> None:
        scenario = self._job.scenario
        for rank, stage in itertools.product(self._ranks, (each for each in STAGES[1:] if each != "verified")):
            is_wrong = scenario.fails_check and (rank, stage) == (scenario.bad_rank, "passed")
            self._tell(evidence.HealthCheckStep(name, rank, stage, "wrong-sum" if is_wrong else ""))

    def _answer(self, request: orders.Requests) -> updates.Reply:
        match request:
            case orders.Prepare():
                return updates.Ready(WORKERS, "nccl", True, evidence.Software("2.13"))
            case orders.CheckLinks(targets):
                return updates.LinkOutcomes(("ok",) * len(targets))
            case orders.AwaitImports():
                return updates.Imported()
            case orders.StartWorkers(_, serves_store):
                if serves_store:
                    self._tell(updates.StoreOpen(1))
                return updates.WorkersWaiting(dict.fromkeys(map(str, self._ranks), 0), True)
            case orders.MeasurePace():
                memory = dict.fromkeys(map(str, self._ranks), 9 << 30)
                return updates.Paces(tuple(map(self._job.pace, self._ranks)), memory, memory)
            case orders.AskHardware():
                return updates.HardwareEvents(())
            case orders.Inspect(thorough):
                return updates.Snapshots.packed([self._job.snapshot(rank, thorough=thorough) for rank in self._ranks])
            case orders.Stop(number) if self._schedule:
                self._schedule = None
                for rank in self._ranks:
                    self._tell(evidence.Exited(rank, -number, stopped=True))
        return updates.Done()


def run(scenario: Scenario) -> None:
    """All nodes, in this one process. Their beats are spread over each second."""

    async def join(index: int) -> None:
        async with dialling:
            channel = await tcp.dial([("127.0.0.1", scenario.port)], TOKEN)
        nodes.append(node := Node(index, job, channel))
        await node.serve()

    async def beat() -> None:
        began = time.monotonic()
        for turn in itertools.count():
            for node in nodes[turn % 200 :: 200]:
                node.beat()
            await asyncio.sleep(max(0, began + turn / 200 * HEARTBEAT_S - time.monotonic()))

    async def prepare_evidence() -> None:
        while not job.is_hung:
            await asyncio.sleep(HEARTBEAT_S / 2)
        # The beats that tell of the hang must not be held up.
        await asyncio.sleep(scenario.step_s + 5 * HEARTBEAT_S)
        for node in nodes:
            node.prepare_evidence()
            await asyncio.sleep(0)

    async def all_nodes() -> None:
        await asyncio.gather(job.train(), beat(), prepare_evidence(), *map(join, range(scenario.nodes)))

    gc.set_threshold(100_000)
    job, nodes, dialling = Job(scenario), [], asyncio.Semaphore(256)
    asyncio.run(all_nodes())
