"""The geometry of the HTML report's pictures. Positions are percentages of a picture's width or height."""

import itertools
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from forgelaunch.protocol.report import Moment, RankPerformance, Report, Status
from forgelaunch.text import duration_text, size_text

_MOST_SPANS, _MOST_BARS, _MOST_COLUMNS, _MOST_LINES = 200, 16, 512, 48
_ODD_SHARE, _ODD_MEMORY = 0.1, 1.2


@dataclass(frozen=True)
class Span:
    left: float
    width: float
    state: str
    text: str


@dataclass(frozen=True)
class Curve:
    points: str
    label: str = ""
    is_odd: bool = False


@dataclass(frozen=True)
class Chart:
    curves: Sequence[Curve]
    top: str
    note: str = ""


def attempt_spans(now: Report, events: Iterable[Mapping[str, object]], end: float) -> list[Span]:
    """A run that has no events has only the order of its attempts, so they share the time equally."""
    start, endings = now.started or end, [(each.attempt, str(each.status)) for each in now.attempts]
    if now.ended is None:
        endings.append((len(endings), str(now.status)))
    times = {(each.get("event"), each.get("attempt")): each.get("time") for each in events}
    length, spans, began = max(end - start, 1e-3), [], start
    for place, (number, status) in enumerate(endings, 1):
        ended, running = times.get(("attempt-ended", number)), times.get(("script-started", number))
        ended = ended if isinstance(ended, float) else end if times else start + length * place / len(endings)
        running = running if isinstance(running, float) else began
        lasted = f" after {duration_text(ended - running)}" if times and status != Status.RUNNING else ""
        parts = [(began, running, "starting", "starting"), (running, ended, status, f"{number}: {status}{lasted}")]
        spans += [Span(100 * (a - start) / length, 100 * (b - a) / length, *told) for a, b, *told in parts if b > a]
        began = ended
    return spans[-_MOST_SPANS:]


def step_chart(now: Report, end: float) -> Chart | None:
    """Older runs have only their last readings, with no times."""
    performance, start = now.performance, now.started or end
    points = [
        (each.time, each.step_seconds) for each in (performance.course if performance else ()) if each.step_seconds
    ]
    note = ""
    if performance and not points and (recent := performance.recent_step_seconds):
        points, start, end, note = list(enumerate(recent)), 0, len(recent), "These are only the last readings."
    if not points:
        return None
    top = 1.15 * max(seconds for _, seconds in points)
    return Chart([Curve(_polyline(points, start, end, top))], f"{top:.3g} s", note)


def memory_chart(course: Sequence[Moment], size: int, start: float, end: float) -> Chart | None:
    """The median stands for the ranks that have no curve of their own."""
    if not course:
        return None
    by_rank: dict[str, list[tuple[float, float]]] = {}
    excess: dict[str, float] = {}
    for moment in course:
        for rank, held in moment.memory_bytes.items():
            by_rank.setdefault(rank, []).append((moment.time, held))
            # Two ranks have no typical one, so the larger is compared with the smaller.
            usual = moment.median_memory_bytes if len(moment.memory_bytes) > 2 else min(moment.memory_bytes.values())
            excess[rank] = held / max(1, usual)
    top = 1.15 * max(held for points in by_rank.values() for _, held in points) or 1
    ranks = sorted(by_rank, key=lambda rank: -excess[rank] * len(by_rank[rank]))[:_MOST_LINES]
    curves = [
        Curve(_polyline(by_rank[rank], start, end, top), f"rank {rank}", excess[rank] > _ODD_MEMORY)
        for rank in reversed(ranks)
    ]
    median = Curve(_polyline([(each.time, each.median_memory_bytes) for each in course], start, end, top), "median")
    return Chart([median, *curves] if len(curves) < size else curves, size_text(top))


def _polyline(points: Sequence[tuple[float, float]], start: float, end: float, top: float) -> str:
    """Its first point comes twice, so that a single reading shows as a dot."""
    places = ((100 * (at - start) / max(end - start, 1e-3), 100 - 100 * value / top) for at, value in points)
    return " ".join((texts := [f"{x:.2f},{y:.2f}" for x, y in places])[:1] + texts)


def odd_ranks(ranks: Sequence[RankPerformance], named: Collection[int]) -> list[int]:
    """The oddest first: the few that a fault or a warning names, and those whose time is divided unlike the rest."""
    if len(ranks) < 2:
        return []
    compute, loading = (statistics.median(getattr(each, use) for each in ranks) for use in ("compute", "input"))
    excess = {each.rank: max(each.compute - compute, each.input - loading) for each in ranks}
    odd = [rank for rank in excess if excess[rank] > _ODD_SHARE or rank in named]
    return sorted(odd, key=lambda rank: (rank not in named, -excess[rank])) if len(odd) < len(ranks) else []


def shown_ranks(ranks: Sequence[RankPerformance], odd: Sequence[int]) -> list[RankPerformance]:
    """All of a small job. Of a large one, the odd ones and then some from all over it."""
    if len(ranks) <= 2 * _MOST_BARS:
        return list(ranks)
    by_rank = {each.rank: each for each in ranks}
    spread = (each.rank for each in ranks[:: len(ranks) // _MOST_BARS])
    chosen = dict.fromkeys(itertools.chain(odd[: _MOST_BARS // 2], spread))
    return [by_rank[rank] for rank in list(chosen)[:_MOST_BARS]]


def rank_columns(ranks: Sequence[RankPerformance], odd: Collection[int]) -> list[tuple[float, RankPerformance]]:
    """A large job's ranks side by side. Where several share a column, the one that waits least stands for them."""
    if len(ranks) <= 2 * _MOST_BARS:
        return []
    size = -(-len(ranks) // _MOST_COLUMNS)
    groups = [ranks[first : first + size] for first in range(0, len(ranks), size)]
    chosen = (min(group, key=lambda each: (each.rank not in odd, each.waiting)) for group in groups)
    return [(100 * place / len(groups), each) for place, each in enumerate(chosen)]
