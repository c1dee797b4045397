"""What has to happen before torch is imported, and so cannot in a warm worker."""

import ast
import builtins
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from forgelaunch.diagnosis.fault import FaultKind
from forgelaunch.worker.protocol import Entry, WorkerWarning, tell_node

BEFORE_TORCH = ("isaacgym", "comet_ml", "gevent", "eventlet")
_READ_AT_IMPORT = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "TORCH_COMPILE_", "TORCH_LOGS"),
    *("TORCH_TRACE", "TORCH_CPP_LOG_LEVEL", "TORCH_DISTRIBUTED_DEBUG", "TORCH_SHOW_CPP_STACKTRACES", "PYTORCH_JIT"),
    *("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "KINETO_USE_DAEMON", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    *("PYTORCH_HIP_ALLOC_CONF", "TORCH_CUDA_SANITIZER", "TORCH_BLAS_PREFER_", "TORCH_LINALG_PREFER_"),
    "TORCH_ROCM_FA_PREFER_CK",
)
_SETTERS = ("setdefault", "update", "putenv", "pop", "unsetenv", "__setitem__")


def search_path(entry: Entry, folder: str) -> str:
    """What Python puts first in sys.path for `entry`."""
    return folder if entry.kind == "module" else os.path.dirname(os.path.realpath(os.path.join(folder, entry.target)))


def parse(source: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None  # the worker will report it as Python does


def reason_for_cold(source: bytes) -> str:
    """Why a script with this source needs a fresh interpreter; empty if it does not."""
    if (tree := parse(source)) is None:
        return ""
    for node in ast.walk(tree):
        for module in imported(node):
            if (package := module.partition(".")[0]) in BEFORE_TORCH:
                return f"imports {package}, which must come before torch"
        for name in variables_set(node):
            if name.startswith(_READ_AT_IMPORT):
                return f"sets {name}, which torch reads when it is imported"
    return ""


def watch_first_import(inbox: str) -> None:
    """Warn if other code than the entry script does one of these things before its first `import torch`."""
    original, before = builtins.__import__, _import_time_variables()

    def importing(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level == 0 and name.partition(".")[0] == "torch" and builtins.__import__ is importing:
            builtins.__import__ = original
            changed = sorted({key for key, _ in before.items() ^ _import_time_variables().items()})
            done = [f"{key} was set" for key in changed]
            done += [f"{package} was imported" for package in BEFORE_TORCH if package in sys.modules]
            if done:
                summary = f"{' and '.join(done)} before `import torch`, but a warm worker already has torch imported."
                tell_node(inbox, WorkerWarning(FaultKind.START, summary, "For it to take effect, use --start cold."), 0)
        return original(name, globals, locals, fromlist, level)

    builtins.__import__ = importing


def _import_time_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}


def imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module] if isinstance(node, ast.ImportFrom) and node.module and not node.level else []


def variables_set(node: ast.AST) -> Iterator[str]:
    """The names that one piece of syntax may put into the environment."""
    places: list[ast.AST] = []
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        places = [node.slice]
    elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.BitOr):
        places = [node.value]
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) in _SETTERS:
        places = [*node.args[:1], *node.keywords]
    elif isinstance(node, ast.For) and "environ" in ast.dump(node) and isinstance(node.iter, ast.Tuple | ast.List):
        places = [node.iter]
    for part in (part for place in places for part in ast.walk(place)):
        name = part.arg if isinstance(part, ast.keyword) else getattr(part, "value", None)
        if isinstance(name, str):
            yield name
