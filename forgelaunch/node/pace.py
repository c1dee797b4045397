"""How fast this node's ranks go: each one's samples, sorted into its steps and reduced to a few numbers."""

import asyncio
import collections
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from forgelaunch.node import sockets
from forgelaunch.protocol.evidence import Nvml
from forgelaunch.protocol.pace import (
    PART_S,
    PARTS,
    PHASES,
    RankPace,
    RankProfile,
    Sample,
    Shares,
    SiteShare,
    Steps,
    Timings,
)

_KEPT_S, _KEPT_STEPS = 300.0, 30
_MOST_PENDING = 15_000
_RECENT_S = 4.0
_RARE = 0.15  # long steps are pauses only if fewer than this share of the steps are long
_MOST_SITES = 60


@dataclass
class _Tally:
    """Seconds, by state."""

    sampled: float = 0.0
    waiting: float = 0.0
    input: float = 0.0
    collecting: float = 0.0
    starved: float = 0.0

    def add(self, other: "_Tally") -> None:
        self.sampled += other.sampled
        self.waiting += other.waiting
        self.input += other.input
        self.collecting += other.collecting
        self.starved += other.starved

    def shares(self) -> Shares:
        seconds = (self.waiting, self.input, self.collecting, self.starved)
        return Shares(*(round(each / self.sampled, 3) for each in seconds)) if self.sampled else Shares()


@dataclass(frozen=True)
class _Sampled:
    steps: Steps
    samples: list[Sample]
    tally: _Tally
    gpu_wait: float | None

    @property
    def step_s(self) -> float:
        return self.steps.seconds / self.steps.count


@dataclass
class _Part:
    regular: list[_Sampled] = field(default_factory=list)
    pauses: list[_Sampled] = field(default_factory=list)
    regular_s: float = 0.0

    @property
    def is_full(self) -> bool:
        return self.regular_s >= PART_S and len(self.regular) >= 2


class Window:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._last = Timings(steps=0)
        self._pending: collections.deque[Sample] = collections.deque(maxlen=_MOST_PENDING)
        self._forget()

    def take(self, timings: Timings) -> None:
        if timings.by_optimizer != self._last.by_optimizer:  # the collectives before the first real step were no steps
            self._forget()
        self._last = timings
        self._pending.extend(timings.samples)
        for steps in timings.new_steps:
            self._add(steps)
        while (
            len(self._steps) > _KEPT_STEPS and self._steps[-1].steps.ended_at - self._steps[0].steps.ended_at > _KEPT_S
        ):
            self._steps.popleft()

    def pace(self, now: float) -> RankPace:
        last = self._last
        if not self._steps:
            return RankPace(rank=self._rank, steps=last.steps, resumed_from=last.resumed_from)
        parts, ended_at = self._parts(), self._steps[-1].steps.ended_at
        full = [part for part in parts if part.is_full]
        timed = list(itertools.takewhile(lambda part: part.regular[0].gpu_wait is not None, full))
        return RankPace(
            rank=self._rank,
            steps=last.steps,
            resumed_from=last.resumed_from,
            step_s=_weighted_median(self._durations),
            recent_step_s=round(statistics.median(each.step_s for each in self._newest(_RECENT_S, 3)), 6),
            stepping_s=round(ended_at - self._began_at, 3),
            since_last_step_s=round(max(0, now - ended_at), 3),
            role=last.role,
            on_gpu=last.on_gpu,
            overall=self._overall.shares(),
            recent=_shares(each for part in parts for each in (*part.regular, *part.pauses)),
            waits=tuple(_shares(part.regular).waiting for part in full),
            gpu_waits=tuple(round(part.regular[0].gpu_wait or 0, 3) for part in timed),
            inputs=tuple(_shares([*part.regular, *part.pauses]).input for part in full),
        )

    def profile(self) -> RankProfile:
        regular = [each for part in self._parts() for each in part.regular]
        by_site: dict[tuple[object, ...], SiteShare] = {}
        seen = [sample for each in regular for sample in each.samples if sample.site]
        total = sum(sample.seconds for sample in seen)
        for sample in seen:
            assert sample.site
            before = by_site.get((sample.site, sample.state))
            share = sample.seconds / total + (before.share if before else 0)
            by_site[sample.site, sample.state] = SiteShare(sample.site, sample.state, share)
        sites = sorted(by_site.values(), key=lambda each: -each.share)[:_MOST_SITES]
        return RankProfile(rank=self._rank, sites=tuple(sites), working=_working_by_phase(regular))

    def _forget(self) -> None:
        self._steps: collections.deque[_Sampled] = collections.deque()
        self._durations: collections.Counter[float] = collections.Counter()  # rounded, so that a week's still fit
        self._overall = _Tally()
        self._began_at = 0.0

    def _add(self, steps: Steps) -> None:
        began_at, samples, tally = steps.ended_at - steps.seconds, [], _Tally()
        while self._pending and self._pending[0].at <= steps.ended_at:
            if (sample := self._pending.popleft()).at > began_at:
                samples.append(sample)
                tally.add(_tally_of(sample, self._last.starved))
        if not self._steps:
            self._began_at = began_at
        self._steps.append(sampled := _Sampled(steps, samples, tally, self._last.gpu_wait))
        self._durations[float(f"{sampled.step_s:.3g}")] += steps.count
        self._overall.add(tally)

    def _newest(self, seconds: float, least: int) -> Iterator[_Sampled]:
        for number, each in enumerate(reversed(self._steps)):
            if number >= least and seconds <= 0:
                return
            seconds -= each.steps.seconds
            yield each

    def _parts(self) -> list[_Part]:
        """The newest first. The oldest may not be full."""
        if not self._steps:
            return []
        durations = sorted(each.step_s for each in self._newest(PARTS * PART_S, _KEPT_STEPS))
        longest_regular = max(
            1.3 * statistics.median(durations), 1.1 * durations[int((1 - _RARE) * (len(durations) - 1))]
        )
        parts = [_Part()]
        for each in reversed(self._steps):
            if parts[-1].is_full and len(parts) == PARTS:
                break
            if parts[-1].is_full:
                parts.append(_Part())
            if each.step_s <= longest_regular:
                parts[-1].regular.append(each)
                parts[-1].regular_s += each.steps.seconds
            else:
                parts[-1].pauses.append(each)
        return parts


