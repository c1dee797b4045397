"""A thread beside the script that tells the node, once a second, where this rank stands.

It must never change what the script does. So it reads no file of the user's, takes no signal that is meant for the
script, waits for nothing without a bound, and looks at frames only when the counters do not explain the rank.
"""

import _thread
import atexit
import contextlib
import faulthandler
import math
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import replace
from time import monotonic, sleep

from forgelaunch import linux
from forgelaunch.protocol.evidence import Doing, Progress, Stacks, StoreCall, WatchdogState
from forgelaunch.protocol.fault import Fault, FaultKind, internal_error
from forgelaunch.protocol.local import (
    ABORTING_MODES,
    ASYNC_ERRORS,
    STACK_SIGNAL,
    WATCH_INTERVAL_S,
    LastTimings,
    WatchEnded,
    WatchOrder,
    WatchReport,
    WorkerWarning,
    is_raised,
    tell_node,
)
from forgelaunch.worker import activity, frames, modules, private, recorder
from forgelaunch.worker.frames import Position
from forgelaunch.worker.private import Group
from forgelaunch.worker.sampler import Loaders, Sampler
from forgelaunch.worker.steps import OptimizerSteps
from forgelaunch.worker.training.observer import TrainingObserver

_LOCK_S = 5.0
_CLOSE_LOOK_S = 0.1
_TELL_S = 0.5

_CLOSE_WATCH_S = 300.0
_IMPORTS_S = 30.0  # by when a script without steps is taken to have made them


