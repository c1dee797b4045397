"""Ranks whose models differ. DDP compares each with rank 0's, so its error is raised by all but rank 0."""

import collections
import re
from collections.abc import Sequence

from forgelaunch.diagnosis.culprits import rank_fault
from forgelaunch.diagnosis.evidence import RankResult
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.text import listed, ranks_text

_SHAPE = re.compile(r"(params\[\d+\]) in this process with (.*?) appears not to match")
_COUNT = re.compile(r"Rank (\d+) has (\d+) params, while rank (\d+) has inconsistent (\d+) params")
_FIX = "Every rank must build the same model. Look for a size or a layer that depends on the rank, or on its data."


def blame(results: Sequence[RankResult]) -> Fault | None:
    """None unless DDP has refused the models of a job in which it spans all ranks."""
    errors = {result.rank: "".join(result.script_ended.errors) for result in results if result.script_ended}
    models: dict[int, str] = {}
    for rank, error in errors.items():
        if shape := _SHAPE.search(error):
            models[rank] = f"{shape[1]} with {shape[2]}"
        elif (counts := _COUNT.search(error)) and int(counts[1]) == rank:  # else they are those of a smaller group
            models |= {rank: f"{counts[2]} parameters", int(counts[3]): f"{counts[4]} parameters"}
    if len(results) == len(models) + 1 and models and 0 not in models:
        models[0] = "another"
    sides = collections.defaultdict(list)
    for rank, model in sorted(models.items()):
        sides[model].append(rank)
    if len(models) < len(results) or len(sides) < 2:
        return None
    largest, runner_up, *_ = sorted(sides.values(), key=len, reverse=True)
    is_tie = len(largest) == len(runner_up)
    odd = models.keys() - (() if is_tie else largest)
    which = listed(f"{ranks_text(ranks)}: {model}" for model, ranks in sides.items())
    said = "gave DDP different models" if is_tie else "gave DDP another model than the rest"
    return rank_fault(FaultKind.ERROR, odd, {each.rank: each.host for each in results}, f"{said} ({which}).", _FIX)
