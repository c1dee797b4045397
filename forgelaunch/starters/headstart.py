"""This host's node process, started before the launcher has loaded, so that the two load side by side.

It waits for its job on a socket. This module imports next to nothing.
"""

import os
import signal
import site
import socket
import subprocess
import sys

NODE_MODULE = "forgelaunch.node"
NodeProcess = tuple["subprocess.Popen[bytes]", socket.socket]
_waiting: list[NodeProcess] = []


def node_folder() -> str:
    """Where a node starts: not in the user's folder, whose modules could shadow ours."""
    parent = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    return "/" if parent in site.getsitepackages() else parent


def begin() -> None:
    try:
        _waiting.append(_spawn())
    except OSError:
        return  # `take` tries again, where the error can be told


def take() -> NodeProcess:
    return _waiting.pop() if _waiting else _spawn()


def discard() -> None:
    """It has had no job, so it has nothing to clean up."""
    while _waiting:
        process, connection = _waiting.pop()
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        connection.close()


def _spawn() -> NodeProcess:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", NODE_MODULE, str(theirs.fileno())],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            cwd=node_folder(),
            start_new_session=True,
        )
    return process, ours
