"""Checking an optimizer's weights now and then, and following two of its parameters through every step.

Weights are read just before a step. By then a script that shards its updates has gathered them again.
"""

import collections
import itertools
import json
import math
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from forgelaunch.protocol.training import Basis, Outset, Part, WeightCheck
from forgelaunch.worker.training import private, readout
from forgelaunch.worker.training.models import Models, Placement, parameters_of
from forgelaunch.worker.training.readout import Readout, Tensor, Values, digest, plain, sample, shape_of

LONGEST_PERIOD = 128
_SMALL_MODEL, _SMALL_JOB = 4 << 20, 64
_MOST_SINGLES, _SINGLES_IN_A_JOB = 24, 1 << 15
_MOST_NAMED, _MOST_OTHERS, _MOST_RATES = 5000, 16, 8
_TELLING_SIGNS = 24


def is_due(steps: int, *, is_small: bool) -> bool:
    """It depends on the step's number alone, so that all ranks pause together. Early faults are the common ones."""
    octave = 1 << max(0, steps.bit_length() - 1)
    if is_small:
        return steps % min(max(1, octave // 8), LONGEST_PERIOD) == 0
    return steps % min(octave, LONGEST_PERIOD) == 0 and steps not in (2, 8)


@dataclass
class _Parameter:
    """What has been read of one parameter."""

    placement: Placement
    shape: tuple[int, ...]
    is_precise: bool = True
    checksum: int = 0
    extremes: Values = field(default_factory=list)
    values: Values = field(default_factory=list)
    gradient: Values = field(default_factory=list)
    signs: int = 0
    telling_signs: int = 0


@dataclass(frozen=True)
class StepFindings:
    """What an optimizer's watch tells the rest."""

    check: Callable[[WeightCheck, dict[str, int]], None]
    """With the id of each part's DDP, by the part's key."""
    not_finite: Callable[[int, str], None]
    """A step, and a parameter's name."""


class OptimizerWatch:
    def __init__(
        self, key: str, size: int, models: Models, values: Readout, world_size: int, tell: StepFindings
    ) -> None:
        self._key, self._models, self._readout, self._world_size, self._tell = key, models, values, world_size, tell
        self._steps = self._previous_step = 0
        self._is_small = size <= _SMALL_MODEL and world_size <= _SMALL_JOB
        self._reading: list[_Parameter] | None = None  # of the step that is under way
        self._first: list[_Parameter] = []
        self._last: list[_Parameter] = []
        self._last_parts: dict[str, Part] = {}
        self._others: list[Values] = []
        self._first_rates: tuple[float, ...] | None = None
        self._rates: tuple[float, ...] = ()
        self._all_rates = self._writes = 0
        self._probes: list[tuple[int, int, str]] = []  # each one's group, its place in that, and its name
        self._probed: list[Values] = []
        self.unsynced: set[int] = set()
        """The ids of the DDP wrappers that were under no_sync before any of its steps."""
        self.has_moved = self.is_rewritten = self._has_seen_step = False

    @property
    def is_checking(self) -> bool:
        return self._reading is not None

    def before_step(self, optimizer: Any) -> None:
        self._readout.fetch(self._sample_probes(optimizer), self._notice_rewriting)
        self._reading = self._read_weights(optimizer) if is_due(self._steps, is_small=self._is_small) else None

    def after_step(self, optimizer: Any, step: int) -> None:
        """`step` is the one that has just been taken, as the script would number it."""
        if self._reading is not None:
            self._read_gradients(optimizer, self._reading, step - 1)
            self._choose_probes(optimizer, self._reading)
        self._has_seen_step = True
        names = [name for _, _, name in self._probes]
        self._readout.fetch(self._sample_probes(optimizer), lambda values: self._take_probes(values, names, step))

    def count_step(self, optimizer: Any) -> None:
        """Also of one in which nothing could be read, as under a FLOP counter, so that the ranks stay in step."""
        if not self._has_seen_step:
            self._probed = []
        self._steps, self._reading, self._rates, self._has_seen_step = self._steps + 1, None, _rates(optimizer), False
        self._all_rates = hash((self._all_rates, self._rates))

    def _read_weights(self, optimizer: Any) -> list[_Parameter]:
        parameters = parameters_of(optimizer)
        reading: list[_Parameter] = []
        wanted: list[Tensor | None] = []
        for parameter, placement in zip(parameters, self._models.placements(parameters), strict=True):
            tensor = plain(parameter)
            is_precise = tensor is not None and (tensor.is_cpu or tensor.element_size() >= 4)
            reading.append(_Parameter(placement, shape_of(parameter), is_precise))
            wanted += [None] * 3 if tensor is None else [each(tensor) for each in _READINGS]
            # Of a kind that cannot be read, nobody can say that it stands still.
            self.has_moved |= tensor is None and not _is_empty(parameter)
        own = {id(each) for each in parameters}
        others = itertools.islice((each for each in self._models.trainable() if id(each) not in own), _MOST_OTHERS)
        if not self._steps:
            self._writes = digest([each._version for each in parameters if 0 not in shape_of(each)])

        def take(values: list[Values]) -> None:
            for number, each in enumerate(reading):
                total, each.extremes, each.values = values[3 * number : 3 * number + 3]
                each.checksum = digest(total)
            others, self._others = self._others, values[3 * len(reading) :]
            self.has_moved |= bool(others) and others != self._others

        self._readout.fetch([*wanted, *(() if self.has_moved else (sample(plain(each)) for each in others))], take)
        return reading

    def _read_gradients(self, optimizer: Any, reading: list[_Parameter], step: int) -> None:
        """After the step, since a closure makes them only during it."""
        parameters, steps = parameters_of(optimizer), self._steps
        gradients = [each.grad if each.is_leaf else None for each in parameters[: len(reading)]]
        check = WeightCheck(
            optimizer=self._key,
            steps=steps,
            step=step,
            on_gpu=any(each.is_cuda for each in parameters),
            rates=self._rates,
            all_rates=digest(self._all_rates),
        )
        check = replace(check, stillness=self._stillness(optimizer, _rates(optimizer), gradients))

        def take(values: list[Values]) -> None:
            for each, gradient in zip(reading, values, strict=False):
                each.gradient = gradient
            self._finish(check, reading)

        self._readout.fetch([sample(plain(each)) for each in gradients], take)

    def _stillness(self, optimizer: Any, rates: tuple[float, ...], gradients: Sequence[Tensor | None]) -> Any:
        """What would explain it if nothing has moved. A fused optimizer is called for steps that GradScaler skips."""
        if self._first_rates is None:
            self._first_rates = rates
        if all(each is None for each in gradients):
            return "no-gradients"
        if not rates or rates != self._first_rates or getattr(optimizer, "found_inf", None) is not None:
            return ""
        if not any(rates):
            return "scheduled-zero-rate" if "initial_lr" in optimizer.param_groups[0] else "zero-rate"
        return "zero-gradients"

    def _finish(self, check: WeightCheck, reading: list[_Parameter]) -> None:
        if [each.shape for each in self._first] != [each.shape for each in reading]:  # a group has been added
            self._first = self._last = reading
        for now, first, last in zip(reading, self._first, self._last, strict=True):
            self.has_moved |= now.checksum != first.checksum
            _follow_signs(now, last)
            # A parameter that is never trained may hold NaN from the start, as torch.empty leaves it.
            is_unused = not any(now.gradient) and now.checksum == first.checksum
            if _is_spoilt(now.extremes, first.extremes) and not is_unused:
                self._tell.not_finite(check.step, now.placement.name)
        members = _members(reading, max(2, min(_MOST_SINGLES, _SINGLES_IN_A_JOB // self._world_size)))
        parts = {key: self._part(key, basis, numbers, reading) for (key, basis), numbers in members.items()}
        has_gradients = any(any(each.gradient) for each in reading)
        is_outset = not check.steps and any(each.values for each in reading)  # unreadable weights would never differ
        check = replace(
            check,
            previous_step=self._previous_step,
            parts=tuple(parts.values()),
            stillness="" if check.stillness == "zero-gradients" and has_gradients else check.stillness,
            outset=Outset(digest([each.checksum for each in reading]), self._writes, False) if is_outset else None,
            parameters=_listing(members, reading),
        )
        self._last, self._last_parts, self._previous_step = reading, parts, check.step
        self._tell.check(check, {key: reading[numbers[0]].placement.wrapper for (key, _), numbers in members.items()})

    def _part(self, key: str, basis: Basis, numbers: list[int], reading: list[_Parameter]) -> Part:
        now, first = [reading[number] for number in numbers], [self._first[number] for number in numbers]
        gradients = [each.gradient for each in now]
        pairs = ((each.values, start.values) for each, start in zip(now, first, strict=True) if each.is_precise)
        moved = sum(abs(a - b) for values, starts in pairs for a, b in zip(values, starts, strict=False))
        last = self._last_parts.get(key)
        return Part(
            key,
            basis,
            weights=digest([each.checksum for each in now]),
            previous=last.weights if last else 0,
            start=digest([each.checksum for each in first]),
            gradients=digest(gradients) if any(map(any, gradients)) else 0,
            previous_gradients=last.gradients if last and basis != "single" else 0,
            copies=now[0].placement.copies,
            moved=float(f"{moved:.4g}") if math.isfinite(moved) else 0.0,
            may_be_own=not first[0].placement.is_in_module or (basis == "single" and len(set(first[0].extremes)) < 2),
            signs=now[0].signs if basis == "single" and now[0].telling_signs >= _TELLING_SIGNS else 0,
            forward="no-sync" if now[0].placement.wrapper in self.unsynced else "unseen",
        )

    def _choose_probes(self, optimizer: Any, reading: list[_Parameter]) -> None:
        """A NaN in the loss reaches every parameter. One that begins in the backward pass reaches the first ones."""
        groups = [group["params"] for group in optimizer.param_groups]
        places = [(group, place) for group, members in enumerate(groups) for place in range(len(members))]
        trained = [
            (group, place, each.placement.name)
            for (group, place), each in zip(places, reading, strict=False)
            if groups[group][place].is_leaf and groups[group][place].grad is not None
        ]
        self._probes = self._probes or trained[:1] + trained[-1:]

    def _sample_probes(self, optimizer: Any) -> list[Tensor | None]:
        groups = optimizer.param_groups
        found = (groups[group]["params"][place : place + 1] for group, place, _ in self._probes if group < len(groups))
        return [sample(plain(each[0])) if each else None for each in found]

    def _take_probes(self, values: list[Values], names: list[str], step: int) -> None:
        for name, now, before in zip(names, values, self._probed or values, strict=False):
            if _is_spoilt(now, before):
                self._tell.not_finite(step, name)
        self._probed = values

    def _notice_rewriting(self, values: list[Values]) -> None:
        """Going back to the first weights, after a warm-up, is no averaging."""
        changed = [now for now, before in zip(values, self._probed, strict=False) if now and before and now != before]
        self.is_rewritten |= any(all(now != first.values for first in self._first) for now in changed)


_READINGS = (readout.checksum, readout.extremes, sample)


def _rates(optimizer: Any) -> tuple[float, ...]:
    """One that is a tensor is not waited for."""
    rates = (group.get("lr") for group in optimizer.param_groups[:_MOST_RATES])
    return tuple(float(each) for each in rates if isinstance(each, int | float) and math.isfinite(each))


def _is_empty(parameter: Tensor) -> bool:
    if 0 in shape_of(parameter):
        return True
    local = private.local_tensor(parameter)
    is_ordinary = type(local) is sys.modules["torch"].nn.Parameter and not local.is_sparse
    return not local.numel() or (is_ordinary and (local.is_cpu or local.is_cuda) and readout.is_freed(local))


def _is_spoilt(values: Values, before: Values) -> bool:
    """A mask may hold infinities from the start."""
    return any(map(math.isnan, values)) or (any(map(math.isinf, values)) and not any(map(math.isinf, before)))


def _follow_signs(now: _Parameter, last: _Parameter) -> None:
    """Scaling a gradient keeps its signs. Only those that could have come out otherwise tell anything."""
    signs, before = [value > 0 for value in now.gradient], [value > 0 for value in last.gradient]
    changed = sum(signs) if now is last else sum(a != b for a, b in zip(signs, before, strict=False))
    now.signs, now.telling_signs = digest(last.signs, signs), last.telling_signs + min(changed, len(signs) - changed)


def _members(reading: list[_Parameter], most_singles: int) -> dict[tuple[str, Basis], list[int]]:
    """The parameters of each part, by its key and basis. Of the rest, one of each kind is also a part by itself."""
    by_holders = collections.defaultdict(list)
    for number, each in enumerate(reading):
        by_holders[each.placement.basis, each.placement.holders, each.placement.wrapper].append(number)
    members: dict[tuple[str, Basis], list[int]] = {}
    for (basis, holders, _), numbers in by_holders.items():
        identity = digest(numbers[0], [reading[number].placement.identity for number in numbers])
        members[f"{basis}:{holders}:{identity:x}", basis] = numbers
    rest = [number for number in by_holders["rest", "", 0] if reading[number].values]
    if len(rest) > most_singles:
        kinds = {(re.sub(r"\d+", "", reading[at].placement.name), reading[at].shape): at for at in reversed(rest)}
        rest = sorted(kinds.values())[:most_singles]
    return members | {(str(number), "single"): [number] for number in rest}


def _listing(members: dict[tuple[str, Basis], list[int]], reading: list[_Parameter]) -> bytes:
    by_key = {
        key: [(reading[number].placement.name[:200], reading[number].checksum) for number in numbers[:_MOST_NAMED]]
        for (key, basis), numbers in members.items()
        if basis != "alone"
    }
    return zlib.compress(json.dumps(by_key).encode(), 1)
