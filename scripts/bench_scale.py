"""The real coordinator, with thousands of simulated nodes on loopback. One of their ranks fails the gate."""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

from benchkit import heading, row

from forgelaunch import linux
from forgelaunch.cli import drawing, verdict
from forgelaunch.control import messages as m
from forgelaunch.control import tcp
from forgelaunch.control.channel import Channel, ChannelClosed
from forgelaunch.coordinator import reporting
from forgelaunch.coordinator.attempt import Launch
from forgelaunch.coordinator.cluster import Cluster
from forgelaunch.coordinator.job import Coordinator, Shape
from forgelaunch.diagnosis.evidence import GateStep, Machine, Software
from forgelaunch.diagnosis.gate import STAGES
from forgelaunch.hosts.hostfile import Host
from forgelaunch.network.choice import Offer
from forgelaunch.network.interfaces import Interface
from forgelaunch.runs.report import Report
from forgelaunch.settings.schema import Settings

WORKERS, TOKEN = 8, "benchmark"


async def simulate(index: int, port: int, bad_rank: int, dialling: asyncio.Semaphore) -> None:
    """Answers as a healthy node would. Its address is only ever reported, and never dialled."""
    async with dialling:
        channel = await tcp.dial([("127.0.0.1", port)], TOKEN)
    offer = Offer((Interface("ib0", True, (f"10.1.{index >> 8}.{index & 255}/16",)),))
    channel.send(m.Hello(m.PROTOCOL, "", str(index)))
    channel.send(m.Inventory(f"machine-{index}", offer, 1, "0" * 32, Machine(cpus=64), WORKERS))
    replies = {
        m.Prepare: m.Ready(WORKERS, "nccl", True, Software("2.13")),
        m.Stop: m.Stopped(),
        m.Close: m.Closed(),
        m.Pulse: m.Pulse(),
    }
    with contextlib.suppress(ChannelClosed):
        while True:
            order = await channel.receive()
            if isinstance(order, m.CheckLinks):
                channel.send(m.Outcomes(("ok",) * len(order.targets)))
            elif isinstance(order, m.Start | m.Trial) and order.gate:
                ranks = range(index * WORKERS, (index + 1) * WORKERS)
                if isinstance(order, m.Start):
                    channel.send(m.StoreOpen(1))
                    for rank in ranks:
                        channel.send(m.Seated(rank))
                for rank, stage in itertools.product(ranks, (each for each in STAGES[1:] if each != "verified")):
                    wrong = (rank, stage) == (bad_rank, "passed")
                    channel.send(GateStep(order.gate.name, rank, stage, "wrong-sum" if wrong else ""))
            elif type(order) in replies:
                channel.send(replies[type(order)])


def run_nodes(nodes: int, port: int) -> None:
    async def all_nodes() -> None:
        dialling = asyncio.Semaphore(256)
        await asyncio.gather(*(simulate(index, port, nodes * WORKERS - 3, dialling) for index in range(nodes)))

    asyncio.run(all_nodes())


class Simulated:
    """The starter and the view."""

    def __init__(self, nodes: int) -> None:
        self.cluster = Cluster(self, Settings.heartbeat_timeout)
        self.members = [self.cluster.add(Host(f"node{index:04}")) for index in range(nodes)]
        self.first_join = 0.0

    async def start(self) -> None:
        self.listener = tcp.Listener(0, TOKEN, self.admit)
        self.nodes = multiprocessing.get_context("spawn").Process(
            target=run_nodes, args=(len(self.members), self.listener.port)
        )
        self.nodes.start()

    async def admit(self, channel: Channel) -> None:
        self.first_join = self.first_join or time.monotonic()
        await self.cluster.serve(self.members[int((await channel.receive_hello()).hostname)], channel)

    async def locate(self, *_: object) -> None:
        return None

    def say(self, *_: object) -> None:
        return None

    progress = warn = joined = say


def measure(nodes: int) -> tuple[object, ...]:
    async def coordinate() -> tuple[object, ...]:
        world, before = Simulated(nodes), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        coordinator = Coordinator(world.cluster, world, Shape(least=nodes, most=nodes), Launch(Settings(), "run", "/"))
        report = reporting.final(Report(status="running"), coordinator, await coordinator.run())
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
