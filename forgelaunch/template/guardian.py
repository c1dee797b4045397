"""The threads in torchrun's process that keep a job going when its node does not.

They reap the workers, and tell the node how each has ended. They hold the other ends of the workers' streams, so that
a node's death breaks no pipe, and hand those to the node that takes its place. Meanwhile the output goes to files. If
no node can come any more, because the launcher has gone, they end the job.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import threading
import time
from typing import Any, NoReturn

from forgelaunch import linux
from forgelaunch.protocol import local
from forgelaunch.protocol.local import (
    Dismiss,
    ForkTorchrun,
    Held,
    Hold,
    LocalMessage,
    ProcessEnded,
    Relieved,
    ServeStore,
    Serving,
    Sponsor,
    TorchrunSignalled,
    Woken,
)
from forgelaunch.template.stores import serve_shared_store, serve_store_at

_LOOK_S = 0.5
_SPILL_AFTER_S = 5.0  # until then the pipes keep the output for the next node
_HAND_OVER_S = 3.0
_REDIAL_S = 15.0  # a firewall can make a launcher's port look closed, and its next ssh may come all the same


class Guardian:
    def __init__(self, order: ForkTorchrun, listener: socket.socket) -> None:
        self._order, self._listener = order, listener
        self._node: socket.socket | None = None
        self._node_pid = 0
        self._waker = linux.Waker()
        self._held: dict[str, tuple[Hold, list[int]]] = {}
        self._workers: set[int] = set()
        self._codes: dict[int, int] = {}
        self._news = threading.Condition()
        self._is_dismissed = False
        self._stores: list[Any] = []
        self._spill = _Spill()

    def start(self) -> None:
        """The first node has called before this process was forked."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        self._admit(self._listener.accept()[0])
        for work in (self._take_signals, self._serve_nodes):
            threading.Thread(target=work, daemon=True).start()

    def tell_node(self, message: LocalMessage) -> None:
        with self._news:
            if self._node:
                local.send(self._node, message)

    def serve_store(self, address: str, port: int) -> int:
        """The one that torchrun will share. So the port is ours from the start, and no node dials too early."""
        try:
            self._stores.append(store := serve_shared_store(address, port))
        except (OSError, RuntimeError) as error:
            self.tell_node(Serving(port, str(error).partition("\n")[0]))
            raise
        self.tell_node(Serving(store.port))
        return int(store.port)

    def status_of(self, worker: int) -> int | None:
        """For torchrun, which learns of no ending until the node is done with the attempt."""
        return self._codes.get(worker) if self._is_dismissed else None

    def await_status(self, worker: int, seconds: float | None) -> int:
        """For a torchrun that is ending its workers, after an error of its own."""
        with self._news:
            self._is_dismissed = True
            if not self._news.wait_for(lambda: worker in self._codes, seconds):
                raise subprocess.TimeoutExpired("a worker", seconds or 0)
        return self._codes[worker]

    def leave(self, code: int) -> NoReturn:
        with self._news:  # every status that is known has been told
            os._exit(code)

    def _take_signals(self) -> None:
        """A scheduler may signal every process of a job. The node passes the signal on, so that it comes only once."""
        while True:
            with self._news:
                for pid, code in linux.reap():
                    if pid in self._workers or not self._workers:  # any other is an orphan of the script's
                        self._codes[pid] = code
                        self.tell_node(ProcessEnded(pid, code))
                self._news.notify_all()
            if (number := signal.sigwait([signal.SIGCHLD, *linux.STOP_SIGNALS])) == signal.SIGCHLD:
                continue
            if self._node is None:
                threading.Thread(target=self._end_job, args=[number], daemon=True).start()
            self.tell_node(TorchrunSignalled(number))

    def _serve_nodes(self) -> None:
        while True:
            while node := self._node:
                readable = select.select([node, self._listener], [], [], _LOOK_S)[0]
                if node in readable:
                    self._hear(node)
                elif readable:
                    self._relieve(node)
                elif self._waker.wake_if_left_stopped(self._node_pid):
                    self.tell_node(Woken())
            if not (self._workers and self._await_next_node()):
                self._end_job(signal.SIGTERM)

    def _hear(self, node: socket.socket) -> None:
        message, descriptors = local.receive(node)
        with self._news:
            match message:
                case None:
                    self._node = None
                    node.close()
                case Hold(name, _, worker, spill_paths):
                    for descriptor in self._held.get(name, (message, ()))[1]:
                        os.close(descriptor)
                    self._held[name] = message, descriptors
                    self._workers |= {worker} - {0}
                    self._spill.paths |= {descriptors[int(index)]: path for index, path in spill_paths.items()}
                case ServeStore(port, address):
                    with contextlib.suppress(OSError, RuntimeError):  # the script has taken the port itself meanwhile
                        self._stores.append(serve_store_at(address, port))
                case Dismiss():
                    self._is_dismissed = True

    def _relieve(self, node: socket.socket) -> None:
        """A node does not always notice that its ssh has gone."""
        if (successor := self._accept()) is None:
            return
        self.tell_node(Relieved())
        while self._node and select.select([node], [], [], _HAND_OVER_S)[0]:
            self._hear(node)
        if self._node:
            linux.send(self._node_pid, signal.SIGKILL)
        self._hand_over(successor)

    def _await_next_node(self) -> bool:
        """False once none can be expected."""
        sponsor, began = self._order.sponsor, time.monotonic()
        seen_at = looked_at = began
        while (now := time.monotonic()) - began < self._order.orphan_timeout:
            if now - looked_at >= _LOOK_S:
                looked_at = now
                seen_at = now if _may_be_alive(sponsor) else seen_at
                if now - seen_at > (0 if sponsor.pid else _REDIAL_S):
                    return False
            pipes = list(self._spill.paths) if now - began > _SPILL_AFTER_S else []
            readable = select.select([self._listener.fileno(), *pipes], [], [], _LOOK_S)[0]
            if self._listener.fileno() in readable and (successor := self._accept()):
                self._hand_over(successor)
                return True
            self._spill.drain(readable)
        return False

    def _accept(self) -> socket.socket | None:
        caller, _ = self._listener.accept()
        return None if linux.own_peer(caller) is None else caller

    def _admit(self, node: socket.socket) -> None:
        self._node, self._node_pid = node, linux.own_peer(node) or 0

    def _hand_over(self, successor: socket.socket) -> None:
        with self._news:
            for message, descriptors in self._held.values():
                while not local.send(successor, message, descriptors) and _becomes_writable(successor):
                    pass
            self._admit(successor)
            self.tell_node(Held(os.getpid(), self._spill.close()))
            for worker in self._workers & self._codes.keys():
                self.tell_node(ProcessEnded(worker, self._codes[worker]))

    def _end_job(self, number: int) -> NoReturn:
        """As the node would have: the workers get their time to save."""
        running = self._workers - self._codes.keys()
        for worker in running:
            linux.send(-worker, number)
        deadline = time.monotonic() + self._order.shutdown_timeout
        while running - self._codes.keys() and time.monotonic() < deadline:
            self._spill.drain(select.select(list(self._spill.paths), [], [], 0.05)[0])
        self._spill.drain(list(self._spill.paths))
        linux.kill_all()
        self.leave(1)


