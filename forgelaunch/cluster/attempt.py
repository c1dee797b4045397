"""One attempt across its nodes: starting it, collecting its evidence, and ending it."""

import asyncio
import collections
import enum
import itertools
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import Node
from forgelaunch.cluster.start_orders import StartOrders
from forgelaunch.diagnosis import all_reduce
from forgelaunch.diagnosis.goodput import StartTimes
from forgelaunch.protocol import orders, updates
from forgelaunch.protocol.channel import counters_every
from forgelaunch.protocol.evidence import Exited, HealthCheckStep, Logged, Progress, RankResult, ScriptEnded, Snapshot
from forgelaunch.protocol.fault import Fault, FaultKind, host_fault, own_process, unique
from forgelaunch.protocol.local import HealthCheck
from forgelaunch.protocol.orders import KILL_S
from forgelaunch.protocol.training import Observation, Observed
from forgelaunch.text import listed

_CLEAN_UP_S = 2 * KILL_S + 40  # more than a node's own bounds on killing, sweeping and moving logs
_IMPORTS_S = 2 * orders.LONGEST_LOAD_S
_CLOCKS_AGREE = 0.99  # how much of a time on this host has surely passed on another


class AttemptState(enum.Enum):
    CHECKING = enum.auto()
    TRAINING = enum.auto()
    STOPPING = enum.auto()


@dataclass(frozen=True)
class Inspection:
    snapshots: list[Snapshot]
    """The ranks of a node that is merely slow are given as its last heartbeat had them."""
    unheard: list[Node]
    """These have said nothing at all since they were asked."""


