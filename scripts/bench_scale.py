"""The real coordinator, with thousands of simulated nodes on loopback. One of their ranks fails the gate."""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from benchkit import heading, row

from forgelaunch import __version__, linux
from forgelaunch.cli import drawing, verdict
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import Role
from forgelaunch.cluster.start_orders import StartOrders
from forgelaunch.control import orders, tcp, updates
from forgelaunch.control.channel import Channel, ChannelClosed
from forgelaunch.control.handshake import PROTOCOL, Hello, Welcome
from forgelaunch.coordinator.job import Job
from forgelaunch.coordinator.phases import Shape
from forgelaunch.diagnosis.evidence import GateStep, Machine, Software
from forgelaunch.diagnosis.fault import merged
from forgelaunch.diagnosis.gate import STAGES
from forgelaunch.hosts.hostfile import Host
from forgelaunch.network.choice import Offer
from forgelaunch.network.interfaces import Interface
from forgelaunch.runs.events import Ended
from forgelaunch.runs.secrets import Secrets
from forgelaunch.runs.stream import EventStream
from forgelaunch.settings.schema import Settings
from forgelaunch.starters.protocol import Arrived, Tell
from forgelaunch.waiting import Tasks

WORKERS, TOKEN = 8, "benchmark"


async def simulate(index: int, port: int, bad_rank: int, dialling: asyncio.Semaphore) -> None:
    """Answers as a healthy node would. Its address is only ever reported, and never dialled."""
    async with dialling:
        channel = await tcp.dial([("127.0.0.1", port)], TOKEN)
    offer = Offer((Interface("ib0", True, (f"10.1.{index >> 8}.{index & 255}/16",)),))
    channel.send(Hello(PROTOCOL, __version__, str(index)))
    channel.send(updates.Inventory(f"machine-{index}", offer, 1, "0" * 32, Machine(cpus=64), WORKERS))
    ranks = range(index * WORKERS, (index + 1) * WORKERS)
    with contextlib.suppress(ChannelClosed):
        while True:
            envelope = await channel.receive()
            for answer in answers(envelope.message, ranks, bad_rank):
                channel.send(answer, request=envelope.request, attempt=envelope.attempt)


def answers(order: object, ranks: range, bad_rank: int) -> Iterator[updates.Update]:
    match order:
        case updates.Heartbeat():
            yield order
        case orders.Prepare():
            yield updates.Ready(WORKERS, "nccl", True, Software("2.13"))
        case orders.CheckLinks(targets):
            yield updates.Outcomes(("ok",) * len(targets))
        case orders.EndGates() | orders.Stop() | orders.Close():
            yield updates.Done()
        case orders.Start():
            yield updates.StoreOpen(1)
            yield from map(updates.RankAssigned, ranks)
    if isinstance(order, orders.Start | orders.Trial) and order.gate:
        for rank, stage in itertools.product(ranks, (each for each in STAGES[1:] if each != "verified")):
            yield GateStep(order.gate.name, rank, stage, "wrong-sum" if (rank, stage) == (bad_rank, "passed") else "")


def run_nodes(nodes: int, port: int) -> None:
    async def all_nodes() -> None:
        dialling = asyncio.Semaphore(256)
        await asyncio.gather(*(simulate(index, port, nodes * WORKERS - 3, dialling) for index in range(nodes)))

    asyncio.run(all_nodes())


class Simulated:
    """The starter."""

    def __init__(self, nodes: int, tasks: Tasks) -> None:
        self.listener = tcp.Listener(0, TOKEN, self.admit, tasks)
        self.nodes = multiprocessing.get_context("spawn").Process(target=run_nodes, args=(nodes, self.listener.port))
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

    def end_join(self) -> None:
        self.listener.close()


def measure(nodes: int) -> tuple[object, ...]:
    async def coordinate() -> tuple[object, ...]:
        before, events = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, EventStream("run", Secrets({}))
        cluster = Cluster(Settings(), events, Tasks(events.warn_of_error), print)
        for index in range(nodes):
            cluster.roster.expect(Host(f"node{index:04}"), Role.ACTIVE)
        world = Simulated(nodes, cluster.tasks)
        starts = StartOrders(settings=cluster.settings, run_id="run", run_folder="")
        outcome = (await Job(cluster, world, Shape(least=nodes, most=nodes), starts, None, 1).run()).outcome
        events.emit(Ended(outcome.status, outcome.exit_code, merged(outcome.faults), outcome.faults))
        report = events.report
        screen = drawing.render(2, *verdict.verdict(report))
        seconds, grown = (
            time.monotonic() - world.first_join,
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before,
        )
        world.nodes.kill()
        right = report.fault is not None and report.fault.ranks == (nodes * WORKERS - 3,)
        return nodes, f"{seconds:.2f}", grown >> 10, "right" if right else "WRONG", screen.count(b"\n")

    return asyncio.new_event_loop().run_until_complete(coordinate())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[128, 1024, 4096])
    linux.raise_limit(resource.RLIMIT_NOFILE)
    heading(
        f"nodes of {WORKERS} ranks", "seconds from first join to verdict", "memory added, MiB", "verdict", "its lines"
    )
    for nodes in parser.parse_args().nodes:
        with ProcessPoolExecutor(1) as fresh:  # so that each size has its own peak
            row(*fresh.submit(measure, nodes).result())


if __name__ == "__main__":
    main()
