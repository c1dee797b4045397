"""Warnings for ranks that train on the same samples, and for epochs that come in the same order."""

import collections
import itertools
from collections.abc import Mapping, Sequence

from forgelaunch.protocol.fault import Fault, FaultKind, about_ranks
from forgelaunch.protocol.training import Batches, Epoch
from forgelaunch.text import listed, ranks_text


def same_batches(batches: Mapping[int, Batches], hosts: Mapping[int, str]) -> Fault | None:
    """Equal inputs may yet be sliced inside the model, so the losses must be equal too, unless dropout parts them."""
    seeds = {each.dropout_seed for each in batches.values()}
    alike = collections.defaultdict(list)
    for rank, each in batches.items():
        if len(set(each.inputs or each.outcomes)) > 1:  # one batch again and again is a test of speed
            outcomes = () if each.dropout_seed and len(seeds) == len(batches) else each.outcomes
            alike[each.team, each.steps, each.inputs, outcomes].append(rank)
    if not (groups := [ranks for ranks in alike.values() if len(ranks) > 1]):
        return None
    first = batches[groups[0][0]]
    who = "; so do ".join(ranks_text(ranks) for ranks in groups[1:3])
    summary = f"{ranks_text(groups[0]).capitalize()} train on the same batches{f'; so do {who}' if who else ''}."
    seen = "the model's inputs" if first.inputs else "their losses"
    evidence = f"They average their gradients, and {seen} were equal in steps {listed(map(str, first.steps))}."
    fix = "Give each rank its own share, with a DistributedSampler, a split by rank, or a seed of its own for the data."
    return about_ranks(FaultKind.SAME_DATA, f"{summary}\n{evidence}", fix, itertools.chain(*groups), hosts)


def overlapping_shards(epochs: Mapping[int, Epoch], hosts: Mapping[int, str]) -> Fault | None:
    """A DistributedSampler's shards are disjoint only if all shuffle alike. Groups of ranks may each have their own."""
    sharded = {rank: each for rank, each in sorted(epochs.items()) if each.shards > 1}
    seeds, pairs = {each.seed for each in sharded.values()}, {(each.seed, each.shard) for each in sharded.values()}
    is_one_group = all(each.shards == len(hosts) for each in sharded.values())
    if len(seeds) < 2 or len(sharded) < len(hosts) or not (is_one_group or len(pairs) == len(seeds)):
        return None
    examples = {each.seed: rank for rank, each in reversed(sharded.items())}
    told = listed((f"{seed} on rank {rank}" for seed, rank in sorted(examples.items(), key=lambda pair: pair[1])), 4)
    summary = "The ranks' shards overlap, so each epoch repeats some samples and leaves others out."
    evidence = f"Their DistributedSamplers shuffle differently: the seed plus the epoch is {told}."
    fix = "Give the sampler the same seed on every rank, and call set_epoch on all of them."
    return about_ranks(FaultKind.SAME_DATA, f"{summary}\n{evidence}", fix, sharded, hosts)


def same_order(epochs: Mapping[int, Sequence[Epoch]], hosts: Mapping[int, str], *, is_last: bool) -> Fault | None:
    """`epochs` are one loader's, by rank. A trial pass, such as a search for the rate, may come before the first."""
    for own in epochs.values():
        two_will_do = own[-1].follows_whole_epoch and (is_last or not own[-1].may_set_epoch)
        if len(own) < (2 if two_will_do else 3) or len({each.order for each in own}) > 1:
            return None
    own = next(iter(epochs.values()))
    summary = (
        f"Each epoch has the same order, though the sampler is meant to shuffle.\nThe first {len(own)} began alike."
    )
    fix = "Call `sampler.set_epoch(epoch)` before each epoch."
    if not own[0].shards:
        fix += " If it has no such method, seed its generator only once."
    return about_ranks(FaultKind.SAME_ORDER, summary, fix, hosts, hosts)
