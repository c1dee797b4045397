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
_FIRST_PAUSE_S = 3.0
_MOST_ENDS = 50


class RecentCollectives:
    def __init__(self, reader: recorder.Reader, optimizer: OptimizerSteps) -> None:
        self._reader, self._optimizer = reader, optimizer
        optimizer.alarm_at = _FEWEST_STEPS
        self._live: Sequence[Group] = ()
        self._backends: set[str] = set()
        self._sending: Collection[str] | None = None  # the groups with transfers, once the recorder has shown any entry
        # Until there are steps to go by, the reads are due at these times.
        self._busy_since: float | None = None
        self._due_after_s = _FIRST_PAUSE_S
        self._due_at_step = 0
        self._recent_ends: collections.deque[float] = collections.deque(maxlen=_MOST_ENDS)
        self.role = ""
        self.on_gpu = self.has_transfers = False
        self.gpu_wait: float | None = None
        # For a script that has no optimizer:
        self._per_step = self._counted = self._counted_at = 0.0
        self.steps = 0
        self.step_ends: collections.deque[float] = collections.deque()

    def look(self, live: Sequence[Group], backends: set[str], *, is_last: bool) -> None:
        self._live, self._backends = live, backends
        self.on_gpu = any(name != "gloo" for name in backends)
        if is_last and self.steps and not self._optimizer.count:
            self.count_steps(recorder.read_counters(backends), monotonic())
        if self._optimizer.count or self.steps:
            self._find_role()
        elif (is_last and backends) or self._is_time_to_look_for_steps():
            self._read()

    def read_if_due(self) -> None:
        """A full read holds the GIL for up to 0.1 s, so all ranks make theirs at the same steps."""
        if count := self._optimizer.count:
            is_due = count >= self._optimizer.alarm_at
        else:
            is_due = self.steps >= self._due_at_step
        if is_due:
            self._read()

    def note_step(self, ended_at: float) -> None:
        self._recent_ends.append(ended_at)

    def count_steps(self, counters: Collection[tuple[int, int]], now: float) -> None:
        """Those since the last call are taken to have been equally long."""
        new = int((_issued(counters) - self._counted) / self._per_step + 0.01) if self._per_step else 0
        if new > 0:
            span = now - self._counted_at
            self.step_ends.extend(self._counted_at + span * number / new for number in range(1, new + 1))
            self.steps, self._counted, self._counted_at = self.steps + new, self._counted + new * self._per_step, now

    def _is_time_to_look_for_steps(self) -> bool:
        if sum(group.count for group in self._live) < _FEWEST_COLLECTIVES:
            return False
        self._busy_since = self._busy_since or monotonic()
        if monotonic() - self._busy_since < self._due_after_s:
            return False
        self._due_after_s *= 4
        return True

    def _read(self) -> None:
        began_s, optimizer = thread_time(), self._optimizer
        if self._backends and not private.is_rocm():
            with contextlib.suppress(*recorder.UNREADABLE):
                activity.spare_graph_captures()
                self._take(private.recorder_dumps(self._backends, entries=True))
        ends = [*self._recent_ends, *(optimizer.ends if optimizer.count else self.step_ends)][-_MOST_ENDS:]
        step_s = (ends[-1] - ends[0]) / (len(ends) - 1) if len(ends) > 1 else _FIRST_PAUSE_S
        cost_s, is_timed = thread_time() - began_s, self.gpu_wait is not None or not self._backends
        self._due_at_step = rhythm.next_read(optimizer.count or self.steps, step_s, cost_s, is_timed=is_timed)
        if optimizer.count:
            optimizer.alarm_at = self._due_at_step

    def _take(self, dumps: Sequence[Dump]) -> None:
        recent = _collectives(dumps)
        if not self._optimizer.count and (found := rhythm.period(recent)):
            self._take_period(found, _issued(recorder.counters(dumps)))
        if recent:
            self._sending = {*(self._sending or ()), *recorder.groups_with_transfers(dumps, self._live)}
        self.gpu_wait = rhythm.gpu_wait(recent, [*self._recent_ends, *self._optimizer.ends][-_MOST_ENDS:])
        self._find_role()

    def _find_role(self) -> None:
        if (sending := self._sending) is None:
            return
        live, steps = self._live, self._optimizer.count or self.steps
        keys = {group.name: self._reader.group_key(group.name, group.ranks) for group in live}
        uses = [GroupUse(keys[each.name], len(each.ranks), each.count, each.name in sending) for each in live]
        self.has_transfers = any(each.has_transfers and 2 * each.operations >= steps for each in uses)
        if live:
            self.role = rhythm.role(uses, steps, self._optimizer.parameters, on_gpu=self.on_gpu)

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
