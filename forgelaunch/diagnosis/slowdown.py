"""A job that is slow as a whole: against its own earlier pace, or because it waits for its DataLoaders."""

import collections
import itertools
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from forgelaunch.diagnosis.straggler import Suspicion
from forgelaunch.protocol.fault import Fault, FaultKind, rank_fault, unique, who
from forgelaunch.protocol.pace import PART_S, PARTS, RankPace, RankProfile, Shares
from forgelaunch.text import listed

_SLOW_RATIO = 1.2
_FEWEST_STEPS = 10
_MOST_EARLIER = 300
_MOST_RANKS_IN_STEP = 64  # among more, a few stray samples make it seem that some rank is always at work

_SHARE = 0.2
_FIX = (
    "Give the DataLoader more num_workers, and the job the CPUs for them. Otherwise move the data to a faster disk, or "
    "prepare it ahead."
)


@dataclass(frozen=True)
class Reading:
    """The typical rank at one moment."""

    at: float
    """By the coordinator's calendar clock, only so that it can be told."""
    steps: int
    step_s: float
    shares: Shares


@dataclass(frozen=True)
class Slowdown:
    before: Reading
    now: Reading
    since: Reading

    def growth_s(self, share: Callable[[Shares], float]) -> float:
        """By how much one use of a step's time has grown."""
        return share(self.now.shares) * self.now.step_s - share(self.before.shares) * self.before.step_s


def reading(paces: Collection[RankPace], at: float) -> Reading | None:
    if not (stepping := [pace for pace in paces if pace.recent_step_s]):
        return None
    steps = statistics.median_high(pace.steps for pace in stepping)
    step_s = statistics.median(pace.recent_step_s for pace in stepping)
    return Reading(at, steps, step_s, _mean([pace.recent for pace in stepping]))


class PaceHistory:
    """The earlier pace is that of the first ten minutes or so, which a slow creep cannot carry along."""

    def __init__(self) -> None:
        self._earlier: list[Reading] = []
        self._recent: collections.deque[Reading] = collections.deque()

    def take(self, new: Reading) -> Slowdown | None:
        """Once it has told of a slowdown, it takes the new pace for the usual one."""
        recent = self._recent
        if recent and new.steps <= recent[-1].steps:
            return None
        recent.append(new)
        while _is_long_enough(list(recent)[1:], PARTS * PART_S):
            self._earlier = [*self._earlier, recent.popleft()][:_MOST_EARLIER]
        if not _is_long_enough(self._earlier, PART_S):
            return None
        usual_s = statistics.median(each.step_s for each in self._earlier)
        slow = [each for each in recent if each.step_s >= _SLOW_RATIO * usual_s]
        if len(slow) < 0.9 * len(recent) or new not in slow:
            return None
        before = Reading(
            0, 0, usual_s, _mean([each.shares for each in self._earlier if each.step_s < _SLOW_RATIO * usual_s])
        )
        now = Reading(new.at, new.steps, statistics.median(each.step_s for each in slow), new.shares)
        self._earlier = []
        return Slowdown(before, now, slow[0])


def slowdown_warning(
    found: Slowdown,
    paces: Collection[RankPace],
    profiles: Collection[RankProfile],
    straggler: Suspicion | None,
    hosts: Mapping[int, str],
) -> Fault:
    since = time.strftime("%H:%M:%S", time.localtime(found.since.at))
    headline = (
        f"The job has been {found.now.step_s / found.before.step_s - 1:.0%} slower since {since}, about step "
        f"{found.since.steps}: a step takes {found.now.step_s:.3g} s, and took {found.before.step_s:.3g} s."
    )
    throttled = [each for each in profiles if each.throttled]
    ranks = [each.rank for each in (straggler.suspects if straggler else throttled)]
    if straggler:
        cause, fix = (
            f"{who(ranks, hosts)} waits least, so the others wait for it.",
            "`forgelaunch status` shows how long.",
        )
    elif throttled:
        reasons = listed(unique(reason for each in throttled for reason in each.throttled))
        cause, fix = f"{who(ranks, hosts)} has a GPU that is throttled ({reasons}).", "Check its cooling and power."
    else:
        cause, fix = _shared_cause(found, profiles, on_gpu=any(pace.on_gpu for pace in paces))
    guilty = unique(hosts[rank] for rank in sorted(ranks))
    return Fault(FaultKind.SLOWDOWN, f"{headline}\n{cause}", fix, hosts=guilty, ranks=tuple(sorted(ranks)))


