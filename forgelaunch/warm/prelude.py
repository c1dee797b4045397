"""The installed modules that a script begins by importing, and what it does before each of them.

The script and the user's own modules are followed statement by statement, as Python would run them, but nothing is run.
"""

import ast
import hashlib
import importlib.util
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec

from forgelaunch import linux
from forgelaunch.values import frozen
from forgelaunch.warm import locating, syntax

TORCH = "torch"
_MOST_SOURCE_BYTES = 3 << 20
_LEADS_TO_COMPILER = re.compile(rb"optim|compil|dynamo|inductor|[Pp]arallel|fsdp|checkpoint|runpy|import_module")
# After one of these there is no telling what a later import would do.
_UNFORESEEABLE = (
    *("exec", "eval", "importlib.reload", "runpy.", "site."),
    *(
        "ctypes.CDLL",
        "ctypes.cdll",
        "sys.meta_path.",
        "sys.path.extend",
        "sys.modules.",
        "sys.setdlopenflags",
        "os.sched_setaffinity",
    ),
)
# Their native code takes hold of the process that imports them, in ways that cannot be recorded.
_CLAIMS_THE_PROCESS = ("isaacgym", "comet_ml", "gevent", "eventlet", "mpi4py", "horovod")


@frozen()
class Change:
    variable: str
    """A name, or a pattern."""
    file: str


@frozen()
class Step:
    """`import module`, or `from module import names`, and all that the user's code may have done before."""

    module: str
    names: tuple[str, ...] = ()
    changes: tuple[Change, ...] = ()
    folders: tuple[str, ...] = ()
    """In front of the interpreter's own sys.path."""
    submodules: tuple[str, ...] = ()
    """Only in a guess from the last run."""

    @property
    def is_guess(self) -> bool:
        return bool(self.submodules)

    @property
    def key(self) -> str:
        return " ".join([self.module, *self.names, *["(from the last run)"] * self.is_guess])


@frozen()
class Prelude:
    steps: tuple[Step, ...] = ()
    barrier: str = ""
    """What the script does after the last step, so that not even an import of torch can be foreseen."""
    changes: tuple[Change, ...] = ()
    """Those anywhere in the user's code."""
    folders: tuple[str, ...] = ()
    may_need_compiler: bool = True
    """False if nothing in it could lead to an import of torch._dynamo."""
    packages: tuple[str, ...] = ()
    """The installed ones that it names anywhere, so that the digest changes when one is dropped."""
    allows_guesses: bool = False
    """Nothing but variables can bear on the imports that are not steps."""

    def later_step(self, module: str) -> Step:
        """For a module that may be imported at any time."""
        return Step(module, (), self.changes, self.folders)

    def guesses(self, modules: Sequence[str], variables: Sequence[str]) -> list[Step]:
        """A step for each package among the `modules` that the last run imported, with those `variables` changed."""
        changes = (*self.changes, *(Change(name, "the script") for name in variables))
        by_package: dict[str, list[str]] = {}
        for name in modules if self.allows_guesses else ():
            by_package.setdefault(name.partition(".")[0], []).append(name)
        kept = (each for each in by_package if each not in _CLAIMS_THE_PROCESS)
        return [Step(package, (), changes, self.folders, tuple(by_package[package])) for package in kept]

    def digest(self) -> str:
        """Stays the same through edits that do not bear on the imports."""
        return hashlib.sha256(repr(self).encode(errors="backslashreplace")).hexdigest()


def of_script(path: str, search_path: str) -> Prelude:
    reader = _Reader(search_path)
    reader.follow(os.path.join(path, "__main__.py") if os.path.isdir(path) else path, "", is_main=True)
    return reader.result()


def of_module(name: str, search_path: str) -> Prelude:
    """For `python -m name`."""
    reader = _Reader(search_path)
    spec = locating.find(name, [search_path])
    if spec and spec.submodule_search_locations is not None:
        name, spec = f"{name}.__main__", locating.find(f"{name}.__main__", [search_path])
    if package := name.rpartition(".")[0]:
        reader.take_import(package, (), is_certain=True)
    if spec and spec.origin:
        reader.follow(spec.origin, package, is_main=True)
    return reader.result()


