"""Knowing when the script waits for a DataLoader, without a look at its frames."""

import _thread
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from forgelaunch.worker import activity, private


class Loaders:
    def __init__(self, reporting_errors: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._reporting_errors = reporting_errors
        self.is_waiting = False
        """Whether the main thread is. A thread that fetches ahead holds nothing up."""
        self._main = _thread.get_ident()
        self._is_installed = False
        self._stream: Any = None

    def is_hidden(self) -> bool:
        """Whether the script's GPU still has work, so that a wait costs nothing. For the watch's thread."""
        if self._stream is None:
            return False
        activity.spare_graph_captures()
        return not self._stream.query()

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
            if activity.cuda_is_initialized():
                self._find_stream()
            was_waiting, self.is_waiting = self.is_waiting, True
            try:
                return fetch(iterator)
            finally:
                self.is_waiting = was_waiting

        kind.__next__ = noted

    def _find_stream(self) -> None:
        """Only the script's thread knows its device. The default stream is the one that no graph can capture."""
        with self._reporting_errors():
            cuda = sys.modules["torch.cuda"]
            device = cuda.current_device()
            if (self._stream is None or self._stream.device_index != device) and private.has_context(device):
                self._stream = cuda.default_stream(device)
