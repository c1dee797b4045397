"""Looking at a node's ranks: on request, within `orders.INSPECT_S`, and for those that the watch has not reached."""

import asyncio
import contextlib
import enum
import linecache
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from forgelaunch import linux
from forgelaunch.node import sockets
from forgelaunch.node.rank import Rank
from forgelaunch.node.relay import Relay
from forgelaunch.protocol.evidence import Frame, RankState, Snapshot, Stacks
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.protocol.local import PACKAGE, STACK_SIGNAL, WATCH_INTERVAL_S
from forgelaunch.waiting import in_thread, wait_event

_WATCH_S = 1.4 * WATCH_INTERVAL_S
_USAGE_S, _DUMP_S, _SOURCES_S = 0.5, 0.25, 0.5
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+),? in (.*)')
_reading_sources = threading.Lock()

_LOOK_S = 1.0
PATIENCE_S, SHORT_PATIENCE_S = 5.0, 2.0  # for the wrapper to start Python; the second where the user counts on a watch
_CONSEQUENCE = "A hang there goes unnoticed, and --hang-timeout does not hold."


@dataclass(frozen=True)
class _Usage:
    cpu_percent: float = 0.0
    memory_bytes: int = 0


class Inspector:
    def __init__(self, host: str, relay: Relay, detail_flag: str) -> None:
        self._host, self._relay, self.detail_flag = host, relay, detail_flag
        self._one_at_a_time = asyncio.Lock()

    async def snapshots(self, ranks: Sequence[Rank], *, thorough: bool) -> tuple[Snapshot, ...]:
        async with self._one_at_a_time:
            if thorough:
                await self._ask_for_detail([rank for rank in ranks if rank.watched and rank.alive and rank.released])
            found = await asyncio.gather(*(self._snapshot(rank, thorough=thorough) for rank in ranks))
        if thorough:
            with contextlib.suppress(TimeoutError):
                found = await in_thread(lambda: _with_sources(found), _SOURCES_S)
        return tuple(found)

    async def _ask_for_detail(self, ranks: Sequence[Rank]) -> None:
        for rank in ranks:
            rank.inspected.clear()
        with sockets.raising(self.detail_flag):
            await asyncio.gather(*(wait_event(rank.inspected, _WATCH_S) for rank in ranks))

    async def _snapshot(self, rank: Rank, *, thorough: bool) -> Snapshot:
        # These come first, since a brief report may replace the detailed one meanwhile.
        progress = rank.current_progress()
        stacks = rank.stacks if thorough and rank.alive else Stacks()
        pid, usage, stopped = rank.pid, _Usage(), False
        if rank.alive and pid:
            with contextlib.suppress(TimeoutError):
                usage = await in_thread(lambda: _usage(pid), _USAGE_S)
            stopped = linux.is_stopped(pid)
        state = _state(rank, stopped=stopped)
        if thorough and rank.alive and rank.silent and not stopped and (frames := await _forced_stack(rank, pid)):
            stacks = Stacks(frames)
        elif thorough and rank.alive and not stopped and _is_child(rank.loader_process, pid):
            stacks = replace(stacks, loader=_below_fork(await _forced_stack(rank, rank.loader_process)))
        if (
            not self._relay.is_open and not progress.waiting and rank.alive and not usage.cpu_percent
        ):  # a terminal's wait has no name
            progress = replace(progress, doing="output")
        printed = rank.printed_errors() if thorough else ()
        cpu_percent, memory_bytes = usage.cpu_percent, usage.memory_bytes
        return Snapshot(rank.number, self._host, state, progress, "", pid, cpu_percent, memory_bytes, stacks, printed)


def _is_child(pid: int, parent: int) -> bool:
    """A container may number its processes differently."""
    return bool(pid) and (status := linux.process_status(pid)) is not None and status.parent == parent


