"""Which ranks should hold the same weights and do not, and why. docs/reference/training.md gives the reasoning."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from forgelaunch.protocol.fault import Fault, FaultKind, about_ranks
from forgelaunch.protocol.training import Part, WeightCheck
from forgelaunch.text import ranks_text

PATIENT_STEPS, VERY_PATIENT_STEPS = 10, 1024
_MORE_THAN_ROUNDING = 0.01


@dataclass(frozen=True)
class Copy:
    """One rank's copy of a part."""

    rank: int
    check: WeightCheck
    part: Part


@dataclass(frozen=True)
class Split:
    """Copies that should be equal, and are not."""

    copies: Sequence[Copy]
    is_certain: bool
    """Otherwise the ranks may be taking steps of their own between two averagings, as in local SGD."""

    @property
    def first(self) -> Copy:
        return self.copies[0]

    @property
    def key(self) -> tuple[str, str]:
        return self.first.check.optimizer, self.first.part.key

    @property
    def patience(self) -> int:
        """For how many steps it must last."""
        if self.is_certain:
            return 0
        return VERY_PATIENT_STEPS if self.first.check.habits.may_average_weights else PATIENT_STEPS

    def sides(self) -> list[list[Copy]]:
        """The largest first."""
        return sorted(_grouped(self.copies, lambda each: each.part.weights), key=len, reverse=True)

    def odd_ranks(self) -> list[int]:
        return minority([[each.rank for each in side] for side in self.sides()])


def minority(sides: Iterable[Sequence[int]]) -> list[int]:
    """The ranks outside the largest side; all of them if none is the largest."""
    ordered = sorted(sides, key=len, reverse=True)
    odd = ordered[1:] if len(ordered) < 2 or len(ordered[0]) > len(ordered[1]) else ordered
    return sorted(rank for side in odd for rank in side)


def splits(checks: Mapping[int, WeightCheck]) -> list[Split]:
    """`checks` are those of one optimizer at one step, by rank."""
    by_key: dict[str, list[Copy]] = collections.defaultdict(list)
    for rank, check in sorted(checks.items()):
        for part in check.parts if check.in_world else ():
            by_key[part.key].append(Copy(rank, check, part))
    finders = {"ddp": _declared, "added": _declared, "mesh": _declared, "rest": _of_the_rest, "single": _of_one}
    found = (
        split
        for copies in by_key.values()
        if copies[0].part.basis in finders and _differ(copies)
        for split in finders[copies[0].part.basis](copies)
    )
    return [split for split in found if _is_unexplained(split)]


def has_been_averaged(split: Split, checks: Mapping[int, WeightCheck]) -> bool:
    """Whether a later optimizer, as of FedAvg's next round, begins with those weights equal again, and trained."""
    first = split.first
    later = (each for each in checks.values() if not each.steps and each.shapes == first.check.shapes)
    weights = {part.weights for each in later for part in each.parts if part.key == first.part.key}
    return not split.is_certain and len(weights) == 1 and weights != {first.part.start}


def _declared(copies: list[Copy]) -> Iterator[Split]:
    """By DDP or by a DTensor."""
    first = copies[0]
    if len(copies) == first.part.copies:
        yield Split(copies, is_certain=_share_gradients(copies) or not first.check.steps)


def _of_the_rest(copies: list[Copy]) -> Iterator[Split]:
    """Ranks with the very same gradients average them. Where nothing else says so, their data is shared out."""
    for alike in _grouped(copies, lambda each: each.part.gradients):
        if _share_gradients(alike) and _differ(alike) and (_have_just_parted(alike) or _differ_where_trained(alike)):
            yield Split(alike, is_certain=True)
    if all(each.check.habits.shards_data_only and not each.part.may_be_own for each in copies) and _train_apart(copies):
        yield Split(copies, is_certain=False)


