"""Hooks into the script's steps, backward passes, loaders and saves, and what it does at each of them.

It adds no collective, draws no random number, keeps no tensor of the script's, and never waits for a GPU. It does
nothing in a graph that is being compiled or captured. An error of ours turns it off, and the script never sees it.
"""

import _thread
import collections
import functools
import math
import os
import signal
import sys
import traceback
import weakref
from collections.abc import Callable
from dataclasses import replace
from time import monotonic, sleep
from typing import Any

from forgelaunch.protocol.fault import internal_error
from forgelaunch.protocol.local import WatchOrder, WorkerWarning, tell_node
from forgelaunch.protocol.training import Epoch, Habits, NotFinite, Observation, WeightCheck
from forgelaunch.worker import steps
from forgelaunch.worker.training import code, private
from forgelaunch.worker.training.epochs import Epochs
from forgelaunch.worker.training.forward import WATCHED_STEPS, ForwardWatch
from forgelaunch.worker.training.losses import Losses
from forgelaunch.worker.training.models import Models, parameters_of
from forgelaunch.worker.training.outbox import Outbox
from forgelaunch.worker.training.readout import Readout, Values, digest, plain, shape_of
from forgelaunch.worker.training.saves import Saves
from forgelaunch.worker.training.weights import OptimizerWatch, StepFindings

_MOST_OPTIMIZERS = 16
_LAST_S, _HOLD_S = 1.0, 60.0


