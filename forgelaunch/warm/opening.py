"""A script's opening: the imports that it is sure to make before it has done anything that could matter.

The source is read and never run. A module that is not on the list, such as one of the user's, is read in the same way.
The first statement that is not understood ends the opening.
"""

import ast
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path

from forgelaunch import files
from forgelaunch.warm import allowed, compiler, syntax
from forgelaunch.warm.statements import Names, is_inert, variable_set_by

TORCH = "torch"
_MOST_SOURCE_BYTES, _MOST_MODULES = 4 << 20, 200
_FOUND_BY_IMPORTING = ("distutils", "pip")  # setuptools' finder acts on being asked for these


@dataclass(frozen=True)
class Step:
    """One statement for the template to run: an import, or the setting of a variable to a literal value."""

    source: str
    module: str = ""
    variable: str = ""
    is_vouched_for: bool = False
    """By --preload."""
    is_early: bool = False
    """The script is sure to make this import, but only later."""
    importer: str = "__main__"
    path: str = field(default="<forgelaunch>", compare=False)
    line: int = field(default=1, compare=False)


@dataclass(frozen=True)
class Opening:
    steps: tuple[Step, ...] = ()
    end: str = field(default="", compare=False)
    """What came after the last step. Empty if the script was understood to its end."""
    has_every_import: bool = False
    """Nothing after it imports anything but the standard library and the modules that have been read."""


class _NotUnderstood(Exception):
    pass


def read(target: str, search_path: str, *, is_module: bool, vouched_for: Sequence[str] = ()) -> Opening:
    """`search_path` is what Python puts first in sys.path for the script `target`."""
    reader, end = _Reader(search_path, vouched_for), ""
    try:
        if is_module:
            reader.run_module(target)
        else:
            reader.run_script(os.path.abspath(target))
    except _NotUnderstood as error:
        end = str(error)
    if reader.script and compiler.may_come_early(
        reader.script, reader.sources, reader.followed, reader.is_accounted_for
    ):
        reader.steps.append(Step(f"import {compiler.MODULE}", compiler.MODULE, is_early=True))
    return Opening(tuple(reader.steps), end, reader.has_seen_every_package())


def is_listed(path: str) -> bool:
    """Whether the file or folder `path` is part of the standard library or of a listed package."""
    return files.is_standard(path) or files.package_of(path) in allowed.PACKAGES


