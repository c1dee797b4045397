"""When a script made its process group and took its first step, and what it had imported before the group."""

import itertools
import math
import os
import sys
from time import monotonic  # the script may patch `time`

from forgelaunch.files import is_installed
from forgelaunch.worker import private
from forgelaunch.worker.protocol import OwnImports
from forgelaunch.worker.steps import OptimizerSteps

_CLOSE_WATCH_S = 300.0
_MOST_MODULES = 2500  # so that their names fit one datagram


class Milestones:
    def __init__(self, steps: OptimizerSteps) -> None:
        self._began, self._variables = monotonic(), dict(os.environ)
        self._given = self._before_group = len(sys.modules)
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
        elif self.first_step_s is None:
            self._before_group = len(sys.modules)
        if is_joining and self.joining_s is None:
            self.joining_s = monotonic() - self._began

    def own_imports(self) -> OwnImports:
        """A module that comes after the group may have looked at it, and so is not for a template."""
        modules = itertools.islice(sys.modules.copy().items(), self._given, self._before_group)
        specs = ((name, getattr(module, "__dict__", {}).get("__spec__")) for name, module in modules)
        names = [name for name, spec in specs if spec and spec.name == name and is_installed(spec.origin or "")]
        changed = sorted({name for name, _ in self._variables.items() ^ os.environ.copy().items()})
        return OwnImports(tuple(names[:_MOST_MODULES]), tuple(changed))
