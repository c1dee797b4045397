"""Ranks that have not loaded the same checkpoint."""

import collections
from collections.abc import Collection, Mapping

from forgelaunch.diagnosis.fault import Fault, FaultKind, unique
from forgelaunch.pace.evidence import RankPace
from forgelaunch.text import ranks_text

_MOST_SIDES = 4


def warning(paces: Collection[RankPace], hosts: Mapping[int, str]) -> Fault | None:
    """It names the minority, or all ranks on a tie. Only optimizers that count their steps can tell."""
    by_step = collections.defaultdict(list)
    for pace in paces:
        if pace.resumed_from is not None:
            by_step[pace.resumed_from].append(pace.rank)
    if len(by_step) < 2 or len(paces) < len(hosts) or not all(pace.steps for pace in paces):
        return None
    sides = sorted(by_step.items(), key=lambda side: len(side[1]))
    odd = sides if len(sides[-1][1]) == len(sides[-2][1]) else sides[:-1]
    ranks = tuple(sorted(rank for _, side in odd for rank in side))
    told = "; ".join(f"{ranks_text(side)} at step {step}" for step, side in sides[-_MOST_SIDES:])
    fix = "Have every rank load the same checkpoint, from a disk that all hosts share."
    summary = f"The ranks have resumed at different steps: {told}."
    return Fault(FaultKind.NOT_RESUMED, summary, fix, hosts=unique(hosts[rank] for rank in ranks), ranks=ranks)
