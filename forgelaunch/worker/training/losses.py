"""Following the loss, which alone can tell on which rank a NaN began. Pure."""

import math
from collections.abc import Callable

from forgelaunch.protocol.training import NotFinite

_LASTING_STEPS, _LASTING_AT_THE_END = 16, 4
_OVERFLOW_PATIENCE = 4  # a scaled loss may be infinite for a while, until GradScaler has lowered its scale


class Losses:
    def __init__(self, tell: Callable[[NotFinite], None]) -> None:
        self._tell = tell
        self._origin: tuple[int, str] | None = None  # the step and the line of the first loss that was not finite
        self._streak = 0.0
        self._step = self._in_this_step = 0
        self._in_a_step = 1
        self.has_told = False

    def take(self, loss: float, step: int, site: str) -> None:
        """A step that GradScaler skips is not counted, so `step` then stands still."""
        if step != self._step:
            self._in_a_step = self._in_a_step if self._origin else max(self._in_a_step, self._in_this_step)
            self._step, self._in_this_step = step, 0
        self._in_this_step += 1
        if math.isfinite(loss):
            self._streak = 0
            if self._origin and step > self._origin[0]:
                self._origin = None
            return
        self._origin = self._origin or (step, site)
        self._streak += 1 if math.isnan(loss) else 1 / _OVERFLOW_PATIENCE
        if self._streak >= _LASTING_STEPS * self._in_a_step:
            self.spoil(step, "")

    def spoil(self, step: int, parameter: str) -> None:
        """`parameter` has not been finite since `step`."""
        if not self.has_told:
            self.has_told = True
            loss_step, site = self._origin if self._origin and self._origin[0] <= step else (None, "")
            self._tell(NotFinite(step, loss_step, site, parameter))

    def finish(self) -> None:
        if self._streak >= _LASTING_AT_THE_END * self._in_a_step:
            self.spoil(self._step, "")
