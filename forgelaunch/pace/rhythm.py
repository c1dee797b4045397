"""What the recent collectives show: their period, their time on the GPU, and which ranks do the same work."""

import bisect
import collections
import math
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

_MOST_COLLECTIVES, _LONGEST_PERIOD, _FEWEST_PERIODS = 1000, 200, 5
_SHORTEST_PAUSE_S, _READING_SHARE = 3.0, 0.001
_SAME_KIND = 0.9
_SHORTEST_SPAN = 0.3  # of the mean. A period that is too short fits wholly into a burst of collectives.


@dataclass(frozen=True)
class Collective:
    kind: Hashable
    """Its group, operation and sizes."""
    issued_at: float
    gpu_s: float | None = None


@dataclass(frozen=True)
class Period:
    collectives: float
    """In one step on average, with the rare ones of logging and evaluation."""
    starts: tuple[float, ...]


@dataclass(frozen=True)
class GroupUse:
    key: str
    size: int
    operations: int
    has_transfers: bool
    """Sends and receives."""


def period(collectives: Sequence[Collective]) -> Period | None:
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


def gpu_wait(collectives: Sequence[Collective], step_ends: Sequence[float]) -> float | None:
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


def role(groups: Sequence[GroupUse], steps: int, parameters: int, *, on_gpu: bool) -> str:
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
