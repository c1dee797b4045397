"""Choosing the job's network, and proving it before NCCL starts."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from forgelaunch.checks.checkup import Checkup
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import Node, Role, Route
from forgelaunch.diagnosis.network import advised, blame_links, nothing_shared, unmet_requests
from forgelaunch.host import choice
from forgelaunch.host.choice import Network
from forgelaunch.host.link_check import MOST_IN_FLIGHT
from forgelaunch.protocol import orders, updates
from forgelaunch.protocol.evidence import Link, LinkOutcome
from forgelaunch.protocol.fault import Fault, folded
from forgelaunch.protocol.network import FULL_MESH_HOSTS, PROBES_FULL_MESH_HOSTS, Target
from forgelaunch.runs.events import LinksChecked

Pair = tuple[str, str]
_QUICK_S = 1.5
_MOST_WARNINGS = 5
_PROBES_SPREAD = 24


async def check(checkup: Checkup) -> list[Fault]:
    """Give each node its route. Returns what is wrong with the network, unless that is only a suspicion."""
    if len(checkup.nodes) > 1:
        checkup.announce(f"checking the links between {len(checkup.nodes)} nodes")
    search = _Search(checkup.cluster, checkup.nodes, thorough=checkup.thorough)
    faults = await search.choose()
    if checkup.dry_run:  # a job that trains although its own links have failed the check learns nothing from it
        running = [node for node in checkup.nodes if node.role is Role.ACTIVE]
        return [] if checkup.measurements.suspicions_about(running) and search.routes else faults
    checkup.cluster.roster.set_routes(search.routes)
    bad = tuple(link for link in search.links if link.outcome != "ok")
    checkup.cluster.events.emit(LinksChecked(len(search.links), bad))
    if checkup.thorough or not search.routes:
        return faults
    checkup.measurements.suspicions = faults
    checkup.measurements.awaiting_proof = {host for each in faults if each not in search.unmet for host in each.hosts}
    for fault in folded(faults)[:_MOST_WARNINGS]:
        fix = f"{fault.fix} The job goes on if an all-reduce passes all the same.".lstrip()
        checkup.cluster.events.warn(replace(fault, fix=fix, exclude=()))
    return []


async def recheck(cluster: Cluster, nodes: Sequence[Node]) -> list[Fault]:
    """A single quick round on the network in use. A silent node would not answer, which says nothing of its links."""
    connections = cluster.connections
    heard = [node for node in nodes if node in connections.connected and node not in connections.silent]
    return await _Search(cluster, heard, thorough=False).recheck()


class _Search:
    def __init__(self, cluster: Cluster, nodes: Sequence[Node], *, thorough: bool) -> None:
        self._cluster, self._nodes, self._thorough = cluster, nodes, thorough
        self._seconds = cluster.settings.link_timeout
        self._hosts = _one_for_each_machine(nodes)
        self._offers = {name: node.inventory.offer for name, node in self._hosts.items()}
        self._passed_over: set[str] = set()  # networks whose faults have been warned of
        self.routes: dict[Node, Route] = {}
        self.unmet: list[Fault] = []
        """The interfaces that were asked for, and do not exist."""
        self.links: list[Link] = []
        """What was found on the network that was chosen, or that came nearest."""

    async def choose(self) -> list[Fault]:
        hosts, offers = self._hosts, self._offers
        unmet = unmet_requests(offers)
        if unmet and len(hosts) > 1:
            unmet = await self._with_advice(unmet, None)
        self.unmet = unmet
        # A variable may be meant for another backend than the job's, but --interface is meant for this job.
        if unmet and (self._thorough or any(choice.lacks_own_choice(offer) for offer in offers.values())):
            return unmet
        if len(hosts) == 1:
            self.routes = {node: Route(choice.within_one_machine(node.inventory.offer)) for node in self._nodes}
            return unmet
        if not (candidates := choice.candidates(offers)):
            return unmet or [nothing_shared(offers)]
        network, self.links = await self._best(candidates)
        faults = blame_links(self.links, list(hosts), network) or await self._further_rails(network)
        rails = [] if faults else await self._proven(choice.companions(offers, network, candidates))
        names = {node.inventory.machine_id: name for name, node in hosts.items()}
        for node in self._nodes:
            name = names[node.inventory.machine_id]
            self.routes[node] = Route(network[name], tuple(rail[name].interface for rail in rails))
        if faults and any(choice.matches(offer) or offer.gloo_names for offer in offers.values()):
            faults = await self._with_advice(faults, network if _failed(self.links) else None)
        return unmet + faults

    async def recheck(self) -> list[Fault]:
        network = {name: node.route.endpoint for name, node in self._hosts.items() if node.route}
        (found,) = await self._check([(network, self._pairs(network))], quick=True)
        return blame_links(found, list(self._hosts), network)

    async def _best(self, candidates: list[Network]) -> tuple[Network, list[Link]]:
        """The first candidate on which every link works, else the one on which most do."""
        first, *others = candidates
        (found,) = await self._check([(first, self._pairs(first))])
        if not _failed(found):
            return first, found
        # A failure counts only if it repeats, so that a busy moment raises no alarm.
        again, *rest = await self._check([(first, _failed(found)), *((n, self._pairs(n)) for n in others)])
        results = [(first, _updated(found, again)), *zip(others, rest, strict=True)]
        network, found = min(results, key=lambda result: len(_failed(result[1])))
        if network is first:
            return network, found
        found = _updated(found, (await self._check([(network, _failed(found))]))[0])
        if any(link.outcome == "ok" for link in results[0][1]):
            self._passed_over.add(_names(first))
            for fault in blame_links(results[0][1], list(self._hosts), first):
                self._cluster.events.warn(replace(fault, summary=f"{fault.summary} Using {_names(network)} instead."))
        return network, found

    async def _proven(self, networks: list[Network]) -> list[Network]:
        """Those of `networks` on which every link works. One that works only in part is a rail with a fault."""
        results = await self._check([(network, self._pairs(network)) for network in networks])
        proven = []
        for network, found in zip(networks, results, strict=True):
            partly = 0 < len(_failed(found)) < len(found)
            if partly:
                found = _updated(found, (await self._check([(network, _failed(found))]))[0])
            if not _failed(found):
                proven.append(network)
            elif partly and _names(network) not in self._passed_over:
                for fault in blame_links(found, list(self._hosts), network):
                    self._cluster.events.warn(replace(fault, summary=f"{fault.summary} NCCL will not use it."))
        return proven

    async def _further_rails(self, used: Network) -> list[Fault]:
        version = 6 if ":" in next(iter(used.values())).address else 4
        faults = []
        for rail in choice.further_rails(self._offers, version, gloo=self._cluster.settings.backend != "nccl"):
            faults += blame_links((await self._best([rail]))[1], list(rail), rail)
        # Over InfiniBand, NCCL uses only the first match, and only to set up.
        if all(node.inventory.machine.active_ports() for node in self._hosts.values()):
            for fault in faults:
                self._cluster.events.warn(fault)
            return []
        return faults

    async def _with_advice(self, faults: list[Fault], failing: Network | None) -> list[Fault]:
        """A value that somebody chose is never replaced, but they are told what would work."""
        offers = self._offers
        free = choice.candidates({name: replace(offer, request=None) for name, offer in offers.items()})
        free = [network for network in free if network != failing]
        results = await self._check([(network, self._pairs(network)) for network in free])
        working = next((network for network, found in zip(free, results, strict=True) if not _failed(found)), None)
        return [advised(fault, offers, working) for fault in faults] if working else faults

    def _pairs(self, network: Network) -> list[Pair]:
        if "links" in self._cluster.settings.skip_check:
            return []
        names = list(network)
        offsets = link_offsets(len(names), thorough=self._thorough)
        return [(name, names[(i + offset) % len(names)]) for i, name in enumerate(names) for offset in offsets]

    async def _check(self, plans: list[tuple[Network, list[Pair]]], *, quick: bool = False) -> list[list[Link]]:
        """Check several networks' pairs at once. The links of a node that gives no answer stay unchecked."""
        hosts, connections = self._hosts, self._cluster.connections
        seconds = min(self._seconds, _QUICK_S) if quick else self._seconds
        calls: dict[str, list[tuple[int, str, Target]]] = {}
        for index, (network, chosen) in enumerate(plans):
            for source, name in chosen:
                calls.setdefault(source, []).append((index, name, hosts[name].link_target(network[name])))
        requests = {
            hosts[source]: orders.CheckLinks(tuple(target for _, _, target in each), seconds)
            for source, each in calls.items()
        }
        batches = math.ceil(max(map(len, calls.values()), default=0) / MOST_IN_FLIGHT)
        began, patience = time.monotonic(), seconds + 1 if quick else batches * 3 * seconds + 20
        answers = await connections.ask(requests, patience, wait_for_silent=not quick)

        def says_nothing_of_the_link(target: Node, outcome: LinkOutcome) -> bool:
            """A lost host has its own fault, and a node that is frozen echoes nothing."""
            frozen = outcome == "mute" and not connections.was_heard_since(target, began)
            return frozen or target not in connections.connected

        results: list[list[Link]] = [[] for _ in plans]
        for node, answer in answers.items():
            if isinstance(answer, updates.Refused):
                self._cluster.events.warn(answer.fault)
                continue
            for (index, name, _), outcome in zip(calls[node.name], answer.outcomes, strict=True):
                if not says_nothing_of_the_link(hosts[name], outcome):
                    results[index].append(Link(node.name, name, outcome))
        return results