class _Reader:
    def __init__(self, search_path: str, vouched_for: Sequence[str]) -> None:
        self._search_path, self._vouched_for = search_path, vouched_for
        self._names: dict[str, Names] = {}  # of each module that has been read, or is being read
        self.steps: list[Step] = []
        self.script: ast.Module | None = None
        self.sources: list[ast.Module] = []
        self.followed: set[ast.stmt] = set()
        """The imports of the opening, and the statements in it that set variables."""

    def run_script(self, path: str, package: str = "") -> None:
        self.script = self._parse(path)
        self._follow(self.script.body, "__main__", package, path)

    def run_module(self, name: str) -> None:
        package, spec = name.rpartition(".")[0], self._find(name)
        if spec and spec.submodule_search_locations is not None:
            package, spec = name, self._find(f"{name}.__main__")
        if not (spec and spec.origin):
            raise _NotUnderstood(f"{name} cannot be read")
        if package:
            self._import(Step(f"import {package}", package))
        self.run_script(spec.origin, package)

    def is_accounted_for(self, name: str) -> bool:
        """Whether the module `name` is listed or is among the `sources`, or `name` is defined in one of those."""
        is_definition = name.rpartition(".")[0] in self._names and self._find(name) is None
        return name in self._names or is_definition or self._is_listed(name)

    def has_seen_every_package(self) -> bool:
        nodes = (node for source in self.sources for node in ast.walk(source) if node not in self.followed)
        later = {name for node in nodes for name in syntax.imported(node)} - {*self._names, *self._vouched_for}
        return bool(self.script) and all(name.partition(".")[0] in sys.stdlib_module_names for name in later)

    def _follow(self, body: list[ast.stmt], module: str, package: str, path: str) -> None:
        names = self._names.setdefault(module, Names())
        for statement in body:
            place = Step("", importer=module, path=path, line=statement.lineno)
            try:
                if isinstance(statement, ast.Import | ast.ImportFrom):
                    self._follow_import(statement, package, place)
                    names.bind_imports(statement)
                    self.followed.add(statement)
                elif isinstance(statement, ast.If) and (taken := names.value_of(statement.test, module)) is not None:
                    self._follow(statement.body if taken else statement.orelse, module, package, path)
                elif setting := variable_set_by(statement, names):
                    self.steps.append(_at(place, setting[1], variable=setting[0]))
                    self.followed.add(statement)
                elif is_inert(statement, names):
                    names.bind_others(statement)
                else:
                    raise _NotUnderstood
            except _NotUnderstood as error:
                raise _NotUnderstood(str(error) or f"line {statement.lineno} of {_shown(path)}") from None

    def _follow_import(self, statement: ast.Import | ast.ImportFrom, package: str, place: Step) -> None:
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                self._import(_at(place, f"import {alias.name}", module=alias.name))
            return
        module = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
        wanted = [alias.name for alias in statement.names]
        if not self._import(_at(place, f"from {module} import {', '.join(wanted)}", module=module)):
            return
        if wanted == ["*"] and (spec := self._find(module)) and spec.submodule_search_locations is not None:
            raise _NotUnderstood
        for name in wanted:
            if name not in self._names[module] and self._find(f"{module}.{name}"):
                self._import(_at(place, f"import {module}.{name}", module=f"{module}.{name}"))

    def _import(self, step: Step) -> bool:
        """True if its module has been read, and False if it has become a step."""
        is_vouched_for = any(f"{step.module}.".startswith(f"{each}.") for each in self._vouched_for)
        if is_vouched_for or self._is_listed(step.module):
            if step.module != "__future__":
                self.steps.append(_at(step, step.source, module=step.module, is_vouched_for=is_vouched_for))
            return False
        parts = step.module.split(".")
        try:
            for length in range(1, len(parts) + 1):
                self._read_module(".".join(parts[:length]))
        except _NotUnderstood:
            if (spec := self._find(parts[0])) is None or files.is_installed(_place_of(spec)):
                raise _NotUnderstood(f"`import {parts[0]}` in {_shown(step.path)}") from None
            raise
        return True

    def _read_module(self, name: str) -> None:
        if name in self._names:
            return
        if (spec := self._find(name)) is None or len(self._names) > _MOST_MODULES:
            raise _NotUnderstood
        is_package = spec.submodule_search_locations is not None
        body = self._parse(spec.origin).body if spec.origin else []  # a namespace package has no file
        self._follow(body, name, name if is_package else name.rpartition(".")[0], spec.origin or "")

    def _parse(self, path: str) -> ast.Module:
        is_source = os.path.isfile(path) and os.path.getsize(path) < _MOST_SOURCE_BYTES
        if not is_source or (tree := syntax.parse(Path(path).read_bytes())) is None:
            raise _NotUnderstood(f"{_shown(path)}, which cannot be read,")
        self.sources.append(tree)
        return tree

    def _is_listed(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top == "forgelaunch":  # a worker has loaded this copy by its path
            return True
        is_named = top in allowed.PACKAGES or top in sys.stdlib_module_names
        spec = self._find(top) if is_named else None
        return spec is not None and (spec.origin in ("built-in", "frozen") or is_listed(_place_of(spec)))

    def _find(self, name: str) -> ModuleSpec | None:
        """As an import in a fresh interpreter would, without running the packages around it."""
        parent, _, last = name.rpartition(".")
        if parent:
            around = self._find(parent)
            return _find_in(last, list(around.submodule_search_locations or ())) if around else None
        for finder in sys.meta_path:  # an editable install may have a finder of its own
            if finder is importlib.machinery.PathFinder:
                spec = _find_in(name, [self._search_path, *sys.path])
            else:
                spec = None if name in _FOUND_BY_IMPORTING else finder.find_spec(name, None)
            if spec:
                return spec
        return None


def _find_in(name: str, folders: list[str]) -> ModuleSpec | None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec and spec.origin is None:  # a namespace package would look for its folders again, in sys.path
        spec.submodule_search_locations = [each for folder in folders if os.path.isdir(each := f"{folder}/{name}")]
    return spec


def _place_of(spec: ModuleSpec) -> str:
    return spec.origin or next(iter(spec.submodule_search_locations or ()), "")


def _at(place: Step, source: str, *, module: str = "", variable: str = "", is_vouched_for: bool = False) -> Step:
    return Step(source, module, variable, is_vouched_for, importer=place.importer, path=place.path, line=place.line)


def _shown(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