def _below_fork(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """A forked loader still has the frames from which the rank started it."""
    start = next((depth for depth, frame in enumerate(frames) if frame.function == "_worker_loop"), 0)
    return frames[start:]


def _state(rank: Rank, *, stopped: bool) -> RankState:
    if stopped:
        return "stopped"
    if not rank.released:
        return "starting"
    if not rank.alive:
        return "ended"
    if rank.exiting:
        return "exiting"
    return "silent" if rank.silent else "running"


def _usage(pid: int) -> _Usage:
    import psutil  # not on the way to a start

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        process.cpu_percent()
        time.sleep(0.1)
        return _Usage(process.cpu_percent(), process.memory_info().rss)
    return _Usage()


async def _forced_stack(rank: Rank, pid: int) -> tuple[Frame, ...]:
    """From faulthandler, which needs no GIL. It writes to standard error, which is kept off the console."""
    caught = re.search(r"^SigCgt:\s*(\w+)", linux.read(f"/proc/{pid}/status"), re.M)
    # With no handler the signal would kill it. If the next signal has one too, the script has set them all itself.
    if not caught or int(caught[1], 16) >> (STACK_SIGNAL - 1) & 0b11 != 0b01:
        return ()
    with rank.hiding_dumps():
        # Linux prefers the thread that is named, so none of the script's own calls is interrupted.
        watching = os.path.exists(f"/proc/{pid}/task/{rank.watch_thread}")
        linux.send(rank.watch_thread if watching else pid, STACK_SIGNAL)
        await asyncio.sleep(_DUMP_S)
        dump = rank.stderr_tail().text().rpartition("(most recent call first):")[2]  # the main thread comes last
    frames = (Frame(path, int(line), function) for path, line, function in reversed(_DUMPED_FRAME.findall(dump)))
    return tuple(frame for frame in frames if not frame.path.startswith(PACKAGE))


def _with_sources(snapshots: list[Snapshot]) -> list[Snapshot]:
    """While an earlier read is stuck on a disk, no other is tried."""
    if not _reading_sources.acquire(blocking=False):
        return snapshots
    try:
        return [replace(each, stacks=_stacks_with_sources(each.stacks)) for each in snapshots]
    finally:
        linecache.clearcache()
        _reading_sources.release()


def _stacks_with_sources(stacks: Stacks) -> Stacks:
    others = tuple(map(_frames_with_sources, stacks.others))
    main, raised_at, loader = map(_frames_with_sources, (stacks.main, stacks.raised_at, stacks.loader))
    return Stacks(main, stacks.handling, raised_at, others, loader)


def _frames_with_sources(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    def source(frame: Frame) -> str:
        return linecache.getline(frame.path, frame.line).strip()[:200] if os.path.isfile(frame.path) else ""

    return tuple(replace(frame, source=source(frame)) for frame in frames)


class _Sight(enum.IntEnum):
    NO_PYTHON = 0
    PYTHON = 1
    TORCH = 2


async def look_out_for_unwatched(
    ranks: Collection[Rank], program: str, warn: Callable[[Fault], None], patience_s: float
) -> None:
    """Runs until the ranks have ended, or until the user has been told."""
    waited, seen, torch_looks = 0.0, _Sight.NO_PYTHON, 0
    while living := [rank for rank in ranks if rank.alive]:
        unheard = [rank.pid for rank in living if not rank.watched]
        sight = await in_thread(partial(_best_sight, unheard))
        seen = max(seen, sight if unheard else _Sight.TORCH)
        torch_looks = torch_looks + 1 if sight is _Sight.TORCH else 0
        if torch_looks > 2:  # the watch reports before torch is loaded, so that report is not merely on its way
            summary = f"The ranks behind {program} cannot be watched. {_CONSEQUENCE}"
            fix = "Have it only add to PYTHONPATH, and start Python 3.10 or later without -I or -E."
            warn(Fault(FaultKind.WATCH, summary, fix))
            return
        if seen is _Sight.NO_PYTHON and waited >= patience_s:
            summary = f"The ranks behind {program} are not watched, until it starts Python and imports torch."
            warn(Fault(FaultKind.WATCH, f"{summary} {_CONSEQUENCE}"))
            return
        pause = _LOOK_S if torch_looks else min(max(_LOOK_S, waited / 10), 30)
        await asyncio.sleep(pause)
        waited += pause


def _best_sight(workers: list[int]) -> _Sight:
    family = [pid for worker in filter(None, workers) for pid in (worker, *linux.descendants(worker))]
    return max(map(_sight_of, family), default=_Sight.NO_PYTHON)


def _sight_of(pid: int) -> _Sight:
    # Just after its release, a worker is still a fork of the template.
    if re.search(r"/template/boot\.py\0|\(forgelaunch rank", linux.read(f"/proc/{pid}/cmdline")):
        return _Sight.NO_PYTHON
    if "/libtorch_python.so" in linux.read(f"/proc/{pid}/maps"):
        return _Sight.TORCH
    with contextlib.suppress(OSError):
        if "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe")):
            return _Sight.PYTHON
    return _Sight.NO_PYTHON