class Watch:
    def __init__(self, order: WatchOrder, *, is_behind_wrapper: bool = False) -> None:
        self._order, self._is_behind_wrapper = order, is_behind_wrapper
        self._pid = os.getpid()
        self._main = _thread.get_ident()
        self._lock = _thread.allocate_lock()
        self._begun = _thread.allocate_lock()
        self._begun.acquire()
        self._reader = recorder.Reader(order.rank, order.world_size)
        self._activity, self._replays = activity.Activity(), activity.Replays()
        self._seen: dict[str, Group] = {}  # each group as it was last seen, by name
        self._counters: list[tuple[int, int]] = []
        self._ticks = 0
        self._verified: tuple[int, str] | None = None  # the ticks at the last full read, and what was then unfinished
        self._position: Position | None = None  # the main thread's, if it has not run since that was taken
        self._warnings: set[str] = set()
        self._has_reported_error = False
        self._steps, self._loaders = OptimizerSteps(), Loaders(self.reporting_errors)
        self._milestones = Milestones(self._steps)
        self._sampler: Sampler | None = None
        if order.profile_flag:
            self._sampler = Sampler(self._main, self._steps, self._reader, order.profile_flag, self._loaders)
        self._training = TrainingObserver(order, self._steps) if order.checks_training else None
        self._owes_imports = order.tells_imports

    def start(self) -> None:
        faulthandler.enable(2)
        # For a rank that holds the GIL, where the thread below cannot run.
        faulthandler.register(STACK_SIGNAL, 2)
        atexit.register(self._stop)
        modules.once_torch_is_imported(self._install_hooks)
        # Not through `threading`, so that the script does not find it among its own threads.
        _thread.start_new_thread(self._run, ())
        self._begun.acquire(timeout=1)  # the node needs its id before the script can take the GIL for good

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """The script never sees an error of ours. The first one becomes a warning."""
        try:
            yield
        except Exception as error:
            if not self._has_reported_error:
                self._has_reported_error = True
                with contextlib.suppress(Exception):
                    tell_node(self._order.inbox, WorkerWarning(internal_error("in a rank's watch", error)), 0)

    def last_progress(self, error: BaseException | None) -> Progress:
        if not self._lock.acquire(timeout=_LOCK_S):
            return Progress(self._ticks, joined=True)
        try:
            return self._last_look(error)
        finally:
            self._lock.release()

    def _last_look(self, error: BaseException | None) -> Progress:
        """The recorder is read only if a verdict may need it.

        That is after an error that a collective could have raised, and after any use of NCCL, which does not tell a
        rank's peers that it has left.
        """
        on_gloo = recorder.read_counters({"gloo"})
        on_nccl = recorder.read_counters(set(private.BUILT_IN_BACKENDS) - {"gloo"})
        detailed = isinstance(error, RuntimeError) or bool(on_nccl) or not on_gloo
        live = self._count(set(private.BUILT_IN_BACKENDS), ran=True, detailed=detailed)
        progress = self._progress(live, set(private.BUILT_IN_BACKENDS), Position(), ran=True, detailed=detailed)
        with self.reporting_errors():
            self._tell_last_timings()
            if self._training:
                self._training.finish(has_failed=error is not None)
            self._tell_imports(_TELL_S)
        return progress

    def _stop(self) -> None:
        """A thread that is inside torch when the interpreter shuts down would abort the process."""
        is_stopped = os.getpid() == self._pid and self._lock.acquire(timeout=_LOCK_S)
        if is_stopped and self._is_behind_wrapper:  # where nothing else sees the script end
            with self.reporting_errors():
                ended = WatchEnded(self._order.rank, self._last_look(None), linux.memory_of(self._pid).peak)
                tell_node(self._order.inbox, ended, _TELL_S)

    def _run(self) -> None:
        # The kernel gives a signal to any thread that does not block it, and the script may block it to wait for it.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {*linux.CRASH_SIGNALS, STACK_SIGNAL})
        while True:
            with self._lock, self.reporting_errors():
                tell_node(self._order.inbox, self._look(), 0)
                if self._training:
                    self._training.outbox.send(0)
                if self._steps.count or self._milestones.age_s > _IMPORTS_S:
                    self._tell_imports(0)
            if self._begun.locked():
                self._begun.release()
            self._pause()

    def _pause(self) -> None:
        """Until the next look. A start is timed more finely than that, and a script that takes steps is sampled."""
        until = monotonic() + WATCH_INTERVAL_S
        while (left := until - monotonic()) > 0:
            if (sampler := self._sampler) and sampler.is_active:
                sampler.pause()
                with self._lock, self.reporting_errors():
                    sampler.sample()
            elif self._milestones.wants_close_watch:
                sleep(min(left, _CLOSE_LOOK_S))
                with self._lock, self.reporting_errors():
                    self._replays.install()
                    self._milestones.look()
            else:
                sleep(left)

    def _install_hooks(self) -> None:
        with self.reporting_errors():
            if self._sampler or self._training:
                self._steps.install()
            if self._sampler:
                self._loaders.install()
            if self._training:
                self._training.install()

    def _tell_imports(self, seconds: float) -> None:
        if self._owes_imports:
            self._owes_imports = not tell_node(self._order.inbox, modules.imports(), seconds)

    def _tell_last_timings(self) -> None:
        if self._sampler and (timings := self._sampler.timings(private.groups() or [], is_last=True)):
            tell_node(self._order.inbox, LastTimings(self._order.rank, timings), _TELL_S)
        self._sampler = None

    def _look(self) -> WatchReport:
        detailed = is_raised(self._order.detail_flag)
        self._replays.install()
        if detailed:
            activity.spare_graph_captures()
        main_ran, ticks_before = self._activity.main_thread_ran(), self._ticks
        live = self._count(set(), ran=main_ran, detailed=detailed)
        if main_ran:
            self._position = None
        # A rank that issues collectives waits for nobody. Nor does one that runs and has no process group, unless it
        # polls the lock of an extension's build.
        may_wait = self._seen or "torch.utils.file_baton" in sys.modules
        explained = self._ticks != ticks_before or (main_ran and not may_wait)
        if self._position is None and (detailed or not explained):
            self._position = frames.position(self._main, self._order.rank, self._reader.world_size)
        position = self._position or Position()
        ran = self._activity.look(main_ran, position)
        progress = self._progress(live, set(), position, ran=ran, detailed=detailed)
        stacks = frames.all_stacks(self._main) if detailed else Stacks(position.stack)
        timings = self._sampler.timings(live) if self._sampler else None
        thread = _thread.get_native_id()
        return WatchReport(self._order.rank, progress, stacks, detailed, thread, timings, position.loader_process)

    def _count(self, backends: set[str], *, ran: bool, detailed: bool) -> list[Group]:
        """Update the ticks, and return the live groups. `backends` are read besides those seen in use."""
        live = private.groups()
        if live is None:
            self._warn("This version of torch does not count collectives, so hangs are not watched for.")
            live = []
        counts_moved = any(self._seen.get(group.name, group).count != group.count for group in live)
        self._seen |= {group.name: group for group in live}
        # On ROCm a dump calls into RCCL, which logs it and may block. So it waits until nothing else shows progress.
        if detailed or not (private.is_rocm() and (counts_moved or ran)):
            self._counters = recorder.read_counters(backends | self._backends_in_use())
        recorded = sum(max(0, issued) + max(0, done) for issued, done in self._counters)
        ticks = sum(group.count for group in live) + recorded + self._replays.count
        self._ticks = ticks or self._ticks
        return live

    def _backends_in_use(self) -> set[str]:
        return {backend for group in self._seen.values() for backend in group.backends}

    def _progress(
        self, live: list[Group], backends: set[str], position: Position, *, ran: bool, detailed: bool
    ) -> Progress:
        milestones = self._milestones
        milestones.look(is_joining=position.call == "init_process_group")
        progress = Progress(
            self._ticks,
            joined=bool(self._seen or self._counters),
            groups={self._reader.group_key(group.name, group.ranks): group.count for group in live},
            activity=self._activity.count,
            watchdog=_watchdog(live),
            doing=_doing(position, ran=ran),
            awaits_every_rank=position.awaits_every_rank,
            store_call=self._own_store_call(position),
            rejoining=private.is_joining_again(),
            groups_made=private.groups_made(),
            new_group_size=position.new_group_size,
            build_lock=position.build_lock,
            joining_s=milestones.joining_s,
            group_s=milestones.group_s,
            first_step_s=milestones.first_step_s,
            has_steps=bool(self._sampler and self._sampler.is_active),
        )
        if detailed:
            progress = self._with_recording(progress, backends | self._backends_in_use(), live, position)
        waiting = position.call or self._unfinished(live)
        if not waiting and live and position.waits_on_work:  # isend and irecv, which gloo does not record
            waiting = "wait"
        return replace(progress, waiting=waiting, blocked=bool(waiting) and not ran and _is_held(position))

    def _own_store_call(self, position: Position) -> StoreCall | None:
        """Only one that the script has sent elsewhere than to the launcher's store."""
        call = position.store_call
        return call if call and (call.host, call.port) != (self._order.store_host, self._order.store_port) else None

    def _with_recording(self, progress: Progress, backends: set[str], live: list[Group], at: Position) -> Progress:
        if not self._counters and any(group.count and not group.connecting for group in live):
            self._warn("torch's flight recorder is off or absent for these calls: hangs are told in less detail.")
        try:
            dumps = private.recorder_dumps(backends, entries=True)
            pending, history = self._reader.read(dumps, live, self._seen.values(), at.transfer)
        except recorder.UNREADABLE:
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

    def _warn(self, summary: str) -> None:
        if summary not in self._warnings:
            self._warnings.add(summary)
            tell_node(self._order.inbox, WorkerWarning(Fault(FaultKind.WATCH, summary)), 0)