def _tally_of(sample: Sample, starved: float) -> _Tally:
    tally = _Tally(sampled=sample.seconds, starved=starved * sample.seconds)
    if sample.state != "compute":
        setattr(tally, sample.state, sample.seconds)
    return tally


def _shares(steps: Iterable[_Sampled]) -> Shares:
    total = _Tally()
    for each in steps:
        total.add(each.tally)
    return total.shares()


def _weighted_median(counts: collections.Counter[float]) -> float:
    values = sorted(counts)
    up_to = itertools.accumulate(counts[value] for value in values)
    half = counts.total() / 2
    return next(value for value, number in zip(values, up_to, strict=True) if number >= half)


def _working_by_phase(steps: Sequence[_Sampled]) -> tuple[float, ...]:
    slices: list[list[bool]] = [[] for _ in range(PHASES)]
    for each in steps:
        for sample in each.samples:
            to_go = (each.steps.ended_at - sample.at) / each.step_s
            slices[int(to_go * PHASES) % PHASES].append(sample.state != "waiting")
    return tuple(round(statistics.fmean(each), 3) if each else 1.0 for each in reversed(slices))


class Profiler:
    def __init__(self, ask_gpus: Callable[[], Awaitable[Nvml]], flag: str) -> None:
        self._ask_gpus, self.flag = ask_gpus, flag

    async def profiles(self, windows: Sequence[Window], seconds: float) -> tuple[RankProfile, ...]:
        """The workers look at their frames for `seconds`. `windows` are in the order of their ranks."""
        if seconds:
            with sockets.raising(self.flag):
                await asyncio.sleep(seconds)
        on_gpu = any(pace.on_gpu for pace in paces(windows))
        gpus = dict(enumerate((await self._ask_gpus()).gpus)) if on_gpu else {}
        return tuple(
            replace(window.profile(), throttled=gpu.throttled if (gpu := gpus.get(place)) else ())
            for place, window in enumerate(windows)
        )


def paces(windows: Iterable[Window]) -> tuple[RankPace, ...]:
    now = time.monotonic()
    return tuple(pace for window in windows if (pace := window.pace(now)).steps)
