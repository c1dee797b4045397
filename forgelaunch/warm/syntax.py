"""What a piece of Python source does to imports and to the environment, read without running it."""

import ast
import warnings
from collections.abc import Iterator

ANY_VARIABLE = "*"
_BY_NAME = ("setdefault", "pop", "__setitem__", "__delitem__")


def parse(source: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None  # the worker will report it as Python does


def imported(node: ast.AST) -> list[str]:
    """The modules that an absolute import names."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module] if isinstance(node, ast.ImportFrom) and node.module and not node.level else []


def dotted(node: ast.AST) -> str:
    """`a.b.c` for such an expression, and empty for any other."""
    if isinstance(node, ast.Attribute):
        return f"{owner}.{node.attr}" if (owner := dotted(node.value)) else ""
    return node.id if isinstance(node, ast.Name) else ""


def is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


class VariableChanges:
    """Finds the variables that the code of one module sets or removes. A computed name gives a pattern with `*`."""

    def __init__(self, tree: ast.Module) -> None:
        self._environs = {"environ", "environb"}
        self._bindings: dict[str, list[ast.expr | None]] = {}  # each name's possible values, with None for unknown
        plain: set[ast.AST] = set()
        for node in ast.walk(tree):
            match node:
                case ast.alias("environ", str(name)):
                    self._environs.add(name)
                case ast.Assign([ast.Name(name) as target], value):
                    self._environs |= {name} if self._is_environ(value) else set()
                    self._bindings.setdefault(name, []).append(value)
                    plain.add(target)
                case ast.For(ast.Name(name) as target, ast.Tuple(values) | ast.List(values)):
                    self._bindings.setdefault(name, []).extend(values)
                    plain.add(target)
                case ast.Name(name, ast.Store()) | ast.arg(name) if node not in plain:
                    self._bindings.setdefault(name, []).append(None)

    def within(self, code: ast.AST) -> Iterator[str]:
        return (pattern for node in ast.walk(code) for pattern in self._of(node))

    def _of(self, node: ast.AST) -> list[str]:
        match node:
            case ast.Subscript(owner, key, ast.Store() | ast.Del()) if self._is_environ(owner):
                return self._names(key)
            case ast.AugAssign(owner, ast.BitOr(), table) if self._is_environ(owner):
                return self._keys(table)
            case ast.Call(ast.Attribute(owner, method), [key, *_]) if method in _BY_NAME and self._is_environ(owner):
                return self._names(key)
            case ast.Call(ast.Attribute(owner, "update"), tables, keywords) if self._is_environ(owner):
                named = [keyword.arg or ANY_VARIABLE for keyword in keywords]
                return [*named, *(name for table in tables for name in self._keys(table))]
            case ast.Call(ast.Attribute(owner, "clear")) if self._is_environ(owner):
                return [ANY_VARIABLE]
            case ast.Call(ast.Attribute(_, "putenv" | "unsetenv") | ast.Name("putenv" | "unsetenv"), [key, *_]):
                return self._names(key)
            case ast.Call(ast.Attribute(_, "dict"), [owner, *_]) if self._is_environ(owner):  # mock.patch.dict
                return [ANY_VARIABLE]
        return []

    def _is_environ(self, node: ast.expr) -> bool:
        return (getattr(node, "attr", None) or getattr(node, "id", None)) in self._environs

    def _keys(self, table: ast.expr) -> list[str]:
        if isinstance(table, ast.Dict):
            return [name for key in table.keys for name in self._names(key)]
        return [ANY_VARIABLE]

    def _names(self, key: ast.expr | None) -> list[str]:
        match key:
            case ast.Constant(str(name)):
                return [name]
            case ast.JoinedStr([ast.Constant(str(start)), *_]) | ast.BinOp(ast.Constant(str(start)), ast.Add()):
                return [start + ANY_VARIABLE]
            case ast.Name(name) if name in self._bindings:
                values = (None if isinstance(value, ast.Name) else value for value in self._bindings[name])
                return [each for value in values for each in self._names(value)]
        return [ANY_VARIABLE]
