"""The template's imports, and whether they leave it fit to be forked."""

import contextlib
import gc
import importlib
import importlib.machinery
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any, NoReturn

from forgelaunch.files import is_installed
from forgelaunch.values import frozen
from forgelaunch.warm import conflicts, lessons, locating, prelude, recording, validity
from forgelaunch.warm.lessons import Lessons
from forgelaunch.warm.prelude import TORCH, Change, Prelude, Step
from forgelaunch.warm.recording import ReadsRanksVariable, Record
from forgelaunch.worker import survey
from forgelaunch.worker.protocol import Entry, Load, Loaded

_DYNAMO = "torch._dynamo"  # every optimizer imports it
_MOST_RESTARTS = 5  # each module that is left out costs the first start another template


@frozen()
class Imported:
    step: Step
    record: Record
    has_native_code: bool


class _StartAgain(Exception):
    """This template has imported something that the workers must not find."""


class _StartCold(Exception):
    """The base will say what is wrong with torch."""


class Preloaded:
    def __init__(self, load: Load, on_torch: Callable[[], None]) -> None:
        """`on_torch` is called as soon as torch is imported."""
        self._load = load
        self._user_files: dict[str, validity.Stamp] = {}
        self._prelude = _read_prelude(load.entry)
        digest = self._prelude.digest()
        self._lessons = load.lessons if load.lessons.digest == digest else Lessons(digest)
        self._is_stale, self._error = False, ""
        self._top_level_names: list[str] = []
        self._before_step: dict[str, set[object]] = {}
        self.ahead: list[Imported] = []
        """What has been imported for the script."""
        self.records: list[Record] = []
        """Of those imports, and of our own."""
        self.unforkable = self.not_kept = ""

        def after_torch() -> None:
            self._before_step.get(recording.SEED, set()).add(sys.modules[TORCH].initial_seed())  # torch's own
            on_torch()

        variables = dict(os.environ)
        gc.disable()
        try:
            with survey.quick_frame_lookup(), _arguments_of(load.entry), _after_importing_torch(after_torch):
                self._import_all()
        except _StartCold:
            self.unforkable = "torch cannot be imported ahead"
        except _StartAgain:
            self._is_stale = True
        except BaseException:
            self._error = traceback.format_exc()[-8000:]
        recording.replace_environment(variables)  # a warm worker sets what the imports wrote, and a cold one must not
        survey.freeze()

    @property
    def is_fit_to_keep(self) -> bool:
        return self._is_warm and not (self._is_stale or self._error or self.unforkable)

    def check(self, *, reads_again: bool) -> Loaded:
        stale = self._is_stale or (reads_again and bool(self.why_unfit_for(self._load)))
        return Loaded(self._lessons, self.unforkable, stale, self._error, not_kept=self.not_kept)

    def why_unfit_for(self, load: Load) -> str:
        """For a later attempt, or another launch of the same script. Empty if it still fits."""
        importlib.invalidate_caches()
        if path := validity.changed_file(self._user_files):
            return f"{path} has changed"
        if _read_prelude(load.entry) != self._prelude:
            return "the script's imports or variables have changed"
        learnt, own = load.lessons, self._lessons
        if learnt.digest == own.digest and (
            learnt.cold_reason != own.cold_reason or learnt.left_out.keys() - own.left_out
        ):
            return "the last run showed that it has imported too much"
        if any(each.step.is_guess for each in self.ahead) and _arguments(load) != _arguments(self._load):
            return "it has imported what the script needed with other arguments"
        if self._is_warm and not load.insists:
            return _shadowed(self._top_level_names, self._prelude.later_step("the template"))
        return ""

    @property
    def _is_warm(self) -> bool:
        return self._load.insists or not self._lessons.cold_reason

    def _import_all(self) -> None:
        for step in self._steps():
            if self._is_warm:
                self._import_ahead(step)
        if not self._is_warm:
            return
        with recording.recording(allows_ranks_variables=True) as record:
            survey.import_own_modules()
        self.records.append(record)
        culprit, is_spoilt = "importing torch", survey.fork_is_spoilt()
        threads = recording.what_a_fork_loses()[recording.THREAD]
        if self._load.preload:
            self._import_users()
            culprit, is_spoilt = "preloading " + ", ".join(self._load.preload), survey.fork_is_spoilt()
        if is_spoilt or survey.has_touched_cuda():
            self.unforkable = f"{culprit} initializes CUDA"
        elif threading.active_count() > 1 or recording.what_a_fork_loses()[recording.THREAD] - threads:
            self.unforkable = f"{culprit} {recording.THREAD}"

    def _steps(self) -> Iterator[Step]:
        """Those of the script in its own order, then torch and its compiler if they were not among them."""
        left_out, found = self._lessons.left_out, self._prelude
        written: tuple[Change, ...] = ()  # by those that are left out, and which a later step was to come after
        has_met_one = False
        for step in found.steps:
            if self._is_left_out(step):
                written += tuple(Change(name, step.module) for name in self._lessons.written.get(step.key, ()))
                has_met_one = True
            elif step.key == TORCH or not (has_met_one and self._has_tried_enough()):
                yield replace(step, changes=step.changes + written)
        found = replace(found, changes=found.changes + written)
        if TORCH not in sys.modules and self._is_warm:
            if found.barrier:
                self._go_cold(f"{found.barrier} before torch is imported")
            yield found.later_step(TORCH)
        last_run = self._lessons.last_run
        if last_run.arguments == _arguments(self._load):
            guesses = found.guesses(last_run.modules, last_run.variables)
            yield from (step for step in guesses if not (self._is_left_out(step) or self._has_tried_enough()))
        if found.may_need_compiler and _DYNAMO not in sys.modules and _DYNAMO not in left_out:
            yield found.later_step(_DYNAMO)

    def _is_left_out(self, step: Step) -> bool:
        """A module cannot be imported without the packages around it."""
        left_out = self._lessons.left_out
        return step.key in left_out or any(f"{step.module}.".startswith(f"{key}.") for key in left_out)

    def _has_tried_enough(self) -> bool:
        return self._lessons.restarts >= _MOST_RESTARTS

    def _import_ahead(self, step: Step) -> None:
        """Raises _StartAgain."""
        is_torchs, known = step.key in (TORCH, _DYNAMO), set(sys.modules)
        before, had_torch = recording.what_a_fork_loses(), TORCH in sys.modules
        self._before_step = before
        try:
            with recording.recording(allows_ranks_variables=is_torchs) as record:
                __import__(step.module, fromlist=step.names)
                for name in step.submodules:
                    importlib.import_module(name)
        except ReadsRanksVariable as error:
            self._leave_out(step, record, f"it {error}", *([] if step.module in sys.modules else [step.module]))
        except BaseException:  # the worker will meet the error as the script expects to
            if step.key != TORCH:
                self._leave_out(step, record, "")
            raise _StartCold from None
        self.records.append(record)
        if not (new := self._note_files(known)):
            return
        native = step.key == _DYNAMO or any(map(_is_native, new))
        names = [*record.sought, *(name for name in sys.modules if "." not in name and not had_torch)]
        reason = conflicts.find(step.changes, record, step.module, has_native_code=native) or _shadowed(names, step)
        self._top_level_names += names
        if reason and step.key == TORCH:
            self._go_cold(reason)
        elif reason:  # if it brought the compiler in, a further template might only find the same of that
            self._leave_out(step, record, reason, *([_DYNAMO] if _DYNAMO in sys.modules.keys() - known else []))
        elif step.is_guess and record.written:
            self._leave_out(step, record, "")
        elif not is_torchs and (harm := _harm_to_forks(before)):
            self._leave_out(step, record, harm)
        self.ahead.append(Imported(step, replace(record, written={}) if step.key == _DYNAMO else record, native))

    def _import_users(self) -> None:
        known, folders = set(sys.modules), list(self._prelude.folders)
        sys.path[:0] = folders
        for name in (name for name in self._load.preload if name not in self._lessons.left_out):
            with recording.recording(allows_ranks_variables=True) as record:
                importlib.import_module(name)
            own_file = os.path.basename(getattr(sys.modules[name], "__file__", None) or "")
            step = self._prelude.later_step(name)
            step = next((each for each in self._prelude.steps if each.module == name), step)
            changes = [each for each in step.changes if each.file != own_file]
            if not self._load.insists and (reason := conflicts.find(changes, record, name, has_native_code=False)):
                self._leave_out(replace(step, names=()), record, reason)
            self.records.append(record)
            self.ahead.append(Imported(Step(name), record, has_native_code=False))
        del sys.path[: len(folders)]
        self._note_files(known)

    def _note_files(self, known: set[str]) -> list[str]:
        """The files of the modules that are new. The user's own must be read again if they change."""
        modules = (sys.modules[name] for name in sys.modules.keys() - known)
        files = [path for module in modules if isinstance(path := getattr(module, "__dict__", {}).get("__file__"), str)]
        self._user_files |= {path: validity.stamp(path) for path in files if not is_installed(path)}
        return files

    def _go_cold(self, reason: str) -> None:
        if not self._load.insists:
            self._lessons = replace(self._lessons, cold_reason=reason)

    def _leave_out(self, step: Step, record: Record, reason: str, *also: str) -> NoReturn:
        keys = [step.key, *also]
        self._lessons = replace(
            self._lessons,
            left_out=self._lessons.left_out | dict.fromkeys(keys, reason),
            written=self._lessons.written | {step.key: tuple(record.written)},
            restarts=self._lessons.restarts + 1,
        )
        raise _StartAgain