@dataclass
class _Module:
    path: str
    package: str
    tree: ast.Module
    is_main: bool
    changes: syntax.VariableChanges | None
    aliases: dict[str, str] = field(default_factory=dict)
    """The full name of what each imported name stands for."""
    paths: dict[str, object] = field(default_factory=dict)
    """The names whose values are known, and could be part of a path."""

    def full_name(self, node: ast.AST) -> str:
        first, dot, rest = syntax.dotted(node).partition(".")
        return self.aliases.get(first, first) + dot + rest

    @property
    def file(self) -> str:
        return os.path.basename(self.path)


class _Reader:
    def __init__(self, search_path: str) -> None:
        self._folders = [search_path]
        self._steps: dict[str, Step] = {}
        self._changes: dict[Change, None] = {}
        self._barrier = ""
        self._modules: dict[str, _Module | None] = {}
        self._uncalled: dict[str, list[tuple[_Module, ast.stmt]]] = {}  # the user's functions and classes, by name
        self._installed: dict[str, ModuleSpec] = {}  # the packages that are imported, less the standard library's
        self._installed_calls: set[str] = set()
        self._set_up: set[str] = set()  # the installed packages that have been called for an effect, or patched
        self._allows_guesses = True
        self._mentions_compiler = self._has_unknown_folder = False
        self._bytes_left = _MOST_SOURCE_BYTES

    def result(self) -> Prelude:
        steps, barrier = tuple(self._steps.values()), self._barrier
        self._barrier = barrier or "the script has ended"
        while self._uncalled:
            self._call(next(iter(self._uncalled)), is_certain=False)
        may_need_compiler = self._mentions_compiler or bool(barrier) or bool(self._installed.keys() - {TORCH})
        return Prelude(
            steps,
            barrier,
            tuple(self._changes),
            tuple(self._folders),
            may_need_compiler,
            tuple(self._installed),
            self._allows_guesses,
        )

    def follow(self, path: str, package: str, *, is_main: bool = False, is_certain: bool = True) -> None:
        if path in self._modules:
            return
        module = self._modules[path] = self._load(path, package, is_main)
        if module:
            self._run(module, module.tree.body, is_certain)
        elif not is_main:
            self._stop(f"the script imports {os.path.basename(path)}, which cannot be looked into")

    def take_import(self, name: str, names: tuple[str, ...], *, is_certain: bool) -> None:
        first, *rest = name.split(".")
        if first in _CLAIMS_THE_PROCESS:
            self._stop(f"the script imports {first}")
            return
        spec = locating.find(first, self._folders)
        if spec is None and self._has_unknown_folder:
            self._stop(f"the script imports {first} from a computed folder")
        if spec is None or locating.is_standard(spec) or first == "forgelaunch":
            return
        if locating.is_installed(spec) or first == TORCH:
            self._installed[first] = spec
            self._allows_guesses &= not self._set_up or name == TORCH
            if not is_certain and first != TORCH:
                self._take_installed_code(first, spec)
            if first == TORCH:  # which is imported ahead in any case
                self._add_step(TORCH, ())
            if is_certain:
                self._add_step(name, names)
        else:
            parents = [".".join([first, *rest[:depth]]) for depth in range(len(rest) + 1)]
            for each in (*parents, *(f"{name}.{inner}" for inner in names)):
                if (spec := locating.find(each, self._folders)) and spec.origin:
                    package = each if spec.submodule_search_locations is not None else each.rpartition(".")[0]
                    self.follow(spec.origin, package, is_certain=is_certain)

    def _load(self, path: str, package: str, is_main: bool) -> _Module | None:
        if not os.path.isfile(path) or path.endswith((".so", ".pyc")) or os.path.getsize(path) > self._bytes_left:
            return None
        source = linux.read_bytes(path)
        self._bytes_left -= len(source)
        self._mentions_compiler |= bool(_LEADS_TO_COMPILER.search(source))
        if (tree := syntax.parse(source)) is None:
            return None
        changes = syntax.VariableChanges(tree) if b"env" in source else None
        return _Module(path, package, tree, is_main, changes, paths={"__file__": path})

    def _add_step(self, module: str, names: tuple[str, ...]) -> None:
        step = Step(module, names, tuple(self._changes), tuple(self._folders))
        if not self._barrier and (not self._set_up or step.key == TORCH):
            self._steps.setdefault(step.key, step)

    def _stop(self, barrier: str) -> None:
        self._barrier, self._allows_guesses = self._barrier or barrier, False

    def _run(self, module: _Module, body: list[ast.stmt], is_certain: bool) -> None:
        for statement in body:
            match statement:
                case ast.Import() | ast.ImportFrom():
                    self._import(module, statement, is_certain)
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    for decorator in statement.decorator_list:
                        self._evaluate(module, decorator, False)
                    self._define(module, statement.name, statement)
                case ast.ClassDef():
                    self._run(module, statement.body, is_certain)
                    self._define(module, statement.name, statement)
                case ast.If() if syntax.is_main_guard(statement):
                    self._run(module, statement.body if module.is_main else statement.orelse, is_certain)
                case ast.If(test) if syntax.dotted(test).endswith("TYPE_CHECKING"):
                    self._run(module, statement.orelse, is_certain)
                case _:
                    self._execute(module, statement, is_certain)

    def _define(self, module: _Module, name: str, statement: ast.stmt) -> None:
        self._uncalled.setdefault(name, []).append((module, statement))

    def _call(self, name: str, *, is_certain: bool) -> None:
        """Any function or class of that name, since it is not known which one is meant."""
        found = self._uncalled.pop(name, [])
        for module, definition in found:
            if isinstance(definition, ast.ClassDef):
                for method in ("__init__", "__post_init__", "__enter__"):
                    self._call(method, is_certain=False)
            else:
                self._run(module, getattr(definition, "body", []), is_certain and len(found) == 1)

    def _import(self, module: _Module, statement: ast.Import | ast.ImportFrom, is_certain: bool) -> None:
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                first = alias.name.partition(".")[0]
                module.aliases[alias.asname or first] = alias.name if alias.asname else first
                self.take_import(alias.name, (), is_certain=is_certain)
            return
        try:
            name = importlib.util.resolve_name("." * statement.level + (statement.module or ""), module.package)
        except ImportError:
            return
        module.aliases |= {alias.asname or alias.name: f"{name}.{alias.name}" for alias in statement.names}
        self.take_import(name, tuple(alias.name for alias in statement.names), is_certain=is_certain)

    def _execute(self, module: _Module, statement: ast.stmt, is_certain: bool) -> None:
        """Its own expressions come first, and then the statements inside it."""
        inner = _inner_statements(statement)
        for part in _own_parts(statement) if inner else [statement]:
            self._evaluate(module, part, is_certain and not inner)
        always = statement.body if isinstance(statement, ast.Try | ast.With) else []
        self._run(module, always, is_certain)
        self._run(module, [each for each in inner if each not in always], False)

    def _evaluate(self, module: _Module, code: ast.AST, is_certain: bool) -> None:
        for variable in module.changes.within(code) if module.changes else ():
            self._changes[Change(variable, module.file)] = None
        outermost = getattr(code, "value", None)
        for node in ast.walk(code):
            if isinstance(node, ast.Call):
                is_direct = node is outermost
                self._take_call(module, node, is_for_effect=is_direct and isinstance(code, ast.Expr))
                self._call(module.full_name(node.func).rpartition(".")[2], is_certain=is_certain and is_direct)
            elif isinstance(node, ast.Name | ast.Attribute):  # a function that is passed on may be called too
                self._call(module.full_name(node).rpartition(".")[2] or getattr(node, "attr", ""), is_certain=False)
            self._take_meddling(module, node)
        match code:
            case ast.Assign([ast.Name(name)], value) if not self._barrier:
                module.paths[name] = locating.evaluate_path(value, module.paths)

    def _take_call(self, module: _Module, call: ast.Call, *, is_for_effect: bool) -> None:
        name = module.full_name(call.func)
        package = self._installed.get(name.partition(".")[0])
        if name in ("sys.path.insert", "sys.path.append") and call.args:
            self._add_folder(module, locating.evaluate_path(call.args[-1], module.paths), comes_last="append" in name)
        elif name in ("importlib.import_module", "__import__") and call.args:
            self._take_dynamic_import(module, call.args[0])
        elif name == "os.chdir" or (name == "setattr" and call.args and syntax.dotted(call.args[0]) in module.aliases):
            self._set_up.add(name)
        elif name.rpartition(".")[2] in self._uncalled and any(
            syntax.dotted(each).endswith("environ") for each in call.args
        ):
            self._changes[Change(syntax.ANY_VARIABLE, module.file)] = None
        elif name in _UNFORESEEABLE or any(name.startswith(each) for each in _UNFORESEEABLE if "." in each):
            self._stop(f"{module.file} calls {name}")
        if package and package.name != TORCH and name not in self._installed_calls:
            self._installed_calls.add(name)
            self._take_installed_code(name, package)
        if package and is_for_effect:  # it may be meant for a later import, as matplotlib.use is
            self._set_up.add(package.name)

    def _take_installed_code(self, name: str, package: ModuleSpec) -> None:
        for tree in locating.code_behind(name, package):
            self._changes |= {Change(variable, name): None for variable in syntax.VariableChanges(tree).within(tree)}
            if any(syntax.dotted(node) == "sys.path.insert" for node in ast.walk(tree)):
                self._stop(f"{name} changes sys.path")

    def _take_dynamic_import(self, module: _Module, name: ast.expr) -> None:
        """The last run can tell which module a computed name stood for, and which variables that one set."""
        if isinstance(name, ast.Constant) and isinstance(name.value, str):
            self.take_import(name.value, (), is_certain=False)
        else:
            self._barrier = self._barrier or f"{module.file} imports a module by a computed name"
            self._allows_guesses &= not self._set_up

    def _add_folder(self, module: _Module, folder: object, *, comes_last: bool) -> None:
        """An appended folder is taken to come first too. That can only make the start colder."""
        if isinstance(folder, str | os.PathLike):
            self._folders.insert(0, os.path.abspath(folder))
        elif comes_last:  # it hides nothing, so it matters only if a module is then found nowhere else
            self._has_unknown_folder = True
        else:
            self._stop(f"{module.file} adds a computed folder to sys.path")

    def _take_meddling(self, module: _Module, node: ast.AST) -> None:
        match node:
            case ast.Attribute(owner, _, ast.Store()) | ast.Subscript(owner, _, ast.Store() | ast.Del()):
                name = module.full_name(node) or module.full_name(owner)
                if name in ("sys.path", "sys.modules", "builtins.__import__"):
                    self._stop(f"{module.file} changes {name}")
                if name in ("sys.stdout", "sys.stderr", "sys.argv"):  # a module may keep what it finds there
                    self._set_up.add(name)
                if (package := name.partition(".")[0]) in self._installed:  # a later import may keep the patch
                    self._set_up.add(package)
                    self._allows_guesses = False
            case ast.Compare(_, _, [among]) if not module.is_main and module.full_name(among) == "sys.modules":
                self._stop(f"{module.file} looks at what has been imported")


def _inner_statements(statement: ast.stmt) -> list[ast.stmt]:
    found: list[ast.stmt] = []
    for child in ast.iter_child_nodes(statement):
        if isinstance(child, ast.stmt):
            found.append(child)
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            found += child.body
    return found


def _own_parts(statement: ast.stmt) -> list[ast.AST]:
    return [child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.expr | ast.withitem)]