class _Spill:
    """The workers' output while no node reads it. What cannot be written is dropped, so that no worker has to wait."""

    def __init__(self) -> None:
        self.paths: dict[int, str] = {}
        self._written: set[str] = set()

    def drain(self, readable: list[int]) -> None:
        for pipe in self.paths.keys() & readable:
            with contextlib.suppress(OSError):
                if data := os.read(pipe, 1 << 20):
                    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
                    with open(os.open(self.paths[pipe], flags, 0o600), "wb") as file:
                        file.write(data)
                    self._written.add(self.paths[pipe])

    def close(self) -> tuple[str, ...]:
        """The files that have been written to."""
        written, self._written = self._written, set()
        return tuple(sorted(written))


def _becomes_writable(connection: socket.socket) -> bool:
    waiting = select.poll()
    waiting.register(connection, select.POLLOUT)
    return [event for _, event in waiting.poll(1000 * _HAND_OVER_S)] == [select.POLLOUT]


def _may_be_alive(sponsor: Sponsor) -> bool:
    """Over a network only a refusal proves anything."""
    if sponsor.pid:
        status = linux.process_status(sponsor.pid)
        return status is not None and status.is_alive and status.start_ticks == sponsor.start_ticks
    if not sponsor.address:
        return False
    try:
        socket.create_connection((sponsor.address, sponsor.port), _LOOK_S / 5).close()
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError)
    return True
