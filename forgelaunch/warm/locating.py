"""Where an import would find its module, asked without importing anything."""

import ast
import contextlib
import functools
import importlib.machinery
import os
import pathlib
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec

from forgelaunch import files, linux
from forgelaunch.warm import syntax

_MOST_FILES_OF_A_SMALL_PACKAGE = 20
_MEDDLES = re.compile(rb"environ|putenv|sys\.path")
# All that an expression may use for its value to be worked out here. None of it has an effect.
_PURE_ATTRIBUTES = {
    *("path", "join", "dirname", "abspath", "realpath", "normpath", "expanduser", "getcwd", "pardir", "curdir", "sep"),
    *("Path", "parent", "parents", "resolve", "absolute", "joinpath", "as_posix", "cwd"),
}
_PURE_NODES = (ast.Name, ast.Constant, ast.Attribute, ast.Call, ast.BinOp, ast.Subscript, ast.Load, ast.Div, ast.Add)
_PURE_NAMES = {"os": os, "osp": os.path, "pathlib": pathlib, "Path": pathlib.Path, "str": str}
_PURE_NAMES |= {name: getattr(os.path, name) for name in ("join", "dirname", "abspath", "realpath")}


def find(module: str, folders: Sequence[str]) -> ModuleSpec | None:
    """`folders` come before sys.path. Raises nothing."""
    first, *rest = module.split(".")
    with contextlib.suppress(Exception):
        spec = _top_level(first, folders)
        for part in rest:
            places = list(spec.submodule_search_locations or ()) if spec else []
            spec = importlib.machinery.PathFinder.find_spec(part, places)
        return spec
    return None


def is_installed(spec: ModuleSpec) -> bool:
    """An editable install is not: its files are the user's own."""
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return files.is_installed(place) or is_standard(spec)


def is_standard(spec: ModuleSpec) -> bool:
    origin = spec.origin or ""
    return origin in ("built-in", "frozen") or files.is_standard(origin)


def shadowing(names: Sequence[str], folders: Sequence[str]) -> str:
    """A file in `folders` that an import of one of `names` would find instead of what this process has."""
    for name in names:
        spec, loaded = importlib.machinery.PathFinder.find_spec(name, folders), sys.modules.get(name)
        ours = getattr(loaded, "__spec__", None)
        comes_first = loaded is None or (ours is not None and ours.has_location)  # a built-in module always wins
        if spec and spec.origin and comes_first and spec.origin != getattr(ours, "origin", None):
            return spec.origin
    return ""


def code_behind(function: str, package: ModuleSpec) -> list[ast.Module]:
    """The code that a call of an installed `function` may run, if that has to do with variables or imports.

    For a small package, such as dotenv, that is all of it. For a large one it is only the function's own text.
    """
    folders = list(package.submodule_search_locations or ())
    entries = list(pathlib.Path(folders[0]).iterdir()) if folders else [pathlib.Path(package.origin or "")]
    if len(entries) <= _MOST_FILES_OF_A_SMALL_PACKAGE:
        return list(filter(None, (_tree_if_it_meddles(str(each)) for each in entries)))
    module, _, name = function.rpartition(".")
    spec = find(module, ())
    tree = _tree_if_it_meddles(spec.origin) if spec and spec.origin else None
    definitions = [each for each in tree.body if getattr(each, "name", "") == name] if tree else []
    return [ast.Module(definitions, [])]


def evaluate_path(expression: ast.expr, known: Mapping[str, object]) -> object:
    """The value of an expression that only builds a path from `known` names; None for any other."""
    nodes = list(ast.walk(expression))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    if attributes <= _PURE_ATTRIBUTES and all(isinstance(node, _PURE_NODES) for node in nodes):
        with contextlib.suppress(Exception):
            return eval(compile(ast.Expression(expression), "", "eval"), {"__builtins__": {}, **_PURE_NAMES, **known})
    return None


def _top_level(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    for finder in sys.meta_path:  # an editable install may have a finder of its own
        is_by_path = finder is importlib.machinery.PathFinder
        is_harmless = is_by_path or getattr(finder, "__module__", "").startswith(
            ("_frozen", "__editable__", "editables")
        )
        if is_harmless and (spec := finder.find_spec(name, [*folders, *sys.path] if is_by_path else None)):
            return spec
    return None


@functools.cache
def _tree_if_it_meddles(path: str) -> ast.Module | None:
    source = linux.read_bytes(path) if path.endswith(".py") else b""
    return syntax.parse(source) if _MEDDLES.search(source) else None
