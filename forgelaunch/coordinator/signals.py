"""The signals that a job gets: those that stop it, and the notices SIGUSR1 and SIGUSR2."""

import asyncio
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from forgelaunch.cluster.cluster import Cluster
from forgelaunch.coordinator.ending import StopSignal
from forgelaunch.protocol import orders
from forgelaunch.text import signal_name

T = TypeVar("T")
_WAVE_S = 1.0  # a copy of a notice that comes by another way within this time is the same signal
_LAPSE_S = 600.0
_ALL_NODES_S = 0.5


class CutShort(Exception):
    """The work was cancelled, since the job is to end."""


class Interruption:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._is_cut_short = False
        self._received: StopSignal | None = None

    @property
    def number(self) -> int:
        return self._received.number if self._received else 0

    def receive(self, number: int) -> None:
        """The first time, the workers get their time to stop. A second Ctrl-C forces, as does `stop --signal KILL`."""
        connections = self._cluster.connections
        forces = number == signal.SIGKILL or (number == signal.SIGINT and self._received is not None)
        if self._received is None:
            self._received = StopSignal(time.monotonic(), number)
            hint = " (Ctrl-C again to force)" if number == signal.SIGINT else ""
            self._cluster.events.note(f"{signal_name(number)}: stopping{hint}")
            self.cut_short()
        if forces:
            for node in connections.connected:
                connections.request(node, orders.Stop(signal.SIGKILL, 0), lambda reply: None)

    def cut_short(self) -> None:
        self._is_cut_short = True
        self._cluster.silence.stop_waiting()
        self._cluster.changes.notify()

    async def unless_cut_short(self, work: Coroutine[Any, Any, T]) -> T:
        """For work that can be dropped at any point. Raises CutShort."""
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: self._cluster.changes.notify())
        await self._cluster.until(lambda: self._is_cut_short or task.done(), float("inf"))
        if self._is_cut_short:
            task.cancel()
            await asyncio.wait([task])
            raise CutShort
        return task.result()

    async def stop_signal(self) -> StopSignal | None:
        """A scheduler signals every node at once, and that is no fault of the first one heard from."""
        nodes = self._cluster.roster.active
        if not any(node.stop_signal for node in nodes):
            return self._received
        everywhere = await self._cluster.until(lambda: all(node.stop_signal for node in nodes), _ALL_NODES_S)
        if not (everywhere or self._received):
            return None
        first = min((node for node in nodes if node.stop_signal), key=lambda node: node.failed_at)
        own = self._received or StopSignal(first.failed_at, first.stop_signal)
        return StopSignal(min(own.at, first.failed_at), own.number, reached_nodes=True)


class Notices:
    """Each reaches the ranks once, by however many ways it reached the job."""

    def __init__(self, deliver: Callable[[int], bool]) -> None:
        """`deliver` says whether the notice has had any effect."""
        self._deliver = deliver
        self._delivered_at: float | None = None
        self._waves: dict[int, tuple[float, set[object]]] = {}

    def receive(self, number: int, source: object) -> None:
        """`source` is a node, or None for the launcher. SLURM may signal all of them for one `scancel`."""
        last, sources = self._waves.get(number, (0.0, set()))
        is_copy = bool(sources) and source not in sources and time.monotonic() - last <= _WAVE_S
        self._waves[number] = time.monotonic(), {source, *sources} if is_copy else {source}
        if not is_copy and self._deliver(number):
            self._delivered_at = time.monotonic()

    def have_come(self, *, ever: bool) -> bool:
        """Scripts also use these signals for other things, so unless `ever` only recent ones count."""
        return self._delivered_at is not None and (ever or time.monotonic() - self._delivered_at < _LAPSE_S)
