"""The coordinator's channels: orders out, replies matched to their requests, and who is silent."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar, cast

from forgelaunch.cluster.roster import Node
from forgelaunch.protocol import updates
from forgelaunch.protocol.channel import Channel, ChannelClosed, Envelope
from forgelaunch.protocol.orders import ForRanks, Order, Request
from forgelaunch.protocol.updates import Refused, Reply
from forgelaunch.waiting import Changes, Tasks

R = TypeVar("R", bound=Reply)
_QUEUE_GAP_S = 1.0  # answers that come closer together than this are still being worked off


@dataclass
class _Connection:
    channel: Channel
    pending: dict[int, tuple[Request[Reply], Callable[[Reply | Refused], None]]] = field(default_factory=dict)
    """By the request's id, with whoever takes its reply."""
    outputs_received: int = 0
    is_closed: bool = False
    missed: list[bytes] = field(default_factory=list)
    """Orders for the ranks that were given while the node was being replaced."""


class Connections:
    def __init__(self, changes: Changes, tasks: Tasks, on_message: Callable[[Node, Envelope], None]) -> None:
        self._changes, self._tasks, self._on_message = changes, tasks, on_message
        self._open: dict[Node, _Connection] = {}
        self._ids = itertools.count(1)
        self.silent: set[Node] = set()
        self.suspended: set[Node] = set()
        """The scheduler has suspended them, so their silence means nothing."""

    @property
    def connected(self) -> Collection[Node]:
        return self._open.keys()

    def silent_s(self, node: Node) -> float:
        return self._open[node].channel.silent_s

    def heard_at(self, node: Node) -> float:
        return self._open[node].channel.heard_at

    def was_heard_since(self, node: Node, moment: float) -> bool:
        return node in self._open and self.heard_at(node) > moment

    def attach(self, node: Node, channel: Channel, on_closed: Callable[[str], Awaitable[None]]) -> None:
        """`on_closed` is told why, unless the closing was our doing. The node counts as connected until it returns.

        If it attaches another channel, the requests that were open stay so.
        """
        earlier = self._open.get(node) or _Connection(channel)
        self._open[node] = connection = _Connection(channel, earlier.pending, missed=earlier.missed)
        self._tasks.start(self._serve(node, connection, on_closed))

    def is_attached(self, node: Node, channel: Channel) -> bool:
        return node in self._open and self._open[node].channel is channel

    def outputs_received(self, node: Node) -> int:
        return self._open[node].outputs_received

    def ask_again(self, node: Node) -> None:
        """A node's successor has not seen the requests that are open."""
        while self._open[node].missed:
            self._open[node].channel.send_encoded(self._open[node].missed.pop(0))
        for number, (request, _) in self._open[node].pending.items():
            self._open[node].channel.send(cast(Order, request), request=number)

    def disconnect(self, node: Node) -> None:
        if connection := self._open.pop(node, None):
            connection.channel.abort()
        self.silent.discard(node)
        self.suspended.discard(node)
        self._changes.notify()

    def send(self, nodes: Iterable[Node], order: Order, attempt: int | None = None) -> None:
        line = Envelope(order, attempt=attempt).encode()
        for node in nodes:
            if (connection := self._open.get(node)) and not connection.is_closed:
                connection.channel.send_encoded(line)
            elif connection and isinstance(order, ForRanks):
                connection.missed.append(line)

    def request(self, node: Node, request: Request[R], on_reply: Callable[[R | Refused], None]) -> int:
        """Returns its id."""
        number = next(self._ids)
        if connection := self._open.get(node):
            connection.pending[number] = request, cast(Callable[[Reply | Refused], None], on_reply)
            connection.channel.send(cast(Order, request), request=number)
        return number

    def forget(self, node: Node, number: int) -> None:
        """A reply to this request, should it still come, is dropped."""
        if node in self._open:
            self._open[node].pending.pop(number, None)

    async def ask(
        self, requests: Mapping[Node, Request[R]], seconds: float, *, wait_for_silent: bool
    ) -> dict[Node, R | Refused]:
        """The answers that come in time. With `wait_for_silent`, time stands still while an awaited node is silent."""
        answers: dict[Node, R | Refused] = {}
        answered_at = -math.inf

        def take(node: Node, answer: R | Refused) -> None:
            nonlocal answered_at
            answers[node], answered_at = answer, time.monotonic()

        numbers = {node: self.request(node, each, partial(take, node)) for node, each in requests.items()}
        unsettled = list(requests)

        def is_awaited(node: Node) -> bool:
            return node in requests and node in self._open and node not in answers

        def all_have_answered() -> bool:
            while unsettled and not is_awaited(unsettled[-1]):
                unsettled.pop()
            return not unsettled

        def paused() -> bool:
            return wait_for_silent and any(map(is_awaited, self.silent))

        try:
            await self._changes.until(all_have_answered, seconds, paused)
            # The answers of thousands of nodes queue up here, which is no fault of those at the back.
            while not all_have_answered() and time.monotonic() - answered_at <= _QUEUE_GAP_S:
                await self._changes.until(all_have_answered, _QUEUE_GAP_S)
        finally:
            for node, number in numbers.items():
                self.forget(node, number)
        return answers

    def beat(self) -> None:
        for node, connection in self._open.items():
            connection.channel.beat()
            if connection.channel.is_silent:
                self.silent.add(node)

    async def _serve(self, node: Node, connection: _Connection, on_closed: Callable[[str], Awaitable[None]]) -> None:
        try:
            while True:
                envelope = await connection.channel.receive()
                if self._open.get(node) is not connection:
                    return
                self._take(node, connection, envelope)
                if isinstance(envelope.message, updates.Output):
                    connection.outputs_received += 1
                    await asyncio.sleep(0)  # a flood must leave the other nodes their turn
        except ChannelClosed as error:
            connection.is_closed = True
            if self._open.get(node) is connection:
                await on_closed(str(error))
        finally:
            if self._open.get(node) is connection:
                self.disconnect(node)

    def _take(self, node: Node, connection: _Connection, envelope: Envelope) -> None:
        self.silent.discard(node)
        message = envelope.message
        if isinstance(message, updates.Suspended):
            self.suspended.add(node)
        elif isinstance(message, updates.Heartbeat):
            self.suspended.discard(node)
        try:
            if envelope.request is None:
                self._on_message(node, envelope)
            elif envelope.request in connection.pending:
                request, on_reply = connection.pending.pop(envelope.request)
                if isinstance(message, request.reply | Refused):
                    on_reply(cast(Reply | Refused, message))
        except Exception as error:  # one message that we mishandle must not cost the connection
            self._tasks.report(error)
        self._changes.notify()
