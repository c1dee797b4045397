"""The rare full reads of the flight recorder, for the collectives' period and GPU time, and the rank's role."""

import bisect
import collections
import contextlib
import math
import statistics
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from time import monotonic, thread_time, time

from forgelaunch.worker import activity, private, recorder
from forgelaunch.worker.private import Dump, Group
from forgelaunch.worker.steps import OptimizerSteps

_FEWEST_COLLECTIVES, _FEWEST_STEPS = 10, 4
_FIRST_PAUSE_S = 3.0
_MOST_ENDS = 50

_MOST_COLLECTIVES, _LONGEST_PERIOD, _FEWEST_PERIODS = 1000, 200, 5
_SHORTEST_PAUSE_S, _READING_SHARE = 3.0, 0.001
_SAME_KIND = 0.9
_SHORTEST_SPAN = 0.3  # of the mean. A period that is too short fits wholly into a burst of collectives.


@dataclass(frozen=True)
class Period:
    collectives: float
    """In one step on average, with the rare ones of logging and evaluation."""
    starts: tuple[float, ...]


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
        self._due_at_step = next_read(optimizer.count or self.steps, step_s, cost_s, is_timed=is_timed)
        if optimizer.count:
            optimizer.alarm_at = self._due_at_step

    def _take(self, dumps: Sequence[Dump]) -> None:
        recent = _collectives(dumps)
        if not self._optimizer.count and (found := find_period(recent)):
            self._take_period(found, _issued(recorder.counters(dumps)))
        if recent:
            self._sending = {*(self._sending or ()), *recorder.groups_with_transfers(dumps, self._live)}
        self.gpu_wait = gpu_wait_share(recent, [*self._recent_ends, *self._optimizer.ends][-_MOST_ENDS:])
        self._find_role()

    def _find_role(self) -> None:
        if (sending := self._sending) is None:
            return
        live, steps = self._live, self._optimizer.count or self.steps
        keys = {group.name: self._reader.group_key(group.name, group.ranks) for group in live}
        uses = [GroupUse(keys[each.name], len(each.ranks), each.count, each.name in sending) for each in live]
        self.has_transfers = any(each.has_transfers and 2 * each.operations >= steps for each in uses)
        if live:
            self.role = role_of(uses, steps, self._optimizer.parameters, on_gpu=self.on_gpu)

    def _take_period(self, period: Period, issued: int) -> None:
        self._per_step = period.collectives
        if not self.steps:
            self.steps, self._counted, self._counted_at = round(issued / period.collectives), issued, period.starts[-1]
            self.step_ends.extend(period.starts)


def _issued(counters: Collection[tuple[int, int]]) -> int:
    return sum(max(0, issued) for issued, _ in counters)


@dataclass(frozen=True)
class Collective:
    kind: Hashable
    """Its group, operation and sizes."""
    issued_at: float
    gpu_s: float | None = None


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


@dataclass(frozen=True)
class GroupUse:
    key: str
    size: int
    operations: int
    has_transfers: bool
    """Sends and receives."""


def find_period(collectives: Sequence[Collective]) -> Period | None:
    """The shortest after which both the kinds and the timing repeat. Identical layers repeat only the kinds."""
    collectives = collectives[-_MOST_COLLECTIVES:]
    counts = collections.Counter(each.kind for each in collectives)
    most = max(counts.values(), default=0)
    frequent = [each for each in collectives if 2 * counts[each.kind] > most]
    kinds, times = [each.kind for each in frequent], [each.issued_at for each in frequent]
    if most < _FEWEST_PERIODS:
        return None
    for lag in range(1, min(_LONGEST_PERIOD, len(frequent) // _FEWEST_PERIODS) + 1):
        if sum(a == b for a, b in zip(kinds, kinds[lag:], strict=False)) < _SAME_KIND * (len(kinds) - lag):
            continue
        spans = sorted(b - a for a, b in zip(times, times[lag:], strict=False))
        if spans[len(spans) // (4 * lag + 20)] >= _SHORTEST_SPAN * statistics.fmean(spans):
            return Period(lag * len(collectives) / len(frequent), tuple(times[::lag]))
    return None


def gpu_wait_share(collectives: Sequence[Collective], step_ends: Sequence[float]) -> float | None:
    """The share of a typical step that its longest collective takes. None if NCCL's timing is off.

    A sum would count one late rank many times over, once for each of DDP's buckets that overlap with the backward pass.
    """
    longest: dict[int, float] = {}
    for each in collectives:
        step = bisect.bisect(step_ends, each.issued_at)
        if each.gpu_s is not None and 0 < step < len(step_ends):
            longest[step] = max(longest.get(step, 0), each.gpu_s)
    if not longest:
        return None
    step_s = statistics.median(step_ends[step] - step_ends[step - 1] for step in longest)
    return min(1.0, statistics.median(longest.values()) / step_s)


def next_read(steps: int, step_s: float, cost_s: float, *, is_timed: bool) -> int:
    """The step at which a rank next reads its whole recorder, which has just held it up for `cost_s`.

    A job waits for whichever rank is held up, so the ranks must read together, and they cannot confer. Each therefore
    takes a power of two as its period. A rank with a longer period then reads only when those with shorter ones do.
    """
    wanted = max(_SHORTEST_PAUSE_S, cost_s / _READING_SHARE) / max(step_s, 1e-6)
    # Roles and periods hardly change, while the times on the GPU are wanted afresh.
    period = 1 << math.ceil(math.log2(max(1, wanted, 0 if is_timed else 4 * steps)))
    return (steps + period // 2) // period * period + period


def role_of(groups: Sequence[GroupUse], steps: int, parameters: int, *, on_gpu: bool) -> str:
    """Ranks are alike if they train as many tensors, and share the largest group that they use in most steps.

    A pipeline's stages differ, so there only a smaller group without sends will do, which holds one stage's copies.
    """
    active = [each for each in groups if each.size > 1 and 2 * each.operations >= steps]
    if pipelines := [each for each in active if each.has_transfers]:
        if on_gpu:  # NCCL's counters do not show whether a send or a receive has finished
            return ""
        whole = max(each.size for each in groups)
        active = [each for each in active if each not in pipelines and each.size < whole]
    return f"{max(active, key=lambda each: each.size).key}:{parameters}" if active else ""
