"""Where nodes that start themselves meet, and whether one may join."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace

from forgelaunch import __version__
from forgelaunch.control import tcp
from forgelaunch.control.channel import Channel
from forgelaunch.control.handshake import PROTOCOL, Claim, version_fault
from forgelaunch.diagnosis.fault import Fault, FaultKind, Scope, refusal, unique
from forgelaunch.network import interfaces

INSTANCE = secrets.token_hex(8)
"""By this, a launcher knows a call from itself."""


@dataclass(frozen=True, kw_only=True)
class Meeting:
    address: str
    ports: tuple[int, ...]
    """The leader listens on the first that is free."""
    token: str
    host: str
    rank: int | None
    """None where ranks are given out on arrival."""
    nodes: tuple[int, int]
    names: tuple[str, ...] = ()
    """The host of each rank, where the scheduler says."""
    serves: bool | None = None
    """torchrun's is_host."""

    async def dial(self) -> Channel:
        """Raises OSError."""
        addresses = await interfaces.resolve_within(self.address, 5)
        return await tcp.dial([(address, port) for address in addresses for port in self.ports], self.token)

    async def claim_place(self) -> Channel:
        """Raises OSError."""
        channel = await self.dial()
        channel.send(Claim(self.host, self.rank, self.nodes, INSTANCE, __version__, PROTOCOL))
        return channel

    def validate(self, claim: Claim, places: int, taken: Mapping[int, str]) -> Fault | None:
        """Why `claim` cannot be granted. `taken` holds the host that has each of the `places`."""
        fix = "Give every node the same --nnodes, and a --node-rank of its own."
        if fault := version_fault(claim.host, claim):
            return replace(fault, kind=FaultKind.INPUT, exclude=(), scope=Scope.JOB)
        if claim.nodes != self.nodes or (claim.rank is None) != (self.rank is None):
            summary = f"{claim.host} and {self.host} were started with different --nnodes or --rdzv-backend."
            return refusal(summary, fix, hosts=(self.host, claim.host))
        if claim.rank is None:
            return None
        if not 0 <= claim.rank < places:
            return refusal(f"{claim.host} claims node rank {claim.rank} of {places}.", fix, hosts=(claim.host,))
        if other := taken.get(claim.rank):
            summary = f"{other} and {claim.host} both claim node rank {claim.rank}."
            return refusal(summary, fix, hosts=unique((other, claim.host)))
        return None
