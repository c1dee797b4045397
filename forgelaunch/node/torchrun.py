"""The node's side of an attempt's torchrun, and the socket on which torchrun's workers call the node."""

import asyncio
import enum
import signal
import socket
from collections.abc import Callable, Sequence

from forgelaunch import linux
from forgelaunch.control.updates import AttemptError, AttemptUpdate, StoreOpen, TorchrunLost
from forgelaunch.diagnosis import signatures
from forgelaunch.diagnosis.fault import FaultKind, host_refusal, own_process
from forgelaunch.node import custody, sockets
from forgelaunch.node.children import KILL_S
from forgelaunch.node.context import NodeContext
from forgelaunch.node.pipes import OutputPipe
from forgelaunch.text import last_lines, signal_name
from forgelaunch.waiting import wait_event
from forgelaunch.worker.protocol import (
    Calling,
    Dismiss,
    Ended,
    ForkTorchrun,
    Message,
    Relieved,
    Serving,
    TorchrunFailed,
    TorchrunSignalled,
    Woken,
)


class _TorchrunState(enum.Enum):
    """What its death would mean."""

    STARTING = enum.auto()
    """Its workers have not been released, so the attempt cannot do without it."""
    SUPERVISING = enum.auto()
    """Its workers run the script, and would go on."""
    DONE = enum.auto()
    """It has failed already, or is no longer needed."""


class Torchrun:
    def __init__(self, context: NodeContext, log: OutputPipe, send: Callable[[AttemptUpdate], None]) -> None:
        self._context, self._host, self._log, self._send = context, context.config.host, log, send
        self._connection: sockets.Connection | None = None
        self.pid = 0
        """0 before it is there, and once it has gone."""
        self.gone = asyncio.Event()
        self._state = _TorchrunState.STARTING

    async def start(self, order: ForkTorchrun, console: Sequence[int]) -> None:
        """Raises Faulted."""
        with sockets.bound(socket.SOCK_SEQPACKET, custody.prefix(self._context.config)) as listener:
            connection = sockets.call(sockets.name_of(listener))
            assert connection
            descriptors = [*console, self._log.descriptor, listener.fileno()]
            process = await self._context.template.fork(order, descriptors, lambda code: None)
        self.attach(connection, process.pid)

    def attach(self, connection: socket.socket, pid: int) -> None:
        self._connection, self.pid = sockets.Connection(connection, self._take), pid
        self._context.children.foreign_roots.add(pid)

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> bool:
        return self._connection is not None and self._connection.send(message, descriptors)

    def note_release(self) -> None:
        if self._state is _TorchrunState.STARTING:
            self._state = _TorchrunState.SUPERVISING

    def dismiss(self) -> None:
        """Let it see how its workers have ended, so that it ends as it would have."""
        self._state = _TorchrunState.DONE
        self.send(Dismiss())

    async def end(self) -> None:
        self._state = _TorchrunState.DONE
        if self.pid:
            linux.send(self.pid, signal.SIGKILL)
            await wait_event(self.gone, KILL_S)
        if self._connection:
            self._connection.close()
        self._context.children.foreign_roots.clear()

    def _take(self, message: Message | None, descriptors: list[int]) -> None:
        match message:
            case Ended(pid, code):
                self._context.children.note_end(pid, code)
            case Serving(port, ""):
                self._send(StoreOpen(port))
            case Serving(port, error):
                said = f"cannot listen on port {port}."
                self._fail(AttemptError(host_refusal(self._host, said, "Choose another --master-port.", error)))
            case TorchrunSignalled(number):
                what = f"torchrun was told to stop, by {signal_name(number)}"
                self._fail(AttemptError(own_process(FaultKind.TORCHRUN, self._host, what)))
            case TorchrunFailed():
                log = self._log.text()
                what, fix = f"torchrun has failed: {last_lines(log, 1).rstrip('.')}", signatures.explain(log)
                self._fail(AttemptError(own_process(FaultKind.TORCHRUN, self._host, what, fix, last_lines(log, 30))))
            case Woken():
                self._context.warn_of_waking("node process")
            case Relieved():
                self._context.relieved.set()
            case None:
                self._note_death()

    def _note_death(self) -> None:
        self._context.children.foreign_roots.discard(self.pid)
        self.pid = 0
        self.gone.set()
        fault = own_process(
            FaultKind.TORCHRUN, self._host, "torchrun has died", detail=last_lines(self._log.text(), 30)
        )
        self._fail(TorchrunLost(fault) if self._state is _TorchrunState.SUPERVISING else AttemptError(fault))

    def _fail(self, update: AttemptError | TorchrunLost) -> None:
        if self._state is not _TorchrunState.DONE:
            self._state = _TorchrunState.DONE
            self._send(update)


class WorkerCalls:
    """`on_call` gets a worker's connection, its process id, what it says, and its two outputs."""

    def __init__(self, on_call: Callable[[sockets.Connection, int, Calling, list[int]], None]) -> None:
        self._on_call = on_call
        self._listener = sockets.bound(socket.SOCK_SEQPACKET)
        self.name = sockets.name_of(self._listener)
        self._connections: list[sockets.Connection] = []
        asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def close(self) -> None:
        """A worker that has not been released then exits."""
        if self._listener.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
        for connection in self._connections:
            connection.close()

    def _accept(self) -> None:
        caller, _ = self._listener.accept()
        if (pid := linux.own_peer(caller)) is None:
            caller.close()
            return

        def take(message: Message | None, outputs: list[int]) -> None:
            if isinstance(message, Calling):
                self._on_call(connection, pid, message, outputs)

        self._connections.append(connection := sockets.Connection(caller, take))
