"""This node's part in an attempt's health check and trials: a short-lived process for each rank, and their store."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from forgelaunch import linux
from forgelaunch.node.attempt_setup import AttemptSetup
from forgelaunch.node.children import Child
from forgelaunch.node.context import NodeContext
from forgelaunch.node.relay import OutputPipe
from forgelaunch.node.scanning import HealthCheckLog
from forgelaunch.protocol.evidence import HealthCheckStep, Logged, Progress, Snapshot
from forgelaunch.protocol.fault import FaultKind, own_process
from forgelaunch.protocol.local import ForkHealthCheck, ForkStore, HealthCheck
from forgelaunch.protocol.orders import KILL_S
from forgelaunch.protocol.updates import AttemptError, AttemptUpdate, StoreOpen
from forgelaunch.text import ending_text, last_lines
from forgelaunch.waiting import wait_event


@dataclass
class _Running:
    log: HealthCheckLog
    output: OutputPipe
    pipe: int
    """On which it gets the store's port. It then waits for the pipe to close."""
    process: Child | None = None


class HealthCheckProcesses:
    def __init__(self, context: NodeContext, setup: AttemptSetup, send: Callable[[AttemptUpdate], None]) -> None:
        self._context, self._setup, self._send = context, setup, send
        self._running: dict[int, _Running] = {}
        self._one_round = asyncio.Lock()
        self._store: Child | None = None
        self._store_log = OutputPipe(context.relay, None)
        self._port = 0

    @property
    def pids(self) -> list[int]:
        processes = (self._store, *(each.process for each in self._running.values()))
        return [each.pid for each in processes if each]

    async def run_first(self, check: HealthCheck, port: int) -> None:
        """With no `port`, this node opens the store. Raises Faulted."""
        ranks, size = {rank: rank for rank in self._setup.ranks}, self._setup.start.world_size
        if port:
            self._port = port
        await asyncio.gather(*([] if port else [self._fork_store()]), self.run(check, ranks, size, {}))

    async def run(
        self, check: HealthCheck, positions: Mapping[int, int], size: int, variables: Mapping[str, str]
    ) -> None:
        """`positions` are by rank. Raises Faulted."""

        def order(rank: int) -> ForkHealthCheck:
            return ForkHealthCheck(
                check=check,
                rank=rank,
                position=positions[rank],
                size=size,
                inbox=self._context.children.inbox_name,
                variables=self._setup.for_health_check(rank, size) | dict(variables),
            )

        async with self._one_round:
            await asyncio.gather(*(self._fork(order(rank)) for rank in positions))

    def store_is_open(self, port: int) -> None:
        if not self._port:
            self._port = port
            for running in self._running.values():
                self._tell_port(running)
            self._send(StoreOpen(port, is_for_health_checks=True))

    def take(self, step: HealthCheckStep) -> None:
        if running := self._running.get(step.rank):
            running.output.drain()  # what it printed comes before what it reports
            self._send(replace(step, transports=running.log.transports()))

    def snapshots(self) -> tuple[Snapshot, ...]:
        host, pids = (
            self._context.config.host,
            {rank: each.process.pid for rank, each in self._running.items() if each.process},
        )
        states = {rank: linux.is_stopped(pid) for rank, pid in pids.items()}
        return tuple(
            Snapshot(rank, host, "stopped" if states[rank] else "starting", Progress(), pid=pids[rank]) for rank in pids
        )

    async def end(self, *, with_store: bool) -> None:
        """A GPU in exclusive mode is free again only once they have gone."""
        async with self._one_round:
            ended, self._running = list(self._running.values()), {}
            processes = [each.process for each in ended if each.process]
            processes += [self._store] if self._store and with_store else []
            for process in processes:
                process.signal(signal.SIGKILL, group=True)
            await asyncio.gather(*(wait_event(each.ended, KILL_S) for each in processes))
            for each in ended:
                each.output.close()
                os.close(each.pipe)

    async def close(self) -> None:
        await self.end(with_store=True)
        self._store_log.close()

    async def _fork(self, order: ForkHealthCheck) -> None:
        context, log = self._context, HealthCheckLog()

        def scan(data: bytes) -> None:
            if log.feed(data):
                self._send(Logged(order.rank, log.text(), order.check.name))

        def ended(code: int) -> None:
            if self._running.get(order.rank) is running:
                self.take(HealthCheckStep(order.check.name, order.rank, problem="died", error=ending_text(code)))

        # A health check's output is shown only in a probe, and only if the user has asked for NCCL's log.
        asked = context.environment.nccl_settings().get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
        shown = asked and context.config.entry is None
        output = OutputPipe(context.relay, (self._setup.number, order.rank, "err") if shown else None, on_data=scan)
        reading, writing = os.pipe()
        running = self._running[order.rank] = _Running(log, output, writing)
        if self._port:
            self._tell_port(running)
        try:
            running.process = await context.template.fork(order, [output.descriptor, reading], ended)
        finally:
            os.close(reading)

    def _tell_port(self, running: _Running) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(running.pipe, str(self._port).encode())

    async def _fork_store(self) -> None:
        order = ForkStore(self._context.children.inbox_name, self._setup.start.address)
        self._store = await self._context.template.fork(order, [self._store_log.descriptor], self._store_ended)

    def _store_ended(self, code: int) -> None:
        if self._store and not self._store.was_killed:
            what, log = f"store for the health check {ending_text(code)}", last_lines(self._store_log.text(), 20)
            self._send(AttemptError(own_process(FaultKind.TEMPLATE, self._context.config.host, what, detail=log)))