def _doing(position: Position, *, ran: bool) -> Doing:
    if position.stack and not ran and not position.doing and activity.kernel_state() == "writing":
        return "output"
    return position.doing


def _is_held(position: Position) -> bool:
    """Whether a main thread that does not run can be waiting for a collective, rather than saving or sleeping."""
    if not position.stack:  # it has not been looked at
        return False
    if position.in_bounded_call:
        return position.call == "should_stop"  # the library's other calls give control back at their time-outs
    if position.in_c10d:
        return True
    if position.in_standard_library:
        return False
    state = activity.kernel_state()
    if state == "busy":  # CUDA spins while it waits, and a long computation looks the same
        return position.may_wait_for_gpu
    return state == "waiting"


def _watchdog(groups: list[Group]) -> WatchdogState:
    errors = {group.error for group in groups}
    aborts = os.environ.get(ASYNC_ERRORS, "3") in ABORTING_MODES
    if "local" in errors and aborts:
        return "aborting"
    if errors & {"local", "remote"}:
        return "failed"
    return "unknown" if "unknown" in errors and aborts else "ok"


class Milestones:
    def __init__(self, steps: OptimizerSteps) -> None:
        self._began = monotonic()
        self._steps = steps
        self.joining_s: float | None = None
        self.group_s: float | None = None

    @property
    def first_step_s(self) -> float | None:
        return None if self._steps.first_at is None else self._steps.first_at - self._began

    @property
    def age_s(self) -> float:
        return monotonic() - self._began

    @property
    def wants_close_watch(self) -> bool:
        return self.group_s is None and self.first_step_s is None and self.age_s < _CLOSE_WATCH_S

    def look(self, *, is_joining: bool = False) -> None:
        if self.group_s is not None:
            return
        if private.has_had_group():
            self.group_s = min(monotonic() - self._began, self.first_step_s or math.inf)
        if is_joining and self.joining_s is None:
            self.joining_s = monotonic() - self._began
