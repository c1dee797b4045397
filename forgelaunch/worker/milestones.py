"""When a script made its process group and took its first step."""

import math
from time import monotonic  # the script may patch `time`

from forgelaunch.worker import private
from forgelaunch.worker.steps import OptimizerSteps

_CLOSE_WATCH_S = 300.0


class Milestones:
    def __init__(self, steps: OptimizerSteps) -> None:
        self._began = monotonic()
        self._steps = steps
        self.joining_s: float | None = None
        self.group_s: float | None = None

    @property
    def first_step_s(self) -> float | None:
        return None if self._steps.first_at is None else self._steps.first_at - self._began

    @property
    def wants_close_watch(self) -> bool:
        return self.group_s is None and self.first_step_s is None and monotonic() - self._began < _CLOSE_WATCH_S

    def look(self, *, is_joining: bool = False) -> None:
        if self.group_s is not None:
            return
        if private.has_had_group():
            self.group_s = min(monotonic() - self._began, self.first_step_s or math.inf)
        if is_joining and self.joining_s is None:
            self.joining_s = monotonic() - self._began
