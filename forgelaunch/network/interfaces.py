"""This host's network interfaces."""

import contextlib
import fcntl
import functools
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable
from dataclasses import dataclass

import netifaces

from forgelaunch import linux
from forgelaunch.waiting import in_thread

IpInterface = ipaddress.IPv4Interface | ipaddress.IPv6Interface
_SIOCGIFFLAGS, _IFF_RUNNING = 0x8913, 0x40
_FLAGS_REQUEST = struct.Struct("16sH22x")


@dataclass(frozen=True)
class Interface:
    name: str
    up: bool
    addresses: tuple[str, ...]
    """Each with its prefix length, in the kernel's order."""
    speed_mbps: int = 0
    """0 if it is not known."""

    def parsed(self) -> list[IpInterface]:
        return [ipaddress.ip_interface(address) for address in self.addresses]

    def first(self, version: int) -> IpInterface | None:
        """The address that NCCL and gloo would use, if other hosts could dial it."""
        usable = (a for a in self.parsed() if a.version == version and not (version == 6 and a.is_link_local))
        return next(usable, None)

    @property
    def usable(self) -> bool:
        return self.up and bool(self.addresses)

    def __str__(self) -> str:
        return f"{self.name} ({self.addresses[0].partition('/')[0]})" if self.addresses else self.name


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
