"""The roster and the connections together: it accepts nodes, and passes on what they say."""

import asyncio
import collections
import signal
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from forgelaunch import linux
from forgelaunch.cluster.connections import Connections
from forgelaunch.cluster.roster import Node, NodeState, Roster
from forgelaunch.cluster.silence import SilenceWatch
from forgelaunch.protocol import handshake, orders, updates
from forgelaunch.protocol.channel import Channel, Envelope
from forgelaunch.protocol.fault import Fault, FaultKind, Scope, launcher_was_silent, lost
from forgelaunch.runs.events import EventStream
from forgelaunch.settings.schema import Settings
from forgelaunch.starters.starter import (
    Arrived,
    Closure,
    Failed,
    News,
    NoticeReceived,
    StarterWarning,
    StartingAgain,
    StepCancelled,
)
from forgelaunch.text import signal_name
from forgelaunch.waiting import Changes, Tasks

_MOST_SUCCESSORS, _RETRY_S = 3, 0.5
AttemptListener = Callable[[Node, updates.AttemptUpdate | updates.Resumed], None]
ShowOutput = Callable[[str, updates.Output, Callable[[int], None]], None]
"""Takes a host's name, its output, and what to call with the size once that has been shown."""


class Cluster:
    def __init__(
        self,
        settings: Settings,
        events: EventStream,
        tasks: Tasks,
        show: ShowOutput,
        *,
        with_torch: bool = True,
    ) -> None:
        self.settings, self.events, self.tasks = settings, events, tasks
        self._show, self.with_torch = show, with_torch
        self._notice_listeners: list[Callable[[int, Node | None], None]] = []
        self.changes = Changes()
        self.roster = Roster(self.changes)
        self.connections = Connections(self.changes, tasks, self._take)
        self.silence = SilenceWatch(self.roster, self.connections, events, settings)
        self._attempts: dict[int, AttemptListener] = {}
        self._preparations: dict[Node, int] = {}
        self._noted: set[str] = set()
        self._arrivals: dict[Node, Arrived] = {}
        self._closures: dict[Node, Closure] = {}
        self._successors = collections.Counter[Node]()  # in a row, that did not get as far as to speak
        self.has_ended = False
        """The nodes are being sent away, so none that goes is replaced."""

    def hear(self, news: News) -> None:
        """What the starter tells."""
        match news:
            case Arrived():
                self._accept(news)
            case Failed(None, fault):
                self.roster.record([fault])
            case Failed(int(place), fault):
                self.lose(self.roster.nodes[place], fault)
            case StarterWarning(warning):
                self.events.warn(warning)
            case StartingAgain():
                for node in self.roster.nodes:
                    self.connections.disconnect(node)
                    self.roster.mark_expected(node)
            case StepCancelled(places):
                self.connections.send((self.roster.nodes[place] for place in places), orders.Quit(signal.SIGKILL))
            case NoticeReceived(number):
                self.notice(number, None)

    def subscribe_to_notices(self, listener: Callable[[int, Node | None], None]) -> None:
        self._notice_listeners.append(listener)

    def notice(self, number: int, source: Node | None) -> None:
        """SIGUSR1 or SIGUSR2 has reached the node `source`, or else the launcher."""
        for listener in self._notice_listeners:
            listener(number, source)

    def lose(self, node: Node, fault: Fault) -> None:
        self.connections.disconnect(node)
        self.roster.mark_failed(node, fault)

    def prepare(self, node: Node, workers: int = 0, *, is_retry: bool = False) -> None:
        """Only the answer to the latest such request counts. A node that has been ready before gets a second try."""

        def take(answer: updates.Ready | updates.Refused) -> None:
            if isinstance(answer, updates.Ready):
                self.roster.mark_ready(node, answer)
            elif node.last_ready and answer.fault.scope is Scope.ATTEMPT and not is_retry:
                self.events.warn(answer.fault)
                self.prepare(node, workers, is_retry=True)
            else:
                self.roster.mark_failed(node, answer.fault)

        self.roster.mark_preparing(node)
        self.connections.forget(node, self._preparations.get(node, 0))
        self._preparations[node] = self.connections.request(node, orders.Prepare(workers), take)

    def listen(self, attempt: int, listener: AttemptListener) -> None:
        """What nodes still say of an earlier attempt is dropped."""
        self._attempts = {attempt: listener}

    async def until(self, condition: Callable[[], object], seconds: float, awaiting: Collection[Node] = ()) -> bool:
        """The time-out stands still while one of the nodes `awaiting` is silent. The heartbeat bounds that."""
        silent = self.connections.silent
        return await self.changes.until(condition, seconds, lambda: bool(silent) and not silent.isdisjoint(awaiting))

    def _accept(self, arrived: Arrived) -> None:
        if arrived.place is None:
            node = self.roster.admit(arrived.own_name)
        else:
            node = self.roster.nodes[arrived.place]
        if fault := handshake.version_fault(node.name, arrived.first_words):
            self.roster.mark_failed(node, fault)
        if node.state is NodeState.FAILED:
            arrived.channel.abort()
            return
        if arrived.own_name and arrived.place is not None:
            self.roster.identify(node, arrived.own_name, numbered=not arrived.shares_name)
        self._arrivals[node] = arrived
        arrived.channel.send(arrived.greeting)
        self.connections.attach(node, arrived.channel, partial(self._closed, node, arrived))

    async def _closed(self, node: Node, arrived: Arrived, how: str) -> None:
        if self._expect_again(node):
            return
        own_fault = self.silence.explain_closure(node)
        closed_at = self.silence.time_of_loss(node)
        closure = await arrived.explain_closure(how)
        if successor := await self._successor(node, arrived, closure):
            self._take_successor(node, replace(arrived, channel=successor), closure)
        elif self.connections.is_attached(node, arrived.channel):
            self.roster.mark_failed(node, own_fault or _fault_of(node, closure), at=closed_at)

    async def _successor(self, node: Node, arrived: Arrived, closure: Closure) -> Channel | None:
        """A node's workers outlive it, and its ssh. Whether its host is still there shows when another is started."""

        def is_wanted() -> bool:
            is_open = self.connections.is_attached(node, arrived.channel) and not self.has_ended
            return is_open and node.is_usable and bool(node.route) and self._successors[node] < _MOST_SUCCESSORS

        while arrived.start_successor and is_wanted():
            successor = await arrived.start_successor()
            if successor and is_wanted():
                return successor
            if successor:
                successor.abort()
            elif not (closure.is_ours or self.silence.job_moves):
                break
            await asyncio.sleep(_RETRY_S)
        return None

    def _take_successor(self, node: Node, arrived: Arrived, closure: Closure) -> None:
        assert isinstance(arrived.greeting, orders.NodeConfig)
        self._successors[node] += 1
        self._closures[node] = closure
        received = self.connections.outputs_received(node)
        arrived.channel.send(replace(arrived.greeting, is_successor=True, outputs_received=received))
        self.connections.attach(node, arrived.channel, partial(self._closed, node, arrived))

    def _resume(self, node: Node, resumed: updates.Resumed) -> None:
        closure = self._closures.pop(node, Closure("its node process has died"))
        summary = f"forgelaunch has started its node on {node.name} again: {closure.how}."
        self.events.warn(Fault(FaultKind.LAUNCHER, summary, "The workers went on." if resumed.has_workers else ""))
        self._successors[node] = 0
        self.roster.mark_resumed(node, resumed.inventory)
        self.connections.ask_again(node)
        for listener in self._attempts.values():
            listener(node, resumed)
        if not resumed.has_workers and self.with_torch:
            self.prepare(node)

    def _expect_again(self, node: Node) -> bool:
        """A node that leaves during the join may be restarted, as a pod is."""
        if node.state is NodeState.FAILED or not self._arrivals[node].vacate():
            return False
        self.connections.disconnect(node)
        self.roster.vacate(node)
        self.events.note(f"{node.name} has left; waiting for it to be started again")
        return True

    def _take(self, node: Node, envelope: Envelope) -> None:
        match message := envelope.message:
            case updates.Output():
                self._show(node.name, message, lambda size: self.connections.send([node], orders.Credit(size)))
            case updates.Inventory():
                self.roster.mark_joined(node, message)
                if self.with_torch:
                    self.prepare(node)
            case updates.Resumed():
                self._resume(node, message)
            case updates.NodeWarning(warning):
                self.events.warn(warning)
            case updates.NodeNote(text) if text not in self._noted:  # every node may say the same
                self._noted.add(text)
                self.events.note(text)
            case updates.NodeError(fault):
                self.roster.mark_failed(node, fault)
            case updates.Orphaned():
                self.roster.mark_failed(node, launcher_was_silent(self.settings.orphan_timeout))
            case updates.Signalled(number) if number in linux.NOTICE_SIGNALS:
                self.notice(number, node)
            case updates.Signalled(number):
                if self._expect_again(node):
                    return
                self.roster.mark_signalled(node, number)
                how = f"its forgelaunch was stopped by {signal_name(number)}"
                self.roster.mark_failed(node, _fault_of(node, Closure(how, is_ours=number == signal.SIGKILL)))
            case _ if envelope.attempt in self._attempts and isinstance(message, updates.AttemptUpdate):
                self._attempts[envelope.attempt](node, message)


def _fault_of(node: Node, closure: Closure) -> Fault:
    if not closure.is_ours:
        return lost(node.name, closure.how, closure.detail)
    summary, fix = f"forgelaunch has lost touch with {node.name}: {closure.how}.", "That is no fault of the host's."
    return Fault(FaultKind.LAUNCHER, summary, fix, closure.detail, scope=Scope.NODE)
