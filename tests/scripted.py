"""The real coordinator with scripted nodes, on a clock that jumps ahead whenever nothing is left to do."""

import asyncio
import concurrent.futures
import contextlib
import selectors
import socket
import time
from types import SimpleNamespace
from unittest import mock

from forgelaunch import __version__, waiting
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import Role
from forgelaunch.cluster.start_orders import StartOrders
from forgelaunch.coordinator.job import Job
from forgelaunch.coordinator.phases import Shape
from forgelaunch.protocol import orders, updates
from forgelaunch.protocol.channel import Channel, ChannelClosed
from forgelaunch.protocol.evidence import (
    Exited,
    HealthCheckStep,
    Machine,
    Progress,
    ScriptEnded,
    Snapshot,
    Software,
    Speed,
)
from forgelaunch.protocol.fault import host_refusal
from forgelaunch.protocol.handshake import PROTOCOL, Hello, Welcome
from forgelaunch.protocol.network import Interface, Offer
from forgelaunch.runs.events import EventStream
from forgelaunch.runs.secrets import Secrets
from forgelaunch.settings.hostfile import Host
from forgelaunch.settings.schema import Settings
from forgelaunch.starters.starter import Arrived

SCHEDULER = SimpleNamespace(requeues=0)
NEVER = 1e6


class JumpingSelector(selectors.DefaultSelector):
    def __init__(self):
        super().__init__()
        self.now = time.monotonic()

    def select(self, timeout=None):
        ready = super().select(0)
        if not ready:
            self.now += timeout
        return ready


def at_once(call):
    """In place of a thread, for which the clock would not wait."""
    result = concurrent.futures.Future()
    try:
        result.set_result(call())
    except Exception as error:
        result.set_exception(error)
    return result


