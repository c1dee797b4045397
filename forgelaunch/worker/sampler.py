"""Sampling whether the script computes, waits in a collective or waits for a DataLoader, once it takes steps."""

import _thread
import contextlib
import functools
import gc
import random
import sys
from collections.abc import Callable, Sequence
from time import monotonic, thread_time
from typing import Any

from forgelaunch import linux
from forgelaunch.protocol.local import is_raised
from forgelaunch.protocol.pace import Sample, SampleState, Steps, Timings
from forgelaunch.worker import activity, frames, private, recorder
from forgelaunch.worker.periods import RecentCollectives
from forgelaunch.worker.private import Group
from forgelaunch.worker.steps import OptimizerSteps

_PAUSE_S, _LONGEST_PAUSE_S = 0.04, 0.25
_CPU_SHARE = 0.0045  # where a sample costs more, they become rarer
_HELD_UP_S = 0.01
_LONGEST_SAMPLE_S = 2.0
_BATCH_S, _BATCH_BY_COLLECTIVES_S = 0.05, 0.5  # the collectives' steps are timed only as finely as the samples


class Loaders:
    def __init__(self, reporting_errors: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._reporting_errors = reporting_errors
        self.is_waiting = False
        """Whether the main thread is. A thread that fetches ahead holds nothing up."""
        self._main = _thread.get_ident()
        self._stream: Any = None

    def is_hidden(self) -> bool:
        """Whether the script's GPU still has work, so that a wait costs nothing. For the watch's thread."""
        if self._stream is None:
            return False
        activity.spare_graph_captures()
        return not self._stream.query()

    def install(self) -> None:
        """As soon as torch has been imported."""
        if (kind := private.loader_iterator()) is None:
            return
        fetch = kind.__next__
        is_compiling = sys.modules["torch.compiler"].is_compiling

        @functools.wraps(fetch)
        def noted(iterator: Any) -> Any:
            if is_compiling() or _thread.get_ident() != self._main:
                return fetch(iterator)
            if activity.cuda_is_initialized():
                self._find_stream()
            was_waiting, self.is_waiting = self.is_waiting, True
            try:
                return fetch(iterator)
            finally:
                self.is_waiting = was_waiting

        kind.__next__ = noted

    def _find_stream(self) -> None:
        """Only the script's thread knows its device. The default stream is the one that no graph can capture."""
        with self._reporting_errors():
            cuda = sys.modules["torch.cuda"]
            device = cuda.current_device()
            if (self._stream is None or self._stream.device_index != device) and private.has_context(device):
                self._stream = cuda.default_stream(device)


class Sampler:
    def __init__(
        self, main: int, steps: OptimizerSteps, reader: recorder.Reader, profile_flag: str, loaders: Loaders
    ) -> None:
        self._main, self._steps, self._profile_flag = main, steps, profile_flag
        self._loaders, self._collectives = loaders, RecentCollectives(reader, steps)
        self._random = random.Random()  # the module's own generator is the script's
        self._backends: set[str] = set()
        self._samples: list[Sample] = []
        self._is_profiling = False
        self._sampled_at = self._pause_s = self._cost_s = self._cpu_s = 0.0
        self._collections = 0
        self._starved = (monotonic(), 0.0)
        self._by_optimizer, self._batched_until = True, 0.0
        self._unbatched = 0

    @property
    def is_active(self) -> bool:
        return bool(self._steps.count or self._collectives.steps)

    def pause(self) -> None:
        """Its length varies, so that the samples cannot fall in step with the script."""
        mean_s = min(max(_PAUSE_S, self._cost_s / _CPU_SHARE), _LONGEST_PAUSE_S)
        self._pause_s, self._cpu_s = mean_s * self._random.uniform(0.75, 1.25), thread_time()
        self._steps.sleep(self._pause_s)

    def sample(self) -> None:
        now = monotonic()
        seconds, self._sampled_at = now - self._sampled_at, now
        state = self._state(was_held_up=seconds > self._pause_s + _HELD_UP_S, now=now)
        site = frames.site(self._main) if self._is_profiling else None
        self._samples.append(Sample(round(now, 4), round(min(seconds, _LONGEST_SAMPLE_S), 4), state, site))
        self._cost_s += (thread_time() - self._cpu_s - self._cost_s) / 50
        self._collectives.read_if_due()

    def timings(self, live: Sequence[Group], *, is_last: bool = False) -> Timings | None:
        """What has happened since the last call. None before the first step."""
        self._backends |= {backend for group in live for backend in group.backends}
        collectives = self._collectives
        collectives.look(live, self._backends, is_last=is_last)
        if not self.is_active:
            self._sampled_at = monotonic()
            return None
        self._is_profiling = is_raised(self._profile_flag)
        samples, self._samples = self._samples, []
        return Timings(
            steps=self._steps.count or collectives.steps,
            by_optimizer=bool(self._steps.count),
            resumed_from=self._steps.resumed_from,
            new_steps=self._new_steps(),
            samples=tuple(samples),
            starved=self._starved_share(),
            role=collectives.role,
            on_gpu=collectives.on_gpu,
            gpu_wait=collectives.gpu_wait,
        )

    def _state(self, *, was_held_up: bool, now: float) -> SampleState:
        collections, before = gc.get_stats()[-1]["collections"], self._collections
        self._collections = collections
        if was_held_up and collections != before:  # the collector holds the GIL, which this thread needs to wake
            return "collecting"
        if self._loaders.is_waiting and not self._loaders.is_hidden():
            return "input"
        if not self._backends or private.is_rocm():  # there a dump calls into RCCL, which may block
            return "compute"
        counters = recorder.read_counters(self._backends)
        if not self._steps.count:
            self._collectives.count_steps(counters, now)
        is_unfinished = any(issued != done for issued, done in counters)
        if self._collectives.on_gpu:
            return "waiting" if is_unfinished else "compute"
        # gloo's counters miss sends and receives, and a collective may be unfinished while the rank computes.
        may_wait = is_unfinished or self._collectives.has_transfers or not counters
        return "waiting" if may_wait and activity.kernel_state() == "waiting" else "compute"

    def _new_steps(self) -> tuple[Steps, ...]:
        by_optimizer = bool(self._steps.count)
        if by_optimizer != self._by_optimizer:
            self._by_optimizer, self._batched_until, self._unbatched = by_optimizer, 0.0, 0
        ends = self._steps.ends if by_optimizer else self._collectives.step_ends
        least_s, batches = _BATCH_S if by_optimizer else _BATCH_BY_COLLECTIVES_S, []
        while ends:
            ended_at = ends.popleft()
            self._collectives.note_step(ended_at)
            self._unbatched += bool(self._batched_until)
            self._batched_until = self._batched_until or ended_at
            # The last batch is cut short, since the script may end before it is full.
            if self._unbatched and (ended_at - self._batched_until >= least_s or (by_optimizer and not ends)):
                batches.append(Steps(ended_at, ended_at - self._batched_until, self._unbatched))
                self._batched_until, self._unbatched = ended_at, 0
        return tuple(batches)

    def _starved_share(self) -> float:
        fields = linux.read("/proc/self/schedstat").split()
        (then, before_s), self._starved = self._starved, (monotonic(), int(fields[1]) / 1e9 if fields else 0.0)
        now, starved_s = self._starved
        return round(min(1.0, (starved_s - before_s) / (now - then)), 3)
