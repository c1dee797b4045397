"""The variables for NCCL and the GPUs that a script sets for itself, read from its source without running it.

NCCL and CUDA read their variables at first use, so a script can set them at its top. The health check runs before that.
"""

import ast
import builtins
import collections
import enum
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from forgelaunch.host.devices import VISIBILITY
from forgelaunch.template import syntax

_FOR_THE_HEALTH_CHECK = (
    "NCCL_",
    "RCCL_",
    "OFI_NCCL_",
    "FI_",
    "UCX_",
    "GLOO_SOCKET_IFNAME",
    "CUDA_DEVICE_ORDER",
    *VISIBILITY,
)
_STARTING_CALLS = {"init_process_group", "init_device_mesh", "dist_init", "set_device", "cuda", "is_available"}
_ONLY_LOGGING = ("NCCL_DEBUG", "NCCL_TOPO_DUMP_", "NCCL_GRAPH_DUMP_")


@dataclass(frozen=True)
class ScriptVariables:
    constants: dict[str, str | None] = field(default_factory=dict)
    """What the health check should run with. None is a variable that the script removes."""
    uncertain: tuple[str, ...] = ()
    """Those that matter to the health check, and whose values only running the script would tell."""
    touched: frozenset[str] = frozenset()
    """Every variable that the script may set, of whatever kind."""

    def device_list(self) -> dict[str, str]:
        """The variables by which the script certainly chooses its GPUs."""
        chosen = {name: self.constants.get(name) for name in VISIBILITY if name not in self.uncertain}
        return {name: value for name, value in chosen.items() if value is not None}


class _Certainty(enum.IntEnum):
    ALWAYS = 0
    PROBABLY = 1
    """In one of the script's own functions, or after a call that might have started CUDA."""
    SOMETIMES = 2
    """Under a condition, or after a call that does start CUDA or NCCL."""


@dataclass(frozen=True)
class _Change:
    name: str
    value: ast.expr | None
    """None removes the variable."""
    only_if_unset: bool = False


def read(sources: Iterable[bytes], helpers: Iterable[bytes], environ: Mapping[str, str]) -> ScriptVariables:
    """`sources` are the script's own, and `helpers` those of the user's modules that it imports."""
    constants: dict[str, str | None] = {}
    uncertain: set[str] = set()
    touched: set[str] = set()
    for source, is_main in (*((each, False) for each in helpers), *((each, True) for each in sources)):
        if b"env" not in source or (tree := syntax.parse(source)) is None:
            continue
        names, finder = _constant_names(tree), syntax.VariableChanges(tree)
        for statement, certainty in _statements(tree.body, _Certainty.ALWAYS, is_main):
            mentioned = _mentioned(statement, finder)
            touched |= mentioned
            changes = list(_changes(statement))
            uncertain |= mentioned - {change.name for change in changes}
            for change in changes:
                if change.only_if_unset and {**environ, **constants}.get(change.name) is not None:
                    continue
                value = _text(change.value, names) if change.value else None
                known = certainty < _Certainty.SOMETIMES and (change.value is None or value is not None)
                if known:
                    constants[change.name] = value
                if not known or certainty > _Certainty.ALWAYS:
                    uncertain.add(change.name)
    return ScriptVariables(
        {name: value for name, value in constants.items() if _matters(name)},
        tuple(sorted(filter(_matters, uncertain))),
        frozenset(touched),
    )


def _matters(name: str) -> bool:
    return name.startswith(_FOR_THE_HEALTH_CHECK) and not name.startswith(_ONLY_LOGGING)


def _statements(body: list[ast.stmt], certainty: _Certainty, is_main: bool) -> Iterator[tuple[ast.stmt, _Certainty]]:
    """A compound statement that is not opened here comes whole, and what it sets counts as uncertain."""
    for statement in body:
        if isinstance(statement, ast.FunctionDef):
            called = _Certainty.PROBABLY if is_main else _Certainty.SOMETIMES
            yield from _statements(statement.body, max(certainty, called), is_main)
        elif isinstance(statement, ast.With):
            yield from _statements(statement.body, certainty, is_main)
        elif isinstance(statement, ast.If) and syntax.is_main_guard(statement) and not statement.orelse:
            yield from _statements(statement.body if is_main else [], certainty, is_main)
        elif isinstance(statement, ast.If):
            yield from _statements([*statement.body, *statement.orelse], _Certainty.SOMETIMES, is_main)
        else:
            yield statement, certainty
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            certainty = max(certainty, _certainty_after(statement))


