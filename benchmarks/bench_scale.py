"""The real coordinator, with thousands of simulated nodes on loopback.

They join and train, a slow rank is warned of, a rank hangs, and the job starts again. With --health-check a rank
fails that instead.
"""

import argparse
import asyncio
import multiprocessing
import resource
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import simulated_nodes
from benchkit import heading, row
from simulated_nodes import TOKEN, WORKERS, Scenario

from forgelaunch import linux
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import Role
from forgelaunch.cluster.start_orders import StartOrders
from forgelaunch.coordinator.job import Job
from forgelaunch.coordinator.phases import Shape
from forgelaunch.protocol import tcp
from forgelaunch.protocol.channel import Channel
from forgelaunch.protocol.handshake import Welcome
from forgelaunch.runs import events
from forgelaunch.runs.events import EventStream
from forgelaunch.runs.secrets import Secrets
from forgelaunch.settings.hostfile import Host
from forgelaunch.settings.schema import Settings
from forgelaunch.starters.starter import Arrived, Tell
from forgelaunch.waiting import Tasks

HANG_TIMEOUT_S, PATIENCE_S = 30, 240


class EndedEarly(Exception):
    """The job has ended before the measurement."""


class Simulated:
    """The starter."""

    def __init__(self, nodes: int, tasks: Tasks, options: argparse.Namespace) -> None:
        processes = multiprocessing.get_context("spawn")
        self.listener = tcp.Listener("127.0.0.1", 0, TOKEN, self.admit, tasks)
        self.scenario = Scenario(
            nodes, self.listener.port, processes.Event(), options.check, options.step, options.training
        )
        self.nodes = processes.Process(target=simulated_nodes.run, args=(self.scenario,))
        self.first_join = 0.0

    def start(self, tell: Tell) -> None:
        self.tell = tell
        self.nodes.start()

    async def admit(self, channel: Channel) -> None:
        self.first_join = self.first_join or time.monotonic()
        hello = await channel.receive_hello()
        self.tell(Arrived(int(hello.hostname), channel, hello, Welcome("run")))

    async def locate(self, place: int) -> None:
        return None

    def last_words(self) -> str:
        return ""

    def end_join(self) -> None:
        self.listener.close()


class Measurement:
    def __init__(self, nodes: int, options: argparse.Namespace) -> None:
        self.cells: list[object] = [nodes]
        self._stream, self._events = EventStream("run", Secrets({})), asyncio.Queue()
        self._stream.subscribe(lambda record: self._events.put_nowait((time.monotonic(), record.event)))
        settings = Settings(hang_timeout=HANG_TIMEOUT_S, max_restarts=1)
        cluster = Cluster(settings, self._stream, Tasks(self._stream.warn_of_error), print)
        for index in range(nodes):
            cluster.roster.expect(Host(f"node{index:05}"), Role.ACTIVE)
        self.world = Simulated(nodes, cluster.tasks, options)
        starts = StartOrders(settings=settings, run_id="run", run_folder="")
        self._job = Job(cluster, self.world, Shape(least=nodes, most=nodes), starts, None, 1)
        self._running = asyncio.create_task(self._job.run())
        self._running.add_done_callback(lambda _: self._events.put_nowait((0, None)))

    async def check(self) -> None:
        (fault,) = (await self._running).outcome.faults
        self._add_verdict(time.monotonic() - self.world.first_join, fault.ranks, self.world.scenario.bad_rank)

    async def training(self) -> None:
        scenario = self.world.scenario
        started_at, _ = await self._next(lambda event: isinstance(event, events.ScriptStarted))
        self.cells.append(f"{started_at - self.world.first_join:.1f}")
        used_s = time.process_time()
        warned_at, warned = await self._next(lambda event: isinstance(event, events.Warned))
        self.cells.append(f"{(time.process_time() - used_s) / (warned_at - started_at):.2f}")
        self._add_verdict(warned_at - started_at, warned.fault.ranks, scenario.slow_rank)

        scenario.hang.set()
        due_at = time.monotonic() + HANG_TIMEOUT_S
        named_at, named = await self._next(_names_a_hang)
        self.cells.append(f"{named_at - due_at:.1f}")
        is_the_end = isinstance(named, events.AttemptEnded)
        ended_at, ended = (named_at, named) if is_the_end else await self._next(_is_an_end)
        self._add_verdict(ended_at - due_at, ended.fault.ranks, scenario.bad_rank)
        restarted_at, _ = await self._next(lambda event: isinstance(event, events.ScriptStarted))
        self.cells.append(f"{restarted_at - ended_at:.1f}")
        self._job.interruption.receive(signal.SIGTERM)
        await self._running

    async def _next(self, is_wanted: Callable[[events.Event], bool]) -> tuple[float, events.Event]:
        while True:
            at, event = await asyncio.wait_for(self._events.get(), PATIENCE_S)
            if event is None:
                raise EndedEarly(self._running.result().outcome.faults[0].headline)
            if is_wanted(event):
                print(f"so far {self.cells}, and now {type(event).__name__}", file=sys.stderr, flush=True)
                return at, event

    def _add_verdict(self, seconds: float, ranks: tuple[int, ...], expected: int) -> None:
        self.cells.append(f"{seconds:.1f} ({'right' if ranks == (expected,) else 'WRONG'})")


def _is_an_end(event: events.Event) -> bool:
    return isinstance(event, events.AttemptEnded)


def _names_a_hang(event: events.Event) -> bool:
    """A large job is told its culprit before its workers are stopped."""
    return _is_an_end(event) or (isinstance(event, events.Note) and event.text.startswith("stopping: Rank"))


def measure(nodes: int, options: argparse.Namespace) -> list[object]:
    async def coordinate() -> list[object]:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        measurement = Measurement(nodes, options)
        try:
            await (measurement.check() if options.check else measurement.training())
        except asyncio.TimeoutError:
            measurement.cells.append(f"nothing in {PATIENCE_S} s")
        except EndedEarly as error:
            measurement.cells.append(error)
        finally:
            measurement.world.nodes.kill()
        return [*measurement.cells, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10]

    return asyncio.new_event_loop().run_until_complete(coordinate())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[1024, 4096])
    parser.add_argument("--health-check", dest="check", action="store_true")
    parser.add_argument("--step", type=float, default=0.5, help="the seconds that a step takes")
    parser.add_argument("--no-training", dest="training", action="store_false", help="no checks of the weights")
    options = parser.parse_args()
    linux.raise_limit(resource.RLIMIT_NOFILE)
    training = (
        "to start, s",
        "cores in training",
        "slow rank named, s",
        "hung rank named, s",
        "workers gone, s",
        "to restart, s",
    )
    heading(
        f"nodes of {WORKERS} ranks", *(["the health check's verdict, s"] if options.check else training), "memory, MiB"
    )
    for nodes in options.nodes:
        with ProcessPoolExecutor(1) as fresh:  # so that each size has its own peak
            row(*fresh.submit(measure, nodes, options).result())


if __name__ == "__main__":
    main()
