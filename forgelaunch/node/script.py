"""What a node reads of the user's script before it runs. This can block on a disk, so it is called in a thread."""

import hashlib
import importlib.machinery
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from forgelaunch.control.orders import NodeConfig
from forgelaunch.diagnosis.fault import Faulted, host_refusal
from forgelaunch.node import script_variables
from forgelaunch.node.environment import IFNAME, Environment
from forgelaunch.node.script_variables import ScriptVariables
from forgelaunch.warm import syntax
from forgelaunch.worker.protocol import Entry

_MAX_SOURCE_BYTES = 4 << 20


def read(config: NodeConfig, environment: Environment) -> tuple[ScriptVariables, dict[str, str]]:
    """The variables that the script sets, and a digest of each of its files."""
    if config.entry is None or config.entry.kind == "program":
        return ScriptVariables(), {}
    sources = _entry_sources(config.entry, config.folder, environment.variables)
    helpers = _helper_sources(sources.values(), config.entry.search_path(config.folder))
    request = environment.request
    exported = {IFNAME: request.value} if request and not request.read_by_nccl and request.value != "none" else {}
    digests = {os.path.relpath(path, config.folder): _digest(text) for path, text in (sources | helpers).items()}
    return script_variables.read(sources.values(), helpers.values(), environment.variables | exported), digests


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
