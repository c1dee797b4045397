"""The watch for a script that a wrapper starts, where forgelaunch has only the environment to reach it by."""

import os
import re
import sys
import threading
from collections.abc import MutableMapping

from forgelaunch import linux, wire
from forgelaunch.worker.handoff import allow_syncing_output
from forgelaunch.worker.protocol import Entry, WatchOrder
from forgelaunch.worker.watch import Watch

_VARIABLE = "FORGELAUNCH_WATCH"
_INJECTED = os.path.join(os.path.dirname(os.path.abspath(__file__)), "injected")
_MOST_SCRIPT_BYTES = 1 << 20
_DEFAULT_PATH = re.compile(r"""\{PYTHONPATH:?[-=][^}"']|-[znv] +"?\$?\{?PYTHONPATH|PYTHONPATH *\?=""")


def inject(order: WatchOrder, entry: Entry, environ: MutableMapping[str, str]) -> None:
    """Before the wrapper is executed."""
    if not environ.get("PYTHONPATH") and _gives_a_default_path(entry):
        return
    environ[_VARIABLE] = wire.dumps(order)
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_INJECTED, environ.get("PYTHONPATH")]))


def start_watch() -> None:
    """In each Python process that imports torch. The node works out which of them is the rank."""
    is_helper = "--multiprocessing-fork" in sys.orig_argv  # such as a DataLoader's process
    if not is_helper and threading.current_thread() is threading.main_thread():
        order = wire.load(WatchOrder, wire.parse(os.environ[_VARIABLE].encode()))
        Watch(order, is_behind_wrapper=True).start()
        allow_syncing_output()


def _gives_a_default_path(entry: Entry) -> bool:
    """Whether the wrapper sets PYTHONPATH only if it is empty. Ours would then cost the script its modules."""
    words = [entry.target, *entry.arguments]
    scripts = [word for word in words[:3] if os.path.isfile(word) and os.path.getsize(word) < _MOST_SCRIPT_BYTES]
    return any(map(_DEFAULT_PATH.search, [*words, *map(linux.read, scripts)]))
