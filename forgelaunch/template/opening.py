"""A script's opening: the imports that it is sure to make before it has done anything that could matter.

The source is read and never run. A module that is not on the list, such as one of the user's, is read in the same way.
The first statement that is not understood ends the opening.
"""

import ast
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path

from forgelaunch import files
from forgelaunch.template import allowed, syntax
from forgelaunch.template.syntax import Names, is_inert, variable_set_by

TORCH = "torch"
_MOST_SOURCE_BYTES, _MOST_MODULES = 4 << 20, 200
_FOUND_BY_IMPORTING = ("distutils", "pip")  # setuptools' finder acts on being asked for these

COMPILER = "torch._dynamo"
_IMPORTS_IT = re.compile(r"torch\.(optim\.[A-Z]\w+|compile)")
_ITS_VARIABLES = re.compile("TORCHINDUCTOR_|TORCHDYNAMO_|TRITON_")  # its import sets some, which the script would see
# Nothing in these, or below them, can change a variable, the search path or an installed package.
_HARMLESS = (
    *("__future__", "abc", "argparse", "collections", "contextlib", "copy", "csv", "dataclasses", "datetime", "enum"),
    *("functools", "glob", "hashlib", "io", "itertools", "json", "logging", "math", "pathlib", "pickle", "pprint"),
    *("random", "re", "signal", "socket", "statistics", "string", "threading", "time", "typing", "uuid", "warnings"),
    *("os.path", "os.environ.get", "os.getenv", "os.getpid", "os.getcwd", "os.cpu_count", "os.makedirs", "os.listdir"),
    *("os.rename", "os.replace", "os.remove", "os.fsync", "os.kill", "os._exit"),
    *("sys.argv", "sys.exit", "sys.stdin", "sys.stdout", "sys.stderr"),
)
_REFLECTION = ("exec", "eval", "compile", "__import__", "globals", "vars", "setattr", "__builtins__")


@dataclass(frozen=True)
class ImportStep:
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
    steps: tuple[ImportStep, ...] = ()
    end: str = field(default="", compare=False)
    """What came after the last step. Empty if the script was understood to its end."""
    has_every_import: bool = False
    """Nothing after it imports anything but the standard library and the modules that have been read."""
    own_error: Exception | None = field(default=None, compare=False)
    """One of ours, which has kept the script from being read."""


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
    if reader.script and may_import_compiler_early(
        reader.script, reader.sources, reader.followed, reader.is_accounted_for
    ):
        reader.steps.append(ImportStep(f"import {COMPILER}", COMPILER, is_early=True))
    return Opening(tuple(reader.steps), end, reader.has_seen_every_package())


def is_listed(path: str) -> bool:
    """Whether the file or folder `path` is part of the standard library or of a listed package."""
    return files.is_standard(path) or files.package_of(path) in allowed.PACKAGES


class _Reader:
    def __init__(self, search_path: str, vouched_for: Sequence[str]) -> None:
        self._search_path, self._vouched_for = search_path, vouched_for
        self._names: dict[str, Names] = {}  # of each module that has been read, or is being read
        self.steps: list[ImportStep] = []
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
            self._import(ImportStep(f"import {package}", package))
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
            place = ImportStep("", importer=module, path=path, line=statement.lineno)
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

    def _follow_import(self, statement: ast.Import | ast.ImportFrom, package: str, place: ImportStep) -> None:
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

    def _import(self, step: ImportStep) -> bool:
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


def _at(
    place: ImportStep, source: str, *, module: str = "", variable: str = "", is_vouched_for: bool = False
) -> ImportStep:
    return ImportStep(
        source, module, variable, is_vouched_for, importer=place.importer, path=place.path, line=place.line
    )


def _shown(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def may_import_compiler_early(
    script: ast.Module,
    sources: Sequence[ast.Module],
    followed: Collection[ast.stmt],
    is_accounted_for: Callable[[str], bool],
) -> bool:
    """`sources` are the script and the modules that it has imported, other than listed ones. `followed` are the
    statements of its opening, which the template runs first.

    Every optimizer imports torch's compiler, which takes about as long as importing torch. That happens late, so the
    whole script has to be understood: it must be sure to make an optimizer, and have no means to change what the import
    would find.
    """
    names = _imports_of(script)
    functions = {each.name: each.body for each in script.body if isinstance(each, ast.FunctionDef)}
    calls = _sure_calls(script.body, functions, names)
    if not any(_IMPORTS_IT.fullmatch(names.meaning(call.func)) for call in calls):
        return False
    return all(_is_harmless(source, followed, is_accounted_for) for source in sources)


def _imports_of(source: ast.Module) -> Names:
    names = Names()
    for node in ast.walk(source):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names.bind_imports(node)
    return names


def _sure_calls(body: list[ast.stmt], functions: dict[str, list[ast.stmt]], names: Names) -> Iterator[ast.Call]:
    """Those that are made unless the script has ended before. Each of `functions` is entered once."""
    for statement in body:
        is_main_guard = isinstance(statement, ast.If) and names.value_of(statement.test, "__main__")
        if isinstance(statement, ast.With) or (isinstance(statement, ast.If) and is_main_guard):
            yield from _sure_calls(statement.body, functions, names)
        elif isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign) and statement.value:
            for call in _calls_in(statement.value):
                yield call
                if isinstance(call.func, ast.Name):
                    yield from _sure_calls(functions.pop(call.func.id, []), functions, names)
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef) and _may_leave(statement, names):
            return


def _calls_in(expression: ast.expr) -> Iterator[ast.Call]:
    match expression:
        case ast.Tuple(parts) | ast.List(parts) | ast.Call(args=parts):
            for part in parts:
                yield from _calls_in(part)
    if isinstance(expression, ast.Call):
        yield expression


def _may_leave(statement: ast.stmt, names: Names) -> bool:
    return any(isinstance(each, ast.Return) or names.meaning(each) == "sys.exit" for each in ast.walk(statement))


def _is_harmless(source: ast.Module, followed: Collection[ast.stmt], is_accounted_for: Callable[[str], bool]) -> bool:
    names = _imports_of(source)

    def check(node: ast.AST) -> bool:
        match node:
            case ast.Import(aliases):
                return all(is_accounted_for(alias.name) for alias in aliases)
            case ast.ImportFrom(module, aliases, level):
                return not level and all(
                    each.name != "*" and is_accounted_for(f"{module}.{each.name}") for each in aliases
                )
            case ast.Constant(str(text)):
                return not _ITS_VARIABLES.match(text)
            case ast.Subscript(owner, key, ast.Load()) if names.meaning(owner) == "os.environ":
                return check(key)
            case ast.Compare(name, [ast.In() | ast.NotIn()], [owner]) if names.meaning(owner) == "os.environ":
                return check(name)
            case ast.Name() | ast.Attribute() if meaning := names.meaning(node):
                is_patched = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
                return _is_harmless_name(meaning) and (not is_patched or meaning.startswith("torch.backends."))
        return node in followed or all(map(check, ast.iter_child_nodes(node)))

    return check(source)


def _is_harmless_name(meaning: str) -> bool:
    if (first := meaning.partition(".")[0]) in sys.stdlib_module_names:
        return any(f"{meaning}.".startswith(f"{each}.") for each in _HARMLESS)
    return first not in _REFLECTION and ".os." not in f"{meaning}." and ".sys." not in f"{meaning}."
