"""Following an import as it runs, so that it can be stopped before the first thing that is not known to be safe.

A listed package may be newer than the one that was tested, and may import optional packages that were not. So each
module that is about to run is checked, and so is each action that could make one process differ from another. The
import is stopped where it stands, and goes on from there in each worker. Nothing is undone, or done twice.
"""

import _imp
import contextlib
import functools
import importlib.machinery
import os
import random
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

from forgelaunch import files
from forgelaunch.template import allowed, validity
from forgelaunch.template.opening import is_listed

# torchrun and the node give these to each worker, so the template does not have them.
_RANKS_OWN = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+"
    r"|(NCCL|GLOO|TP)_SOCKET_IFNAME|FORGELAUNCH_\w+"
)
# Neither module raises an audit event for these.
_OF_OS = {"urandom": allowed.ENTROPY, "getrandom": allowed.ENTROPY, "getpid": allowed.PID, "getppid": allowed.PID}
_OF_SYS = {"argv": allowed.ARGUMENTS, "orig_argv": allowed.ARGUMENTS}
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Python's own machinery: for imports, for the source lines of a stack, and for finding a library or the temp folder.
_MACHINERY = ("importlib._bootstrap", "_frozen_importlib", "zipimport", "linecache", "ctypes.util")


@dataclass
class ImportRecord:
    """What the imports have depended on, and what they have left for each worker to renew."""

    variables: set[str] = field(default_factory=set)
    files: dict[str, validity.Stamp] = field(default_factory=dict)
    sought: set[str] = field(default_factory=set)
    """The top-level modules that were looked for, whether or not they were found."""
    generators: list[random.Random] = field(default_factory=list)
    """Those that nobody has seeded."""
    unknown_draw: str = ""
    """The package that was being imported when a global generator was used. That shows only afterwards."""


