"""The watch for a script that a wrapper starts, where forgelaunch has only the environment to reach it by."""

import os
import sys
import threading
from collections.abc import MutableMapping

from forgelaunch import wire
from forgelaunch.worker.protocol import WatchOrder
from forgelaunch.worker.watch import Watch

_VARIABLE = "FORGELAUNCH_WATCH"
_INJECTED = os.path.join(os.path.dirname(os.path.abspath(__file__)), "injected")


def inject(order: WatchOrder, environ: MutableMapping[str, str]) -> None:
    """Before the wrapper is executed."""
    environ[_VARIABLE] = wire.dumps(order)
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_INJECTED, environ.get("PYTHONPATH")]))


def start_watch() -> None:
    """In each Python process that imports torch. The node works out which of them is the rank."""
    is_helper = "--multiprocessing-fork" in sys.orig_argv  # such as a DataLoader's process
    if not is_helper and threading.current_thread() is threading.main_thread():
        Watch(wire.load(WatchOrder, wire.parse(os.environ[_VARIABLE].encode()))).start()
