"""What nodes and the coordinator tell each other of the hosts' networks."""

import ipaddress
from dataclasses import dataclass

IpInterface = ipaddress.IPv4Interface | ipaddress.IPv6Interface

FULL_MESH_HOSTS, PROBES_FULL_MESH_HOSTS = 32, 128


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


@dataclass(frozen=True)
class InterfaceRequest:
    """An interface that somebody asked for."""

    value: str
    origin: str
    read_by_nccl: bool = False
    """NCCL will read the value itself, so it means just what NCCL takes it to mean."""


@dataclass(frozen=True)
class Offer:
    """What one host has, and what was asked for there."""

    interfaces: tuple[Interface, ...]
    request: InterfaceRequest | None = None
    gloo_names: str = ""
    """GLOO_SOCKET_IFNAME, if the user set it."""
    version: int = 0
    """4 or 6, if NCCL_SOCKET_FAMILY says so."""
    preferred_addresses: tuple[str, ...] = ()

    @property
    def hands_off(self) -> bool:
        return self.request is not None and self.request.value == "none" and not self.request.read_by_nccl


@dataclass(frozen=True)
class Target:
    """A node's responder. The caller says the first half of `key`, and only that node knows the second."""

    address: str
    port: int
    key: str