def _shared_cause(found: Slowdown, profiles: Collection[RankProfile], *, on_gpu: bool) -> tuple[str, str]:
    extra_s, waiting_s = found.now.step_s - found.before.step_s, found.growth_s(lambda shares: shares.waiting)
    # Each rank's collections can hold all the others up.
    if found.growth_s(lambda shares: shares.collecting) * min(len(profiles), _MOST_RANKS_IN_STEP) >= extra_s / 2:
        fix = "Call gc.freeze() after the set-up, or gc.disable() and then gc.collect() at the same step on all ranks."
        return "The time goes to the garbage collector, on a different rank from step to step.", fix
    if found.growth_s(lambda shares: shares.input) >= extra_s / 2:
        return "The time goes to waiting for the DataLoader.", "Look at the disk that holds the data."
    if found.growth_s(lambda shares: shares.starved) >= extra_s / 2:
        return "The ranks wait longer for a free CPU.", "See what else runs on the hosts."
    if waiting_s < extra_s / 4:
        return "All ranks compute for longer.", "Look for batches that have grown, or for a list or a cache that grows."
    if on_gpu:
        fix = "With TORCH_NCCL_ENABLE_TIMING=1 a slow GPU is named. `forgelaunch probe` measures the links."
        return "The ranks wait longer for their GPUs or for the network, and no rank stands out.", fix
    if _all_wait(profiles) * found.now.step_s >= extra_s / 2:
        cause = "All ranks wait in the collectives at the same time, so the network has become slower, and not a rank."
        return cause, "`forgelaunch probe` measures each host's bandwidth, and names a slow link."
    if len(profiles) > _MOST_RANKS_IN_STEP:
        return "The ranks wait longer in the collectives, and no rank stands out.", "Look at the network and the data."
    return (
        "The ranks wait for a different rank in each step.",
        "Look for uneven data, and batch samples by their length.",
    )


def _all_wait(profiles: Collection[RankProfile]) -> float:
    """The least share of a step for which no rank at all is at work."""
    slices = list(zip(*(each.working for each in profiles if each.working), strict=True))
    return statistics.fmean(max(0, 1 - sum(working)) for working in slices) if slices else 0


def _is_long_enough(readings: Sequence[Reading], seconds: float) -> bool:
    """In time spent stepping, so that a long evaluation between two readings does not count."""
    spent = sum((b.steps - a.steps) * b.step_s for a, b in itertools.pairwise(readings))
    return spent >= seconds and readings[-1].steps - readings[0].steps >= _FEWEST_STEPS


def _mean(shares: Sequence[Shares]) -> Shares:
    return Shares(*(statistics.fmean(column) for column in zip(*(vars(each).values() for each in shares), strict=True)))


def data_wait_warning(paces: Collection[RankPace], hosts: Mapping[int, str]) -> Fault | None:
    """It names ranks only if they are the lesser part of the job."""
    waiting = [pace for pace in paces if _waits_throughout(pace)]
    if not waiting:
        return None
    share = statistics.median(statistics.median(pace.inputs) for pace in waiting)
    step_s = statistics.median(pace.recent_step_s for pace in waiting)
    evidence = f"That has been so for about a minute. A step takes {step_s:.3g} s."
    others = [pace.recent.input for pace in paces if pace.recent.input < share / 2]
    if 2 * len(others) < len(paces):
        summary = f"The job spends {share:.0%} of each step waiting for its DataLoader.\n{evidence}"
        return Fault(FaultKind.DATA_WAIT, summary, _FIX)
    spends = "spends" if len(waiting) == 1 else "spend"
    said = (
        f"{spends} {share:.0%} of each step waiting for a DataLoader, and the others {statistics.median(others):.0%}."
    )
    return rank_fault(FaultKind.DATA_WAIT, [pace.rank for pace in waiting], hosts, f"{said}\n{evidence}", _FIX)


def _waits_throughout(pace: RankPace) -> bool:
    return len(pace.inputs) == PARTS and statistics.median(pace.inputs) >= _SHARE and min(pace.inputs) >= _SHARE / 2
