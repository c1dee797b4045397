"""Knowing when the script waits for a DataLoader, without a look at its frames."""

import _thread
import functools
import sys
from typing import Any

from forgelaunch.worker import private


class Loaders:
    def __init__(self) -> None:
        self.is_waiting = False
        """Whether the main thread is. A thread that fetches ahead holds nothing up."""
        self._main = _thread.get_ident()
        self._is_installed = False

    def install(self) -> None:
        """Does nothing until the script has imported torch."""
        if self._is_installed or (kind := private.loader_iterator()) is None:
            return
        self._is_installed, fetch = True, kind.__next__
        is_compiling = sys.modules["torch.compiler"].is_compiling

        @functools.wraps(fetch)
        def noted(iterator: Any) -> Any:
            if is_compiling() or _thread.get_ident() != self._main:
                return fetch(iterator)
            was_waiting, self.is_waiting = self.is_waiting, True
            try:
                return fetch(iterator)
            finally:
                self.is_waiting = was_waiting

        kind.__next__ = noted
