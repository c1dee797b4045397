"""Counting a script's optimizer steps, through torch's global hook. This code runs in the script's own thread."""

import _thread
import collections
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

from forgelaunch.protocol.local import PACKAGE
from forgelaunch.worker.activity import cuda_is_initialized

_MOST_UNREAD = 100_000
_NESTING_FRAMES = 14
_compiled: Any = None
"""Holds a _Tripwire, except for a moment after a compiled optimizer's step."""


class OptimizerSteps:
    """Several optimizers that take turns make one step, which ends when one of them comes round again."""

    def __init__(self) -> None:
        self.count = self.parameters = 0
        self.first_at: float | None = None
        self.resumed_from: int | None = None
        self.ends: collections.deque[float] = collections.deque(maxlen=_MOST_UNREAD)
        self.alarm_at = 0
        """The step whose end wakes a thread that is in `sleep`."""
        self._alarm = _thread.allocate_lock()
        self._alarm.acquire()
        self._this_round: set[int] = set()
        self._captured: list[Any] | None = None  # the optimizers that have stepped in the capture that is under way

    def install(self) -> None:
        """As soon as torch has been imported."""
        global _compiled
        _compiled = _Tripwire(self._note)
        is_compiling = sys.modules["torch.compiler"].is_compiling

        def after_step(optimizer: Any, arguments: object, options: object) -> None:
            global _compiled
            if is_compiling():
                _compiled = optimizer
            elif not is_nested():
                if not self.count:
                    self.resumed_from = _earlier_steps(optimizer)
                (self._follow_graph if is_capturing() else self._note)(optimizer)

        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_step)

    def sleep(self, seconds: float) -> None:
        self._alarm.acquire(timeout=seconds)

    def _follow_graph(self, optimizer: Any) -> None:
        """A step that is captured is taken at each replay of its graph."""
        if self._captured is None:
            self._captured = []
            self._wrap_graphs(sys.modules["torch.cuda.graphs"].CUDAGraph, self._captured)
        self._captured.append(weakref.ref(optimizer))

    def _wrap_graphs(self, kind: Any, captured: list[Any]) -> None:
        capture_end, replay = kind.capture_end, kind.replay
        stepping = weakref.WeakKeyDictionary[Any, list[Any]]()

        @functools.wraps(capture_end)
        def end_capture(graph: Any) -> Any:
            stepping[graph], captured[:] = captured[:], []
            return capture_end(graph)

        @functools.wraps(replay)
        def counted(graph: Any) -> Any:
            for optimizer in stepping.get(graph, ()):
                self._note(optimizer())
            return replay(graph)

        kind.capture_end, kind.replay = end_capture, counted

    def _note(self, optimizer: Any) -> None:
        """An optimizer is known by its first parameter, so that one which is made anew carries on the count."""
        try:
            key = id(optimizer.param_groups[0]["params"][0])
            if self.count < 2 and key not in self._this_round:
                self.parameters += sum(len(group["params"]) for group in optimizer.param_groups)
        except (AttributeError, LookupError, TypeError):
            key = id(optimizer)
        if key in self._this_round or not self.count:
            self._this_round.clear()
            self.count += 1
            self.ends.append(now := monotonic())
            self.first_at = self.first_at or now
            if self.count == self.alarm_at:
                with contextlib.suppress(RuntimeError):  # it has not been waited for since the last one
                    self._alarm.release()
        self._this_round.add(key)


class _Tripwire:
    """It tells of a step that torch.compile has traced.

    Traced code that called us would break the graph, and code that read a counter would be compiled again for each
    value. Assigning to a global does neither, and is repeated after every run. That drops this object.
    """

    def __init__(self, note: Callable[[Any], None]) -> None:
        self._note = note

    def __del__(self) -> None:
        global _compiled
        if hasattr(_compiled, "param_groups"):  # and not because the interpreter is ending
            optimizer, _compiled = _compiled, _Tripwire(self._note)
            self._note(optimizer)


def is_capturing() -> bool:
    return cuda_is_initialized() and bool(sys.modules["torch.cuda"].is_current_stream_capturing())


def _earlier_steps(optimizer: Any) -> int | None:
    """Adam and its kin count their steps, and checkpoints restore that. A count on the GPU is not waited for."""
    with contextlib.suppress(AttributeError, LookupError, StopIteration, TypeError, ValueError, RuntimeError):
        counted = next(iter(optimizer.state.values()))["step"]
        if isinstance(counted, int) or (type(counted).__name__ == "Tensor" and counted.is_cpu):
            return int(counted) - 1
    return None


def is_nested() -> bool:
    """In a hook: whether another optimizer's step has called this one, as ZeRO's does, and a subclass through super().

    torch's checkpoint helpers take a step too, only to make the optimizer's state.
    """
    runs_hooks, frame = None, sys._getframe().f_back
    for _ in range(_NESTING_FRAMES):
        if frame is None:
            return False
        if frame.f_code is runs_hooks or frame.f_code.co_name == "_init_optim_state":
            return True
        if runs_hooks is None and not frame.f_code.co_filename.startswith(PACKAGE):
            runs_hooks = frame.f_code
        frame = frame.f_back
    return False
