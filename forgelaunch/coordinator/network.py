"""Choosing the job's network, and proving it before NCCL starts."""

import math
from collections.abc import Sequence
from dataclasses import replace

from forgelaunch.control import messages as m
from forgelaunch.coordinator.cluster import Cluster, Member, lost
from forgelaunch.diagnosis import interfaces, links
from forgelaunch.diagnosis.evidence import Link
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.network import choice, pairs
from forgelaunch.network.choice import Network, Offer
from forgelaunch.network.links import MOST_IN_FLIGHT, Target
from forgelaunch.settings.schema import Settings

Pair = tuple[str, str]


class Networks:
    def __init__(self, cluster: Cluster, settings: Settings, *, every_pair: bool) -> None:
        self._cluster, self._seconds, self._every_pair = cluster, settings.link_timeout, every_pair
        self._gloo = settings.backend != "nccl"
        self._skipped = "links" in settings.skip_check
        self._passed_over: set[str] = set()  # networks whose faults have been warned of
        self.links: list[Link] = []
        """What was found on the network that was chosen, or that came nearest."""

    async def choose(self, members: Sequence[Member]) -> list[Fault]:
        """Give each member its endpoint. Returns what is wrong with the network."""
        hosts = _one_for_each_machine(members)
        offers = {name: _inventory(member).offer for name, member in hosts.items()}
        if faults := interfaces.unmet_requests(offers):
            return await self._with_advice(faults, hosts, offers) if len(hosts) > 1 else faults
        if len(hosts) == 1:
            for member in members:
                member.endpoint = choice.within_one_machine(_inventory(member).offer)
            return []
        if not (candidates := choice.candidates(offers)):
            return [interfaces.nothing_shared(offers)]
        network, self.links = await self._best(hosts, candidates)
        faults = links.blame(self.links, list(hosts), network) or await self._further_rails(hosts, offers, network)
        rails = [] if faults else await self._proven(hosts, choice.companions(offers, network, candidates))
        names = {_inventory(member).machine_id: name for name, member in hosts.items()}
        for member in members:
            name = names[_inventory(member).machine_id]
            member.endpoint, member.rails = network[name], tuple(rail[name].interface for rail in rails)
        asked = any(offer.matches() or offer.gloo_names for offer in offers.values())
        return await self._with_advice(faults, hosts, offers) if faults and asked else faults

    async def recheck(self, members: Sequence[Member]) -> list[Fault]:
        """A single quick round on the network in use, for a job that has stalled."""
        hosts = _one_for_each_machine([member for member in members if member.channel])
        network = {name: member.endpoint for name, member in hosts.items() if member.endpoint}
        (found,) = await self._check(hosts, [(network, self._pairs(network))], min(self._seconds, 1.5), wait=False)
        return links.blame(found, list(hosts), network)

    async def _best(self, hosts: dict[str, Member], candidates: list[Network]) -> tuple[Network, list[Link]]:
        """The first candidate on which every link works, else the one on which most do."""
        first, *others = candidates
        (found,) = await self._check(hosts, [(first, self._pairs(first))])
        if not _failed(found):
            return first, found
        # A failure counts only if it repeats, so that a busy moment raises no alarm.
        again, *rest = await self._check(hosts, [(first, _failed(found)), *((n, self._pairs(n)) for n in others)])
        results = [(first, _updated(found, again)), *zip(others, rest, strict=True)]
        network, found = min(results, key=lambda result: len(_failed(result[1])))
        if network is first:
            return network, found
        found = _updated(found, (await self._check(hosts, [(network, _failed(found))]))[0])
        if any(link.outcome == "ok" for link in results[0][1]):
            self._passed_over.add(_names(first))
            for fault in links.blame(results[0][1], list(hosts), first):
                self._cluster.warn(replace(fault, summary=f"{fault.summary} Using {_names(network)} instead."))
        return network, found

    async def _proven(self, hosts: dict[str, Member], networks: list[Network]) -> list[Network]:
        """Those of `networks` on which every link works. One that works only in part is a rail with a fault."""
        results = await self._check(hosts, [(network, self._pairs(network)) for network in networks])
        proven = []
        for network, found in zip(networks, results, strict=True):
            partly = 0 < len(_failed(found)) < len(found)
            if partly:
                found = _updated(found, (await self._check(hosts, [(network, _failed(found))]))[0])
            if not _failed(found):
                proven.append(network)
            elif partly and _names(network) not in self._passed_over:
                for fault in links.blame(found, list(hosts), network):
                    self._cluster.warn(replace(fault, summary=f"{fault.summary} NCCL will not use it."))
        return proven

    async def _further_rails(self, hosts: dict[str, Member], offers: dict[str, Offer], used: Network) -> list[Fault]:
        version = 6 if ":" in next(iter(used.values())).address else 4
        faults = []
        for rail in choice.further_rails(offers, version, gloo=self._gloo):
            faults += links.blame((await self._best(hosts, [rail]))[1], list(rail), rail)
        # Over InfiniBand, NCCL uses only the first match, and only to set up.
        if all(_inventory(member).machine.active_ports() for member in hosts.values()):
            for fault in faults:
                self._cluster.warn(fault)
            return []
        return faults

    async def _with_advice(
        self, faults: list[Fault], hosts: dict[str, Member], offers: dict[str, Offer]
    ) -> list[Fault]:
        """A value that somebody chose is never replaced, but they are told what would work."""
        free = choice.candidates({name: replace(offer, request=None) for name, offer in offers.items()})
        failing = {name: member.endpoint for name, member in hosts.items()} if _failed(self.links) else None
        free = [network for network in free if network != failing]
        results = await self._check(hosts, [(network, self._pairs(network)) for network in free])
        working = next((network for network, found in zip(free, results, strict=True) if not _failed(found)), None)
        return [interfaces.advised(fault, offers, working) for fault in faults] if working else faults

    def _pairs(self, network: Network) -> list[Pair]:
        if self._skipped:
            return []
        names = list(network)
        offsets = pairs.link_offsets(len(names), every_pair=self._every_pair)
        return [(name, names[(i + offset) % len(names)]) for i, name in enumerate(names) for offset in offsets]

    async def _check(
        self,
        hosts: dict[str, Member],
        plans: list[tuple[Network, list[Pair]]],
        seconds: float = 0,
        *,
        wait: bool = True,
    ) -> list[list[Link]]:
        """Check several networks' pairs at once. Unless `wait` is off, a node that does not answer is lost."""
        seconds = seconds or self._seconds
        calls: dict[str, list[tuple[int, str, Target]]] = {}
        for index, (network, chosen) in enumerate(plans):
            for source, target in chosen:
                known = _inventory(hosts[target])
                calls.setdefault(source, []).append(
                    (index, target, Target(network[target].address, known.link_port, known.link_key))
                )
        questions: dict[Member, object] = {
            hosts[source]: m.CheckLinks(tuple(target for _, _, target in each), seconds)
            for source, each in calls.items()
        }
        batches = math.ceil(max(map(len, calls.values()), default=0) / MOST_IN_FLIGHT)
        answers = await self._cluster.ask(questions, m.Outcomes, batches * 3 * seconds + 20 if wait else seconds + 1)
        for member in questions.keys() - answers.keys() if wait else ():
            self._cluster.lose(member, lost(member, "it did not finish the link check"))
        results: list[list[Link]] = [[] for _ in plans]
        for member, answer in answers.items():
            for (index, target, _), outcome in zip(calls[member.name], answer.outcomes, strict=False):
                if hosts[target].channel:  # a lost host has its own fault
                    results[index].append(Link(member.name, target, outcome))
        return results


def _inventory(member: Member) -> m.Inventory:
    assert member.inventory
    return member.inventory


def _one_for_each_machine(members: Sequence[Member]) -> dict[str, Member]:
    first: dict[str, Member] = {}
    for member in members:
        first.setdefault(_inventory(member).machine_id, member)
    return {member.name: member for member in first.values()}


def _failed(found: list[Link]) -> list[Pair]:
    return [(link.source, link.target) for link in found if link.outcome != "ok"]


def _updated(found: list[Link], again: list[Link]) -> list[Link]:
    """`found`, with the second try at each failure in place of the first."""
    return [link for link in found if link.outcome == "ok"] + again


def _names(network: Network) -> str:
    return "/".join(dict.fromkeys(endpoint.interface for endpoint in network.values()))
