"""A thread beside the script that tells the node, once a second, where this rank stands."""

import _thread
import atexit
import contextlib
import ctypes
import faulthandler
import os
import sys
import time
from dataclasses import dataclass, replace
from types import FrameType

from forgelaunch.diagnosis.evidence import Progress, WatchdogState
from forgelaunch.worker import activity, frames, private, recorder
from forgelaunch.worker.private import Group
from forgelaunch.worker.protocol import (
    ABORTING_MODES,
    ASYNC_ERRORS,
    BEAT_S,
    STACK_SIGNAL,
    Beat,
    ForkWorker,
    Remark,
    report,
)

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_UNREADABLE = (KeyError, TypeError, ValueError, RuntimeError)  # a recorder of a form that we do not know


@dataclass(frozen=True)
class _MainThread:
    """What one look at the script's main thread showed."""

    call: str = ""
    """The function of torch.distributed or forgelaunch.dist that it is inside."""
    waits_on_work: bool = False
    transfer: recorder.Transfer | None = None
    ran: bool = True
    held_by_collective: bool = False
    """It has not run, and if a collective is unfinished, that is what it waits for."""


class Watch:
    def __init__(self, order: ForkWorker) -> None:
        self._order = order
        self._pid = os.getpid()
        self._main = _thread.get_ident()
        self._lock = _thread.allocate_lock()
        self._begun = _thread.allocate_lock()
        self._begun.acquire()
        self._reader = recorder.Reader(order.rank, int(order.environment["WORLD_SIZE"]))
        self._activity, self._replays = activity.Activity(), activity.Replays()
        self._seen: dict[str, Group] = {}  # each group as it was last seen, by name
        self._counters: list[tuple[int, int]] = []
        self._ticks = 0
        self._verified: tuple[int, str] | None = None  # the ticks at the last full read, and what was then unfinished
        self._remarked: set[str] = set()

    def start(self) -> None:
        faulthandler.enable(2)
        # For a rank that holds the GIL, where the thread below cannot run.
        faulthandler.register(STACK_SIGNAL, 2)
        atexit.register(self._stop)
        # Not through `threading`, so that the script does not find it among its own threads.
        _thread.start_new_thread(self._beat, ())
        self._begun.acquire(timeout=1)  # the node needs its id before the script can take the GIL for good

    def last_progress(self, error: BaseException | None) -> Progress:
        """The recorder is read only if a verdict may need it.

        That is after an error that a collective could have raised, and after any use of NCCL, which does not tell a
        rank's peers that it has left.
        """
        with self._lock:
            on_gloo = self._read_counters({"gloo"})
            on_nccl = self._read_counters(set(private.BUILT_IN_BACKENDS) - {"gloo"})
            detailed = isinstance(error, RuntimeError) or bool(on_nccl) or not on_gloo
            return self._progress(_MainThread(), set(private.BUILT_IN_BACKENDS), detailed=detailed)

    def _stop(self) -> None:
        """A thread that is inside torch when the interpreter shuts down would abort the process."""
        if os.getpid() == self._pid:
            self._lock.acquire(timeout=5)

    def _beat(self) -> None:
        while True:
            with self._lock, contextlib.suppress(Exception):
                self._send_beat()
            if self._begun.locked():
                self._begun.release()
            time.sleep(BEAT_S)

    def _send_beat(self) -> None:
        detailed = os.path.exists(self._order.detail_flag)
        main, stacks = self._look_at_threads(detailed=detailed)
        self._replays.install()
        if detailed:
            _spare_graph_captures()
        progress = self._progress(main, set(), detailed=detailed)
        report(self._order.inbox, Beat(self._order.rank, progress, stacks[:24_000], detailed, _thread.get_native_id()))

    def _look_at_threads(self, *, detailed: bool) -> tuple[_MainThread, str]:
        """No frame outlives this call, since it would keep the script's tensors alive."""
        threads = frames.of_all_threads()
        del threads[_thread.get_ident()]
        main = threads.pop(self._main, None)
        own, others = frames.stack(main), set[str]()
        if detailed:
            own += frames.being_handled(self._main)
            others = set(filter(None, map(frames.stack, threads.values())))
        stacks = "\n".join([own, *(f"Another thread:\n{stack}" for stack in sorted(others))])

        call, ran = frames.waiting_in(main), self._activity.look(main)
        held = not ran and _is_held(main, call)
        transfer = frames.transfer(main) if detailed else None
        return _MainThread(call, frames.waits_on_work(main), transfer, ran, held), stacks

    def _progress(self, main: _MainThread, backends: set[str], *, detailed: bool) -> Progress:
        """`backends` are read besides those that the script has been seen to use."""
        live = private.groups()
        if live is None:
            self._degrade("This version of torch does not count collectives, so hangs are not watched for.")
            live = []
        counts_moved = any(self._seen.get(group.name, group).count != group.count for group in live)
        self._seen |= {group.name: group for group in live}
        backends = backends.union(*(group.backends for group in self._seen.values()))
        # On ROCm a dump calls into RCCL, which logs it and may block. So it waits until nothing else shows progress.
        if detailed or not (_is_rocm() and (counts_moved or main.ran)):
            self._counters = self._read_counters(backends)

        groups = {self._reader.group_key(group.name, group.ranks): group.count for group in live}
        recorded = sum(max(0, issued) + max(0, done) for issued, done in self._counters)
        self._ticks = sum(groups.values()) + recorded + self._replays.count or self._ticks
        joined = bool(self._seen or self._counters)
        progress = Progress(self._ticks, "", joined, groups, activity=self._activity.count, watchdog=_watchdog(live))
        if detailed:
            progress = self._with_recording(progress, backends, live, main)
        waiting = main.call or self._unfinished(live)
        if not waiting and live and main.waits_on_work:  # isend and irecv, which gloo does not record
            waiting = "wait"
        return replace(progress, waiting=waiting, blocked=bool(waiting) and main.held_by_collective)

    def _read_counters(self, backends: set[str]) -> list[tuple[int, int]]:
        with contextlib.suppress(*_UNREADABLE):
            return recorder.counters(private.recorder_dumps(backends, entries=False))
        return []

    def _with_recording(self, progress: Progress, backends: set[str], live: list[Group], main: _MainThread) -> Progress:
        if not self._counters and any(group.count and not group.connecting for group in live):
            self._degrade("torch's flight recorder is off or absent for these calls: hangs are told in less detail.")
        try:
            dumps = private.recorder_dumps(backends, entries=True)
            pending, history = self._reader.read(dumps, live, self._seen.values(), main.transfer)
        except _UNREADABLE:
            return progress
        # The end of a transfer that only the stack shows would not move the ticks.
        counted = (each.operation for each in pending if each.peer is None or each.batch)
        self._verified = progress.ticks, next(counted, "")
        return replace(progress, pending=pending, history=history)

    def _unfinished(self, live: list[Group]) -> str:
        """The counters are only a hint, so a full read of the recorder overrules them until they move."""
        if self._verified and self._verified[0] == self._ticks:
            return self._verified[1]
        differ = any(issued != done for issued, done in self._counters)
        stuck = any(group.connecting or group.error == "local" for group in live)
        return "a collective" if live and (differ or stuck) else ""

    def _degrade(self, summary: str) -> None:
        if summary not in self._remarked:
            self._remarked.add(summary)
            report(self._order.inbox, Remark("watch", summary))


def _is_held(main: FrameType | None, call: str) -> bool:
    """Whether a main thread that does not run can be waiting for a collective, rather than saving or sleeping."""
    if frames.in_bounded_call(main):
        return call == "should_stop"  # the library's other calls give the script control again at its time-out
    if frames.in_c10d(main):
        return True
    if frames.in_standard_library(main):
        return False
    state = activity.kernel_state()
    if state == "busy":  # CUDA spins while it waits, and a long computation looks the same
        return frames.may_wait_for_gpu(main)
    return state == "waiting"


def _watchdog(groups: list[Group]) -> WatchdogState:
    errors = {group.error for group in groups}
    aborts = os.environ.get(ASYNC_ERRORS, "3") in ABORTING_MODES
    if "local" in errors and aborts:
        return "aborting"
    if errors & {"local", "remote"}:
        return "failed"
    return "unknown" if "unknown" in errors and aborts else "ok"


def _is_rocm() -> bool:
    return bool(getattr(sys.modules.get("torch.version"), "hip", None))


def _spare_graph_captures() -> None:
    """A full read queries CUDA events. From a thread in the default mode, that would spoil a capture in another."""
    if activity.cuda_is_initialized() and not _is_rocm():
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
