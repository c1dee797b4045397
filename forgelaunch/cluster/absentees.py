"""Finding out why a node does not arrive, from the paths to its host."""

import asyncio
from dataclasses import dataclass, replace

from forgelaunch import linux
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import Node
from forgelaunch.control import orders, updates
from forgelaunch.diagnosis.fault import Fault, FaultKind, Scope, host_fault
from forgelaunch.diagnosis.links import MEANINGS
from forgelaunch.network.outcomes import LinkOutcome
from forgelaunch.network.reach import reach
from forgelaunch.starters.protocol import Address, Starter
from forgelaunch.text import listed

_MOST_EXAMINED = 64
_WITNESSES = 2
_WITNESS_S = 5.0


@dataclass(frozen=True, kw_only=True)
class _Evidence:
    outcome: LinkOutcome
    """Of the launcher's own try."""
    reached_by: list[str]
    has_witnesses: bool
    all_fail_alike: bool


async def examine(cluster: Cluster, starter: Starter, absent: list[Node]) -> list[Node]:
    """Those whose path is seen to be broken. Each is marked as failed, or has its fault revised."""
    if not absent:
        return []
    own_id, present = linux.namespace_id("net"), cluster.roster.usable()
    here = next((node for node in present if node.inventory.machine_id == own_id), None)
    witnesses = [node for node in present if node is not here][:_WITNESSES]
    addresses = await _locate(starter, [*absent[:_MOST_EXAMINED], *witnesses])
    outcomes = dict(zip(addresses, await asyncio.gather(*(reach(*each) for each in addresses.values())), strict=True))
    witness_answers = any(outcomes.get(node) == "ok" for node in witnesses)

    def is_broken(node: Node) -> bool:
        """No answer means something only where a host that is known to be up does answer."""
        if node.last_inventory or outcomes.get(node, "ok") == "ok":
            return False
        return outcomes[node] == "small-only" or witness_answers or node.fault is not None

    if not (broken := list(filter(is_broken, absent))):
        return []
    reached_by = await _ask_witnesses(cluster, witnesses, {node: addresses[node] for node in broken})
    everyone = len(broken) >= min(_MOST_EXAMINED, len(cluster.roster.nodes) - 1)
    for node in broken:
        evidence = _Evidence(
            outcome=outcomes[node],
            reached_by=reached_by[node],
            has_witnesses=bool(witnesses),
            all_fail_alike=not witnesses and len(broken) > 1 and (everyone or outcomes[node] == "small-only"),
        )
        _mark(cluster, node, _blame(node.name, here, evidence))
    return broken


async def _locate(starter: Starter, nodes: list[Node]) -> dict[Node, Address]:
    places = {node: node.place for node in nodes if node.place is not None}
    found = await asyncio.gather(*map(starter.locate, places.values()))
    return {node: address for node, address in zip(places, found, strict=True) if address}


async def _ask_witnesses(cluster: Cluster, witnesses: list[Node], broken: dict[Node, Address]) -> dict[Node, list[str]]:
    request = orders.Reach(tuple(host for host, _ in broken.values()), tuple(port for _, port in broken.values()))
    answers = await cluster.connections.ask(dict.fromkeys(witnesses, request), _WITNESS_S, wait_for_silent=False)
    reached_by: dict[Node, list[str]] = {node: [] for node in broken}
    for witness, answer in answers.items():
        if isinstance(answer, updates.Outcomes):
            for node, outcome in zip(broken, answer.outcomes, strict=True):
                if outcome == "ok":
                    reached_by[node].append(witness.name)
    return reached_by


def _mark(cluster: Cluster, node: Node, fault: Fault) -> None:
    if node.fault is None:
        cluster.lose(node, fault)
        return
    if node.name in fault.hosts:
        fault = replace(fault, summary=f"{fault.summary}\n{node.fault.summary}")
    cluster.roster.revise_fault(node, fault)


def _blame(name: str, here: Node | None, evidence: _Evidence) -> Fault:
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
