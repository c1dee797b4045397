"""Ranks that wait for their DataLoaders."""

import statistics
from collections.abc import Collection, Mapping

from forgelaunch.diagnosis.culprits import rank_fault
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.pace.evidence import PARTS, RankPace

_SHARE = 0.2
_FIX = (
    "Give the DataLoader more num_workers, and the job the CPUs for them. Otherwise move the data to a faster disk, or "
    "prepare it ahead."
)


def warning(paces: Collection[RankPace], hosts: Mapping[int, str]) -> Fault | None:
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
