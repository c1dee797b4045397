"""Whether torch's compiler may be imported ahead of a script that does not name it. Pure.

Every optimizer imports it, which takes about as long as importing torch. That happens late, so the whole script has to
be understood: it must be sure to make an optimizer, and have no means to change what the import would find.
"""

import ast
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence

from forgelaunch.warm.statements import Names

MODULE = "torch._dynamo"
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


def may_come_early(
    script: ast.Module,
    sources: Sequence[ast.Module],
    followed: Collection[ast.stmt],
    is_accounted_for: Callable[[str], bool],
) -> bool:
    """`sources` are the script and the modules that it has imported, other than listed ones.

    `followed` are the statements of its opening, which the template runs first.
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
    for part in getattr(expression, "elts", None) or getattr(expression, "args", ()):
        if isinstance(expression, ast.Tuple | ast.List | ast.Call):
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
