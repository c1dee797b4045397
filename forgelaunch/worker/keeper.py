"""A template that outlives its launch. It never serves a launch itself, but forks a copy for each."""

import contextlib
import os
import select
import signal
import socket
import sys
import time

from forgelaunch import linux
from forgelaunch.values import frozen
from forgelaunch.warm import recording, validity
from forgelaunch.worker import protocol
from forgelaunch.worker.preload import Preloaded
from forgelaunch.worker.protocol import Describe, Description, Ended, Load, Loaded, Started, tell_node

_LOOK_S = 0.25
_ORDER_S = 2.0


@frozen()
class Launch:
    control: socket.socket
    load: Load
    output: list[int]


class Keeper:
    def __init__(self, first: Launch, preloaded: Preloaded) -> None:
        assert first.load.keep
        self._first, self._preloaded, self._keep = first, preloaded, first.load.keep
        self._seconds, self._idle_since = self._keep.seconds, time.monotonic()
        self._folder = os.getcwd()
        self._copies: dict[int, Load] = {}
        self._files = validity.loaded_files()
        self._circumstances = validity.circumstances(os.getpid())
        # Without cgroups SLURM would not find this process at the end of the job, so it looks out for that itself.
        task = self._keep.variables.get("SLURM_TASK_PID", "")
        self._task = int(task) if task.isdecimal() and linux.process_status(int(task)) else 0
        self._listener = self._listen()

    def serve(self) -> Launch:
        """Returns only in a copy."""
        if self._fork(self._first):
            return self._first
        for descriptor in (1, 2):  # they are the first launch's
            os.dup2(0, descriptor)
        signal.signal(signal.SIGTERM, self._expire)
        while self._listener or self._copies:
            launch = self._await_launch()
            if launch and self._fork(launch):
                return launch
            for pid, code in linux.reap():
                if (load := self._copies.pop(pid, None)) and load.keep:
                    tell_node(load.inbox, Ended(load.keep.name, code), _ORDER_S)
                    self._idle_since = time.monotonic()
            if self._idle_s() > self._seconds or (self._task and not linux.process_status(self._task)):
                self._retire()
        os._exit(0)

    def _listen(self) -> socket.socket | None:
        if not self._preloaded.is_fit_to_keep:
            return None
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            listener.bind("\0" + self._keep.address)
        except OSError:
            listener.close()
            self._preloaded.not_kept = "another launch keeps a template for this script"
            return None
        listener.listen()
        return listener

    def _retire(self) -> None:
        """It ends once its copies have."""
        if self._listener:
            self._listener.close()
        self._listener = None

    def _expire(self, *_: object) -> None:
        self._seconds = -1

    def _idle_s(self) -> float:
        return 0 if self._copies else time.monotonic() - self._idle_since

    def _await_launch(self) -> Launch | None:
        if not select.select([self._listener] if self._listener else [], [], [], _LOOK_S)[0] or not self._listener:
            return None
        connection, _ = self._listener.accept()
        with contextlib.suppress(OSError, ValueError):
            if launch := self._take_call(connection):
                return launch
        connection.close()
        return None

    def _take_call(self, connection: socket.socket) -> Launch | None:
        pid = linux.own_peer(connection)
        if pid is None or not select.select([connection], [], [], _ORDER_S)[0]:
            return None
        order, output = protocol.receive_order(connection)
        if isinstance(order, Describe):
            if order.stop:
                self._retire()
            protocol.answer(connection, self._description())
        elif isinstance(order, Load) and (reason := self._why_unfit(order, pid)):
            self._retire()  # first, so that its successor can take the name
            for descriptor in output:
                os.close(descriptor)
            if select.select([connection], [], [], _ORDER_S)[0]:
                protocol.receive_order(connection)
            protocol.answer(connection, Loaded(stale=True, not_reused=reason))
        elif isinstance(order, Load):
            return Launch(connection, order, output)
        return None

    def _why_unfit(self, load: Load, node: int) -> str:
        assert load.keep
        try:
            theirs = validity.circumstances(node)
            is_same_folder = os.path.samefile(".", self._folder)
        except OSError:
            return "the launch or its folder cannot be looked at"
        if differing := [name for name, ours in self._circumstances.items() if theirs[name] != ours]:
            return f"this launch differs in its {differing[0]}"
        if not is_same_folder:
            return "the working folder has been replaced"
        if self._keep.variables.get("SLURM_JOB_ID") != load.keep.variables.get("SLURM_JOB_ID"):
            return "it belongs to another job"
        if name := validity.changed_variable(self._keep.variables, load.keep.variables, self._preloaded.records):
            return f"{name} has changed"
        if path := validity.changed_file(self._files):
            return f"{path} has changed"
        return self._preloaded.why_unfit_for(load)

    def _fork(self, launch: Launch) -> bool:
        """True in the copy."""
        keep = launch.load.keep
        assert keep
        if pid := os.fork():
            self._copies[pid], self._seconds = launch.load, keep.seconds or self._seconds
            launch.control.close()
            for descriptor in launch.output:
                os.close(descriptor)
            return False
        self._retire()
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for number, descriptor in enumerate(launch.output, 1):
            os.dup2(descriptor, number)
            os.close(descriptor)
        recording.replace_environment(keep.variables)
        tell_node(launch.load.inbox, Started(keep.name, os.getpid()))
        return True

    def _description(self) -> Description:
        target = self._first.load.entry.target if self._first.load.entry else ""
        left_s = self._seconds - self._idle_s()
        return Description(os.getpid(), target, self._folder, sys.executable, len(self._copies), left_s)