class Observer:
    def __init__(self, script_folder: str, stop: Callable[[str, bool], None]) -> None:
        """`stop` gets the reason, and whether that is a module which is not listed. Nothing is observed meanwhile."""
        self._script_folder, self._stop = script_folder, stop
        self.record = ImportRecord()
        self._patches = contextlib.ExitStack()
        self._is_on = self._is_vouched_for = False
        self._package, self._generators = "", _global_generators()
        self._harmless_events: set[str] = set()
        self._hook = functools.partial(self._audit)
        sys.addaudithook(self._hook)

    @contextlib.contextmanager
    def observing(self, *, is_vouched_for: bool) -> Iterator[None]:
        """What the user has vouched for may do anything but read what differs between launches or workers."""
        self._is_vouched_for, self._generators = is_vouched_for, _global_generators()
        self._switch_on()
        try:
            yield
        finally:
            self._switch_off()

    def stop_once(self, is_due: Callable[[], bool], stop: Callable[[], None]) -> None:
        """Let an import that was stopped go on unobserved, up to the first module after `is_due` has come true."""

        def audit(event: str, _: object) -> None:
            if event == "import" and is_due():
                stop()

        self._redirect(audit)

    def close(self) -> None:
        """An audit hook cannot be removed. It is made a call of a built-in, so that no Python code runs for it."""
        self._redirect(slice)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As a finder, it finds nothing. It stops an import before that looks at a file of the user's."""
        if not self._is_on:
            return
        if (package := name.partition(".")[0]) != self._package:
            self._check_generators()
            self._package = package
        if path is None:
            self.record.sought.add(name)
            if self._is_vouched_for:
                return
            if found := validity.users_module(name, [self._script_folder]):
                _imp.release_lock()  # or no other thread of a fork could import anything
                try:
                    self._stop_before(f"{found} has the name of a module that is imported", is_module=True)
                finally:
                    _imp.acquire_lock()

    def _redirect(self, hook: Callable[[Any, Any], object]) -> None:
        self._hook.__setstate__((hook, (), None, None))  # type: ignore[attr-defined]

    def _switch_on(self) -> None:
        undo, plain, seed, entropy = self._patches, type(os.environ), random.Random.seed, vars(random)["_urandom"]
        observer = self

        class Environment(plain):  # type: ignore[valid-type, misc]
            def __getitem__(self, name: str) -> Any:
                observer._read_variable(name)
                return plain.__getitem__(self, name)

            def __iter__(self) -> Any:
                observer._act(allowed.ALL_VARIABLES)
                return plain.__iter__(self)

        def observed_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._seed(generator, is_given=a is not None)
            seed(generator, a, version)

        def observed_entropy(size: int) -> Any:
            self._act(allowed.ENTROPY)
            return entropy(size)

        for owner, name, value in (
            (os.environ, "__class__", Environment),
            (random.Random, "seed", observed_seed),
            (random, "_urandom", observed_entropy),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        self._hide(os, _OF_OS)
        self._hide(sys, _OF_SYS)
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)
        # A new list, since an import may be going through the old one.
        undo.callback(lambda: setattr(sys, "meta_path", [each for each in sys.meta_path if each is not self]))
        self._is_on = True

    def _switch_off(self) -> None:
        if self._is_on:
            self._check_generators()
        self._is_on = False
        self._patches.close()

    def _hide(self, module: ModuleType, actions: dict[str, str]) -> None:
        """Whoever asks for one of these attributes gets the real one, so nothing of ours is left in a package."""
        hidden = {name: vars(module).pop(name) for name in actions if name in vars(module)}

        def find(name: str) -> Any:
            if name not in hidden:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            self._act(actions[name])
            return vars(module).get(name, hidden[name])

        vars(module)["__getattr__"] = find
        self._patches.callback(lambda: (vars(module).update(hidden), vars(module).pop("__getattr__")))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self._harmless_events or not self._is_on:
            return
        if event == "exec":
            self._run_code(getattr(arguments[0], "co_filename", ""))
        elif event == "import":
            self._run_code(arguments[1] or "")  # only an extension module comes with its path
        elif event == "open":
            self._open(arguments[0], arguments[2])
        elif event in ("os.listdir", "os.scandir"):
            self._open(arguments[0], os.O_RDONLY)
        elif event.startswith(allowed.HARMLESS_EVENTS):
            self._harmless_events.add(event)
        else:
            self._act(event)

    def _run_code(self, path: str) -> None:
        if not path.startswith(os.sep) or path.endswith(allowed.GENERATED_MODULE):
            return
        if (
            sys._getframe(2).f_globals.get("__name__") == "forgelaunch.template.ahead"
        ):  # a step, at its line in the script
            return
        if not (self._is_vouched_for or is_listed(path) or path.startswith(_OWN_FOLDER)):
            self._stop_before(f"{files.package_of(path) or path} is not known to be safe", is_module=True)
        else:
            self.record.files[path] = validity.stamp(path)

    def _open(self, file: object, flags: int) -> None:
        if not isinstance(file, str | bytes | os.PathLike) or str(file).endswith(".pyc") or not _actor():
            return
        path = os.path.abspath(os.fsdecode(file))
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._act(allowed.WRITES)
            return
        if path in sys.path:  # what may be found there is checked by name
            return
        if not (files.is_installed(path) or files.is_standard(path)):
            self._act(allowed.READS)
        if self._is_on and not path.startswith(("/proc/", "/sys/", "/dev/")):
            self.record.files.setdefault(path, validity.stamp(path))

    def _read_variable(self, name: object) -> None:
        if not isinstance(name, str) or not (actor := _actor()) or allowed.is_known(allowed.ALL_VARIABLES, actor):
            return
        if _RANKS_OWN.fullmatch(name):
            self._stop_before(f"{actor} reads {name}, which differs between workers")
        elif self._is_on:
            self.record.variables.add(name)

    def _seed(self, generator: random.Random, *, is_given: bool) -> None:
        if not is_given:
            self._act(allowed.GENERATOR)
        if self._is_on:
            others = [each for each in self.record.generators if each is not generator]
            self.record.generators = others if is_given else [*others, generator]

    def _act(self, action: str) -> None:
        is_waived = self._is_vouched_for and action not in (allowed.ARGUMENTS, allowed.ALL_VARIABLES)
        if not is_waived and (actor := _actor()) and not allowed.is_known(action, actor):
            self._stop_before(f"{actor} {action}" if " " in action else f"{actor} calls {action}")

    def _stop_before(self, reason: str, *, is_module: bool = False) -> None:
        if self._is_on:
            self._switch_off()
            self._stop(reason, is_module)

    def _check_generators(self) -> None:
        before, self._generators = self._generators, _global_generators()
        has_drawn = any(self._generators[name] != state for name, state in before.items())
        has_drawn |= "numpy" not in before and "numpy" in self._generators and _is_numpy_seeded()
        was_expected = self._is_vouched_for or allowed.may_draw(self._package)
        if has_drawn and not was_expected:
            self.record.unknown_draw = self._package


def has_whole_torch() -> bool:
    return "torch" in sys.modules and not getattr(sys.modules["torch"].__spec__, "_initializing", False)


def _global_generators() -> dict[str, object]:
    """Enough of each one's state to tell that it was used."""
    states: dict[str, object] = {"random": random.getstate()}
    if numpys := vars(sys.modules.get("numpy.random", random)).get("get_state"):
        _, key, position, *_ = numpys()
        states["numpy"] = key[0], position
    if has_whole_torch():
        states["torch"] = sys.modules["torch"].default_generator.get_state()[:32].tolist()
    return states


def _is_numpy_seeded() -> bool:
    """By the package that has just imported it. Seeding drops the entropy with which it was made."""
    return getattr(sys.modules["numpy.random"].get_bit_generator(), "_seed_seq", True) is None


def _actor() -> str:
    """The module on whose behalf the standard library is acting. Empty if that is Python's own machinery."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        name, code = frame.f_globals.get("__name__", ""), frame.f_code
        if name.startswith(_MACHINERY) or code.co_name == "_get_default_tempdir":
            return ""
        if name != __name__ and (code.co_name == "<module>" or name.partition(".")[0] not in sys.stdlib_module_names):
            return str(name) or "generated code"
        frame = frame.f_back
    return ""