def _of_one(copies: list[Copy]) -> Iterator[Split]:
    """Shards, stages and experts may be equal at the start too, so that alone is not enough."""
    for began_equal in _grouped(copies, lambda each: each.part.start):
        for alike in _grouped(began_equal, lambda each: each.part.signs):
            if alike[0].part.signs and _differ(alike):
                yield Split(alike, is_certain=True)
        if not began_equal[0].part.may_be_own and _train_apart(began_equal):
            yield Split(began_equal, is_certain=False)


def _have_just_parted(copies: list[Copy]) -> bool:
    """After they had moved together."""
    first = copies[0].part
    return first.previous not in (0, first.start) and _all_equal(each.part.previous for each in copies)


def _differ_where_trained(copies: list[Copy]) -> bool:
    """An expert that has had no token has no gradient to differ in."""
    singles = (part for each in copies for part in each.check.parts if part.basis == "single" and part.gradients)
    distinct = {(part.key, part.weights) for part in singles}
    return len(distinct) > len({key for key, _ in distinct})


def _train_apart(copies: list[Copy]) -> bool:
    """Each on data of its own. Ranks with one loss share a batch, and different rates make a sweep."""
    habits = [each.check.habits for each in copies]
    losses = {each.first_loss for each in habits} - {0}
    is_apart = len(losses) == len({each.part.weights for each in copies}) == len(copies) > 1
    is_one_model = _all_equal(each.check.all_rates for each in copies) and not any(each.splits_model for each in habits)
    return is_apart and is_one_model and not _share_gradients(copies) and copies[0].check.optimizer.endswith(":1")


def _is_unexplained(split: Split) -> bool:
    copies, first = split.copies, split.first
    rewriting = [each.check.habits.rewrites_weights for each in copies]
    if not split.is_certain:
        # Clipping the weights rewrites them too, and nobody bypasses DDP in order to average by a hidden means.
        is_bypassed = first.part.forward == "bypassed" and not first.check.habits.may_average_weights
        return is_bypassed or not any(rewriting)
    # GPUs that each work out the same gradient round it differently. So does a script that nudges its weights back.
    is_redundant = len({each.check.habits.first_loss for each in copies}) < len(copies)
    may_be_rounding = all(rewriting) or (first.check.on_gpu and first.part.basis != "ddp" and is_redundant)
    moved = [each.part.moved for each in copies]
    return not may_be_rounding or not first.check.steps or max(moved) - min(moved) > _MORE_THAN_ROUNDING * max(moved)


def warning(began: Split, now: Sequence[Split], parameter: str, hosts: Mapping[int, str]) -> Fault:
    """`began` is the first sight of `now[0]`. `parameter` is the first that differs, if that is known."""
    ranks = sorted({rank for split in now for rank in split.odd_ranks()})
    since = _since(began)
    if set(ranks) >= {each.rank for split in now for each in split.copies}:
        whose = "The ranks' weights" if len(ranks) == len(hosts) else f"The weights of {ranks_text(ranks)}"
        headline = f"{whose} have differed {since}, so each trains a model of its own."
    else:
        headline = f"The weights of {ranks_text(ranks)} have differed from the other ranks' {since}."
    cause, fix = _cause(began, now[0])
    evidence = f"`{parameter}` is the first that differs. {cause}" if parameter else cause
    return about_ranks(FaultKind.REPLICAS_DIFFER, f"{headline}\n{evidence}", fix, ranks, hosts)


def _since(split: Split) -> str:
    check = split.first.check
    if not check.steps or not _all_equal(each.part.start for each in split.copies):
        return "from the start, before step 1" if check.steps == check.step else "from the start"
    if not _all_equal(each.part.previous for each in split.copies):
        return f"since step {check.previous_step} or earlier"
    if check.previous_step + 1 == check.step:
        return f"since step {check.step}"
    return f"since a step between {check.previous_step + 1} and {check.step}"


