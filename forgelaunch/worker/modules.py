"""The modules that the script has imported, and acting at the moment at which it has imported torch."""

import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from forgelaunch.diagnosis.stacks import library_of
from forgelaunch.protocol.local import PACKAGE, Imports
from forgelaunch.worker import private

_MOST_FILES = _MOST_PACKAGES = 400


@functools.lru_cache(maxsize=8192)
def is_users(path: str) -> bool:
    return not path.startswith((PACKAGE, "<")) and not library_of(path)


def users_modules() -> dict[str, dict[str, Any]]:
    """Their namespaces, by path."""
    return {path: namespace for _, path, namespace in _loaded() if is_users(path)}


def imports() -> Imports:
    versions = {name: each.get("__version__") for name, path, each in _loaded() if library_of(path) == name}
    packages = sorted((name, str(version)[:40]) for name, version in versions.items() if isinstance(version, str))
    files = [path for path in users_modules() if path.endswith(".py") and len(path) < 300]
    return Imports(tuple(files[:_MOST_FILES]), dict(packages[:_MOST_PACKAGES]), sys.version.split()[0])


def _loaded() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Asking a lazy module for any attribute in the usual way would import it."""
    for name, module in sys.modules.copy().items():
        namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if isinstance(path := namespace.get("__file__"), str):
            yield name, path, namespace


def once_torch_is_imported(action: Callable[[], None]) -> None:
    """In the thread that imports it, before that goes on. So every rank counts from the script's first step."""
    if private.is_imported():
        action()
    else:
        # Not first, since behind a wrapper the first finder is calling us, and the import will go on with the second.
        sys.meta_path.insert(1, _TorchFinder(action))


class _TorchFinder:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if private.is_imported():  # by a loader that could not be followed
            self._act()
        if name != "torch" or self._is_searching or self not in sys.meta_path:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            vars(spec.loader)["exec_module"] = functools.partial(self._execute, spec.loader)
        return spec

    def _execute(self, loader: Any, module: ModuleType) -> None:
        del loader.exec_module
        loader.exec_module(module)
        self._act()

    def _act(self) -> None:
        """The list is replaced, since an import that is going through it would otherwise skip a finder."""
        if self in sys.meta_path:
            sys.meta_path = [each for each in sys.meta_path if each is not self]
            self._action()
