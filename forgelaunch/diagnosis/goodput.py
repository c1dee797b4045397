"""Where a run's time went: its start, and its steps over all attempts."""

import itertools
import statistics
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from forgelaunch.protocol.evidence import Progress
from forgelaunch.protocol.pace import RankPace
from forgelaunch.protocol.report import Performance

SLOW_START_S = 15.0
_START_WORDS = {
    "join": "for the nodes to join",
    "imports": "for the imports",
    "gate": "for the health check",
    "script": "for the script to make its process group",
    "first_step": "for the first step",
}


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """The steps of one attempt. Its times are seconds since the launch."""

    steps: int
    step_s: float
    began: float
    ended: float
    resumed_from: int | None = None
    input_s: float = 0.0
    waiting_s: float = 0.0

    @property
    def productive_s(self) -> float:
        return min(self.steps * self.step_s, self.ended - self.began)


def stretch(paces: Collection[RankPace], now: float) -> Stretch | None:
    """As the typical rank has it. None before the first step."""
    if not (stepping := [pace for pace in paces if pace.steps]):
        return None
    typical = sorted(stepping, key=lambda pace: pace.steps)[len(stepping) // 2]
    ended, seconds = now - typical.since_last_step_s, typical.stepping_s
    # On GPUs a collective is unfinished for as long as the work before it is, so that is no loss.
    waiting = 0 if typical.on_gpu else statistics.median(pace.overall.waiting for pace in stepping)
    return Stretch(
        steps=typical.steps,
        step_s=typical.step_s,
        began=max(0, ended - seconds - typical.step_s),
        ended=ended,
        resumed_from=typical.resumed_from,
        input_s=seconds * statistics.median(pace.overall.input for pace in stepping),
        waiting_s=seconds * waiting,
    )


def goodput(stretches: Sequence[Stretch], now: float) -> float:
    """The share of the run that its steps would have taken at their usual pace."""
    return min(1.0, sum(each.productive_s for each in stretches) / now)


def losses(stretches: Sequence[Stretch], now: float, debugging_s: float = 0) -> dict[str, float]:
    """Seconds, by cause. The two waits lie within the steps, and may overlap the pauses."""
    pauses = sum(each.ended - each.began - each.productive_s for each in stretches)
    at_breakpoints = {"debugger": min(debugging_s, pauses)} if debugging_s else {}
    return at_breakpoints | {
        "start": stretches[0].began,
        "restarts": sum(later.began - earlier.ended for earlier, later in itertools.pairwise(stretches)),
        "input": sum(each.input_s for each in stretches),
        "waiting": sum(each.waiting_s for each in stretches),
        "pauses": max(0, pauses - debugging_s),
        "end": now - stretches[-1].ended,
    }


@dataclass
class StartTimes:
    began: float = field(default_factory=time.monotonic)
    check_s: float = 0.0
    last_in_check: str = ""
    imports: dict[str, float] = field(default_factory=dict)
    """By host."""

    def check_has_ended(self) -> None:
        self.check_s = time.monotonic() - self.began

    def performance(
        self, joins: Mapping[str, float], progress: Mapping[int, Progress], hosts: Mapping[int, str]
    ) -> Performance:
        """`joins` is by host. A phase that no rank has finished is left out."""
        grouped = {rank: each.group_s for rank, each in progress.items() if each.group_s is not None}
        stepped = {rank: each.first_step_s for rank, each in progress.items() if each.first_step_s is not None}
        # Ranks wait for each other in both, so the slow one is the last to set out, or to get there at all.
        set_out = {rank: progress[rank].joining_s or seconds for rank, seconds in grouped.items()}
        spans = {
            "join": _longest(joins),
            "imports": _longest(self.imports),
            "gate": (self.check_s, self.last_in_check) if self.last_in_check else None,
            "script": (max(grouped.values()), hosts[max(set_out, key=set_out.__getitem__)]) if grouped else None,
            "first_step": _longest(
                {hosts[rank]: stepped[rank] - grouped.get(rank, 0) for rank in sorted(stepped, key=stepped.__getitem__)}
            ),
        }
        known = {phase: span for phase, span in spans.items() if span}
        return Performance(
            phases={phase: round(max(0, seconds), 3) for phase, (seconds, _) in known.items()},
            slowest_hosts={phase: host for phase, (_, host) in known.items()},
        )


def slow_start_text(performance: Performance, hosts: int) -> str:
    """Empty unless the start was slow."""
    if sum(performance.phases.values()) < SLOW_START_S:
        return ""
    phase = max(performance.phases, key=performance.phases.__getitem__)
    seconds, host = performance.phases[phase], performance.slowest_hosts[phase]
    slowest = f", with {host} the slowest" if hosts > 1 else ""
    advice = "; --keep-warm saves the next launch that" if phase == "imports" else ""
    return f"a slow start: the longest wait was {seconds:.0f} s {_START_WORDS[phase]}{slowest}{advice}"


def _longest(seconds_by_host: Mapping[str, float]) -> tuple[float, str] | None:
    return max(((seconds, host) for host, seconds in seconds_by_host.items()), default=None)
