"""What the words after `run` mean on this host, and what is read of the script before it runs.

Whatever torchrun would run is left as it is. Only words that it would fail on get another meaning. All of this can
block on a disk, so it is called in a thread.
"""

import ast
import hashlib
import importlib.machinery
import itertools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from forgelaunch.host.environment import IFNAME, Environment
from forgelaunch.node import script_variables
from forgelaunch.node.script_variables import ScriptVariables
from forgelaunch.protocol.fault import Faulted, host_refusal, refusal
from forgelaunch.protocol.local import Entry
from forgelaunch.protocol.orders import NodeConfig
from forgelaunch.template import syntax

_LAUNCHERS = re.compile(
    r"(^|/| )(torchrun|deepspeed|accelerate launch|forgelaunch|mpirun|mpiexec|srun|torch\.distributed\.(run|launch))"
    r"( |$)"
)
_RUNNERS = ("uv", "poetry", "pdm", "pixi", "conda", "env")
_PYTHON_NAME = re.compile(r"python[\d.]*")
# pip writes the second form where the interpreter's path is too long for the first, or has a space.
_SHEBANG = re.compile(rb"""#! ?(/usr/bin/env +)?(\S+)\r?\n(?:'''exec' ["']?(.+?)["']? "\$0")?""")
_HAS_TORCH = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
_MOST_BYTES = 4 << 20

_MAX_SOURCE_BYTES = 4 << 20


def settle_entry(config: NodeConfig, variables: Mapping[str, str]) -> NodeConfig:
    """Raises Faulted."""
    config = replace(config, python=_interpreter(config, variables))
    if config.entry is None or config.entry.kind == "module":
        return config
    return replace(config, entry=_Resolver(config, variables).resolve(config.entry))


def _interpreter(config: NodeConfig, variables: Mapping[str, str]) -> str:
    """An image brings a PATH of its own, and with it the interpreter that has its torch."""
    if config.launchers_path is None:
        return config.python
    if os.environ.get("PATH", "") == config.launchers_path and shutil.which(config.python):
        return config.python
    for name in ("python3", "python"):
        found = shutil.which(name, path=variables.get("PATH"))
        if found and not subprocess.run([found, "-c", _HAS_TORCH], env=variables, capture_output=True).returncode:
            return found
    return sys.executable


class _Resolver:
    def __init__(self, config: NodeConfig, variables: Mapping[str, str]) -> None:
        self._config, self._path = config, variables.get("PATH")

    def resolve(self, entry: Entry) -> Entry:
        program = self._which(entry.target)
        if entry.kind == "program":
            is_command = "/" not in entry.target and program and self._is_our_script(program)
            return Entry("script", str(program), entry.arguments) if is_command else entry
        path = os.path.join(self._config.folder, entry.target)
        if os.path.exists(path) and not (program and _is_folder_without_main(path)):
            return self._of_file(entry, path) if _is_not_python(path) else entry
        return self._of_command(entry, program) if program else entry

    def _of_file(self, entry: Entry, path: str) -> Entry:
        if not os.access(path, os.X_OK):
            fix = f"Make it executable, or type: forgelaunch run --no-python bash {entry.target}"
            raise Faulted(refusal(f"{entry.target} is not a Python script, and is not executable.", fix))
        return self._of_command(entry, path)

    def _of_command(self, entry: Entry, program: str) -> Entry:
        name = os.path.basename(program)
        runs_another = name in _RUNNERS or _PYTHON_NAME.fullmatch(name)
        if launcher := _LAUNCHERS.search(
            _commands_among([name, *entry.arguments[: 4 if runs_another else int(name == "accelerate")]])
        ):
            summary = f"{launcher[2]} starts workers itself, so each of ours would start the whole job again."
            raise Faulted(refusal(summary, f"Write `forgelaunch run` in place of `{launcher[2]}`, not before it."))
        if self._is_our_interpreter(program) and (direct := _without_interpreter(entry.arguments)):
            return direct
        if self._is_our_script(program):
            return Entry("script", program, entry.arguments)
        return Entry("program", program, entry.arguments)

    def _which(self, name: str) -> str | None:
        return shutil.which(os.path.join(self._config.folder, name) if "/" in name else name, path=self._path)

    def _is_our_interpreter(self, name: str) -> bool:
        """Every virtual environment links to one file, so the folder has to be the same too."""
        theirs, ours = self._which(name), self._which(self._config.python)
        if not (theirs and ours):
            return False
        return os.path.samefile(theirs, ours) and os.path.samefile(os.path.dirname(theirs), os.path.dirname(ours))

    def _is_our_script(self, program: str) -> bool:
        """Whether executing it would start the workers' own interpreter on it, as a console script does."""
        shebang = _SHEBANG.match(_head(program))
        return shebang is not None and self._is_our_interpreter(os.fsdecode(shebang[3] or shebang[2]))


