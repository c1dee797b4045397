"""Waiting for the nodes to arrive, finding out why one does not, and settling who they have turned out to be."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace

from forgelaunch import linux
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import Node, NodeState, Role
from forgelaunch.diagnosis.network import MEANINGS
from forgelaunch.host.link_check import reach
from forgelaunch.protocol import orders, updates
from forgelaunch.protocol.evidence import LinkOutcome
from forgelaunch.protocol.fault import Fault, FaultKind, Scope, host_fault, refusal
from forgelaunch.starters.starter import Address, Starter
from forgelaunch.text import count, listed

_FIRST_LOOK_S, _SECOND_LOOK_S = 2.5, 3.0
_LONGEST_PAUSE_S = 30.0
_STRAGGLERS_S = 7.0  # for the others to be checked too, in a job that cannot start anyway
_OTHER_REFUSALS_S = 1.0

_MOST_EXAMINED = 64
_WITNESSES = 2
_WITNESS_S = 5.0


class ListedJoin:
    """For a job whose nodes are known in advance."""

    def __init__(self, cluster: Cluster, starter: Starter, can_go_on: Callable[[], bool]) -> None:
        self._cluster, self._roster, self._starter, self._can_go_on = cluster, cluster.roster, starter, can_go_on
        self._examined: set[Node] = set()

    async def run(self, seconds: float, spares_s: float) -> None:
        """Return when each node has arrived or has failed. Spares that are not needed get only `spares_s` more."""
        await self._await(self._needed, seconds)
        while self._missing() and self._can_go_on():
            await self._await(self._unneeded, min(seconds, spares_s))
            await self._await(self._needed, seconds)  # giving up on a spare may have started the others again

    def _missing(self) -> list[Node]:
        return self._roster.in_state(NodeState.EXPECTED)

    def _needed(self) -> list[Node]:
        missing = self._missing()
        if len(self._roster.usable()) < len(self._roster.active):
            return missing
        return [node for node in missing if node.role is Role.ACTIVE]

    def _unneeded(self) -> list[Node]:
        return [] if self._needed() else self._missing()

    async def _await(self, awaited: Callable[[], list[Node]], seconds: float) -> None:
        cluster, waited, pause = self._cluster, 0.0, _FIRST_LOOK_S
        while True:
            pause = min(pause, seconds - waited)
            await cluster.until(lambda: not awaited() or _is_refused(cluster), pause)
            if _is_refused(cluster):
                await cluster.until(lambda: not awaited(), _OTHER_REFUSALS_S)
                return
            waited += pause
            await self._give_up(await self._find_unreachable(self._missing() if awaited() else []))
            if not awaited() or (not self._can_go_on() and waited > _STRAGGLERS_S):
                return
            if waited >= seconds:
                for node in (late := awaited()):
                    cluster.lose(node, _absent(node, seconds, self._starter.last_words()))
                self._examined.update(late)
                await self._give_up(late)
                waited = 0
            if not awaited():
                return
            waiting = f"waiting for {listed(node.name for node in awaited())} ({waited:.0f} s)"
            cluster.events.note(": ".join(filter(None, [waiting, self._starter.last_words()])))
            pause = min(2 * pause, _LONGEST_PAUSE_S) if self._can_go_on() else _FIRST_LOOK_S

    async def _find_unreachable(self, missing: list[Node]) -> list[Node]:
        failed = [node for node in self._roster.failed if not node.last_inventory and node not in self._examined]
        unreachable = await examine_absentees(self._cluster, self._starter, missing + failed)
        self._examined.update(failed, unreachable)
        return unreachable

    async def _give_up(self, nodes: list[Node]) -> None:
        if nodes and self._can_go_on():
            await self._starter.give_up([node.place for node in nodes if node.place is not None])


async def await_any(cluster: Cluster, least: int, most: int, seconds: float, last_call_s: float) -> None:
    """For nodes that arrive in any order: wait for `least` of them, then a little longer for up to `most`."""
    roster = cluster.roster
    waited, pause = 0.0, min(_FIRST_LOOK_S, seconds)
    while not await cluster.until(lambda: len(roster.usable()) >= least or _is_refused(cluster), pause):
        waited += pause
        here = [node.name for node in roster.usable()]
        state = f"{count(least - len(here), 'node')} of {least}; here: {listed(here) or 'none'}"
        if waited >= seconds:
            summary = f"After {seconds:g} s the job still misses {state}."
            fix = "Start the others with the same --rdzv-endpoint and --rdzv-id."
            roster.record([Fault(FaultKind.ABSENT, summary, fix, scope=Scope.JOB)])
            return
        cluster.events.note(f"waiting for {state} ({waited:.0f} s)")
        pause = min(2 * pause, _LONGEST_PAUSE_S, seconds - waited)
    if last_call_s and least <= len(roster.usable()) < most:
        cluster.events.note(f"enough nodes are here; waiting up to {last_call_s:g} s for more (last_call_timeout)")
        await cluster.until(lambda: len(roster.usable()) >= most, last_call_s)


def refuse_duplicate_hosts(cluster: Cluster) -> None:
    seen: dict[str, Node] = {}
    for node in cluster.roster.usable():
        if (first := seen.setdefault(node.inventory.machine_id, node)) is not node:
            cluster.roster.record([duplicate_hosts(first.name, node.name)])


def duplicate_hosts(one: str, other: str) -> Fault:
    return refusal(f"{one} and {other} are the same machine.", "List it once, with all its slots.", hosts=(one, other))


def _is_refused(cluster: Cluster) -> bool:
    return any(fault.scope is Scope.JOB for fault in cluster.roster.unresolved)


def _absent(node: Node, seconds: float, detail: str) -> Fault:
    fix = "Check that it was started and can reach this host. --join-timeout sets how long to wait."
    fault = host_fault(FaultKind.ABSENT, node.name, f"did not arrive within {seconds:g} s.", fix, detail)
    return fault if node.is_named else replace(fault, exclude=())


@dataclass(frozen=True, kw_only=True)
class _AbsenteeEvidence:
    outcome: LinkOutcome
    """Of the launcher's own try."""
    reached_by: list[str]
    has_witnesses: bool
    all_fail_alike: bool


