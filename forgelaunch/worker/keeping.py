"""What a template does besides, if it is kept for later launches: letting them in, and knowing when to end."""

import contextlib
import os
import signal
import socket
import sys
import time

from forgelaunch import linux
from forgelaunch.warm import validity
from forgelaunch.warm.ahead import ImportsAhead
from forgelaunch.worker import protocol
from forgelaunch.worker.protocol import Description, Load, Message


class Keeping:
    def __init__(self, load: Load, imports: ImportsAhead) -> None:
        self._load, self._imports = load, imports
        self._seconds, self._idle_since = load.keep_s, time.monotonic()
        self._folder = os.getcwd()
        self._circumstances = validity.circumstances(os.getpid())
        # Without cgroups SLURM would not find this process at the end of the job, so it looks out for that itself.
        task = load.variables.get("SLURM_TASK_PID", "")
        self._task = int(task) if task.isdecimal() and linux.process_status(int(task)) else 0
        self._callers: list[socket.socket] = []
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + load.address)
        self._listener.listen()
        self._is_retired = False
        linux.discard_output()  # its streams are the first launch's

    @property
    def sockets(self) -> list[socket.socket]:
        return self._callers if self._is_retired else [self._listener, *self._callers]

    def is_wanted(self, *, is_in_use: bool) -> bool:
        """By launches that have yet to come."""
        if is_in_use:
            self._idle_since = time.monotonic()
        is_told_to_end = signal.sigtimedwait([signal.SIGTERM], 0) is not None
        if is_told_to_end or self._left_s() < 0 or (self._task and not linux.process_status(self._task)):
            self._retire()
        return not self._is_retired

    def take_call(self, source: socket.socket) -> Message | None:
        """A caller's first message, once that has come. Its connection is then no longer among the `sockets`."""
        if source is self._listener:
            with contextlib.suppress(OSError):
                caller, _ = source.accept()
                self._callers += [caller] if linux.own_peer(caller) is not None else []
            return None
        self._callers.remove(source)
        with contextlib.suppress(ValueError):  # another version of forgelaunch
            return protocol.receive(source)[0]
        return None

    def extend(self, seconds: float) -> None:
        self._seconds = seconds or self._seconds

    def why_unfit(self, load: Load, node: socket.socket) -> str:
        """Empty if that launch would have made its template in just the same circumstances."""
        try:
            theirs = validity.circumstances(linux.own_peer(node) or 0)
            is_same_folder = os.path.samefile(".", self._folder)
        except OSError:
            return "the launch or its folder cannot be looked at"
        if differing := [name for name, ours in self._circumstances.items() if theirs[name] != ours]:
            return f"this launch differs in its {differing[0]}"
        if not is_same_folder:
            return "the working folder has been replaced"
        name = validity.changed_variable(self._load.variables, load.variables, self._imports.record.variables)
        if name == "OMP_NUM_THREADS" and {self._load.variables.get(name), load.variables.get(name)} == {None, "1"}:
            return f"one worker has no {name}, and several have it set to 1"
        return f"{name} has changed" if name else ""

    def describe(self, launches: int, *, stop: bool) -> Description:
        if stop:
            self._retire()
        target = self._load.entry.target if self._load.entry else ""
        return Description(os.getpid(), target, self._folder, sys.executable, launches, self._left_s())

    def _left_s(self) -> float:
        return self._seconds - (time.monotonic() - self._idle_since)

    def _retire(self) -> None:
        self._is_retired = True
        self._listener.close()
