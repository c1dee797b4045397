"""This host's network interfaces, and which of them a value of NCCL_SOCKET_IFNAME or `--interface` selects."""

import contextlib
import fcntl
import functools
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable, Sequence

import netifaces

from forgelaunch import linux
from forgelaunch.protocol.network import Interface, InterfaceRequest
from forgelaunch.waiting import in_thread

_SIOCGIFFLAGS, _IFF_RUNNING = 0x8913, 0x40
_FLAGS_REQUEST = struct.Struct("16sH22x")

NCCL_LIMIT = 16
NCCL_NAME_LIMIT = 63


def read_interfaces() -> tuple[Interface, ...]:
    """In the order in which NCCL meets them: those with IPv4 first, and within that by index."""
    found = []
    for name in netifaces.interfaces():
        with contextlib.suppress(ValueError):  # it went away while we looked
            families = netifaces.ifaddresses(name)
            entries = [*families.get(netifaces.AF_INET, []), *families.get(netifaces.AF_INET6, [])]
            found.append(Interface(name, _is_running(name), tuple(map(_with_prefix, entries)), _speed(name)))
    return tuple(sorted(found, key=lambda each: not any("." in address for address in each.addresses)))


def resolve(host: str) -> list[str]:
    """The numeric addresses of `host`; none if it does not resolve."""
    try:
        return list(dict.fromkeys(str(entry[4][0]) for entry in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)))
    except (OSError, UnicodeError):
        return []


def own_addresses() -> list[str]:
    """Those that another host could dial."""
    return [
        str(address.ip)
        for interface in read_interfaces()
        for address in interface.parsed()
        if interface.up and not (address.is_loopback or (address.version == 6 and address.is_link_local))
    ]


def is_own_name(host: str) -> bool:
    return bool(own_names([host]))


def own_names(hosts: Iterable[str]) -> list[str]:
    """Those that spell this machine, judged without asking DNS."""
    own, addresses = socket.gethostname().lower(), functools.cache(own_addresses)

    def is_own(host: str) -> bool:
        if host.lower() in ("localhost", own, own.partition(".")[0]):
            return True
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return False
        return address.is_loopback or address.is_unspecified or str(address) in addresses()

    return list(filter(is_own, hosts))


async def resolve_within(host: str, seconds: float = 1) -> list[str]:
    """A name that takes longer than `seconds` counts as one that does not resolve."""
    with contextlib.suppress(TimeoutError):
        return await in_thread(lambda: resolve(host), seconds)
    return []


async def is_own_host(host: str, seconds: float = 1) -> bool:
    return is_own_name(host) or any(map(is_own_name, await resolve_within(host, seconds)))


def _is_running(name: str) -> bool:
    """psutil would also ask each interface for its speed, and fails on them all if one driver refuses that."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as any_socket:
        answer = fcntl.ioctl(any_socket, _SIOCGIFFLAGS, _FLAGS_REQUEST.pack(os.fsencode(name.partition(":")[0]), 0))
        return bool(_FLAGS_REQUEST.unpack(answer)[1] & _IFF_RUNNING)
    return False


def _speed(name: str) -> int:
    """From where NCCL reads it."""
    text = linux.read(f"/sys/class/net/{name.partition(':')[0]}/speed")
    return int(text) if text.isdecimal() else 0


def _with_prefix(entry: dict[str, str]) -> str:
    address = ipaddress.ip_address(entry["addr"].partition("%")[0])
    mask = entry.get("netmask", "").partition("/")[0]
    return f"{address}/{int(ipaddress.ip_address(mask)).bit_count() if mask else address.max_prefixlen}"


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
