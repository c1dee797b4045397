"""The rare full reads of the flight recorder, for what its counters cannot say about a rank's pace."""

import collections
import contextlib
from collections.abc import Collection, Sequence
from time import monotonic, thread_time, time  # the script may patch `time`

from forgelaunch.pace import rhythm
from forgelaunch.pace.rhythm import Collective, GroupUse
from forgelaunch.worker import activity, private, recorder
from forgelaunch.worker.private import Dump, Group
from forgelaunch.worker.steps import OptimizerSteps

_FEWEST_COLLECTIVES, _FEWEST_STEPS = 10, 4
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 3.0, 1800.0
_CPU_SHARE = 0.002  # a full read holds the GIL for up to 0.1 s


class RecentCollectives:
    def __init__(self, reader: recorder.Reader) -> None:
        self._reader = reader
        self._read_at: float | None = None
        self._pause_s = _FIRST_PAUSE_S
        self._read_with_optimizer = False
        self._recent_ends: collections.deque[float] = collections.deque(maxlen=50)
        self.role = ""
        self.on_gpu = self.has_transfers = False
        self.gpu_wait: float | None = None
        # For a script that has no optimizer:
        self._per_step = self._counted = self._counted_at = 0.0
        self.steps = 0
        self.step_ends: collections.deque[float] = collections.deque()

    def look(self, live: Sequence[Group], backends: set[str], optimizer: OptimizerSteps, *, is_last: bool) -> None:
        self.on_gpu = any(name != "gloo" for name in backends)
        if is_last and self.steps and not optimizer.count:
            self.count_steps(recorder.read_counters(backends), monotonic())
        if self._is_due(live, backends, optimizer, is_last) and not private.is_rocm():
            began_s = thread_time()
            with contextlib.suppress(*recorder.UNREADABLE):
                self._read(live, backends, optimizer)
            # Roles and periods hardly change, while the times on the GPU are wanted afresh.
            usual_s = _FIRST_PAUSE_S if self.gpu_wait is not None else min(4 * self._pause_s, _LONGEST_PAUSE_S)
            self._read_at, self._pause_s = monotonic(), max(usual_s, (thread_time() - began_s) / _CPU_SHARE)

    def note_step(self, ended_at: float) -> None:
        self._recent_ends.append(ended_at)

    def count_steps(self, counters: Collection[tuple[int, int]], now: float) -> None:
        """Those since the last call are taken to have been equally long."""
        new = int((_issued(counters) - self._counted) / self._per_step + 0.01) if self._per_step else 0
        if new > 0:
            span = now - self._counted_at
            self.step_ends.extend(self._counted_at + span * number / new for number in range(1, new + 1))
            self.steps, self._counted, self._counted_at = self.steps + new, self._counted + new * self._per_step, now

    def _is_due(self, live: Sequence[Group], backends: set[str], optimizer: OptimizerSteps, is_last: bool) -> bool:
        if is_last:
            return bool(backends) and not (optimizer.count or self.steps)
        if optimizer.count and not self._read_with_optimizer:
            self._pause_s = _FIRST_PAUSE_S
            return optimizer.count >= _FEWEST_STEPS and bool(live)
        if sum(group.count for group in live) < _FEWEST_COLLECTIVES:
            return False
        self._read_at = self._read_at or monotonic()
        return monotonic() - self._read_at >= self._pause_s

    def _read(self, live: Sequence[Group], backends: set[str], optimizer: OptimizerSteps) -> None:
        self._read_with_optimizer = bool(optimizer.count)
        activity.spare_graph_captures()
        dumps = private.recorder_dumps(backends, entries=True)
        recent = _collectives(dumps)
        if not optimizer.count and (found := rhythm.period(recent)):
            self._take_period(found, _issued(recorder.counters(dumps)))
        sending, steps = recorder.groups_with_transfers(dumps, live), optimizer.count or self.steps
        keys = {group.name: self._reader.group_key(group.name, group.ranks) for group in live}
        uses = [GroupUse(keys[each.name], len(each.ranks), each.count, each.name in sending) for each in live]
        self.has_transfers = any(each.has_transfers and 2 * each.operations >= steps for each in uses)
        self.role = rhythm.role(uses, steps, optimizer.parameters, on_gpu=self.on_gpu) if recent else ""
        self.gpu_wait = rhythm.gpu_wait(recent, list(self._recent_ends))

    def _take_period(self, period: rhythm.Period, issued: int) -> None:
        self._per_step = period.collectives
        if not self.steps:
            self.steps, self._counted, self._counted_at = round(issued / period.collectives), issued, period.starts[-1]
            self.step_ends.extend(period.starts)


def _issued(counters: Collection[tuple[int, int]]) -> int:
    return sum(max(0, issued) for issued, _ in counters)


def _collectives(dumps: Sequence[Dump]) -> list[Collective]:
    to_monotonic = monotonic() - time()
    found = (
        Collective(
            (entry["pg_id"], entry["profiling_name"], str(entry["input_sizes"])),
            entry["time_created_ns"] / 1e9 + to_monotonic,
            entry["duration_ms"] / 1000 if "duration_ms" in entry else None,
        )
        for dump in dumps
        for entry in dump.get("entries", [])
    )
    return sorted(found, key=lambda each: each.issued_at)
