"""The order in which the DataLoaders that the script trains on give their samples."""

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from forgelaunch.protocol.training import Epoch
from forgelaunch.worker.training import private
from forgelaunch.worker.training.readout import digest

_MOST_EPOCHS, _MOST_LOADERS = 3, 16
_FEWEST_SAMPLES, _ORDER = 8, 64
_FETCHED_AHEAD = 2  # frameworks take a batch early, to learn whether it is the last


@dataclass
class _Loader:
    key: str
    epochs: int = 0
    has_finished_one: bool = False


@dataclass
class _Pass:
    loader: _Loader | None
    """None if it does not shuffle."""
    source: object
    shard: dict[str, int] = field(default_factory=dict)
    indices: list[int] = field(default_factory=list)
    """Those of the first two batches."""
    batches: int = 0
    yielded: int = 0
    first_trained: int | None = None
    """How many batches the script had taken when it first trained."""
    has_stepped: bool = False
    is_told: bool = False


class Epochs:
    """A pass is trained on if one of its batches is the last to be fetched before a backward pass and a step."""

    def __init__(self, world_size: int, tell: Callable[[Epoch], None]) -> None:
        self._world_size, self._tell = world_size, tell
        self._passes = weakref.WeakKeyDictionary[Any, _Pass]()
        self._loaders: dict[int, tuple[Any, _Loader]] = {}
        self._latest: _Pass | None = None
        self._in_backward: _Pass | None = None
        self._models = 0
        self.shards_for_all = False

    def take_indices(self, iterator: Any, indices: object) -> None:
        """`indices` is None at the sampler's end."""
        source, current = private.sampler_iterator(iterator), self._passes.get(iterator)
        if current is None or current.source is not source:
            current = self._passes[iterator] = self._begin(iterator, source)
        if indices is not None:
            current.batches += 1
        if indices is not None and current.batches <= 2:
            listed = indices[:_ORDER] if isinstance(indices, list) else [indices]
            current.indices += [each for each in listed if isinstance(each, int)]
        if (loader := current.loader) and current.has_stepped:
            self._confirm(current, loader)
            loader.has_finished_one |= indices is None
        current.yielded = private.batches_yielded(iterator)
        if sys.modules["torch"].is_grad_enabled():
            self._latest = current

    def before_backward(self) -> None:
        if self._latest and self._latest.first_trained is None:
            self._latest.first_trained = self._latest.yielded
        self._latest, self._in_backward = None, self._latest or self._in_backward

    def after_step(self) -> None:
        if self._in_backward:
            self._in_backward.has_stepped = True

    def has_finished_one(self) -> bool:
        return any(loader.has_finished_one for _, loader in self._loaders.values())

    def begin_again(self) -> None:
        """The script trains another model or begins another stage, which may well have the first one's order."""
        self._models += 1
        for _, loader in self._loaders.values():
            loader.epochs, loader.has_finished_one = 0, False

    def _confirm(self, current: _Pass, loader: _Loader) -> None:
        if current.is_told or current.batches < 2 or len(current.indices) < 2 or loader.epochs >= _MOST_EPOCHS:
            return
        current.is_told, loader.epochs = True, loader.epochs + 1
        epoch = Epoch(
            loader=f"{loader.key}:{self._models}",
            number=loader.epochs,
            order=digest(current.indices),
            follows_whole_epoch=loader.has_finished_one,
            is_from_its_start=(current.first_trained or 0) < _FETCHED_AHEAD,
            shards=current.shard.get("shards", 0),
            shard=current.shard.get("shard", 0),
            seed=current.shard.get("seed", 0),
        )
        self._tell(epoch)

    def _begin(self, iterator: Any, source: object) -> _Pass:
        data = sys.modules["torch"].utils.data
        dataset, outermost = private.dataset_and_sampler(iterator)
        samplers = list(itertools.islice(_nested(outermost), 5))
        stock = next((each for each in samplers if type(each).__iter__ is data.DistributedSampler.__iter__), None)
        self.shards_for_all |= stock is not None and stock.num_replicas == self._world_size
        shuffling = (e for e in samplers if vars(e).get("shuffle") is True or isinstance(e, data.RandomSampler))
        if (sampler := next(shuffling, None)) is None:
            return _Pass(None, source)
        size = vars(sampler).get("total_size") or (len(dataset) if isinstance(sampler, data.RandomSampler) else 0)
        if 0 < size < _FEWEST_SAMPLES:
            return _Pass(None, source)
        found = _Pass(self._loader(sampler if type(dataset).__weakrefoffset__ == 0 else dataset, size), source)
        if stock is sampler:
            found.shard = {"shards": stock.num_replicas, "shard": stock.rank, "seed": stock.seed + stock.epoch}
            found.shard = {name: int(value) for name, value in found.shard.items()}
        return found

    def _loader(self, owner: object, size: int) -> _Loader | None:
        """A script may make its loader anew for each epoch, so the dataset stands for it."""
        reference, loader = self._loaders.get(id(owner), (None, None))
        if reference is not None and reference() is owner:
            return loader
        if len(self._loaders) >= _MOST_LOADERS:
            return None
        alike = sum(each.key.startswith(f"{size}:") for _, each in self._loaders.values())
        self._loaders[id(owner)] = weakref.ref(owner), (loader := _Loader(f"{size}:{alike}"))
        return loader


def _nested(sampler: Any) -> Iterator[Any]:
    """A sampler, and those that it wraps."""
    while hasattr(sampler, "__dict__") and hasattr(type(sampler), "__iter__"):
        yield sampler
        sampler = vars(sampler).get("batch_sampler", vars(sampler).get("sampler"))
