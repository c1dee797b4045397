"""The node's side of an attempt's torchrun, and of the workers that call the node from it."""

import asyncio
import enum
import errno
import signal
import socket
from collections.abc import Callable, Sequence

from forgelaunch import linux
from forgelaunch.diagnosis import signatures
from forgelaunch.host import interfaces
from forgelaunch.node import sockets
from forgelaunch.node.context import NodeContext
from forgelaunch.node.custody import socket_prefix
from forgelaunch.node.relay import OutputPipe
from forgelaunch.protocol.evidence import StoreCall
from forgelaunch.protocol.fault import Fault, FaultKind, host_refusal, own_process
from forgelaunch.protocol.local import (
    Calling,
    Dismiss,
    ForkTorchrun,
    LocalMessage,
    ProcessEnded,
    Relieved,
    ServeStore,
    Serving,
    TorchrunFailed,
    TorchrunSignalled,
    Woken,
)
from forgelaunch.protocol.orders import KILL_S
from forgelaunch.protocol.updates import AttemptError, AttemptUpdate, StoreOpen, TorchrunLost
from forgelaunch.text import last_lines, signal_name
from forgelaunch.waiting import wait_event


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
        with sockets.bound(socket.SOCK_SEQPACKET, socket_prefix(self._context.config)) as listener:
            connection = sockets.call(sockets.name_of(listener))
            assert connection
            descriptors = [*console, self._log.descriptor, listener.fileno()]
            process = await self._context.template.fork(order, descriptors, lambda code: None)
        self.attach(connection, process.pid)

    def attach(self, connection: socket.socket, pid: int) -> None:
        self._connection, self.pid = sockets.Connection(connection, self._take), pid
        self._context.children.foreign_roots.add(pid)

    def send(self, message: LocalMessage, descriptors: Sequence[int] = ()) -> bool:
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

    def _take(self, message: LocalMessage | None, descriptors: list[int]) -> None:
        match message:
            case ProcessEnded(pid, code):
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

        def take(message: LocalMessage | None, outputs: list[int]) -> None:
            if isinstance(message, Calling):
                self._on_call(connection, pid, message, outputs)

        self._connections.append(connection := sockets.Connection(caller, take))


class OwnStores:
    """For scripts that set their own MASTER_ADDR, MASTER_PORT or tcp:// address.

    Under torchrun every rank is a client of the launcher's store, rank 0 too. So nobody listens at any other port, and
    such a script would wait for half an hour. Here it gets a store of its own, as it would without a launcher.
    """

    def __init__(
        self, send: Callable[[ServeStore], object], warn: Callable[[Fault], None], *, is_one_host: bool
    ) -> None:
        self._send, self._warn, self._is_one_host = send, warn, is_one_host
        self._asked: set[tuple[str, int]] = set()

    async def serve(self, call: StoreCall) -> None:
        """For the call of a group's rank 0, since while that waits it cannot be about to open the store itself."""
        if (call.host, call.port) in self._asked:
            return
        self._asked.add((call.host, call.port))
        own = interfaces.own_names(await interfaces.resolve_within(call.host, 5))
        # On one host the launcher's store may have that port, on loopback alone.
        addresses = own if self._is_one_host else [""]
        if not own or not all(_is_free(address, call.port) for address in addresses):
            return
        self._send(ServeStore(call.port, min(addresses, key=lambda address: ":" in address)))
        summary = f"The script has set its own address for the store, {call.address}, so one was opened there."
        fix = "It starts sooner if it leaves MASTER_ADDR and MASTER_PORT as they are, and gives no tcp:// address."
        self._warn(Fault(FaultKind.ENVIRONMENT, summary, fix))


def _is_free(address: str, port: int) -> bool:
    try:
        linux.listen(address, port).close()
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True
