"""Putting the ranks' observations of one attempt side by side, so that each mistake brings one warning. Pure."""

import collections
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from forgelaunch.diagnosis import checkpoints, data, learning, replicas
from forgelaunch.diagnosis.replicas import Split
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.protocol.training import Batches, Epoch, NotFinite, Observation, Outset, Save, Trained, WeightCheck

T = TypeVar("T")
QUIET_S = 5.0
_MOST_OUTSETS, _TRAINED_STEPS = 16, 4
_EXPLAINS = {
    FaultKind.NOT_FINITE: (FaultKind.REPLICAS_DIFFER, FaultKind.NOT_TRAINED, FaultKind.SAME_DATA),
    FaultKind.NOT_TRAINED: (FaultKind.REPLICAS_DIFFER,),
}


@dataclass(frozen=True)
class Divergence:
    """It becomes a warning once the nodes have said which parameter differs."""

    began: Split
    now: list[Split]


@dataclass
class _Round(Generic[T]):
    expected: int
    by_rank: dict[int, T] = field(default_factory=dict)
    heard_at: float = 0.0


class _Rounds(Generic[T]):
    """What the ranks say of one moment is judged once all have said it, or no more have for a while."""

    def __init__(self) -> None:
        self.open: dict[Hashable, _Round[T]] = {}

    def add(self, key: Hashable, rank: int, item: T, expected: int, now: float) -> None:
        found = self.open.get(key) or self.open.setdefault(key, _Round(expected))
        found.by_rank[rank], found.heard_at = item, now

    def take_ripe(self, now: float) -> Iterator[dict[int, T]]:
        for key, each in list(self.open.items()):
            if len(each.by_rank) >= each.expected or now - each.heard_at >= QUIET_S:
                yield self.open.pop(key).by_rank