class Node:
    """It has one worker. Its address is only ever reported, and never dialled."""

    def __init__(self, world, number):
        self.world, self.number, self.name = world, number, f"n{number}"
        self.link, self.refusal, self.suspicion, self.gate_failures = "ok", None, None, 0
        self.link_s = self.prepare_s = self.inspect_s = self.stop_s = 0
        self.starts_workers, self.hardware_events = True, ()
        self.attempt = self.rank = self.channel = None
        self.running = self.stalled = self.down = self.reader_paused = self.echoes = False
        self.awake = asyncio.Event()
        self.awake.set()
        self.orders, self.ticks, self._held = [], 1, []
        self.has_turn, self.doing = True, ""

    def raises(self, error="ValueError: bad batch", exit_after_s=0):
        self.send(ScriptEnded(self.rank, 1, (error,), f'Traceback\n  File "train.py", line 9\n{error}'))
        self.stalled = True
        self.world.loop.call_later(exit_after_s, self.exits, 1)

    def exits(self, code, *, stopped=False):
        if self.running:
            self.running = False
            self.world.finished[self.attempt].update([self.name] if code == 0 else [])
            self.send(Exited(self.rank, code, stopped))

    def freezes(self):
        """Its supervisor says nothing, and its worker trains on."""
        self.awake.clear()

    def thaws(self):
        self.awake.set()
        while self._held:
            self.send(*self._held.pop(0))

    def goes_dark(self):
        """The host is gone, and its connection stays open."""
        self.down = True
        self.freezes()

    def is_killed(self):
        self.down = True
        self.channel.abort()

    def send(self, message, request=None):
        if self.awake.is_set():
            self.channel.send(message, request=request, attempt=self.attempt)
        else:
            self._held.append((message, request))

    async def serve(self, connection):
        self.channel = await Channel.over(connection)
        offer = Offer((Interface("ib0", True, (f"10.1.0.{self.number + 1}/16",)),))
        self.send(updates.Inventory(self.name, offer, 1, "0" * 32, Machine(cpus=8), 1))
        self.world.keep(self._beat())
        with contextlib.suppress(ChannelClosed):
            while True:
                envelope = await self.channel.receive()
                await self.awake.wait()
                self.orders.append(envelope.message)
                self.world.keep(self._obey(envelope))
        self.running = False

    def _progress(self):
        peers = [node for node in self.world.nodes if node.attempt == self.attempt]
        held_up = any(node.down or node.stalled for node in peers)
        self.ticks += not held_up
        waiting = "all_reduce" if held_up and not self.stalled else ""
        return Progress(self.ticks, waiting, True, {"0": self.ticks}, doing=self.doing)

    async def _beat(self):
        while True:
            if self.awake.is_set():
                self._send_heartbeat(with_counters=self.has_turn)
            await asyncio.sleep(1)

    def _send_heartbeat(self, *, with_counters):
        progress = {str(self.rank): self._progress()} if self.running and with_counters else {}
        self.send(updates.Heartbeat(progress, self.reader_paused))

    async def _obey(self, envelope):
        match order := envelope.message:
            case orders.Start():
                self._start(order, envelope.attempt)
            case orders.Trial(gate):
                self._run_gate(gate)
            case orders.Release():
                self.running = True
            case _ if isinstance(order, orders.Requests):
                self.send(await self._reply(order), envelope.request)

    def _start(self, order, attempt):
        self.attempt, self.stalled = attempt, False
        self.rank = order.first_rank
        self.world.finished.setdefault(attempt, set())
        if order.check:
            self.send(updates.StoreOpen(1, is_for_health_checks=True))
            self._run_gate(order.check)

    def _run_gate(self, gate):
        self.world.measured.update([self.name] if gate.measure else [])
        if self.link != "ok" and not self.world.gates_pass_bad_links:
            self.send(HealthCheckStep(gate.name, self.rank, "formed"))
        elif self.gate_failures:
            self.gate_failures -= 1
            self.send(HealthCheckStep(gate.name, self.rank, problem="died", error="was killed by SIGABRT"))
        else:
            speeds = (Speed(8, 1, 9, 9, 9),) if gate.measure else ()
            self.send(HealthCheckStep(gate.name, self.rank, "passed", seconds=0.01, speeds=speeds))

    async def _reply(self, request):
        match request:
            case orders.Prepare():
                await asyncio.sleep(self.prepare_s)
                refusal, self.refusal = self.refusal, None
                return (
                    updates.Refused(refusal)
                    if refusal
                    else updates.Ready(1, "gloo", True, Software("2"), (), self.suspicion)
                )
            case orders.CheckLinks(targets):
                await asyncio.sleep(self.link_s)
                peers = (self.world.nodes[int(target.address.split(".")[-1]) - 1] for target in targets)
                return updates.LinkOutcomes(tuple(map(self._link_to, peers)))
            case orders.AwaitImports():
                return updates.Imported()
            case orders.StartWorkers():
                self.send(updates.StoreOpen(1))
                await asyncio.sleep(0 if self.starts_workers else NEVER)
                return updates.WorkersWaiting({str(self.rank): 0}, True)
            case orders.SendCounters():
                self._send_heartbeat(with_counters=True)
            case orders.MeasurePace():
                return updates.Paces(())
            case orders.AskHardware():
                return updates.HardwareEvents(self.hardware_events)
            case orders.Inspect():
                seen = Snapshot(self.rank or 0, self.name, "running" if self.running else "ended", self._progress())
                await asyncio.sleep(self.inspect_s)
                return updates.Snapshots((seen,))
            case orders.Stop(number) if self.running:
                await asyncio.sleep(self.stop_s)
                self.exits(-number, stopped=True)
        return updates.Done()

    def _link_to(self, peer):
        if not (peer.awake.is_set() or peer.echoes) or peer.down:
            return "mute"
        return peer.link if self.link == "ok" else self.link


