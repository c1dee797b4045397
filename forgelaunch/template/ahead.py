"""Running a script's opening in the template, and carrying its effects over into a worker."""

import atexit
import contextlib
import ctypes
import dataclasses
import enum
import functools
import gc
import importlib
import inspect
import io
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

from forgelaunch import linux
from forgelaunch.template import allowed, validity
from forgelaunch.template.fork_safety import ForkSafety
from forgelaunch.template.observer import Observer, has_whole_torch
from forgelaunch.template.opening import TORCH, ImportStep, Opening
from forgelaunch.worker import handoff


class ImportState(enum.Enum):
    IMPORTING = enum.auto()
    WARM = enum.auto()
    COLD = enum.auto()
    IN_WORKER = enum.auto()


class ImportsAhead:
    """Its `run` does not return in the template. `serve` is called instead, from wherever the importing has ended."""

    def __init__(
        self,
        opening: Opening,
        script_folder: str,
        preload: Sequence[str],
        *,
        after_torch: Callable[[], None],
        serve: Callable[[], None],
    ) -> None:
        """`after_torch` is called after the step that imports torch. `serve` returns only in a worker."""
        self._opening, self._script_folder, self._preload = opening, script_folder, preload
        self._after_torch, self._serve = after_torch, serve
        self._observer = Observer(script_folder, self._stop)
        self._step = ImportStep("")
        self._settings: list[ImportStep] = []
        self._before_step = dict(os.environ)
        self._written: dict[str, str | None] = {}
        self._unset: dict[str, str | None] = {}
        self._users_modules: set[str] = set()
        self._output = _Output()
        self._patches = contextlib.ExitStack()
        self._fork_safety = ForkSafety()
        self.state = ImportState.IMPORTING
        self.record = self._observer.record
        self.imported: list[str] = []
        self.end = opening.end
        """What has ended the importing, or has made the start cold."""
        self.error = ""
        """The traceback of the step that failed."""
        self.has_preload_failed = False

    def run(self) -> None:
        """Returns in a worker, with the step finished that was under way. Raises what that step raises there."""
        gc.disable()
        # An import cannot be seen to look for what we have loaded already.
        self.record.sought |= (loaded := handoff.loaded_since_our_start())
        if hidden := handoff.hidden_by(self._script_folder, loaded):
            self._go_cold(f"{min(hidden.values())} has the name of a module that is imported")
        for step in () if hidden else self._steps():
            had_torch = TORCH in sys.modules
            self._run(step)
            if self.state is not ImportState.IMPORTING:
                break
            if not had_torch and TORCH in sys.modules:
                self._after_torch()
        if self.state is not ImportState.IN_WORKER:
            self._finish()
        for name, value in self._unset.items():  # the script sets these itself, each in its turn
            linux.set_variable(name, value)

    def enter_worker(self) -> None:
        """Once the fork has the worker's variables and streams."""
        self.state = ImportState.IN_WORKER
        for generator in self.record.generators:
            generator.seed()
        allowed.renew()
        renew_interpreter(has_users_modules=bool(set(self._preload) - {TORCH}))
        self._unset = {step.variable: os.environ.get(step.variable) for step in self._settings}
        for step in self._settings:
            _execute(step)
        for name, value in self._written.items():
            linux.set_variable(name, value)
        self._output.replay()

    def why_outdated(self, opening: Opening) -> str:
        """Empty if a new template would import just the same."""
        if opening != self._opening:
            return "the script's imports have changed"
        if path := validity.changed_file(self.record.files):
            return f"{path} has changed"
        importlib.invalidate_caches()
        folders = [self._script_folder, *validity.users_folders()]
        found = (validity.users_module(name, folders) for name in self.record.sought)
        return next((f"{path} has come" for path in found if path and path not in self._users_modules), "")

    def _steps(self) -> Iterator[ImportStep]:
        yield from (step for step in self._opening.steps if not step.is_early)
        if self._preload and self._opening.has_every_import:  # the script has no use for torch, and cannot mind it
            yield ImportStep(f"import {TORCH}", TORCH)
        for name in self._preload:
            if name == TORCH or TORCH in sys.modules:
                yield ImportStep(f"import {name}", name, is_vouched_for=True)
        yield from (step for step in self._opening.steps if step.is_early and TORCH in sys.modules)

    def _run(self, step: ImportStep) -> None:
        self._step = step
        if step.variable:
            self._settings.append(step)
            _execute(step)
            return
        self._before_step = dict(os.environ)
        try:
            with self._patches as patches:
                patches.enter_context(shortcuts())
                patches.enter_context(self._output.capturing())
                patches.enter_context(_on_path(self._script_folder))
                patches.enter_context(self._observer.observing(is_vouched_for=step.is_vouched_for))
                _execute(step)
        except BaseException:
            if self.state is ImportState.IN_WORKER:
                raise
            self.error, self.has_preload_failed = traceback.format_exc()[-8000:], step.module in self._preload
            self._go_cold(f"`{step.source}` has failed")
        if self.state is ImportState.IMPORTING:
            self._note_writes()
            self.imported += [] if step.module.partition(".")[0] in sys.stdlib_module_names else [step.module]

    def _stop(self, reason: str, is_module: bool) -> None:
        """In the middle of a step."""
        self._patches.close()
        self._note_writes()
        if TORCH in sys.modules and not has_whole_torch():
            self._go_cold(f"torch's own import has met something unknown: {reason}")
            self._observer.stop_once(has_whole_torch, self._finish)  # torchrun and the health check need it
            return
        if TORCH not in sys.modules:
            self._go_cold(f"{reason}, and comes before torch")
        elif self._step.is_early and is_module:  # that module would run before its time
            self._go_cold(f"torch's compiler has met something unknown: {reason}")
        else:
            self.end = reason
            self.imported.append(f"part of {self._step.module}")
        self._finish()

    def _finish(self) -> None:
        self._observer.close()
        allowed.tidy()
        if self.state is ImportState.IMPORTING and (reason := self._why_cold()):
            self._go_cold(reason)
        if self.state is ImportState.IMPORTING:
            self.state = ImportState.WARM
            self.record.files |= validity.loaded_libraries_and_site_folders()
            folders = [self._script_folder, *validity.users_folders()]
            self._users_modules = {validity.users_module(name, folders) for name in self.record.sought}
        freeze()
        self._serve()

    def _why_cold(self) -> str:
        """What shows only after the fact."""
        if TORCH not in sys.modules:
            return f"{self.end} comes before any import of torch" if self.end else "the script does not import torch"
        if module := self.record.unknown_draw:
            return f"importing {module} {allowed.DRAWS}"
        if both := self._written.keys() & {step.variable for step in self._settings}:
            return f"both the script and one of its imports set {min(both)}"
        culprit = f"preloading {', '.join(self._preload)}" if set(self._preload) - {TORCH} else "an import"
        return f"{culprit} {harm}" if (harm := self._fork_safety.harm()) else ""

    def _go_cold(self, reason: str) -> None:
        if self.state is ImportState.IMPORTING:
            self.state, self.end, self.imported = ImportState.COLD, reason, []

    def _note_writes(self) -> None:
        changed = {name for name, _ in self._before_step.items() ^ os.environ.items()}
        self._written |= {name: os.environ.get(name) for name in changed}


