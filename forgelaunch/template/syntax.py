"""Reading Python source without running it: what it imports, which variables it sets, and what is inert. Pure."""

import ast
import builtins
import sys
import warnings
from collections.abc import Iterator

ANY_VARIABLE = "*"
_BY_NAME = ("setdefault", "pop", "__setitem__", "__delitem__")

_PURE_CALLS = {
    *("int", "float", "str", "bool", "len", "tuple", "list", "dict", "set", "frozenset", "range", "min", "max"),
    *("os.getenv", "os.environ.get", "os.getcwd", "pathlib.Path", "logging.getLogger", "typing.TypeVar"),
    *(f"os.path.{name}" for name in ("join", "dirname", "basename", "abspath", "realpath", "expanduser")),
    *("dataclasses.field", "dataclasses.dataclass", "enum.auto", "functools.lru_cache"),
    *("torch.no_grad", "torch.inference_mode"),
}
_PURE_DECORATORS = {
    *("staticmethod", "classmethod", "property", "abc.abstractmethod", "contextlib.contextmanager"),
    *("dataclasses.dataclass", "functools.cache", "functools.lru_cache", "functools.cached_property"),
}
_PURE_NODES = (
    *(ast.Constant, ast.Name, ast.Tuple, ast.List, ast.Dict, ast.Set, ast.Subscript, ast.Slice, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.JoinedStr, ast.FormattedValue),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load),
)
_EAGER_PACKAGES = ("torch", "numpy")  # other packages import more when one of their attributes is asked for
_RUN_UNASKED = ("__getattr__", "__init_subclass__", "__class_getitem__", "__set_name__")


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


class Names:
    """What the names in one module stand for."""

    def __init__(self) -> None:
        self._imported: dict[str, str] = {}
        self._others: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._imported or name in self._others

    def bind_imports(self, statement: ast.Import | ast.ImportFrom) -> None:
        for alias in statement.names:
            if isinstance(statement, ast.ImportFrom):
                module = "." * statement.level + (statement.module or "")
                self._imported[alias.asname or alias.name] = f"{module}.{alias.name}"
            else:
                top = alias.name.partition(".")[0]
                self._imported[alias.asname or top] = alias.name if alias.asname else top

    def bind_others(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            bound = [statement.name]
        else:
            bound = [each.id for each in ast.walk(statement) if isinstance(each, ast.Name) and _is_stored(each)]
        for name in bound:
            self._imported.pop(name, None)
            self._others.add(name)

    def meaning(self, node: ast.AST) -> str:
        """The full name of what is imported or built in, such as `os.environ`. Empty for anything else."""
        first, dot, rest = dotted(node).partition(".")
        if first in self._imported:
            return self._imported[first] + dot + rest
        return first + dot + rest if first not in self._others and hasattr(builtins, first) else ""

    def value_of(self, condition: ast.expr, module: str) -> bool | None:
        """None if only running the script would tell."""
        if ast.unparse(condition) == "__name__ == '__main__'":
            return module == "__main__"
        return False if self.meaning(condition) == "typing.TYPE_CHECKING" else None


def variable_set_by(statement: ast.stmt, names: Names) -> tuple[str, str] | None:
    """The variable to which it gives a literal value, with a statement that does the same."""
    match statement:
        case ast.Assign([ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str(value))):
            method = "__setitem__"
        case ast.Expr(
            ast.Call(ast.Attribute(owner, "setdefault"), [ast.Constant(str(name)), ast.Constant(str(value))], [])
        ):
            method = "setdefault"
        case _:
            return None
    return (name, f"os.environ.{method}({name!r}, {value!r})") if names.meaning(owner) == "os.environ" else None


def is_inert(statement: ast.stmt, names: Names) -> bool:
    """Whether it only defines something, so that no later import can tell that it has run."""
    match statement:
        case ast.Pass() | ast.Expr(ast.Constant()):
            return True
        case ast.Assign(targets, value):
            return all(map(_is_plain_target, targets)) and _is_pure(value, names)
        case ast.AnnAssign(ast.Name(), annotation, value):
            return _is_pure(annotation, names) and _is_pure(value, names)
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            arguments = [each.annotation for each in ast.walk(statement.args) if isinstance(each, ast.arg)]
            evaluated = [*statement.args.defaults, *statement.args.kw_defaults, *arguments, statement.returns]
            are_pure = all(_is_pure(each, names) for each in evaluated)
            return are_pure and statement.name not in _RUN_UNASKED and _decorates_purely(statement, names)
        case ast.ClassDef(_, bases, [], body):
            are_inert = all(_is_pure(each, names) for each in bases) and all(is_inert(each, names) for each in body)
            return are_inert and _decorates_purely(statement, names)
    return False


def _is_pure(node: ast.AST | None, names: Names) -> bool:
    if node is None:
        return True
    if isinstance(node, ast.Call):
        parts = [*node.args, *node.keywords]
        return names.meaning(node.func) in _PURE_CALLS and all(_is_pure(each, names) for each in parts)
    if isinstance(node, ast.Attribute):
        package = names.meaning(node).partition(".")[0]
        if not dotted(node):
            return _is_pure(node.value, names)
        return package in sys.stdlib_module_names or package in _EAGER_PACKAGES
    return isinstance(node, _PURE_NODES) and all(_is_pure(each, names) for each in ast.iter_child_nodes(node))


def _decorates_purely(definition: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, names: Names) -> bool:
    return all(
        _is_pure(each, names) if isinstance(each, ast.Call) else names.meaning(each) in _PURE_DECORATORS
        for each in definition.decorator_list
    )


def _is_plain_target(target: ast.expr) -> bool:
    return isinstance(target, ast.Name) or (isinstance(target, ast.Tuple) and all(map(_is_plain_target, target.elts)))


def _is_stored(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)
