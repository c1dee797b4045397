"""Which interfaces a value of NCCL_SOCKET_IFNAME or `--interface` selects."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass

from forgelaunch.network.interfaces import Interface

NCCL_LIMIT = 16
NCCL_NAME_LIMIT = 63


@dataclass(frozen=True)
class InterfaceRequest:
    """An interface that somebody asked for."""

    value: str
    origin: str
    read_by_nccl: bool = False
    """NCCL will read the value itself, so it means just what NCCL takes it to mean."""


def nccl_select(value: str, interfaces: Sequence[Interface]) -> list[Interface]:
    """What NCCL selects, in its order. `^` and `=` count only at the front, and govern the whole list."""
    negated = value.startswith("^")
    value = value.removeprefix("^")
    exact = value.startswith("=")
    entries = [entry.partition(":")[0][:NCCL_NAME_LIMIT] for entry in value.removeprefix("=").split(",")]
    names = [name for name in entries if name][:NCCL_LIMIT]

    def is_listed(name: str) -> bool:
        return not names or any(name == each if exact else name.startswith(each) for each in names)

    eligible = (each for each in interfaces if each.up and any(not a.startswith("::1/") for a in each.addresses))
    return [each for each in eligible if is_listed(each.name) != negated][:NCCL_LIMIT]


def nccl_default(interfaces: Sequence[Interface]) -> list[Interface]:
    """What NCCL selects when the variable is unset, on a host that has any real interface."""
    return nccl_select("ib", interfaces) or nccl_select("^docker,lo,virbr", interfaces)


def select(request: InterfaceRequest, interfaces: Sequence[Interface]) -> list[Interface]:
    """As NCCL does, except that our own settings also take subnets, and a whole name is just that interface."""
    if request.read_by_nccl:
        return nccl_select(request.value, interfaces)
    if networks := subnets(request.value):
        return [e for e in interfaces if e.up and any((a := e.first(n.version)) and a.ip in n for n in networks)]
    if any(each.name == request.value for each in interfaces):
        return [each for each in interfaces if each.name == request.value and each.usable]
    return nccl_select(request.value, interfaces)


def subnets(value: str) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    try:
        return [ipaddress.ip_network(item, strict=False) for item in value.split(",")]
    except ValueError:
        return []


def why_nothing(request: InterfaceRequest, interfaces: Sequence[Interface]) -> str:
    for each in interfaces:
        if each.up and any(a.ip in network for a in each.parsed() for network in subnets(request.value)):
            return f"holds only a later address of {each.name}, and NCCL and gloo use an interface's first"
    named = next((each for each in interfaces if each.name == request.value.removeprefix("=")), None)
    if named is None:
        return "matches no interface that is up and has an address"
    return "is down" if not named.up else "has no address"
