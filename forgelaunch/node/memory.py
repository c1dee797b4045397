"""Reading the memory of a node's ranks, their loaders and their GPUs from outside, once a second."""

import asyncio
import collections
import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from forgelaunch import linux
from forgelaunch.diagnosis import memory
from forgelaunch.diagnosis.memory import Growth, Holder, Series
from forgelaunch.host import inventory
from forgelaunch.node.rank import Rank
from forgelaunch.protocol.evidence import Gpu, Room
from forgelaunch.protocol.fault import Fault
from forgelaunch.text import size_text
from forgelaunch.waiting import in_thread

_READ_S, _LOOK_EVERY = 1.0, 5
_MOST_READINGS = 130
_PAGE_TABLES_SHARE = 0.002


class _RankMemory:
    def __init__(self) -> None:
        self.children: dict[int, int] = {}
        """What each had when it was first seen. A fork shares most of that with the rank."""
        self.readings: collections.deque[tuple[float, tuple[int, int]]] = collections.deque(maxlen=_MOST_READINGS)
        self.room = Room(0, "")


class MemoryWatch:
    def __init__(
        self, host: str, ranks: Sequence[Rank], gpus: Callable[[], Sequence[Gpu]], warn: Callable[[Fault], None]
    ) -> None:
        self._host, self._gpus, self._warn = host, gpus, warn
        self._ranks = {rank: _RankMemory() for rank in sorted(ranks, key=lambda rank: rank.number)}
        self._series: dict[tuple[Holder, Rank | None], Series] = collections.defaultdict(Series)
        self._warned: set[bool] = set()  # of a GPU, or of the host
        self._copies_due_at = 0.0

    async def follow(self) -> None:
        """Runs until it is cancelled."""
        for turn in itertools.count():
            room = inventory.memory_room()
            for rank, seen in self._ranks.items():
                if rank.alive:
                    self._read(rank, seen, room, finds_children=turn % _LOOK_EVERY == 0)
            if turn % _LOOK_EVERY == 0:
                await self._read_copies(room)
                self._look(room)
            await asyncio.sleep(_READ_S)

    def last_sizes(self) -> dict[str, int]:
        return {str(rank.number): sum(seen.readings[-1][1]) for rank, seen in self._ranks.items() if seen.readings}

    def last_moments(self, rank: Rank) -> str:
        seen = self._ranks[rank]
        return memory.last_moments(dict(seen.readings), seen.room)

    def _read(self, rank: Rank, seen: _RankMemory, room: Room, *, finds_children: bool) -> None:
        now, own = time.monotonic(), linux.memory_of(rank.pid)
        if not own.own:  # it has just ended
            return
        children = {pid: linux.memory_of(pid) for pid in (_children(rank.pid) if finds_children else seen.children)}
        seen.children = {pid: seen.children.get(pid, each.own) for pid, each in children.items() if each.own}
        gained = sum(max(0, children[pid].own - first) for pid, first in seen.children.items())
        rank.peak_memory_bytes, seen.room = max(rank.peak_memory_bytes, own.peak), room
        seen.readings.append((now, (own.own + own.shared, gained)))
        if rank.progress.doing == "compiling":  # which takes memory steadily, and then ends
            for holder in ("rank", "loaders"):
                self._series.pop((holder, rank), None)
        self._series["rank", rank].add(now, own.own)
        self._series["loaders", rank].add(now, gained)
        self._series["mapped", rank].add(now, own.shared + sum(each.shared for each in children.values()))

    async def _read_copies(self, room: Room) -> None:
        """Copying on read ends once all is copied, so it matters only if that would not fit. Reading it is slow."""
        inherited = sum(size for seen in self._ranks.values() for size in seen.children.values())
        if inherited < room.free_bytes or (began := time.monotonic()) < self._copies_due_at:
            return
        for rank, seen in self._ranks.items():
            paths = [f"/proc/{pid}/smaps_rollup" for pid in seen.children]
            copied = sum([(await in_thread(partial(linux.kernel_sizes, each)))["Private_Dirty"] for each in paths])
            self._series["copies", rank].add(time.monotonic(), copied - seen.readings[-1][1][1] if paths else 0)
        self._copies_due_at = began + (time.monotonic() - began) / _PAGE_TABLES_SHARE

    def _look(self, room: Room) -> None:
        now, gpus, shm_room = time.monotonic(), dict(zip(self._ranks, self._gpus(), strict=False)), room
        with contextlib.suppress(OSError):
            shm = shutil.disk_usage("/dev/shm")
            self._series["shm", None].add(now, shm.used)
            shm_room = min(
                room, Room(shm.free, f"its size of {size_text(shm.total)}"), key=lambda each: each.free_bytes
            )
        for rank, gpu in gpus.items():
            self._series["gpu", rank].add(now, gpu.used_bytes)
        growths = [self._growth(*key, rate) for key, series in self._series.items() if (rate := series.rate())]
        on_host = [each for each in growths if each.holder != "gpu"]
        shared = [each for each in on_host if each.holder in ("shm", "mapped")]
        is_shm = any(each.holder == "shm" for each in shared)
        self._tell(memory.warning(self._host, shared, shm_room) if is_shm else None)
        self._tell(memory.warning(self._host, on_host, room))
        by_rank = {rank.number: gpu for rank, gpu in gpus.items()}
        on_gpus = [(each, by_rank[each.rank]) for each in growths if each.holder == "gpu" and each.rank is not None]
        if on_gpus:
            first, gpu = min(on_gpus, key=lambda pair: pair[1].free_bytes / pair[0].bytes_per_s)
            gpu_room = Room(gpu.free_bytes, f"the GPU's {size_text(gpu.free_bytes + gpu.used_bytes)}")
            alike = [Growth("gpu", each.rank, each.pids, first.bytes_per_s * (each is first)) for each, _ in on_gpus]
            self._tell(memory.warning(self._host, alike, gpu_room), is_gpu=True)

    def _growth(self, holder: Holder, rank: Rank | None, rate: float) -> Growth:
        if rank is None:
            return Growth(holder, None, (), rate)
        pids = tuple(self._ranks[rank].children) if holder in ("loaders", "copies") else (rank.pid,)
        return Growth(holder, rank.number, pids, rate)

    def _tell(self, warning: Fault | None, *, is_gpu: bool = False) -> None:
        if warning and is_gpu not in self._warned:
            self._warned.add(is_gpu)
            self._warn(warning)


def _children(pid: int) -> list[int]:
    """With theirs, since a fork server may stand between a rank and its loaders. Other programs are left out."""
    found = [pid]
    with contextlib.suppress(OSError):
        for parent in found:
            for path in Path(f"/proc/{parent}/task").glob("*/children"):
                found += map(int, linux.read(path).split())
    return [each for each in found[1:] if _program_of(each) == _program_of(pid)]


def _program_of(pid: int) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/exe")
    return ""
