"""From the hosts' interfaces and the results of link checks to bad hosts, bad links and partitions."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from forgelaunch.host import choice, interfaces
from forgelaunch.host.choice import Endpoint, Network
from forgelaunch.protocol.evidence import Link, LinkOutcome
from forgelaunch.protocol.fault import Fault, FaultKind, folded, host_fault, host_refusal
from forgelaunch.protocol.network import Offer
from forgelaunch.text import listed

MEANINGS: dict[LinkOutcome, tuple[str, str]] = {
    "small-only": ("small packets pass, large ones don't", "Compare the MTU of the interfaces and the switch ports."),
    "refused": ("connections are refused", "Look for a firewall that rejects them: NCCL and gloo use any free port."),
    "impostor": ("something else answers at that address", "Check that no two hosts have the same address."),
    "dropped": ("packets are dropped, with no answer", "Look at the cable, the switch and any firewall on the way."),
    "unreachable": ("there is no route", "Check that the link is up, and the addresses and routes."),
    "mute": ("a connection opens, but nothing is said", "Check that the host is not frozen or overloaded."),
}
Graph = dict[str, set[str]]


def blame_links(links: Iterable[Link], hosts: Sequence[str], network: Mapping[str, Endpoint]) -> list[Fault]:
    """Every fault that `links` show. A pair is bad if either direction is; `network` only adds words."""
    tested: Graph = {host: set() for host in hosts}
    failed: Graph = {host: set() for host in hosts}
    evidence: dict[str, list[Link]] = collections.defaultdict(list)
    for link in links:
        for here, there in ((link.source, link.target), (link.target, link.source)):
            tested[here].add(there)
            if link.outcome != "ok":
                failed[here].add(there)
                evidence[here].append(link)
    if not evidence:
        return []
    working = {host: tested[host] - failed[host] for host in hosts}
    if not any(working.values()):
        return [_nothing_works([host for host in hosts if failed[host]], evidence, network)]

    # One failed partner could as well be the one at fault, unless that partner is seen to work.
    bad = [h for h in hosts if failed[h] and not working[h] and (len(failed[h]) > 1 or working[min(failed[h])])]
    faults = [_bad_host(host, evidence[host], network) for host in bad]
    rest = [host for host in hosts if tested[host] and host not in set(bad)]
    islands = _islands(rest, working)
    side = {host: number for number, island in enumerate(islands) for host in island}
    crossing = [link for host in rest for link in evidence[host] if _differ(side, link)]
    if crossing:
        faults.append(_partition(islands, crossing, network))
    place = {host: index for index, host in enumerate(hosts)}
    pairs = [(a, b) for a in rest for b in sorted(failed[a], key=place.__getitem__) if side.get(b) == side[a]]
    pairs = [(a, b) for a, b in pairs if place[a] < place[b]]
    cover = _cover(pairs, place)
    for a, b in pairs:
        between = [link for link in evidence[a] if b in (link.source, link.target)]
        faults.append(_bad_link(a, b, between, b if b in cover else a, network))
    return faults


def _differ(side: Mapping[str, int], link: Link) -> bool:
    return link.source in side and link.target in side and side[link.source] != side[link.target]


def _meaning(links: Iterable[Link]) -> tuple[str, str]:
    counts = collections.Counter(link.outcome for link in links)
    return MEANINGS[max(MEANINGS, key=counts.__getitem__)]


def _on(hosts: Iterable[str], network: Mapping[str, Endpoint]) -> str:
    names = dict.fromkeys(network[host].interface for host in hosts if host in network)
    return f" on {'/'.join(list(names)[:3])}" if names else ""


def _bad_host(host: str, links: list[Link], network: Mapping[str, Endpoint]) -> Fault:
    what, fix = _meaning(links)
    address = f" ({network[host].address})" if host in network else ""
    said = f"fails with every other host{_on([host], network)}{address}: {what}."
    return host_fault(FaultKind.HOST, host, said, fix)


def _bad_link(a: str, b: str, links: list[Link], leave_out: str, network: Mapping[str, Endpoint]) -> Fault:
    what, fix = _meaning(links)
    first = links[0]
    ends = [network[host].address if host in network else host for host in (first.source, first.target)]
    if len(links) > 1:
        summary = f"{a} and {b} cannot reach each other{_on([a, b], network)} ({ends[0]} <-> {ends[1]}: {what})."
    else:
        summary = f"{first.source} cannot reach {first.target}{_on([a, b], network)} ({ends[0]} -> {ends[1]}: {what})."
    fix = f"Both reach other hosts, so the fault is on the path between them. {fix}"
    return Fault(FaultKind.LINK, summary, fix, hosts=(a, b)).avoided_without([leave_out])


def _nothing_works(hosts: list[str], evidence: Mapping[str, list[Link]], network: Mapping[str, Endpoint]) -> Fault:
    what, fix = _meaning(link for host in hosts for link in evidence[host])
    addresses = {network[host].address for host in hosts if host in network}
    if len(addresses) == 1:
        what, fix = f"they all have the same address there, {min(addresses)}", MEANINGS["impostor"][1]
    summary = f"{listed(hosts)} cannot reach each other{_on(hosts, network)}: {what}."
    if len(hosts) == 2 and len(addresses) != 1:
        summary += " With two hosts there is no telling whether one of them or the link is at fault."
    return Fault(FaultKind.LINK if len(hosts) == 2 else FaultKind.PARTITION, summary, fix, hosts=tuple(hosts))


def _partition(islands: list[list[str]], links: list[Link], network: Mapping[str, Endpoint]) -> Fault:
    what, fix = _meaning(links)
    largest = max(islands, key=len)
    others = tuple(host for island in islands if island is not largest for host in island)
    everyone = tuple(host for island in islands for host in island)
    sides = " | ".join(listed(island, 4) for island in islands[:4])
    summary = f"The network{_on(everyone, network)} is partitioned ({sides}). Between the groups, {what}."
    tied = sum(len(island) == len(largest) for island in islands) > 1
    return Fault(FaultKind.PARTITION, summary, fix, hosts=everyone if tied else others).avoided_without(others)


def _islands(hosts: list[str], working: Graph) -> list[list[str]]:
    number: dict[str, int] = {}
    islands: list[list[str]] = []
    for host in hosts:
        if host not in number:
            number[host], frontier = len(islands), [host]
            islands.append([])
            while frontier:
                fresh = [peer for peer in working[frontier.pop()] if peer not in number]
                number.update(dict.fromkeys(fresh, number[host]))
                frontier += fresh
        islands[number[host]].append(host)
    return islands


def _cover(pairs: list[tuple[str, str]], place: Mapping[str, int]) -> set[str]:
    """Few hosts that touch every bad pair. Later hosts go first, so that rank 0 stays where it is."""
    degree = collections.Counter(host for pair in pairs for host in pair)
    cover: set[str] = set()
    for pair in sorted(pairs, key=lambda pair: -max(degree[host] for host in pair)):
        if cover.isdisjoint(pair):
            cover.add(max(pair, key=lambda host: (degree[host], place[host])))
    return cover


def unmet_requests(offers: Mapping[str, Offer]) -> list[Fault]:
    """A value that fits no host is bad input. One that fits some is a fault of the others."""
    problems = {host: problem for host, offer in offers.items() if (problem := _unmet(offer))}
    everywhere = len(problems) == len(offers)
    faults = []
    for host, problem in problems.items():
        said = f"cannot use the network that was asked for: {problem}."
        detail = f"Interfaces of {host} that are up and have an address: {_usable(offers[host])}"
        if everywhere:
            faults.append(host_refusal(host, said, detail=detail))
        else:
            faults.append(host_fault(FaultKind.INTERFACE, host, said, detail=detail))
    return folded(faults)


def nothing_shared(offers: Mapping[str, Offer]) -> Fault:
    bare = tuple(host for host, offer in offers.items() if not choice.candidates({host: offer}))
    shown = list(bare or offers)[:8]
    detail = "\n".join(f"{host}: {_usable(offers[host])}" for host in shown)
    if 0 < len(bare) < len(offers):
        summary = f"{listed(bare)}: no interface that other hosts could reach is up."
        return Fault(FaultKind.INTERFACE, summary, "Bring the host's network up.", detail, bare).avoided_without(bare)
    summary = f"{listed(offers)} have no network in common: each needs an address of its own, in one family."
    return Fault(FaultKind.INTERFACE, summary, "Choose an --interface that all of them have.", detail, tuple(offers))


def advised(fault: Fault, offers: Mapping[str, Offer], working: Network) -> Fault:
    """`fault`, as the fault of a chosen value, now that another network is known to work."""
    names = list(dict.fromkeys(endpoint.interface for endpoint in working.values()))
    request = next((offer.request for offer in offers.values() if offer.request), None)
    chosen = f"{request.value} from {request.origin}" if request else "GLOO_SOCKET_IFNAME"
    if request and request.read_by_nccl and any(len(choice.matches(offer)) > 1 for offer in offers.values()):
        chosen += " matches by prefix, and NCCL uses every match. It"
    how = f"--interface {names[0]}" if len(names) == 1 else "[interfaces] in the settings"
    fix = f"{chosen} does not work, but {listed(names)} would: unset it to have that picked, or use {how}."
    kind = FaultKind.INPUT if fault.kind == FaultKind.INPUT else FaultKind.INTERFACE
    return replace(fault, kind=kind, fix=fix)


def _unmet(offer: Offer) -> str:
    if offer.request and not offer.hands_off and not choice.matches(offer):
        why = interfaces.why_nothing(offer.request, offer.interfaces)
        return f"the interface {offer.request.value} from {offer.request.origin} {why}"
    usable = {each.name for each in offer.interfaces if each.usable}
    if offer.gloo_names and not offer.hands_off and not usable.issuperset(offer.gloo_names.split(",")):
        return f"GLOO_SOCKET_IFNAME={offer.gloo_names} must hold exact names of interfaces that are up"
    return ""


def _usable(offer: Offer) -> str:
    return ", ".join(str(each) for each in offer.interfaces if each.usable) or "none"