def _read_prelude(entry: Entry | None) -> Prelude:
    if entry is None:
        return Prelude()
    search_path = entry.search_path(os.getcwd())
    try:
        if entry.kind == "module":
            return prelude.of_module(entry.target, search_path)
        return prelude.of_script(os.path.abspath(entry.target), search_path)
    except Exception as error:
        return Prelude(barrier=f"the script could not be read ({type(error).__name__}), and may do anything")


def _shadowed(names: list[str], step: Step) -> str:
    """A fresh interpreter would import the user's file where a fork already has the library's."""
    ours = ("__main__", "__mp_main__", "forgelaunch")
    path = locating.shadowing([name for name in dict.fromkeys(names) if name not in ours], step.folders)
    return f"{path} has the name of a module that {step.module} imports" if path else ""


def _harm_to_forks(before: dict[str, set[object]]) -> str:
    """Why the import that has just ended must be made by each worker itself. Empty if it need not."""
    if survey.has_touched_cuda():
        return "it initializes CUDA"
    now = recording.what_a_fork_loses()
    if now[recording.THREAD] - before[recording.THREAD]:
        survey.fork_is_spoilt()  # which ends the threads that know about fork
        now = recording.what_a_fork_loses()
    return next((f"it {what}" for what in now if now[what] - before[what]), "")


def _is_native(path: str) -> bool:
    return path.endswith(".so") and is_installed(path)


@contextlib.contextmanager
def _arguments_of(entry: Entry | None) -> Iterator[None]:
    """A module may read the script's arguments when it is imported."""
    own = sys.argv
    if entry:
        sys.argv = ["-m" if entry.kind == "module" else entry.target, *entry.arguments]
    try:
        yield
    finally:
        sys.argv = own


def _arguments(load: Load) -> str:
    return lessons.digest_of(load.entry.arguments if load.entry else ())


@contextlib.contextmanager
def _after_importing_torch(call: Callable[[], None]) -> Iterator[None]:
    """Whoever imports it. If sitecustomize already has, that is now."""

    class Finder:
        @staticmethod
        def find_spec(name: str, path: object = None, target: object = None) -> Any:
            if name != TORCH or (spec := importlib.machinery.PathFinder.find_spec(name)) is None:
                return None
            loader: Any = spec.loader

            def execute(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                call()

            loader.exec_module = execute
            return spec

    if TORCH in sys.modules:
        call()
    place = sys.meta_path.index(importlib.machinery.PathFinder)
    sys.meta_path.insert(place, Finder)
    try:
        yield
    finally:
        sys.meta_path.remove(Finder)
