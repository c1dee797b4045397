"""Under a scheduler, the node runs apart from the task that was started, and gets the task's signals through a pipe.

With proctrack/linuxproc, SLURM signals every descendant of a task. Workers would then get SIGUSR1 twice, and their
DataLoaders would die of it. This way only the task gets it. The node stays in the job's cgroup. If it dies, the task
starts another.
"""

import asyncio
import contextlib
import functools
import os
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager

from forgelaunch import linux

_PASSED_ON = (*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS, signal.SIGTSTP, signal.SIGCONT)
_MOST_NODES = 100


class SignalPipe:
    def __init__(self, connection: socket.socket, task: int, *, is_successor: bool) -> None:
        self._connection, self.task, self.is_successor = connection, task, is_successor

    def say_goodbye(self) -> None:
        """This node is ending of its own accord, so the task is not to replace it."""
        with contextlib.suppress(OSError):
            self._connection.send(b"\0")

    def listen(
        self,
        on_signal: Callable[[int], None],
        on_task_killed: Callable[[], None],
        suspended: Callable[[], AbstractContextManager[None]],
    ) -> None:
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
                linux.discard_output()  # SLURM tells of a task's end only once its streams have closed
                on_task_killed()
            elif number != signal.SIGCONT:
                on_signal(number)

        loop.add_reader(self._connection, read)

    def _next_signal(self) -> int:
        said = self._connection.recv(1)
        return said[0] if said else signal.SIGKILL


def daemonize(*, replaces_node: bool) -> SignalPipe:
    """Returns in an orphaned grandchild. The process that called it stays, as the task."""
    task = os.getpid()
    for started in range(_MOST_NODES if replaces_node else 1):
        task_end, node_end = socket.socketpair()
        if not (child := os.fork()):
            if os.fork():
                os._exit(0)
            os.setsid()
            task_end.close()
            for number in _PASSED_ON:
                signal.signal(number, signal.SIG_DFL)
            return SignalPipe(node_end, task, is_successor=bool(started))
        node_end.close()
        for number in _PASSED_ON:
            signal.signal(number, functools.partial(_pass_on, task_end))
        os.waitpid(child, 0)
        with task_end, contextlib.suppress(OSError):
            if task_end.recv(1):
                break
    os._exit(0)


def _pass_on(node: socket.socket, number: int, _: object) -> None:
    with contextlib.suppress(OSError):
        node.send(bytes([number]))
