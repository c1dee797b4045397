"""The lessons of one script on this node. A home folder that stalls costs only the time that they would have saved."""

import contextlib
import os
from dataclasses import replace

from forgelaunch.control.orders import NodeConfig
from forgelaunch.diagnosis.fault import unique
from forgelaunch.waiting import call_within
from forgelaunch.warm import lessons
from forgelaunch.warm.lessons import LastRun, Lessons
from forgelaunch.warm.prelude import TORCH
from forgelaunch.worker.protocol import OwnImports

_RECALL_S, _REMEMBER_S = 0.5, 0.1


class StartMemory:
    def __init__(self, config: NodeConfig) -> None:
        target = os.path.join(config.folder, config.entry.target) if config.entry else ""
        self._path = lessons.path_for(config.python, target, *config.preload)
        self._arguments = lessons.digest_of(config.entry.arguments if config.entry else ())
        self.lessons = Lessons()
        if config.entry:
            with contextlib.suppress(TimeoutError):
                self.lessons = call_within(lambda: lessons.recall(self._path), _RECALL_S)

    def note_last_run(self, report: OwnImports) -> None:
        """A run that was given the earlier modules does not import them, so they are kept."""
        before = self.lessons.last_run if self.lessons.last_run.arguments == self._arguments else LastRun()
        modules, variables = unique([*before.modules, *report.modules]), unique([*before.variables, *report.variables])
        self.learn(replace(self.lessons, last_run=LastRun(modules, variables, self._arguments)))

    def take(self, templates: Lessons) -> None:
        """A kept template knows only of the runs before it."""
        is_same = templates.digest == self.lessons.digest
        self.learn(replace(templates, last_run=self.lessons.last_run) if is_same else templates)

    def learn(self, learnt: Lessons) -> None:
        is_news = learnt != self.lessons and bool(learnt.left_out or learnt.cold_reason or learnt.last_run.modules)
        self.lessons = learnt
        if is_news:
            with contextlib.suppress(TimeoutError):
                call_within(lambda: lessons.remember(self._path, learnt), _REMEMBER_S)

    def leave_out(self, step: str, reason: str) -> None:
        if step == TORCH:
            self.learn(replace(self.lessons, cold_reason=reason))
        else:
            self.learn(replace(self.lessons, left_out=self.lessons.left_out | {step: reason}))
