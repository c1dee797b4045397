"""Watching the forward passes of a few early steps: what the model is given, and whether DDP is bypassed."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from forgelaunch.protocol.training import Batches, Part
from forgelaunch.worker.activity import cuda_is_initialized
from forgelaunch.worker.training import code, private, readout
from forgelaunch.worker.training.models import Models, Module
from forgelaunch.worker.training.readout import Readout, Tensor, Values, digest, plain

WATCHED_STEPS = (2, 3, 4, 15, 16)
"""By the second, a script has compiled what it will. The last two come after any warm-up on made-up data."""
_MOST_INPUTS = 16


@dataclass
class _Step:
    number: int
    inputs: list[list[Values]] = field(default_factory=list)
    outcomes: list[list[Values]] = field(default_factory=list)
    calls: int = 0
    wanted_inputs: int = _MOST_INPUTS
    generators: int = 0
    """Their state before a module that calls dropout as a function. If its share is 0, they will not move."""


class ForwardWatch:
    def __init__(self, models: Models, values: Readout, hook: Callable[..., None]) -> None:
        """`hook` calls `before_module` safely."""
        self._models, self._readout, self._hook = models, values, hook
        self._steps: list[_Step] = []
        self._current: _Step | None = None
        self._handle: Any = None
        self._wrapper_of: dict[int, int] = {}  # the ids of DDP's submodules, and of their DDP
        self._bypasses: dict[int, tuple[str, str]] = {}
        self._wrappers_called: set[int] = set()
        self._dropout_seed = 0
        self.team = ""
        self._collectives = 0
        self._collectives_at_input: int | None = None
        self._talks_amid_model = False
        self.talks_in_forward = self.talks_in_backward = self.talks_before_step = False

    @property
    def has_watched(self) -> bool:
        return bool(self._steps)

    def may_split_model(self) -> bool:
        """Whether activations go to other ranks, as for experts. Of a compiled model, that cannot be ruled out."""
        is_unseen = not any(step.calls for step in self._steps)
        return self._talks_amid_model or (self.talks_in_backward and (is_unseen or not self._models.wrappers()))

    def begin_step(self, number: int) -> None:
        """A hook on all modules would be traced into a compiled model, which is therefore watched without one."""
        self.stop()
        if number not in WATCHED_STEPS:
            return
        self._current, self._collectives = _Step(number), private.collectives_issued()
        self.team = self._models.team()
        if not self._models.are_compiled():
            self._wrapper_of = {id(sub): id(each) for each in self._models.wrappers() for sub in each.module.modules()}
            private.call_before_compiling(self.unhook)
            self._handle = sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook(self._hook)

    def unhook(self, *_: object) -> None:
        """At once, if the script compiles something in a step that is being watched."""
        if handle := self._handle:
            handle.remove()

    def stop(self) -> None:
        self.unhook()
        if self._current and self._current.outcomes:
            self._steps.append(self._current)
        self._handle = self._current = self._collectives_at_input = None

    def before_module(self, module: Module, arguments: tuple[object, ...]) -> None:
        torch, step = sys.modules["torch"], self._current
        if step is None or not torch.is_grad_enabled() or torch.jit.is_tracing():
            return
        if "Drop" in type(module).__name__ and module.training and isinstance(share := vars(module).get("p"), float):
            self._dropout_seed = _seeds() if share else self._dropout_seed
        elif module.training and not step.generators and code.calls_dropout(type(module)):
            step.generators = _generators()
        if wrapper := self._wrapper_of.get(id(module)):
            if private.is_inside_ddp():
                self._wrappers_called.add(wrapper)
            elif wrapper not in self._bypasses and any(each.requires_grad for each in module.parameters()):
                self._bypasses[wrapper] = code.bypass()
        if module._parameters and arguments:
            self._take_input(step, arguments[0])

    def before_backward(self, loss: Tensor | None) -> None:
        if step := self._current:
            self._collectives_at_input = None
            if step.generators and step.generators != _generators():
                self._dropout_seed = _seeds()
            self.talks_in_forward |= self._has_talked() and step.number > WATCHED_STEPS[0]  # DDP sorts its buckets
            self._readout.fetch([loss], step.outcomes.append)

    def after_backward(self) -> None:
        if self._current:
            self.talks_in_backward |= self._has_talked()

    def before_step(self) -> None:
        if self._current:
            self.talks_before_step |= self._has_talked()

    def with_forward(self, part: Part, wrapper: int) -> Part:
        """`wrapper` is the id of the part's DDP."""
        if bypass := self._bypasses.get(wrapper):
            return replace(part, forward="bypassed", site=bypass[0], wrapper=bypass[1])
        is_wrapped = part.forward == "unseen" and wrapper in self._wrappers_called
        return replace(part, forward="wrapped") if is_wrapped else part

    def batches(self, team: str) -> Batches | None:
        """Without the inputs, equal losses tell only if no collective could have made them so."""
        steps = self._steps
        has_inputs = all(step.inputs for step in steps)
        if not team or len(steps) < 2 or (self.talks_in_forward and not has_inputs):
            return None
        inputs = tuple(digest(step.inputs) for step in steps if has_inputs)
        outcomes = tuple(digest(step.outcomes) for step in steps)
        return Batches(team, tuple(step.number for step in steps), inputs, outcomes, self._dropout_seed * has_inputs)

    def _take_input(self, step: _Step, argument: Any) -> None:
        """What no trained weight has touched is data. Some later activations show a model that slices its batch."""
        if (tensor := plain(argument)) is None:
            return
        step.calls += 1
        if not self._talks_amid_model:
            before, self._collectives_at_input = self._collectives_at_input, private.collectives_issued()
            self._talks_amid_model = before not in (None, self._collectives_at_input)
        if not argument.requires_grad and step.wanted_inputs:
            step.wanted_inputs -= 1
            self._readout.fetch([readout.checksum(tensor), readout.sample(tensor)], step.inputs.append)
        elif step.calls.bit_count() == 1:
            self._readout.fetch([readout.sample(tensor)], step.outcomes.append)

    def _has_talked(self) -> bool:
        """Whether a collective has been issued since the last call."""
        before, self._collectives = self._collectives, private.collectives_issued()
        return before != self._collectives


def _seeds() -> int:
    torch = sys.modules["torch"]
    return digest(torch.initial_seed(), cuda_is_initialized() and torch.cuda.initial_seed())


def _generators() -> int:
    """Stands for how far the default generators have got. A GPU's keeps that on the host."""
    torch = sys.modules["torch"]
    offsets = [each.get_offset() for each in torch.cuda.default_generators] if cuda_is_initialized() else []
    return digest(torch.get_rng_state().tolist(), offsets)