class TrainingObserver:
    def __init__(self, order: WatchOrder, counter: steps.OptimizerSteps) -> None:
        self._order, self._counter, self._pid = order, counter, os.getpid()
        self.outbox = Outbox(order.inbox)
        self._models, self._readout = Models(), Readout()
        self._losses = Losses(self._tell_not_finite)
        self._epochs = Epochs(order.world_size, self._tell_epoch)
        self._saves = Saves(lambda save: self.outbox.add(Observation(order.rank, save=save)))
        self._forward: ForwardWatch | None = None  # None while the observer is off
        self._optimizers: dict[int, tuple[Any, OptimizerWatch]] = {}  # by id, with a weak reference
        self._watches: list[OptimizerWatch] = []
        self._shapes = collections.Counter[int]()
        self._hints = code.Hints()
        self._busy = _thread.allocate_lock()
        self._step = self._first_loss = self._first_weights = 0
        self._has_run_backward = self._has_partial_backward = self._has_loaded = self._has_told_batches = False
        self._wrappers = weakref.WeakSet[Any]()
        self._must_hold = self._has_read_hints = False

    def install(self) -> None:
        """As soon as torch has been imported."""
        if not private.can_observe_training():
            return
        torch, safely = sys.modules["torch"], self._safely
        self._forward = ForwardWatch(self._models, self._readout, safely(self._before_module, reads_tensors=True))
        note = safely(self._note_module, reads_tensors=False)
        torch.nn.modules.module.register_module_module_registration_hook(note)
        torch.nn.modules.module.register_module_parameter_registration_hook(note)
        optimizers = sys.modules["torch.optim.optimizer"]
        optimizers.register_optimizer_step_pre_hook(safely(self._before_step, reads_tensors=True))
        optimizers.register_optimizer_step_post_hook(safely(self._after_step, reads_tensors=True))
        optimizers.register_optimizer_step_post_hook(safely(self._count_step, reads_tensors=False))
        before, after = (safely(each, reads_tensors=True) for each in (self._before_backward, self._after_backward))
        private.follow_backward(before, after)
        private.follow_samplers(safely(self._epochs.take_indices, reads_tensors=False))
        private.follow_files(safely(self._before_file, reads_tensors=False))

    def finish(self, *, has_failed: bool) -> None:
        """At the script's end. After a failure the GPU may never get through its work."""
        if self._forward:
            self._safely(self._finish, reads_tensors=False)(0 if has_failed else _LAST_S)
        self._turn_off()
        self.outbox.send(_LAST_S / 2)

    def _safely(self, action: Callable[..., None], *, reads_tensors: bool) -> Callable[..., None]:
        is_compiling, set_eval_frame = sys.modules["torch.compiler"].is_compiling, private.eval_frame_setter()

        def hook(*arguments: object) -> None:
            if is_compiling():
                return
            # Between the graphs of a compiled function, each frame that we call would be compiled too.
            compiler = set_eval_frame(None)
            try:
                self._run(action, arguments, reads_tensors)
            finally:
                set_eval_frame(compiler)

        return hook

    def _run(self, action: Callable[..., None], arguments: tuple[object, ...], reads_tensors: bool) -> None:
        if self._forward is None or os.getpid() != self._pid:
            return
        try:
            if not reads_tensors:
                action(*arguments)
            elif not (steps.is_capturing() or private.is_in_backward_or_traced()):
                self._with_readout(action, *arguments)
            self.outbox.send_if_due()
        except Exception as error:
            if _is_the_scripts(error):
                raise
            self._turn_off()
            if "CUDA" not in str(error):  # a GPU that has failed or is full will tell the script itself
                tell_node(self._order.inbox, WorkerWarning(internal_error("in its look at the training", error)), 0)
        if self._must_hold:
            self._hold()

    def _with_readout(self, action: Callable[..., None], *arguments: object) -> None:
        """One thread at a time. Where a script trains in several, the others' steps go unread."""
        if self._busy.acquire(blocking=False):
            try:
                action(*arguments)
                self._readout.collect()
            finally:
                self._busy.release()

    def _turn_off(self) -> None:
        forward, self._forward = self._forward, None
        if forward:
            forward.stop()
        self._readout.abandon()

    def _hold(self) -> None:
        """The user wants this attempt ended, and the script must not save these weights over good ones meanwhile."""
        self._must_hold = False
        self.outbox.send(_LAST_S)
        sleep(_HOLD_S)

    def _note_module(self, module: Any, name: str, member: object) -> None:
        self._models.note(module)
        if name == "_orig_mod" and self._forward:  # torch.compile warns of a global hook before it traces
            self._forward.unhook()

    def _before_module(self, module: Any, arguments: tuple[object, ...]) -> None:
        if self._forward:
            self._forward.before_module(module, arguments)

    def _before_backward(self, roots: Any, has_gradients: bool) -> None:
        assert self._forward
        first = roots[0] if isinstance(roots, list | tuple) and roots else roots
        tensor = plain(first)
        loss = tensor.reshape(1) if tensor is not None and tensor.numel() == 1 else None
        self._has_run_backward = True
        self._has_partial_backward |= has_gradients and loss is None
        self._epochs.before_backward()
        self._forward.before_backward(loss)
        if loss is not None:
            self._readout.fetch([loss], functools.partial(self._take_loss, self._scripts_step() + 1, code.site()))

    def _after_backward(self) -> None:
        assert self._forward
        self._forward.after_backward()

    def _take_loss(self, step: int, site: str, values: list[Values]) -> None:
        self._first_loss = self._first_loss or digest(values)
        self._losses.take(values[0][0], step, site)

    def _before_step(self, optimizer: Any, *_: object) -> None:
        assert self._forward
        if not steps.is_nested() and (watch := self._watch_of(optimizer) or self._new_watch(optimizer)):
            self._forward.before_step()
            watch.before_step(optimizer)

    def _after_step(self, optimizer: Any, *_: object) -> None:
        assert self._forward
        if steps.is_nested():
            return
        if watch := self._watch_of(optimizer):
            if watch.is_checking:
                self._wrappers.update(self._models.wrappers())
            watch.unsynced.update(id(each) for each in self._wrappers if not private.has_synced(each))
            watch.after_step(optimizer, self._scripts_step())

    def _count_step(self, optimizer: Any, *_: object) -> None:
        assert self._forward
        if steps.is_nested() or steps.is_capturing():
            return
        if watch := self._watch_of(optimizer) or self._new_watch(optimizer):
            watch.count_step(optimizer)
        self._epochs.after_step()
        if not self._has_read_hints:
            self._hints, self._has_read_hints = code.hints(), True
        if self._step != self._counter.count and not private.is_in_backward_or_traced():
            self._step = self._counter.count
            self._forward.begin_step(self._step + 1)
            if self._step >= WATCHED_STEPS[-1] and not self._has_told_batches:
                self._tell_batches()

    def _before_file(self, target: object, mode: str) -> None:
        if "r" in mode:
            self._has_loaded = True
            return
        if self._order.holds_not_finite:  # the save would wait for the GPU anyway
            self._with_readout(self._await_readout, _HOLD_S)
        self._saves.take(target, self._counter.count)
        self.outbox.send(0)  # a job that is being preempted may be killed right after this save

    def _finish(self, seconds: float) -> None:
        assert self._forward
        self._forward.stop()
        if not self._has_told_batches:
            self._tell_batches()
        self._await_readout(seconds)
        self._losses.finish()
        self._must_hold = False

    def _await_readout(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        self._readout.collect()
        while not self._readout.is_idle and monotonic() < deadline:
            sleep(0.005)
            self._readout.collect()

    def _scripts_step(self) -> int:
        return (self._counter.resumed_from or 0) + self._counter.count

    def _watch_of(self, optimizer: Any) -> OptimizerWatch | None:
        reference, watch = self._optimizers.get(id(optimizer), (None, None))
        return watch if reference and reference() is optimizer else None

    def _new_watch(self, optimizer: Any) -> OptimizerWatch | None:
        if len(self._watches) >= _MOST_OPTIMIZERS or not (parameters := parameters_of(optimizer)):
            return None
        sizes = [shape_of(each) for each in parameters]
        self._shapes[shapes := digest(sizes)] += 1
        if self._shapes[shapes] > 1 or self._epochs.has_finished_one():
            self._epochs.begin_again()
        key, tell = f"{shapes:x}:{self._shapes[shapes]}", StepFindings(self._tell_check, self._losses.spoil)
        self._watches.append(
            watch := OptimizerWatch(
                key, sum(map(math.prod, sizes)), self._models, self._readout, self._order.world_size, tell
            )
        )
        self._optimizers[id(optimizer)] = weakref.ref(optimizer), watch
        return watch

    def _tell_check(self, check: WeightCheck, wrappers: dict[str, int]) -> None:
        forward, outset = self._forward, None
        assert forward
        if check.outset and not self._first_weights:
            # safetensors reads its files in native code.
            has_loaded = self._has_loaded or "safetensors" in sys.modules
            outset = replace(check.outset, has_loaded=has_loaded, resumed_from=self._counter.resumed_from)
            self._first_weights = outset.weights
        parts = (forward.with_forward(part, wrappers[part.key]) for part in check.parts)
        is_still = self._has_run_backward and not any(each.has_moved for each in self._watches)
        check = replace(
            check,
            parts=tuple(parts),
            habits=self._habits(forward),
            in_world=private.world_size() == self._order.world_size,
            stillness=check.stillness if is_still else "",
            outset=outset,
        )
        self.outbox.add(Observation(self._order.rank, check=check))

    def _habits(self, forward: ForwardWatch) -> Habits:
        # What else passes before a step is a loss for the log. Sharded weights would be gathered for the forward pass.
        may_send_gradients = forward.talks_before_step and (forward.talks_in_forward or self._hints.averages_gradients)
        is_silent = forward.has_watched and not (forward.talks_in_backward or may_send_gradients)
        return Habits(
            first_loss=self._first_loss,
            rewrites_weights=any(each.is_rewritten for each in self._watches),
            may_average_weights=self._hints.averages_weights,
            splits_model=self._has_partial_backward or forward.may_split_model(),
            shards_data_only=self._epochs.shards_for_all and is_silent,
        )

    def _tell_batches(self) -> None:
        """Once the readings that are under way have arrived."""
        forward, self._has_told_batches = self._forward, True
        assert forward
        by_hand = self._hints.averages_gradients and forward.talks_before_step and self._first_weights
        team = forward.team or (f"by hand {self._first_weights:x}" if by_hand else "")

        def tell(_: object) -> None:
            if batches := forward.batches(team):
                self.outbox.add(Observation(self._order.rank, batches=batches))

        self._readout.fetch([], tell)

    def _tell_not_finite(self, found: NotFinite) -> None:
        self.outbox.add(Observation(self._order.rank, not_finite=found))
        self._must_hold = self._order.holds_not_finite

    def _tell_epoch(self, epoch: Epoch) -> None:
        self.outbox.add(Observation(self._order.rank, epoch=replace(epoch, may_set_epoch=self._hints.sets_epoch)))


def _is_the_scripts(error: Exception) -> bool:
    """A signal's handler runs in whatever code the thread is in, and may raise there."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(each, "func", each) for each in handlers]  # a partial's
    codes = {getattr(each, "__code__", None) for each in (*functions, *(type(each).__call__ for each in functions))}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
