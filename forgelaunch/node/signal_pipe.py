"""Under a scheduler, the node runs apart from the task that was started, and gets the task's signals through a pipe.

With proctrack/linuxproc, SLURM signals every descendant of a task. Workers would then get SIGUSR1 twice, and their
DataLoaders would die of it. This way only the task gets it. The node stays in the job's cgroup, and kills everything
when the task is killed.
"""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager

from forgelaunch import linux

_PASSED_ON = (*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS, signal.SIGTSTP, signal.SIGCONT)


class SignalPipe:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def listen(self, on_signal: Callable[[int], None], suspended: Callable[[], AbstractContextManager[None]]) -> None:
        """SLURM announces a suspension with SIGTSTP. Until it resumes the task, the node's loop stands still too."""
        loop = asyncio.get_running_loop()

        def read() -> None:
            number = self._next_signal()
            if number == signal.SIGTSTP:
                with suspended():
                    while number == signal.SIGTSTP:
                        number = self._next_signal()
            if number == signal.SIGKILL:
                loop.remove_reader(self._connection)
            if number != signal.SIGCONT:
                on_signal(number)

        loop.add_reader(self._connection, read)

    def _next_signal(self) -> int:
        said = self._connection.recv(1)
        return said[0] if said else signal.SIGKILL


def daemonize() -> SignalPipe:
    """Returns in an orphaned grandchild. The process that called it stays, as the task."""
    task_end, node_end = socket.socketpair()
    if not (child := os.fork()):
        if os.fork():
            os._exit(0)
        os.setsid()
        task_end.close()
        return SignalPipe(node_end)
    node_end.close()
    for number in _PASSED_ON:
        signal.signal(number, lambda received, _: task_end.send(bytes([received])))
    os.waitpid(child, 0)
    with contextlib.suppress(OSError):
        task_end.recv(1)
    os._exit(0)