def _cause(began: Split, now: Split) -> tuple[str, str]:
    """With its fix."""
    part, copies = now.first.part, now.copies
    began_apart = not _all_equal(each.part.start for each in copies)
    if part.basis == "added":
        cause = "It was added to the model, or replaced, after DDP had wrapped that, so DDP does not know of it."
        return cause, "Wrap the model once it is complete."
    if began_apart and part.basis == "ddp":
        cause = "DDP had made them equal, so they were changed afterwards, as by a checkpoint that one rank has loaded."
        return cause, "Load the checkpoint on every rank, or before wrapping the model."
    if began_apart and now.is_certain:
        cause = "The ranks share their gradients, but began with other seeds, or not all have loaded the checkpoint."
        return cause, "Build the model with one seed on all ranks, or broadcast its weights."
    if not _all_equal(each.check.all_rates for each in copies):
        sides = max((_grouped(split.copies, lambda each: each.check.rates) for split in (now, began)), key=len)
        rates = "; ".join(map(_rates_text, sorted(sides, key=len)[:3])) if len(sides) > 1 else "they did in some steps"
        fix = "Give every rank's scheduler the same input, such as the loss after an all-reduce."
        return f"The learning rates differ: {rates}.", fix
    if part.forward == "no-sync":
        cause = "The last forward pass before a step has run under `no_sync`, so DDP has not averaged its gradients."
        return cause, "Turn the sync on for each step's last micro-batch, also where an epoch ends with fewer."
    if _share_gradients(copies) and not _all_equal(each.part.previous_gradients for each in began.copies):
        cause = f"The gradients are equal in some steps, but were not in step {began.first.check.previous_step + 1}."
        return cause, "Average them in every step, and scale or clip them alike on all ranks."
    if _share_gradients(copies):
        cause = "The gradients are equal, so something else has changed the weights or the optimizer's state there."
        return cause, "Look for code that only some ranks run. If there is none, have that host's memory tested."
    if part.signs and now.is_certain:
        cause = "Its gradients have the same signs and other sizes, as when each rank clips by a norm of its own."
        return cause, "Clip and scale the gradients by the same factor on all ranks."
    return _why_not_averaged(next((each.part for each in copies if each.part.forward == "bypassed"), part))


def _why_not_averaged(part: Part) -> tuple[str, str]:
    where = f"The forward pass at {part.site}" if part.site else "The forward pass"
    if part.forward == "bypassed" and part.wrapper:
        cause = f"{where} goes through `{part.wrapper}.module`, so DDP averages no gradients."
        return cause, f"Call `{part.wrapper}(...)` instead."
    if part.forward == "bypassed":
        cause = f"{where} bypasses the DDP wrapper and calls the module inside, so DDP averages no gradients."
        return cause, "Call the wrapper instead."
    if part.basis == "ddp":
        bypass = "" if part.forward == "wrapped" else "the wrapper is bypassed, or "
        cause = f"The gradients differ: {bypass}each rank scales or clips them in its own way, or the model was moved, "
        cause += "cast or unfrozen after DDP had wrapped it."
        return cause, "Wrap the model last, and change its gradients alike on all ranks."
    if part.basis == "mesh":
        return "Its DTensor is replicated, but its gradients differ.", "Reduce them over the replicated dimension."
    cause = "No DDP wrapper holds it, and nothing else averages its gradients."
    return cause, "Wrap the model in DistributedDataParallel, and call the wrapper."


def _rates_text(side: Sequence[Copy]) -> str:
    rates = ", ".join(f"{rate:g}" for rate in dict.fromkeys(side[0].check.rates))
    return f"{rates} on {ranks_text(each.rank for each in side)}"


def _share_gradients(copies: Sequence[Copy]) -> bool:
    return bool(copies[0].part.gradients) and _all_equal(each.part.gradients for each in copies)


def _differ(copies: Iterable[Copy]) -> bool:
    return not _all_equal(each.part.weights for each in copies)


def _all_equal(values: Iterable[Hashable]) -> bool:
    return len(set(values)) < 2


def _grouped(copies: Iterable[Copy], key: Callable[[Copy], Hashable]) -> list[list[Copy]]:
    groups = collections.defaultdict(list)
    for each in copies:
        groups[key(each)].append(each)
    return list(groups.values())
