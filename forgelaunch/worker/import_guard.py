"""Watches a warm worker's imports until the script has asked for all that the template has imported ahead.

Reading the source foresees nearly everything. This is for the rest: a variable that was set in a way that could not be
seen, and a module that dies of finding torch already there.
"""

import builtins
import os
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Any

from forgelaunch.files import is_installed
from forgelaunch.warm import conflicts
from forgelaunch.warm.prelude import Change
from forgelaunch.worker import private
from forgelaunch.worker.preload import Imported
from forgelaunch.worker.protocol import LONGEST_IMPORTS_S, ImportedTooEarly, Importing, tell_node

_TELL_S = 1.0


class ImportGuard:
    def __init__(self, ahead: Sequence[Imported], rank: int, inbox: str) -> None:
        self._ahead, self._rank, self._inbox = ahead, rank, inbox
        self._awaited = [each for each in ahead if not each.step.is_guess]  # a guess has the last run's variables
        self._original, self._pid = builtins.__import__, os.getpid()
        self._began = time.monotonic()
        self._variables: dict[str, str] = {}
        self._failure: BaseException | None = None
        self._failed_module = ""

    def install(self) -> None:
        for each in self._ahead:
            os.environ.update(each.record.written)
        self._variables = dict(os.environ)
        if self._awaited:
            builtins.__import__ = self._import

    def leave_if_cold_may_help(self, error: BaseException) -> None:
        """`error` is about to end the script. If this does not return, the node starts the rank again, cold."""
        is_early = time.monotonic() - self._began < LONGEST_IMPORTS_S / 2  # the node counts from a little sooner
        if error is self._failure and is_early and _may_come_of_order(error):
            self._tell(Importing(self._rank, self._failed_module))
            os._exit(1)

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level == 0:
            self._arrive_at(name, fromlist or ())
        is_scripts_own = globals is locals and globals is not None and globals.get("__name__") == "__main__"
        if not is_scripts_own or name in sys.modules or not self._is_at_the_start():
            return self._original(name, globals, locals, fromlist, level)
        self._tell(Importing(self._rank, name))
        try:
            return self._original(name, globals, locals, fromlist, level)
        except BaseException as error:
            self._failure, self._failed_module = error if self._is_at_the_start() else None, name
            raise
        finally:
            self._tell(Importing(self._rank, ""))

    def _arrive_at(self, name: str, fromlist: Sequence[str]) -> None:
        asked = [f"{name}.", *(f"{name}.{each}." for each in fromlist)]
        for each in [each for each in self._awaited if any(path.startswith(f"{each.step.module}.") for path in asked)]:
            self._awaited = [other for other in self._awaited if other is not each]
            changed = sorted({variable for variable, _ in self._variables.items() ^ os.environ.items()})
            changes = [Change(variable, "the script") for variable in changed]
            if reason := conflicts.find(changes, each.record, each.step.module, has_native_code=each.has_native_code):
                self._tell(ImportedTooEarly(each.step.key, reason))
        if not self._awaited and builtins.__import__ == self._import:
            builtins.__import__ = self._original

    def _is_at_the_start(self) -> bool:
        """A script may do all its work inside one import, and that is not to be done again."""
        return not private.has_had_group()

    def _tell(self, message: Importing | ImportedTooEarly) -> None:
        if os.getpid() == self._pid:
            tell_node(self._inbox, message, _TELL_S)


def _may_come_of_order(error: BaseException) -> bool:
    """A plain mistake in the user's code does not, and a second start would repeat what came before it."""
    if isinstance(error, ModuleNotFoundError | SyntaxError) or not isinstance(error, Exception):
        return False
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    importing = [code.co_filename for code in codes if code.co_name == "<module>"][-1]
    return isinstance(error, ImportError) or is_installed(importing) or "import" in str(error).lower()
