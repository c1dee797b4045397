"""--detach: the launcher leaves the login's session, and the command returns once the script is under way."""

import asyncio
import math
import os
import signal

from forgelaunch import linux
from forgelaunch.cli import streams
from forgelaunch.launcher.console import Console
from forgelaunch.runs import events
from forgelaunch.starters import headstart

_EARLY_FAILURE_S = 3.0  # a script that fails at once is a failed start too
_LONGEST_WAIT_S = 30.0  # from the script's first start, for one that keeps failing and restarting


def detach() -> "Detached":
    """Returns in the launcher. The process that the user started waits for its word, and exits with that."""
    headstart.discard()  # it would be the child of the wrong process
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        os._exit(_await_start(pid, reading))
    os.close(reading)
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    detached = Detached(writing, os.dup(1))
    _silence(0, 1)
    return detached


class Detached:
    """Until the start is over, forgelaunch's own lines still go to standard error."""

    def __init__(self, verdict_pipe: int, output: int) -> None:
        self._verdict_pipe, self._output = verdict_pipe, output
        self._leaving: asyncio.TimerHandle | None = None
        self._leaves_by = math.inf
        self._has_left = False

    def take(self, console: Console, record: events.Record) -> None:
        loop = asyncio.get_running_loop()
        match record.event:
            case events.ScriptStarted():
                self._leaves_by = min(self._leaves_by, loop.time() + _LONGEST_WAIT_S)
                moment = min(self._leaves_by, loop.time() + _EARLY_FAILURE_S)
            case events.AttemptEnded() if self._leaving:  # a verdict or another start follows
                moment = self._leaves_by
            case _:
                return
        if self._leaving:
            self._leaving.cancel()
        if not self._has_left:
            self._leaving = loop.call_at(moment, self._leave, console, record.run_id)

    def _leave(self, console: Console, run_id: str) -> None:
        self._has_left = True
        console.own(f"forgelaunch: the job goes on in the background; see `forgelaunch status {run_id}`\n".encode())
        console.after_own(lambda: self._let_go(run_id))

    def _let_go(self, run_id: str) -> None:
        streams.write(self._output, f"{run_id}\n".encode())
        os.close(self._output)
        _silence(2)
        streams.write(self._verdict_pipe, b"\0")


def _await_start(launcher: int, verdict_pipe: int) -> int:
    """Ctrl-C still ends a job that has not started."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, lambda received, _: linux.send(launcher, received))
    if os.read(verdict_pipe, 1):
        return 0
    code = os.waitstatus_to_exitcode(os.waitpid(launcher, 0)[1])
    return code if code >= 0 else 128 - code


def _silence(*descriptors: int) -> None:
    with open(os.devnull, "r+b") as nowhere:
        for descriptor in descriptors:
            os.dup2(nowhere.fileno(), descriptor)
