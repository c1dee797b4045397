"""Warnings for an attempt that does not go on where the one before left off, and for ranks that save to one file."""

import collections
from collections.abc import Mapping

from forgelaunch.diagnosis.replicas import minority
from forgelaunch.protocol.fault import Fault, FaultKind, about_ranks
from forgelaunch.protocol.training import Epoch, Outset, Save, Trained
from forgelaunch.text import ranks_text

_MOST_SIDES, _TELLING_STEPS = 4, 4


def different_steps(outsets: Mapping[int, Outset], hosts: Mapping[int, str]) -> Fault | None:
    """Only optimizers that count their steps can tell."""
    by_step = collections.defaultdict(list)
    for rank, outset in outsets.items():
        if outset.resumed_from is not None:
            by_step[outset.resumed_from].append(rank)
    if len(by_step) < 2:
        return None
    sides = sorted(by_step.items(), key=lambda side: len(side[1]))[-_MOST_SIDES:]
    told = "; ".join(f"{ranks_text(side)} at step {step}" for step, side in sides)
    fix = "Have every rank load the same checkpoint, from a disk that all hosts share."
    summary = f"The ranks have resumed at different steps: {told}."
    return about_ranks(FaultKind.NOT_RESUMED, summary, fix, minority(by_step.values()), hosts)


def began_again(earlier: Trained, outsets: Mapping[int, Outset], hosts: Mapping[int, str]) -> Fault | None:
    """A job that had itself resumed, and failed before its next checkpoint, rightly begins at the same place."""
    pairs = {rank: (first, outsets[rank]) for rank, first in enumerate(earlier.outsets) if rank in outsets}
    began_afresh = not any(first.has_loaded or first.resumed_from for first in earlier.outsets)
    again = [rank for rank, pair in pairs.items() if _is_same_beginning(*pair) or _has_resumed_without_weights(*pair)]
    if not again or not earlier.has_trained or not (earlier.has_saved or began_afresh):
        return None
    ranks = list(hosts) if len(again) == len(pairs) else again
    whose = "This attempt has" if len(ranks) == len(hosts) else f"On {ranks_text(ranks)} this attempt has"
    first, now = pairs[again[0]]
    if _has_resumed_without_weights(first, now):
        summary = f"{whose} resumed its optimizer at step {now.resumed_from}, but not its weights."
        evidence = "They are those with which the first attempt began."
        fix = "Load the weights too. strict=False ignores keys that do not fit, as with `module.` before them."
        return about_ranks(FaultKind.NOT_RESUMED, f"{summary}\n{evidence}", fix, ranks, hosts)
    if first.weights == now.weights:
        evidence = "Its weights are those with which the first attempt began"
    else:
        evidence = "Its weights are fresh, and it has loaded nothing"
    if earlier.has_saved:
        evidence += ", though a checkpoint has been saved since."
        fix = "Load the last checkpoint at the start, from a disk that all hosts share."
    else:
        evidence += ". No torch.save was seen before the restart."
        fix = "Save checkpoints, or more often, and load the last one at the start."
    summary = f"{whose} not resumed, but begun again from the beginning.\n{evidence}"
    return about_ranks(FaultKind.NOT_RESUMED, summary, fix, ranks, hosts)


def _is_same_beginning(first: Outset, now: Outset) -> bool:
    """A script with no seed has other weights each time."""
    is_fresh = now.writes == first.writes and not now.has_loaded
    return (now.resumed_from or 0) <= (first.resumed_from or 0) and (now.weights == first.weights or is_fresh)


def _has_resumed_without_weights(first: Outset, now: Outset) -> bool:
    """A warm-up's first steps may move nothing."""
    return now.weights == first.weights and (now.resumed_from or 0) >= (first.resumed_from or 0) + _TELLING_STEPS


def replayed_epoch(earlier: Trained, outset: Outset, epoch: Epoch, hosts: Mapping[int, str]) -> Fault | None:
    """`outset` and `epoch` are rank 0's first."""
    has_resumed = bool(earlier.outsets) and not _is_same_beginning(earlier.outsets[0], outset)
    if not (has_resumed and len(earlier.orders) > 1 and epoch.order == earlier.orders[0] and epoch.is_from_its_start):
        return None
    summary = "This attempt has resumed its weights, but its data has begun again with the first epoch."
    evidence = "The sampler gives that epoch's order, though the job had got to a later one."
    fix = "Keep the epoch in the checkpoint, and give it to `sampler.set_epoch`."
    return about_ranks(FaultKind.NOT_RESUMED, f"{summary}\n{evidence}", fix, hosts, hosts)


def same_file(saves: Mapping[int, Save], hosts: Mapping[int, str]) -> Fault | None:
    """`saves` have the same place."""
    if len(saves) < 2:
        return None
    save = saves[min(saves)]
    summary = (
        f"{ranks_text(saves).capitalize()} write to {save.path} with no barrier between them, which can corrupt it."
    )
    evidence = f"\nEach calls torch.save for it at {save.site}." if save.site else ""
    fix = "Save on one rank only, or put the rank in the file's name."
    return about_ranks(FaultKind.SAME_FILE, summary + evidence, fix, saves, hosts)