class Attempt:
    def __init__(self, cluster: Cluster, nodes: Sequence[Node], number: int) -> None:
        self.cluster, self.nodes, self.number = cluster, tuple(nodes), number
        self.state = AttemptState.CHECKING
        self.script_started = False
        self.owners = dict(enumerate(node for node in nodes for _ in range(node.ready.workers)))
        self.counters_every = counters_every(len(self.owners))
        self.steps: dict[str, dict[int, HealthCheckStep]] = {}
        self.check_logs: dict[str, dict[int, str]] = {}
        self.results = {rank: RankResult(rank, node.name, order=0) for rank, node in self.owners.items()}
        self.progress: dict[int, Progress] = {}
        self.errors: list[Fault] = []
        self.failing: set[int] = set()
        """The ranks that have failed, or are on their way out with an error."""
        self.failed_at = 0.0
        self.times = StartTimes()
        self.observations: list[Observation] = []
        """Those that have yet to be judged."""
        self.imports: dict[Node, updates.ScriptImported] = {}
        self.alarm = False
        """Set when a rank prints a line of torch's watchdog."""
        self.paused_readers: set[Node] = set()
        self.lost_torchruns: list[Fault] = []
        """Their workers go on."""
        self._check_port = self._store_port = 0
        self._importing, self._starting = set(nodes), set(nodes)
        self._waiting: dict[Node, updates.WorkersWaiting] = {}
        self._last_waited_at = 0.0
        self._exited = 0
        self._unfinished = collections.Counter(self.owners.values())
        self._arrivals = itertools.count(1)
        self._inspecting = asyncio.Lock()
        cluster.listen(number, self._take)

    @property
    def hosts(self) -> dict[int, str]:
        return {rank: node.name for rank, node in self.owners.items()}

    @property
    def nccl_version(self) -> str:
        return self.nodes[0].ready.software.nccl

    def failed_nodes(self) -> list[Node]:
        """A node whose ranks have all finished is no longer needed."""
        return [node for node in self.cluster.roster.failed if self._unfinished[node]]

    def is_broken(self) -> bool:
        return bool(self.errors or self.failed_nodes())

    def all_exited(self) -> bool:
        return self._exited == len(self.owners)

    def all_finished(self) -> bool:
        return self.all_exited() and not any(self._unfinished.values())

    def send(self, nodes: Iterable[Node], order: orders.Order) -> None:
        self.cluster.connections.send(nodes, order, self.number)

    async def start(self, starts: StartOrders, first_check: HealthCheck | None) -> None:
        """The first node opens the health checks' store, and the others then learn its port."""
        first, seconds = self.nodes[0], self.cluster.settings.init_timeout
        common = starts.common(self.nodes, first_check)
        self.send([first], next(starts.for_nodes(common, self.nodes, self.number)))
        self.send(set(self.cluster.roster.usable()).difference(self.nodes), orders.ImportRest())
        if first_check:
            self.expect(first_check, list(self.owners))
            if not await self.cluster.until(lambda: self._check_port or self.is_broken(), seconds, [first]):
                what = f"store for the health check did not open in {seconds:g} s"
                self.errors.append(own_process(FaultKind.TEMPLATE, first.name, what))
        if not self.is_broken():
            others = starts.for_nodes(replace(common, check_port=self._check_port), self.nodes, self.number)
            for node, order in itertools.islice(zip(self.nodes, others, strict=True), 1, None):
                self.send([node], order)

    def expect(self, which: HealthCheck, ranks: Sequence[int]) -> None:
        self.steps[which.name] = {rank: HealthCheckStep(which.name, rank) for rank in ranks}
        self.check_logs[which.name] = {}

    async def start_workers(self, port: int) -> None:
        """It runs beside the health check, with no deadline. The first node's torchrun opens the store, at `port`."""
        first, *others = self.nodes
        for node in self.nodes:
            self.cluster.connections.request(node, orders.AwaitImports(), partial(self._take_imports, node))
        await self.cluster.until(lambda: not self._importing, math.inf)
        if not self.is_broken():
            self._ask_for_workers([first], orders.StartWorkers(port, serves_store=True))
            await self.cluster.until(lambda: self._store_port, math.inf)
            self._ask_for_workers(others, orders.StartWorkers(self._store_port, serves_store=False))

    async def await_imports(self) -> None:
        """A template forks nothing while it imports."""
        await self._await_nodes(self._importing, _IMPORTS_S, "The imports did not end")

    async def await_workers(self) -> None:
        """Once the health check has been passed, or skipped. They then wait to be released."""
        self.times.check_has_ended()
        await asyncio.gather(self.end_health_checks(is_last=True), self.await_imports())
        await self._await_nodes(self._starting, self.cluster.settings.init_timeout, "torchrun started no workers")
        for node, workers in self._waiting.items():
            self.cluster.roster.mark_started(node, workers)
            for rank in map(int, workers.pids):  # an elastic rendezvous gives out the ranks in an order of its own
                self.owners[rank], self.results[rank] = node, replace(self.results[rank], host=node.name)

    def release(self) -> None:
        self.state, self.script_started = AttemptState.TRAINING, True
        self.send(self.nodes, orders.Release(self.counters_every))

    def count_as_aborted(self, rank: int) -> None:
        """Without waiting for torch to do it."""
        result = self.results[rank]
        self.results[rank] = replace(result, abort_due=True, order=result.order or next(self._arrivals))
        self._mark_failing(rank)

    async def inspect(self, *, thorough: bool) -> Inspection:
        connections = self.cluster.connections
        async with self._inspecting:
            asked_at, requests = time.monotonic(), dict.fromkeys(self.nodes, orders.Inspect(thorough))
            answers = await connections.ask(requests, orders.INSPECT_S, wait_for_silent=False)
        found: dict[int, Snapshot] = {}
        for node, answer in answers.items():
            if isinstance(answer, updates.Refused):
                self.cluster.events.warn(answer.fault)
                continue
            for each in (each for each in answer.unpacked(node.name) if self.owners.get(each.rank) is node):
                found[each.rank] = each
                self._take_progress(each.rank, each.progress.brief())
        heard = {node for node in self.nodes if node in answers or connections.was_heard_since(node, asked_at)}
        for rank, node in self.owners.items():
            if rank not in found and node in heard:
                found[rank] = self.last_known(rank)
        unheard = [node for node in self.nodes if node not in heard and node in connections.connected]
        return Inspection([found[rank] for rank in sorted(found)], unheard)

    async def refresh_progress(self) -> None:
        """Far cheaper than an inspection, since no node has to look at its ranks."""
        requests = dict.fromkeys(self.nodes, orders.SendCounters())
        await self.cluster.connections.ask(requests, orders.INSPECT_S, wait_for_silent=False)

    def last_known(self, rank: int) -> Snapshot:
        result, progress = self.results[rank], self.progress.get(rank, Progress())
        if result.exited or self.owners[rank] not in self.cluster.connections.connected:
            return Snapshot(rank, result.host, "ended", progress)
        if not self.script_started:
            return Snapshot(rank, result.host, "starting", progress)
        return Snapshot(rank, result.host, "exiting" if result.script_ended else "running", progress)

    async def end_health_checks(self, *, is_last: bool = False) -> None:
        await self._request_of_all(orders.EndHealthChecks(is_last), _CLEAN_UP_S)

    async def stop(self, number: int, seconds: float) -> None:
        self.state = AttemptState.STOPPING
        await self._request_of_all(orders.Stop(number, seconds), seconds + _CLEAN_UP_S)

    async def await_output(self) -> None:
        await self.cluster.connections.ask(
            dict.fromkeys(self.nodes, orders.AwaitOutput()), math.inf, wait_for_silent=True
        )

    async def close(self, *, spare_leftovers: bool) -> None:
        self.state = AttemptState.STOPPING
        await self._request_of_all(orders.Close(spare_leftovers), _CLEAN_UP_S)

    async def _request_of_all(self, request: orders.Request[updates.Done], seconds: float) -> None:
        """A node that cannot end its workers is of no further use. Disconnected, it tries once more and leaves."""
        connections = self.cluster.connections
        answers = await connections.ask(dict.fromkeys(self.nodes, request), seconds, wait_for_silent=True)
        for node in self.nodes:
            answer = answers.get(node)
            if isinstance(answer, updates.Refused):
                self.cluster.lose(node, answer.fault)
            elif answer is None and node in connections.connected:
                said = f"did not finish stopping the workers in {seconds:g} s."
                self.cluster.lose(node, host_fault(FaultKind.HOST, node.name, said, "Check its kernel log."))

    def _take(self, node: Node, update: updates.AttemptUpdate | updates.Resumed) -> None:
        match update:
            case updates.Heartbeat():
                self._take_heartbeat(node, update)
            case updates.StoreOpen(port, True):
                self._check_port = port
            case updates.StoreOpen(port):
                self._store_port = port
            case updates.TorchrunLost(fault) if self.state is AttemptState.TRAINING:
                self.lost_torchruns.append(fault)
                self.cluster.events.warn(
                    replace(fault, fix="Its workers go on, for as long as they can do without it.")
                )
            case updates.Resumed(_, False) if node in self.nodes and self._unfinished[node]:
                self._lose_workers(node)
            case updates.AttemptError(fault) | updates.Refused(fault) if self.state is not AttemptState.STOPPING:
                self.errors.append(fault)
            case HealthCheckStep(name, rank) if rank in self.steps.get(name, ()):
                self.steps[name][rank] = all_reduce.advanced(self.steps[name][rank], update)
                if update.stage == "device-ready":  # the later stages end on all ranks at once
                    self.times.last_in_check = node.name
            case Logged(rank, text, name) if name in self.check_logs:
                self.check_logs[name][rank] = text
            case Logged(rank, text, "", alarm, printed) if rank in self.results:
                self.results[rank] = replace(self.results[rank], logged=text, printed=printed)
                self.alarm |= alarm
            case ScriptEnded(rank, code) if rank in self.results:
                self.results[rank] = replace(self._ordered(rank, code), script_ended=update)
                self._take_progress(rank, update.progress.brief())
                if code:
                    self._mark_failing(rank)
            case Observed(observations):
                self.observations += (each for each in observations if self.owners.get(each.rank) is node)
            case updates.ScriptImported():
                self.imports[node] = update
            case Exited(rank) if rank in self.results and not self.results[rank].exited:
                self._take_exit(update)

    def _take_imports(self, node: Node, answer: updates.Imported | updates.Refused) -> None:
        self._importing.discard(node)
        if isinstance(answer, updates.Refused):
            self._take(node, answer)
        else:
            self.times.imports[node.name] = answer.seconds

    def _ask_for_workers(self, nodes: Iterable[Node], request: orders.StartWorkers) -> None:
        def take(node: Node, answer: updates.WorkersWaiting | updates.Refused) -> None:
            self._starting.discard(node)
            if isinstance(answer, updates.Refused):
                self._take(node, answer)
            else:
                self._waiting[node], self._last_waited_at = answer, time.monotonic()

        for node in nodes:
            self.cluster.connections.request(node, request, partial(take, node))

    async def _await_nodes(self, late: set[Node], seconds: float, otherwise: str) -> None:
        if not await self.cluster.until(lambda: not late or self.is_broken(), seconds, late):
            hosts = unique(node.name for node in self.nodes if node in late)
            self.errors.append(
                Fault(FaultKind.TORCHRUN, f"{otherwise} on {listed(hosts)} in {seconds:g} s.", hosts=hosts)
            )

    def _lose_workers(self, node: Node) -> None:
        """Its successor has found no torchrun, so nobody has their streams, or can learn how they end."""
        if workers := self._waiting.get(node):
            age_s = _CLOCKS_AGREE * (time.monotonic() - self._last_waited_at)
            self.send([node], orders.EndOrphans(tuple(workers.pids.values()), age_s))
        with_torchrun = " together with its torchrun" if self.script_started else " before the script had started"
        if self.state is not AttemptState.STOPPING:
            self.errors.append(own_process(FaultKind.LAUNCHER, node.name, f"node process was lost{with_torchrun}"))

    def _take_heartbeat(self, node: Node, beat: updates.Heartbeat) -> None:
        for name, progress in beat.progress.items():
            if name.isdecimal():
                self._take_progress(int(name), progress)
        if beat.reader_paused:
            self.paused_readers.add(node)
        else:
            self.paused_readers.discard(node)

    def _take_exit(self, exited: Exited) -> None:
        rank = exited.rank
        self.results[rank] = replace(self._ordered(rank, exited.code), exited=exited)
        self._exited += 1
        if exited.code:
            self._mark_failing(rank)
        elif not exited.stopped:
            self._unfinished[self.owners[rank]] -= 1
            self.failing.discard(rank)  # an exit handler can overrule the script's status

    def _ordered(self, rank: int, code: int) -> RankResult:
        """With its place in the order of events. A rank that left well and then crashed has failed only now."""
        result, stopping = self.results[rank], self.state is AttemptState.STOPPING
        fails_only_now = bool(code) and rank not in self.failing and not stopping
        if not result.order or fails_only_now:
            return replace(result, order=next(self._arrivals), late=stopping)
        return result

    def _mark_failing(self, rank: int) -> None:
        if not self.failing:
            self.failed_at = time.monotonic()
        self.failing.add(rank)

    def _take_progress(self, rank: int, progress: Progress) -> None:
        if rank not in self.results:
            return
        self.progress[rank] = progress
        # A script that destroys its groups on the way out must not lose what their watchdog had found.
        if progress.groups and progress.watchdog != self.results[rank].watchdog:
            self.results[rank] = replace(self.results[rank], watchdog=progress.watchdog)