class Judge:
    def __init__(self, hosts: Mapping[int, str], earlier: Trained | None) -> None:
        """`earlier` is of the attempts before this one."""
        self._hosts, self._earlier = hosts, earlier
        self.trained = earlier or Trained()
        self._checks, self._nans, self._batches = _Rounds[WeightCheck](), _Rounds[NotFinite](), _Rounds[Batches]()
        self._epochs, self._saves, self._outsets = _Rounds[Epoch](), _Rounds[Save](), _Rounds[Outset]()
        self._holders = collections.Counter[str]()  # how many ranks have each optimizer
        self._last_checks: dict[str, dict[int, WeightCheck]] = {}
        self._suspected: dict[tuple[str, str], Divergence] = {}
        self._averaged: set[str] = set()  # the shapes of the models that are averaged between rounds
        self._orders: dict[str, dict[int, list[Epoch]]] = collections.defaultdict(dict)
        self._first_outset: Outset | None = None
        self._first_epoch: Epoch | None = None
        self._began_again: Fault | None = None  # held back, since a script may load its checkpoint after a warm-up
        self._settled: set[FaultKind] = set()

    @property
    def is_waiting(self) -> bool:
        rounds = (self._checks, self._nans, self._batches, self._epochs, self._saves, self._outsets)
        return any(each.open for each in rounds)

    def take(self, seen: Observation, now: float) -> None:
        rank, size = seen.rank, len(self._hosts)
        if check := seen.check:
            self._checks.add((check.optimizer, check.steps), rank, check, self._holders[check.optimizer] or size, now)
            if check.outset:
                self._outsets.add(None, rank, check.outset, size, now)
            if check.steps >= _TRAINED_STEPS and not check.stillness and not self.trained.has_trained:
                self.trained = replace(self.trained, has_trained=True)
        elif seen.not_finite:
            self._nans.add(None, rank, seen.not_finite, size, now)
        elif seen.batches:
            self._batches.add(None, rank, seen.batches, size, now)
        elif epoch := seen.epoch:
            self._epochs.add((epoch.loader, epoch.number), rank, epoch, size, now)
        elif save := seen.save:
            if save.step and not self.trained.has_saved:
                self.trained = replace(self.trained, has_trained=True, has_saved=True)
            if save.place:
                self._saves.add(save.place, rank, save, size, now)

    def findings(self, now: float, *, has_finished: bool = False) -> list[Fault | Divergence]:
        """`now` is infinite at the attempt's end. Once the script `has_finished`, suspicions are final."""
        found = []
        for each in filter(None, self._judge(now, has_finished)):
            kind = each.kind if isinstance(each, Fault) else FaultKind.REPLICAS_DIFFER
            if kind not in self._settled:
                self._settled |= {kind, *_EXPLAINS.get(kind, ())}
                found.append(each)
        return found

    def _judge(self, now: float, has_finished: bool) -> Iterator[Fault | Divergence | None]:
        """A mistake that explains others comes before them."""
        hosts = self._hosts
        yield from (learning.not_finite(each, hosts) for each in self._nans.take_ripe(now))
        if self._nans.open:
            return
        for outsets in self._outsets.take_ripe(now):
            yield from self._judge_outsets(outsets)
        for checks in () if self._outsets.open else self._checks.take_ripe(now):
            yield from self._judge_checks(checks)
        yield from (data.same_batches(each, hosts) for each in self._batches.take_ripe(now))
        for epochs in self._epochs.take_ripe(now):
            yield from self._judge_epochs(epochs)
        if self._earlier and self._first_outset and self._first_epoch:  # a GPU's readings may come after the epoch
            yield checkpoints.replayed_epoch(self._earlier, self._first_outset, self._first_epoch, hosts)
        yield from (checkpoints.same_file(each, hosts) for each in self._saves.take_ripe(now))
        if now == math.inf:
            yield self._began_again
        if has_finished:
            yield from (learning.not_trained(each, hosts, is_last=True) for each in self._last_checks.values())
            yield from self._suspected.values()
            yield from (data.same_order(each, hosts, is_last=True) for each in self._orders.values())

    def _judge_outsets(self, outsets: dict[int, Outset]) -> Iterator[Fault | None]:
        self._first_outset = outsets.get(0)
        if not self.trained.outsets:
            known = next(rank for rank in range(_MOST_OUTSETS + 1) if rank not in outsets or rank == _MOST_OUTSETS)
            self.trained = replace(self.trained, outsets=tuple(outsets[rank] for rank in range(known)))
        if self._has_loaded_on_some(outsets):  # that is told of as replicas that differ
            return
        if warning := checkpoints.different_steps(outsets, self._hosts):
            self._settled.add(FaultKind.REPLICAS_DIFFER)
            yield warning
        elif self._earlier:
            self._began_again = checkpoints.began_again(self._earlier, outsets, self._hosts)

    def _has_loaded_on_some(self, outsets: dict[int, Outset]) -> bool:
        if all(each.resumed_from for each in outsets.values()):
            return False
        firsts = (each.by_rank for each in self._checks.open.values())
        at_start = (checks for checks in firsts if any(check.outset for check in checks.values()))
        return any(split.is_certain for checks in at_start for split in replicas.splits(checks))

    def _judge_checks(self, checks: dict[int, WeightCheck]) -> Iterator[Fault | Divergence | None]:
        first = next(iter(checks.values()))
        self._holders[first.optimizer] = max(self._holders[first.optimizer], len(checks))
        self._last_checks[first.optimizer] = checks
        yield learning.not_trained(checks, self._hosts, is_last=False)
        if any(each.habits.rewrites_weights for each in checks.values()):
            self._began_again = None
        if first.steps >= replicas.PATIENT_STEPS:
            yield self._began_again
        if FaultKind.REPLICAS_DIFFER in self._settled:
            return
        before = self._suspected
        if any(replicas.has_been_averaged(each.began, checks) for each in before.values()):
            self._averaged.add(first.shapes)
            before = {key: each for key, each in before.items() if each.began.first.check.shapes != first.shapes}
        found = [each for each in replicas.splits(checks) if each.is_certain or first.shapes not in self._averaged]
        self._suspected = {key: each for key, each in before.items() if key[0] != first.optimizer}
        for split in found:
            began = before[split.key].began if split.key in before else split
            kind = split.is_certain, split.first.part.basis
            alike = [each for each in found if (each.is_certain, each.first.part.basis) == kind]
            divergence = self._suspected[split.key] = Divergence(began, [split, *alike])
            if first.steps - began.first.check.steps >= split.patience:
                yield divergence
                return

    def _judge_epochs(self, epochs: dict[int, Epoch]) -> Iterator[Fault | None]:
        orders = self._orders[next(iter(epochs.values())).loader]
        for rank, epoch in epochs.items():
            orders.setdefault(rank, []).append(epoch)
        yield data.overlapping_shards(epochs, self._hosts)
        yield data.same_order(orders, self._hosts, is_last=False)
        if 0 not in epochs or len(self._orders) > 1:
            return
        if epochs[0].number == 1:
            self._first_epoch = epochs[0]
        self.trained = replace(self.trained, orders=tuple(dict.fromkeys((*self.trained.orders, epochs[0].order)))[:2])
