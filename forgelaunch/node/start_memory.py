"""The lessons of one script on this node. A home folder that stalls costs only the time that they would have saved."""

import contextlib
import os
from dataclasses import replace

from forgelaunch.control.orders import NodeConfig
from forgelaunch.waiting import call_within
from forgelaunch.warm import lessons
from forgelaunch.warm.lessons import Lessons
from forgelaunch.warm.prelude import TORCH

_RECALL_S, _REMEMBER_S = 0.5, 0.1


class StartMemory:
    def __init__(self, config: NodeConfig) -> None:
        target = os.path.join(config.folder, config.entry.target) if config.entry else ""
        self._path = lessons.path_for(config.python, target, *config.preload)
        self.lessons = Lessons()
        if config.entry:
            with contextlib.suppress(TimeoutError):
                self.lessons = call_within(lambda: lessons.recall(self._path), _RECALL_S)

    def learn(self, learnt: Lessons) -> None:
        is_news = learnt != self.lessons and bool(learnt.left_out or learnt.cold_reason)
        self.lessons = learnt
        if is_news:
            with contextlib.suppress(TimeoutError):
                call_within(lambda: lessons.remember(self._path, learnt), _REMEMBER_S)

    def leave_out(self, step: str, reason: str) -> None:
        if step == TORCH:
            self.learn(replace(self.lessons, cold_reason=reason))
        else:
            self.learn(replace(self.lessons, left_out=self.lessons.left_out | {step: reason}))