def _certainty_after(statement: ast.stmt) -> _Certainty:
    """A variable that is set once CUDA and NCCL have read theirs is meant for something else, such as a subprocess."""
    calls = [ast.unparse(node.func).split(".") for node in ast.walk(statement) if isinstance(node, ast.Call)]
    if any(call[-1] in _STARTING_CALLS for call in calls):
        return _Certainty.SOMETIMES
    harmless = all(
        call[0] in sys.stdlib_module_names or hasattr(builtins, call[0]) or "environ" in call for call in calls
    )
    return _Certainty.ALWAYS if harmless else _Certainty.PROBABLY


def _mentioned(statement: ast.stmt, finder: syntax.VariableChanges) -> set[str]:
    """The variables that a statement may set, in whatever way. Where their names are computed, any text may be one."""
    found = set(finder.within(statement))
    if any(syntax.ANY_VARIABLE in each for each in found):
        found |= {
            node.value for node in ast.walk(statement) if isinstance(node, ast.Constant) and isinstance(node.value, str)
        }
    return {each for each in found if syntax.ANY_VARIABLE not in each}


def _changes(statement: ast.stmt) -> Iterator[_Change]:
    match statement:
        case ast.Assign(targets, value):
            yield from (_Change(name, value) for name in map(_key, targets) if name)
        case ast.Delete(targets):
            yield from (_Change(name, None) for name in map(_key, targets) if name)
        case ast.AugAssign(target, ast.BitOr(), value) if _is_environ(target):
            yield from _entries(value)
        case ast.Expr(ast.Call(ast.Attribute(_, "putenv"), [ast.Constant(str(name)), value])):
            yield _Change(name, value)
        case ast.Expr(ast.Call(ast.Attribute(owner, method), arguments, keywords)) if _is_environ(owner):
            yield from _call_changes(method, arguments, keywords)


def _call_changes(method: str, arguments: list[ast.expr], keywords: list[ast.keyword]) -> Iterator[_Change]:
    match method, arguments:
        case "setdefault", [ast.Constant(str(name)), value]:
            yield _Change(name, value, only_if_unset=True)
        case "pop", [ast.Constant(str(name)), *_]:
            yield _Change(name, None)
        case "update", _:
            for argument in arguments:
                yield from _entries(argument)
            yield from (_Change(keyword.arg, keyword.value) for keyword in keywords if keyword.arg)


def _entries(table: ast.expr) -> Iterator[_Change]:
    if isinstance(table, ast.Dict):
        for key, value in zip(table.keys, table.values, strict=True):
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                yield _Change(key.value, value)


def _key(target: ast.expr) -> str:
    match target:
        case ast.Subscript(owner, ast.Constant(str(name))) if _is_environ(owner):
            return name
    return ""


def _is_environ(node: ast.expr) -> bool:
    return (getattr(node, "attr", None) or getattr(node, "id", None)) == "environ"


def _constant_names(tree: ast.Module) -> dict[str, ast.expr]:
    """The module's names that are assigned once and for all."""
    nodes = list(ast.walk(tree))
    stored = collections.Counter(
        node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store
    )
    stored.update(node.arg for node in nodes if isinstance(node, ast.arg))
    names: dict[str, ast.expr] = {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant() as value) if stored[name] == 1:
                names[name] = value
    return names


def _text(value: ast.expr, names: Mapping[str, ast.expr]) -> str | None:
    match value:
        case ast.Constant(str() | int() as constant):
            return str(constant)
        case ast.Name(name) if name in names:
            return _text(names[name], {})
        case ast.Call(ast.Name("str"), [argument]):
            return _text(argument, names)
    return None