def _one_for_each_machine(nodes: Sequence[Node]) -> dict[str, Node]:
    first: dict[str, Node] = {}
    for node in nodes:
        first.setdefault(node.inventory.machine_id, node)
    return {node.name: node for node in first.values()}


def _failed(found: list[Link]) -> list[Pair]:
    return [(link.source, link.target) for link in found if link.outcome != "ok"]


def _updated(found: list[Link], again: list[Link]) -> list[Link]:
    """`found`, with the second try at each failure in place of the first."""
    return [link for link in found if link.outcome == "ok"] + again


def _names(network: Network) -> str:
    return "/".join(dict.fromkeys(endpoint.interface for endpoint in network.values()))


def link_offsets(hosts: int, *, thorough: bool) -> list[int]:
    """Host i calls host i + offset, around the ring. The sample holds near and far hosts, in both directions."""
    if hosts <= (PROBES_FULL_MESH_HOSTS if thorough else FULL_MESH_HOSTS):
        return list(range(1, hosts))
    steps = [1, 2, hosts // 3]
    if thorough:  # a whole rack of neighbours, and hosts all the way round
        steps += [*range(3, 9), *(hosts * part // (2 * _PROBES_SPREAD) for part in range(1, _PROBES_SPREAD + 1))]
    return sorted({offset % hosts for step in steps for offset in (step, -step)})