async def examine_absentees(cluster: Cluster, starter: Starter, absent: list[Node]) -> list[Node]:
    """Those whose path is seen to be broken. Each is marked as failed, or has its fault revised."""
    if not absent:
        return []
    own_id, present = linux.namespace_id("net"), cluster.roster.usable()
    here = next((node for node in present if node.inventory.machine_id == own_id), None)
    witnesses = [node for node in present if node is not here][:_WITNESSES]
    addresses = await _locate(starter, [*absent[:_MOST_EXAMINED], *witnesses])
    outcomes = await _reach_all(addresses)
    witness_answers = any(outcomes.get(node) == "ok" for node in witnesses)

    def is_broken(node: Node) -> bool:
        """No answer means something only where a host that is known to be up does answer."""
        if node.last_inventory or outcomes.get(node, "ok") == "ok":
            return False
        return outcomes[node] == "small-only" or witness_answers or node.fault is not None

    # A host that is merely slow to start must not be given up for a blip.
    if awaited := [node for node in absent if is_broken(node) and node.fault is None]:
        await cluster.until(lambda: all(node.state is not NodeState.EXPECTED for node in awaited), _SECOND_LOOK_S)
        outcomes |= await _reach_all({node: addresses[node] for node in awaited})
    if not (broken := list(filter(is_broken, absent))):
        return []
    reached_by = await _ask_witnesses(cluster, witnesses, {node: addresses[node] for node in broken})
    everyone = len(broken) >= min(_MOST_EXAMINED, len(cluster.roster.nodes) - 1)
    for node in broken:
        evidence = _AbsenteeEvidence(
            outcome=outcomes[node],
            reached_by=reached_by[node],
            has_witnesses=bool(witnesses),
            all_fail_alike=not witnesses and len(broken) > 1 and (everyone or outcomes[node] == "small-only"),
        )
        _mark_absentee(cluster, node, _absentee_fault(node.name, here, evidence))
    return broken


async def _reach_all(addresses: dict[Node, Address]) -> dict[Node, LinkOutcome]:
    return dict(zip(addresses, await asyncio.gather(*(reach(*each) for each in addresses.values())), strict=True))


async def _locate(starter: Starter, nodes: list[Node]) -> dict[Node, Address]:
    places = {node: node.place for node in nodes if node.place is not None}
    found = await asyncio.gather(*map(starter.locate, places.values()))
    return {node: address for node, address in zip(places, found, strict=True) if address}


async def _ask_witnesses(cluster: Cluster, witnesses: list[Node], broken: dict[Node, Address]) -> dict[Node, list[str]]:
    request = orders.Reach(tuple(host for host, _ in broken.values()), tuple(port for _, port in broken.values()))
    answers = await cluster.connections.ask(dict.fromkeys(witnesses, request), _WITNESS_S, wait_for_silent=False)
    reached_by: dict[Node, list[str]] = {node: [] for node in broken}
    for witness, answer in answers.items():
        if isinstance(answer, updates.LinkOutcomes):
            for node, outcome in zip(broken, answer.outcomes, strict=True):
                if outcome == "ok":
                    reached_by[node].append(witness.name)
    return reached_by


def _mark_absentee(cluster: Cluster, node: Node, fault: Fault) -> None:
    if node.fault is None:
        cluster.lose(node, fault)
        return
    if node.name in fault.hosts:
        fault = replace(fault, summary=f"{fault.summary}\n{node.fault.summary}")
    cluster.roster.revise_fault(node, fault)


def _absentee_fault(name: str, here: Node | None, evidence: _AbsenteeEvidence) -> Fault:
    what, fix = MEANINGS[evidence.outcome]
    reached_by = listed(evidence.reached_by)
    if here and evidence.all_fail_alike:
        summary = f"{here.name} fails with every other host: {what}. The launcher is on it, so they were not checked."
        fix += " Or launch from another host, without this one."
        return Fault(FaultKind.HOST, summary, fix, hosts=(here.name,), scope=Scope.JOB)
    only_two = not evidence.has_witnesses and evidence.outcome == "small-only"
    if here and (reached_by or only_two):
        others = f"{reached_by} can reach both" if reached_by else "Either of them may be at fault"
        summary = f"{here.name} and {name} cannot reach each other: {what}."
        return Fault(FaultKind.LINK, summary, f"{others}. {fix}", hosts=(here.name, name)).avoided_without([name])
    though = f", though {reached_by} can reach it" if reached_by else ""
    return host_fault(FaultKind.HOST, name, f"cannot be reached from the launcher's host{though}: {what}.", fix)


def settle_mpi_tasks(cluster: Cluster) -> None:
    """If any host has several tasks, each task of the job is one worker, as under srun."""
    settings, nodes = cluster.settings, cluster.roster.nodes
    if not all(node.is_named for node in nodes):
        return
    hosts = len({node.name for node in nodes})
    if settings.nnodes and settings.nnodes[1] + settings.spares not in (hosts, len(nodes)):
        cluster.roster.record([refusal(f"--nnodes contradicts mpirun, which runs on {count(hosts, 'node')}.")])
    elif hosts < len(nodes) and cluster.with_torch:
        for node in cluster.roster.usable():
            cluster.prepare(node, 1)
