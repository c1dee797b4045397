"""The template's imports, and whether they leave it fit to be forked."""

import contextlib
import gc
import importlib
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import NoReturn

from forgelaunch import wire
from forgelaunch.warm import conflicts, locating, prelude, recording
from forgelaunch.warm.lessons import Lessons
from forgelaunch.warm.prelude import TORCH, Prelude, Step
from forgelaunch.warm.recording import ReadsRanksVariable, Record
from forgelaunch.worker import survey
from forgelaunch.worker.protocol import Entry, Load, Surveyed

_ALWAYS = (TORCH, "torch.distributed.run", "forgelaunch.worker.start", "forgelaunch.worker.torchrun")
_DYNAMO = "torch._dynamo"  # every optimizer imports it
_MOST_LEFT_OUT = 3  # each costs the first start another template


@dataclass(frozen=True)
class Imported:
    step: Step
    record: Record
    has_native_code: bool


class _StartAgain(Exception):
    """This template has imported something that the workers must not find."""


class Preloaded:
    def __init__(self, load: Load) -> None:
        self._load = load
        self._user_files: dict[str, int] = {}
        self._torch_version = ""
        self._prelude = _read_prelude(load.entry)
        digest = self._prelude.digest()
        self._lessons = load.lessons if load.lessons.digest == digest else Lessons(digest)
        self.ahead: list[Imported] = []
        """What has been imported for the script."""
        self.unforkable = ""
        gc.disable()
        try:
            self._facts = self._import_all()
        except _StartAgain:
            self._facts = Surveyed(stale=True)
        except BaseException:
            self._facts = Surveyed(torch=self._torch_version, error=traceback.format_exc()[-8000:])
        # Frozen objects are never scanned, so the workers go on sharing their pages, and exit sooner.
        gc.freeze()
        gc.enable()

    def survey(self, *, reads_again: bool) -> Surveyed:
        stale = self._facts.stale or any(_modified(path) != when for path, when in self._user_files.items())
        if reads_again and not stale:
            importlib.invalidate_caches()
            stale = _read_prelude(self._load.entry) != self._prelude
        return replace(self._facts, unforkable=self.unforkable, stale=stale, lessons=self._lessons)

    @property
    def _is_warm(self) -> bool:
        return self._load.entry is not None and (self._load.insists or not self._lessons.cold_reason)

    def _import_all(self) -> Surveyed:
        with _quick_frame_lookup(), _arguments_of(self._load.entry):
            for step in self._steps():
                if self._is_warm:
                    self._import_ahead(step)
            for name in _ALWAYS:
                importlib.import_module(name)
        facts, culprit = survey.ask_a_fork(), "importing torch"
        self._torch_version, before = facts["torch"], recording.what_a_fork_loses()
        if self._is_warm and self._load.preload:
            self._import_users()
            facts, culprit = survey.ask_a_fork(), "preloading " + ", ".join(self._load.preload)
        if facts.pop("cuda_started") or survey.driver_is_initialized():
            self.unforkable = f"{culprit} initializes CUDA"
        elif threading.active_count() > 1 or recording.what_a_fork_loses()[recording.THREAD] - before[recording.THREAD]:
            self.unforkable = f"{culprit} {recording.THREAD}"
        return wire.load(Surveyed, facts)

    def _steps(self) -> Iterator[Step]:
        """Those of the script in its own order, then torch and its compiler if they were not among them."""
        left_out, found = self._lessons.left_out, self._prelude
        for step in found.steps:
            if step.key == TORCH or (step.key not in left_out and len(left_out) < _MOST_LEFT_OUT):
                yield step
        if TORCH not in sys.modules and self._is_warm:
            if found.barrier:
                self._go_cold(f"{found.barrier} before torch is imported")
            yield found.later_step(TORCH)
        if found.may_need_compiler and _DYNAMO not in sys.modules and _DYNAMO not in left_out:
            yield found.later_step(_DYNAMO)

    def _import_ahead(self, step: Step) -> None:
        """Raises _StartAgain."""
        is_torchs, known = step.key in (TORCH, _DYNAMO), set(sys.modules)
        before, had_torch = recording.what_a_fork_loses(), TORCH in sys.modules
        try:
            with recording.recording(allows_ranks_variables=is_torchs) as record:
                __import__(step.module, fromlist=step.names)
        except ReadsRanksVariable as error:
            self._leave_out(step, f"it {error}")
        except BaseException:
            if step.key == TORCH:
                raise
            self._leave_out(step, "")  # the worker will meet the error as the script expects to
        if not (new := self._note_files(known)):
            return
        native = step.key == _DYNAMO or any(map(_is_native, new))
        names = [*record.sought, *(name for name in sys.modules if "." not in name and not had_torch)]
        reason = conflicts.find(step.changes, record, step.module, has_native_code=native) or _shadowed(names, step)
        if reason and step.key == TORCH:
            self._go_cold(reason)
        elif reason:  # if it brought the compiler in, a further template might only find the same of that
            self._leave_out(step, reason, *([_DYNAMO] if _DYNAMO in sys.modules.keys() - known else []))
        elif not is_torchs and (harm := _harm_to_forks(before)):
            self._leave_out(step, harm)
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
                self._leave_out(replace(step, names=()), reason)
            self.ahead.append(Imported(Step(name), record, has_native_code=False))
        del sys.path[: len(folders)]
        self._note_files(known)

    def _note_files(self, known: set[str]) -> list[str]:
        """The files of the modules that are new. The user's own must be read again if they change."""
        modules = (sys.modules[name] for name in sys.modules.keys() - known)
        files = [path for module in modules if isinstance(path := getattr(module, "__dict__", {}).get("__file__"), str)]
        self._user_files |= {path: _modified(path) for path in files if "-packages/" not in path}
        return files

    def _go_cold(self, reason: str) -> None:
        if not self._load.insists:
            self._lessons = replace(self._lessons, cold_reason=reason)

    def _leave_out(self, step: Step, reason: str, *also: str) -> NoReturn:
        keys = [step.key, *also]
        self._lessons = replace(self._lessons, left_out=self._lessons.left_out | dict.fromkeys(keys, reason))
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
        survey.fork_once()  # thread pools that know about fork, such as OpenBLAS's, end at the first one
        now = recording.what_a_fork_loses()
    return next((f"it {what}" for what in now if now[what] - before[what]), "")


def _is_native(path: str) -> bool:
    return path.endswith(".so") and "-packages/" in path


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


@contextlib.contextmanager
def _quick_frame_lookup() -> Iterator[None]:
    """torch asks for the module of each frame that registers an operator, and inspect searches them all for it."""
    search = inspect.getmodule

    def getmodule(object: object, _filename: str | None = None) -> ModuleType | None:
        named = sys.modules.get(object.f_globals.get("__name__", "")) if inspect.isframe(object) else None
        return named or search(object, _filename)

    inspect.getmodule = getmodule
    try:
        yield
    finally:
        inspect.getmodule = search


def _modified(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0