def _commands_among(words: list[str]) -> str:
    """An option's value, and a script's own arguments, may be any word."""
    found = words[:1]
    for before, word in itertools.pairwise(words):
        if word.endswith((".py", ".sh")):
            break
        if before == "-m" or not before.startswith("-"):
            found.append(word)
    return " ".join(found)


def _without_interpreter(arguments: tuple[str, ...]) -> Entry | None:
    """None if the interpreter has options that a worker would not have."""
    match arguments[1:] if arguments[:1] == ("-u",) else arguments:
        case ("-m", module, *rest):
            return Entry("module", module, tuple(rest))
        case (script, *rest) if not script.startswith("-"):
            return Entry("script", script, tuple(rest))
    return None


def _is_folder_without_main(path: str) -> bool:
    """As in a checkout, where the package has the name of its console script."""
    return os.path.isdir(path) and not any(os.path.exists(f"{path}/__main__.{end}") for end in ("py", "pyc"))


def _is_not_python(path: str) -> bool:
    if path.endswith((".py", ".pyc", ".pyz", ".zip")) or not os.path.isfile(path):
        return False
    head = _head(path)
    is_for_another = head.startswith(b"#!") and b"python" not in head.partition(b"\n")[0]
    looks_like_program = head.startswith(b"\x7fELF") or is_for_another or path.endswith(".sh")
    if not looks_like_program or (tree := syntax.parse(head)) is None:
        return looks_like_program
    # A short shell script can happen to be valid Python, but then it imports nothing.
    return not any(map(syntax.imported, ast.walk(tree)))


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_MOST_BYTES)
    except OSError:
        return b""


def read_variables_and_digests(config: NodeConfig, environment: Environment) -> tuple[ScriptVariables, dict[str, str]]:
    """The variables that the script sets, and a digest of each of its files."""
    if config.entry is None or config.entry.kind == "program":
        return ScriptVariables(), {}
    sources = _entry_sources(config.entry, config.folder, environment.variables)
    helpers = _helper_sources(sources.values(), config.entry.search_path(config.folder))
    request = environment.request
    exported = {IFNAME: request.value} if request and not request.read_by_nccl and request.value != "none" else {}
    digests = digests_of([*sources, *helpers], config.folder)
    return script_variables.read(sources.values(), helpers.values(), environment.variables | exported), digests


def digests_of(paths: Iterable[str], folder: str) -> dict[str, str]:
    """By each one's path from `folder`."""
    sources = _sources([os.path.join(folder, path) for path in paths])
    return {os.path.relpath(path, folder): _digest(text) for path, text in sources.items()}


def check_present(config: NodeConfig, variables: dict[str, str]) -> None:
    """Refuse a job whose folder, interpreter or program is not on this host."""
    entry, path = config.entry, variables.get("PATH")

    def executable(name: str) -> bool:
        return bool(shutil.which(os.path.join(config.folder, name) if "/" in name else name, path=path))

    if not os.path.isdir(config.folder):
        missing = f"no folder {config.folder}"
    elif not executable(config.python):
        missing = f"no interpreter {config.python}"
    elif entry and entry.kind == "script" and not os.access(os.path.join(config.folder, entry.target), os.R_OK):
        missing = f"no script {os.path.join(config.folder, entry.target)}, or it is not readable"
    elif entry and entry.kind == "program" and not executable(entry.target):
        missing = f"no program {entry.target}, or it is not executable"
    else:
        return
    raise Faulted(host_refusal(config.host, f"has {missing}."))


def _entry_sources(entry: Entry, folder: str, variables: dict[str, str]) -> dict[str, bytes]:
    """The text of the script, or of the module and the packages around it."""
    paths = [os.path.join(folder, entry.target), os.path.join(folder, entry.target, "__main__.py")]
    if entry.kind == "module":
        roots = [os.path.join(folder, each) for each in ["", *variables.get("PYTHONPATH", "").split(":")]]
        paths, places = [], [*roots, *sys.path]
        for part in [*entry.target.split("."), "__main__"]:
            spec = importlib.machinery.PathFinder.find_spec(part, places)
            paths += [spec.origin] if spec and spec.origin else []
            places = list(spec.submodule_search_locations or ()) if spec else []
    return _sources(paths)


def _helper_sources(sources: Iterable[bytes], search_path: str) -> dict[str, bytes]:
    """The text of the modules beside the script that it imports at its top level."""
    statements = (each for tree in map(syntax.parse, sources) if tree for each in tree.body)
    modules = dict.fromkeys(module for each in statements for module in syntax.imported(each))
    stems = (os.path.join(search_path, *module.split(".")) for module in modules)
    return _sources([stem + ending for stem in stems for ending in (".py", "/__init__.py")])


def _sources(paths: list[str]) -> dict[str, bytes]:
    readable = (path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK))
    return {path: Path(path).read_bytes() for path in readable if os.path.getsize(path) < _MAX_SOURCE_BYTES}


def _digest(source: bytes) -> str:
    """Line ends make no difference to Python."""
    return hashlib.sha256(b"\n".join(source.splitlines())).hexdigest()[:12]
