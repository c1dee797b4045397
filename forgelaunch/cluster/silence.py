"""The coordinator's heartbeat, and what it means that a node is silent. docs/reference/failures.md gives the rules."""

import enum
import time
from collections.abc import Callable
from dataclasses import dataclass

from forgelaunch import linux
from forgelaunch.cluster.connections import Connections
from forgelaunch.cluster.roster import Node, Roster
from forgelaunch.protocol import orders, updates
from forgelaunch.protocol.channel import HEARTBEAT_S, SILENCE_WARNING_S, SILENT_S, beats
from forgelaunch.protocol.fault import Fault, FaultKind, Scope, launcher_was_silent, lost, unique
from forgelaunch.runs.events import EventStream
from forgelaunch.settings.schema import Settings
from forgelaunch.text import listed

_ENDING_S = 5.0
_RECENT_S = 30.0
_LAG_S = 5.0  # counters go on arriving for a moment after the job has stopped
_TCP_BACKOFF_S = 125.0
_WITNESS_S = 1.5


@dataclass(frozen=True)
class Standstill:
    """How the job is doing, by the word of the nodes that are heard."""

    stalled_s: float
    """For how long it has provably stood still."""
    quiet_s: float
    """For how long it has shown no progress, though it may have made some."""

    def one_beat_later(self) -> "Standstill":
        return Standstill(self.stalled_s + HEARTBEAT_S, self.quiet_s + HEARTBEAT_S)


class Judgement(enum.Enum):
    WAIT = enum.auto()
    LOST = enum.auto()
    """The node is at fault."""
    CUT_OFF = enum.auto()
    """The launcher hears nobody, so no node is."""


def judge(silent_s: float, others_heard: bool, job: Standstill, settings: Settings) -> Judgement:
    if not others_heard:
        return Judgement.CUT_OFF if silent_s > settings.orphan_timeout else Judgement.WAIT
    if silent_s > settings.heartbeat_timeout and job.stalled_s >= settings.heartbeat_timeout:
        return Judgement.LOST
    # If it has not heard us either, it has ended its workers by now.
    if silent_s > settings.orphan_timeout and job.quiet_s >= min(settings.heartbeat_timeout, settings.orphan_timeout):
        return Judgement.LOST
    return Judgement.WAIT