class World:
    """A job on `size` nodes, of which the last `spares` are spares. Call `launch` once the nodes are scripted."""

    def __init__(self, size, *, least=None, most=None, elastic=False, scheduler=None, **settings):
        self._selector = JumpingSelector()
        self.loop = asyncio.SelectorEventLoop(self._selector)
        self.loop.time = lambda: self._selector.now
        self.settings = Settings(rdzv_conf="last_call_timeout=0", **settings)
        most = most or size - self.settings.spares
        self.shape, self._scheduler = Shape(least=least or most, most=most, ranks_on_arrival=elastic), scheduler
        self.nodes = [Node(self, number) for number in range(size)]
        self.finished, self.measured, self.records, self._tasks = {}, set(), [], []
        self.gates_pass_bad_links = False
        self.events = EventStream("run", Secrets({}))
        self.events.subscribe(self.records.append)

    @property
    def now(self):
        return self._selector.now

    @property
    def report(self):
        return self.events.report

    @property
    def training(self):
        return [node for node in self.nodes if node.running and not node.down]

    @property
    def is_over(self):
        return self._run.done()

    def events_named(self, name):
        return [record.event for record in self.records if record.event.name == name]

    def launch(self):
        self.cluster = Cluster(self.settings, self.events, waiting.Tasks(self.events.warn_of_error), print)
        for node in self.nodes[: 1 if self.shape.ranks_on_arrival else None]:
            self.cluster.roster.expect(Host(node.name), Role.ACTIVE if node.number < self.shape.most else Role.SPARE)
        starts = StartOrders(settings=self.settings, run_id="run", run_folder="")
        self.job = Job(self.cluster, Starter(self), self.shape, starts, self._scheduler, 1)
        self._run = self.loop.create_task(self.job.run())
        return self

    def trains(self):
        """Run until the script has been started once more."""
        starts = len(self.events_named("script-started"))
        self.until(lambda: len(self.events_named("script-started")) > starts or self.is_over)
        assert not self.is_over, self._run.result()
        return self.wait(2)

    def newcomer(self, **script):
        self.nodes.append(node := Node(self, len(self.nodes)))
        vars(node).update(script)
        self.keep(self.connect(node, None))
        return node

    def signal(self, number):
        self.loop.call_soon(self.job.interruption.receive, number)

    def notice(self, number):
        self.loop.call_soon(self.cluster.notice, number, None)

    def finishes(self):
        for node in self.training:
            node.exits(0)
        return self.ends()

    def ends(self):
        """The policy's last decision."""
        self.until(lambda: self.is_over)
        assert [each.detail for each in self.report.warnings if each.kind == "internal"] == []
        return self._run.result()

    def wait(self, seconds):
        with (
            mock.patch.object(time, "monotonic", lambda: self._selector.now),
            mock.patch.object(time, "thread_time", lambda: 0),
            mock.patch.object(waiting, "_start_thread", at_once),
        ):
            self.loop.run_until_complete(asyncio.sleep(seconds))
        return self

    def until(self, condition, most_s=3000):
        deadline = self.now + most_s
        while not condition():
            assert self.now < deadline, self.records[-5:]
            self.wait(0.5)

    def keep(self, work):
        self._tasks.append(self.loop.create_task(work))

    async def connect(self, node, place):
        ours, theirs = socket.socketpair()
        self.keep(node.serve(theirs))
        hello = Hello(PROTOCOL, __version__)
        self.cluster.hear(Arrived(place, await Channel.over(ours), hello, Welcome("run"), node.name))

    def close(self):
        for node in self.nodes:
            if node.channel:
                node.channel.abort()
        for node in list(self.cluster.connections.connected):
            self.cluster.connections.disconnect(node)
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.wait(0)
        self.loop.close()


class Starter:
    def __init__(self, world):
        self._world = world

    def start(self, tell):
        world = self._world
        for node in world.nodes:
            if not node.down:
                world.keep(world.connect(node, None if world.shape.ranks_on_arrival and node.number else node.number))

    async def locate(self, place):
        return None

    def last_words(self):
        return ""

    async def give_up(self, places):
        pass

    def end_join(self):
        pass


def attempts(world):
    return [(each.status, " ".join(each.hosts)) for each in world.report.attempts]


def blamed(decision):
    return [(fault.kind, fault.hosts) for fault in decision.outcome.faults]


def no_script(name):
    return host_refusal(name, "has no script train.py.")
