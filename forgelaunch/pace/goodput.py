"""Where a run's time went, over all its attempts."""

import itertools
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from forgelaunch.pace.evidence import RankPace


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