class SilenceWatch:
    def __init__(self, roster: Roster, connections: Connections, events: EventStream, settings: Settings) -> None:
        self._roster, self._connections, self._events, self._settings = roster, connections, events, settings
        self._beat_at = time.monotonic()
        self._paused_too_long_until = 0.0
        self._job_is_ending = False
        self._witness: Node | None = None  # the node that is trying to reach the silent ones
        self._unreachable: set[Node] = set()
        self._outlived: set[Node] = set()  # silent nodes without which the job has been seen to advance
        self.job_moves = False

    async def run(self, standstill: Callable[[], Standstill | None]) -> None:
        """`standstill` gives None while no script trains. The job then waits for its nodes, which is a stall too."""
        job = Standstill(0, 0)
        async for _ in beats():
            self._connections.beat()
            try:
                self._note_own_pause()
                training = standstill()
                job = training or job.one_beat_later()
                self.job_moves = training is not None and training.quiet_s < SILENT_S
                self._unreachable &= self._connections.silent
                self._outlived &= self._connections.silent
                if self._connections.silent:
                    self._look(job)
            except Exception as error:  # without the heartbeat, the nodes would give up
                self._events.warn_of_error(error)

    def stop_waiting(self) -> None:
        """The job is being ended, so a silent node is now merely disconnected. It stops its workers when it notices."""
        self._job_is_ending = True

    def time_of_loss(self, node: Node) -> float:
        """When its silence began, unless the job got on during that silence, which then caused nothing."""
        if node in self._connections.silent and node not in self._outlived:
            return self._connections.heard_at(node)
        return time.monotonic()

    def blame(self, silent: list[Node], how: str) -> list[Fault]:
        """One fault for each. If several hosts are silent and only the launcher's is heard, the fault is there."""
        unheard = self._connections.silent.union(silent)
        heard = [node for node in self._connections.connected if node not in unheard]
        several = len({node.host.name for node in unheard}) > 1
        if several and heard and all(map(_is_here, heard)):
            return [_own_host_cut_off(heard[0])] * len(silent)
        return [lost(node.name, how) for node in silent]

    def explain_closure(self, node: Node) -> Fault | None:
        """The launcher's own fault, if that is why the node's connection has closed."""
        self._note_own_pause()
        if time.monotonic() < self._paused_too_long_until:
            return launcher_was_silent(self._settings.orphan_timeout)
        silent_s = self._connections.silent_s(node)
        if silent_s >= SILENCE_WARNING_S and not self._anybody_heard() and not _is_here(node):
            return _cut_off(silent_s)
        return None

    def _note_own_pause(self) -> None:
        now = time.monotonic()
        paused_s, self._beat_at = now - self._beat_at, now
        if paused_s >= self._settings.orphan_timeout - HEARTBEAT_S:
            self._paused_too_long_until = now + _RECENT_S
        if paused_s >= SILENCE_WARNING_S:
            self._events.note(f"the launcher was stopped for {paused_s:.0f} s")

    def _anybody_heard(self) -> bool:
        return len(self._connections.silent) < len(self._connections.connected)

    def _look(self, job: Standstill) -> None:
        connections, heard = self._connections, self._anybody_heard()
        if self._job_is_ending:
            for node in [node for node in connections.silent if connections.silent_s(node) >= _ENDING_S]:
                connections.disconnect(node)
            return
        unexplained = connections.silent - connections.suspended
        silent = [node for node in self._roster.nodes if node in unexplained]
        self._outlived.update(node for node in silent if connections.silent_s(node) > job.quiet_s + _LAG_S)
        if any(connections.silent_s(node) == SILENCE_WARNING_S for node in silent):
            self._events.warn(self._warning(silent, others_heard=heard))
        judgements = {node: judge(connections.silent_s(node), heard, job, self._settings) for node in silent}
        if Judgement.CUT_OFF in judgements.values():
            self._give_up(silent, [_cut_off(self._settings.orphan_timeout)] * len(silent))
        elif overdue := self._beyond_reach([node for node in silent if judgements[node] is Judgement.LOST]):
            how = f"it has been silent for over {self._settings.heartbeat_timeout:g} s, and the job stands still"
            self._give_up(overdue, self.blame(overdue, how))

    def _beyond_reach(self, overdue: list[Node]) -> list[Node]:
        """After a cut has healed, TCP may not try again for two minutes. A new connection tells that from a loss."""
        connections, longest_s = self._connections, self._settings.heartbeat_timeout + _TCP_BACKOFF_S
        heard = [node for node in connections.connected if node.route and node not in connections.silent]
        doubtful = [node for node in overdue if node.route and connections.silent_s(node) < longest_s]
        doubtful = [node for node in doubtful if heard and node not in self._unreachable]
        if doubtful and self._witness not in heard:
            self._ask_witness(heard[0], doubtful)
        return [node for node in overdue if node not in doubtful]

    def _ask_witness(self, witness: Node, nodes: list[Node]) -> None:
        def take(answer: updates.LinkOutcomes | updates.Refused) -> None:
            outcomes = answer.outcomes if isinstance(answer, updates.LinkOutcomes) else ()
            reached = {node for node, outcome in zip(nodes, outcomes, strict=False) if outcome == "ok"}
            self._unreachable.update(set(nodes) - reached)
            self._witness = None

        self._witness = witness
        targets = tuple(node.link_target(node.route.endpoint) for node in nodes if node.route)
        self._connections.request(witness, orders.CheckLinks(targets, _WITNESS_S), take)

    def _give_up(self, nodes: list[Node], faults: list[Fault]) -> None:
        for node, fault in zip(nodes, faults, strict=True):
            self._roster.mark_failed(node, fault, at=self.time_of_loss(node))
            self._connections.disconnect(node)

    def _warning(self, silent: list[Node], *, others_heard: bool) -> Fault:
        names, settings = unique(node.name for node in silent), self._settings
        summary = f"There has been no word from {listed(names)} for {SILENCE_WARNING_S:g} s."
        if others_heard:
            fix = f"The job goes on, unless it stands still for {settings.heartbeat_timeout:g} s (--heartbeat-timeout)."
            return Fault(FaultKind.SILENT, summary, fix, hosts=names)
        fix = f"The launcher may itself be cut off. It waits for {settings.orphan_timeout:g} s (--orphan-timeout)."
        return Fault(FaultKind.SILENT, summary, fix, hosts=names if len(names) == 1 else ())


def _is_here(node: Node) -> bool:
    return node.last_inventory is not None and node.inventory.machine_id == linux.namespace_id("net")


def _cut_off(seconds: float) -> Fault:
    summary = f"The launcher has heard from none of the nodes for {seconds:g} s."
    fix = "Check the network of the launcher's own host. Nodes that hear no launcher end their workers."
    return Fault(FaultKind.LAUNCHER, summary, fix, scope=Scope.NODE)


def _own_host_cut_off(here: Node) -> Fault:
    summary = f"{here.name}, where the launcher runs, is cut off from every other host, and the job stands still."
    return Fault(FaultKind.LOST, summary, "Check its network.", hosts=(here.name,), scope=Scope.NODE)
