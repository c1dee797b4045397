"""Starts the watch in a Python process behind a wrapper, once that process imports torch.

This folder is put first in the wrapper's PYTHONPATH, so every interpreter that it starts loads this file. Those may be
of any age, and may have no forgelaunch. Nothing here may fail them, or do more than it must before torch is imported.
"""

import importlib
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 10)


class _TorchImportHook:
    """An import finder that finds nothing. Taking it off the list while an import goes through that would skip one."""

    def __init__(self) -> None:
        self._is_armed = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch" and self._is_armed:
            self._is_armed = False
            import contextlib

            with contextlib.suppress(Exception):  # the node tells of a rank from which no watch reports
                _start_watch()


def _start_watch() -> None:
    folder = sys.path.pop(0)  # the script's, whose files may have the names of modules that we import
    try:
        import runpy

        if "forgelaunch" not in sys.modules:
            runpy.run_path(os.path.join(_FOLDER, os.pardir, os.pardir, "template", "boot.py"))["load_package"]()
        handoff = importlib.import_module("forgelaunch.worker.handoff")
        handoff.start_injected_watch()
        handoff.forget_hidden(folder)
    finally:
        sys.path.insert(0, folder)


def _load_hidden_module() -> None:
    """The `sitecustomize` that Python would have found without this one. If there is none, it expects the error."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")


if sys.version_info >= _OLDEST_PYTHON:
    sys.meta_path.insert(0, _TorchImportHook())
_load_hidden_module()
