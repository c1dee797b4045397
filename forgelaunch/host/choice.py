"""The networks that could join a set of hosts, best first, and the variables that select one."""

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from forgelaunch.host import interfaces
from forgelaunch.protocol.network import Interface, IpInterface, Offer

MOST_CANDIDATES = interfaces.NCCL_LIMIT
# For an interface that does not state its speed. The first is what NCCL assumes.
_ASSUMED_MBPS, _ASSUMED_INFINIBAND_MBPS = 10_000, 100_000
_VIRTUAL = ("docker", "virbr", "br-", "veth", "cni", "flannel", "cali", "tun", "tap", "wg", "tailscale", "zt")


@dataclass(frozen=True)
class Endpoint:
    interface: str
    address: str


Network = dict[str, Endpoint]  # by host
_Option = tuple[Interface, IpInterface]


def matches(offer: Offer) -> list[Interface]:
    """The interfaces that were asked for; none if the choice is ours."""
    return interfaces.select(offer.request, offer.interfaces) if offer.request and not offer.hands_off else []


def lacks_own_choice(offer: Offer) -> bool:
    """Whether forgelaunch's own setting, and not a variable of NCCL's, names what the host does not have."""
    return offer.request is not None and not (offer.request.read_by_nccl or offer.hands_off or matches(offer))


def candidates(offers: Mapping[str, Offer]) -> list[Network]:
    """Networks worth proving. Where an interface was asked for, a host offers only the first match."""
    scored: list[tuple[tuple[int, ...], Network]] = []
    for version in (4, 6):
        options = {host: _options(offer, version) for host, offer in offers.items()}
        owners = collections.Counter(address.ip for each in options.values() for _, address in each)
        # An address that several hosts hold (a tunnel, docker0) leads each of them back to itself.
        options = {
            host: [option for option in each if owners[option[1].ip] == 1 or matches(offers[host])]
            for host, each in options.items()
        }
        if not all(options.values()):
            continue
        for way, picks in enumerate(_groupings(options)):
            network = {host: Endpoint(interface.name, str(address.ip)) for host, (interface, address) in picks.items()}
            wanted = any(network[host].address in offer.preferred_addresses for host, offer in offers.items())
            worst = max(_rank(interface) for interface, _ in picks.values())
            scored.append(((not wanted, *worst, version, way), network))
    distinct = {tuple(network.values()): network for _, network in sorted(scored, key=lambda each: each[0])}
    return list(distinct.values())[:MOST_CANDIDATES]


def companions(offers: Mapping[str, Offer], chosen: Network, others: Iterable[Network]) -> list[Network]:
    """Those of `others` that NCCL would use beside `chosen` if it were left alone, bridges and tunnels aside."""
    if any(offer.request for offer in offers.values()):
        return []
    unasked = {
        host: {each.name for each in interfaces.nccl_default(offer.interfaces)} for host, offer in offers.items()
    }

    def is_used(host: str, endpoint: Endpoint) -> bool:
        same_family = (":" in endpoint.address) == (":" in chosen[host].address)
        real = endpoint.interface in unasked[host] and not endpoint.interface.startswith(_VIRTUAL)
        return endpoint == chosen[host] or (same_family and real)

    return [each for each in others if each != chosen and all(is_used(*entry) for entry in each.items())]


def further_rails(offers: Mapping[str, Offer], version: int, *, gloo: bool) -> list[Network]:
    """What else the job would send data over: NCCL's further matches, and the user's own choice for gloo."""
    rails = {}
    for host, offer in offers.items():
        named = [each for name in offer.gloo_names.split(",") for each in offer.interfaces if each.name == name]
        used = matches(offer)[1:] + (named if gloo else [])
        rails[host] = [Endpoint(each.name, str(address.ip)) for each in used if (address := each.first(version))]
    depth = min(MOST_CANDIDATES, max(map(len, rails.values())))
    networks = [{host: each[i] for host, each in rails.items() if i < len(each)} for i in range(depth)]
    return [network for network in networks if len(network) > 1]


def within_one_machine(offer: Offer) -> Endpoint:
    """Loopback, unless something else was asked for."""
    for interface in matches(offer):
        if address := interface.first(4) or interface.first(6):
            return Endpoint(interface.name, str(address.ip))
    for interface, address in (*_options(offer, 4), *_options(offer, 6)):
        if str(address.ip) in offer.preferred_addresses:
            return Endpoint(interface.name, str(address.ip))
    return Endpoint("lo", "127.0.0.1")


def exports(offer: Offer, endpoint: Endpoint, rails: Sequence[str] = ()) -> dict[str, str]:
    """The variables that hold NCCL, gloo and RPC to `endpoint`, each in its own grammar. NCCL gets `rails` as well."""
    if offer.hands_off:
        return {}
    names = [interface.name for interface in matches(offer)] or list(dict.fromkeys([endpoint.interface, *rails]))
    variables = {"GLOO_SOCKET_IFNAME": endpoint.interface, "TP_SOCKET_IFNAME": endpoint.interface}
    if not (offer.request and offer.request.read_by_nccl):
        variables["NCCL_SOCKET_IFNAME"] = "=" + ",".join(names)
    if ":" in endpoint.address:
        variables["NCCL_SOCKET_FAMILY"] = "AF_INET6"
    return variables


def _rank(interface: Interface) -> tuple[bool, int, bool]:
    """The best comes first: real interfaces before bridges and tunnels, then by speed, then InfiniBand."""
    infiniband = interface.name.startswith("ib")
    speed = interface.speed_mbps or (_ASSUMED_INFINIBAND_MBPS if infiniband else _ASSUMED_MBPS)
    return interface.name.startswith(_VIRTUAL), -speed, not infiniband


def _options(offer: Offer, version: int) -> list[_Option]:
    asked = matches(offer)[:1]
    pool = asked or sorted((each for each in offer.interfaces if each.up), key=_rank)
    found = [(each, address) for each in pool if (address := each.first(version)) and offer.version in (0, version)]
    return [option for option in found if asked or not option[1].is_loopback]


def _groupings(options: dict[str, list[_Option]]) -> list[dict[str, _Option]]:
    """Match the hosts' interfaces by subnet, then by name (routed fabrics), then by position."""
    keys: list[Callable[[int, _Option], Hashable]] = [
        lambda _, option: option[1].network,
        lambda _, option: option[0].name,
        lambda position, _: position,
    ]
    groupings = []
    for key in keys:
        groups: dict[Hashable, dict[str, _Option]] = {}
        for host, each in options.items():
            for position, option in enumerate(each):
                groups.setdefault(key(position, option), {}).setdefault(host, option)
        # A host with a single option joins any group that the others agree on.
        fixed = {host: each[0] for host, each in options.items() if len(each) == 1}
        free = options.keys() - fixed.keys()
        agreed = [group for group in groups.values() if len(group) >= len(free) and free <= group.keys()]
        for group in sorted(agreed, key=len, reverse=True)[:MOST_CANDIDATES]:
            groupings.append({host: group.get(host) or fixed[host] for host in options})
    return groupings