class _Output:
    """What the imports print. Each worker prints it again, as its own imports would have."""

    def __init__(self) -> None:
        self._printed = {1: b"", 2: b""}

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        saved = {number: os.dup(number) for number in self._printed}
        for number in saved:
            os.dup2(file := linux.anonymous_file(), number)
            os.close(file)
        try:
            yield
        finally:
            for number, descriptor in saved.items():
                self._printed[number] += os.pread(number, os.fstat(number).st_size, 0)
                os.dup2(descriptor, number)
                os.close(descriptor)

    def replay(self) -> None:
        for number, data in self._printed.items():
            with open(number, "wb", closefd=False) as stream:
                stream.write(data)


def half_imported() -> list[str]:
    """The modules whose import has been stopped in the middle."""
    specs = ((name, vars(module).get("__spec__")) for name, module in sys.modules.items() if type(module) is ModuleType)
    return [name for name, spec in specs if getattr(spec, "_initializing", False)]


def freeze() -> None:
    """Frozen objects are never scanned, so forks go on sharing their pages."""
    gc.freeze()
    gc.enable()


@contextlib.contextmanager
def shortcuts() -> Iterator[None]:
    """Two ways to speed torch's import up, which give the same results.

    torch asks for the module of each frame that registers an operator, and inspect searches them all for it. It also
    defines the same dataclass for each operator, whose methods would be compiled each time.
    """
    search, compiled = inspect.getmodule, functools.cache(lambda text: compile(text, "<string>", "exec"))

    def getmodule(object: object, _filename: str | None = None) -> ModuleType | None:
        named = sys.modules.get(object.f_globals.get("__name__", "")) if inspect.isframe(object) else None
        return named or search(object, _filename)

    inspect.getmodule = getmodule
    vars(dataclasses)["exec"] = lambda text, *namespaces: exec(compiled(text), *namespaces)
    try:
        yield
    finally:
        inspect.getmodule = search
        del vars(dataclasses)["exec"]


@contextlib.contextmanager
def _on_path(folder: str) -> Iterator[None]:
    """Only during a step, since torchrun and the health checks must not find the user's files."""
    added = [folder] if folder else []
    sys.path[:0] = added
    try:
        yield
    finally:
        for each in added:
            sys.path.remove(each)


def _execute(step: ImportStep) -> None:
    """At its own line, for the sake of warnings and tracebacks."""
    exec(compile("\n" * (step.line - 1) + step.source, step.path, "exec"), {"__name__": step.importer, "os": os})


def renew_interpreter(*, has_users_modules: bool) -> None:
    """In a worker."""
    linecache.clearcache()  # the script may have been edited since the template read a line of it
    # What is frozen is never collected, so what the script's globals hold would never be closed.
    for each in filter(gc.is_tracked, (sys.modules["__main__"], vars(sys.modules["__main__"]))):
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(each))
        ctypes.pythonapi.PyObject_GC_Track(ctypes.py_object(each))
    atexit.register(gc.unfreeze if has_users_modules else _thaw_if_needed)
    encoding, errors = sys.stdin.encoding, sys.stdin.errors
    stdin = open(0, encoding=encoding, errors=errors, newline="\n", closefd=False)  # noqa: SIM115
    stdin.reconfigure(write_through=True)
    stdin.buffer.raw.name = "<stdin>"  # type: ignore[attr-defined]
    sys.stdin = sys.__stdin__ = stdin  # type: ignore[misc]


def _thaw_if_needed() -> None:
    """Thawing makes an exit take most of a second, which a restart would have to wait for.

    An open file may hang on a frozen object. nanobind, which Triton uses, reports what is frozen as a leak.
    """
    files = (each for each in gc.get_objects() if type(each) is io.BufferedWriter or type(each) is io.BufferedRandom)
    has_open_file = any(each.raw is not None and not each.closed for each in files)
    if has_open_file or any(kind.__module__ == "nanobind" for kind in type.__subclasses__(type)):
        gc.unfreeze()
