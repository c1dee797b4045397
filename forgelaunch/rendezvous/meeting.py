"""Where nodes that start themselves meet, and whether one may join."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from forgelaunch import __version__
from forgelaunch.control import tcp
from forgelaunch.control.channel import Channel
from forgelaunch.control.handshake import PROTOCOL, Claim, version_fault
from forgelaunch.control.tokens import Tokens
from forgelaunch.diagnosis.fault import Fault, FaultKind, Scope, refusal, unique
from forgelaunch.network import interfaces

INSTANCE = secrets.token_hex(8)
"""By this, a launcher knows a call from itself."""


@dataclass(frozen=True, kw_only=True)
class Meeting:
    addresses: tuple[str, ...]
    """Those that the leader may have. The token tells which one is right."""
    ports: tuple[int, ...]
    """The leader listens on the first that is free."""
    tokens: Tokens
    host: str
    rank: int | None
    """None where ranks are given out on arrival."""
    nodes: tuple[int, int]
    names: tuple[str, ...] = ()
    """The host of each rank, where the scheduler says."""
    leads: bool | None = None
    """Whether this launcher is the leader. None if that depends on whether the address is this host's."""
    started_by: str = ""
    """srun or mpirun, if the launchers are their tasks."""
    is_one_host: bool = False
    look_up: Callable[[], Awaitable[str]] | None = None
    """Asks the scheduler for the leader's address. Thousands of nodes must not all do that at every start."""

    @property
    def address(self) -> str:
        """The one to speak of."""
        return self.addresses[0]

    async def with_schedulers_address(self) -> "Meeting":
        found = await self.look_up() if self.look_up else ""
        return replace(self, addresses=(*self.addresses, found) if found else self.addresses, look_up=None)

    async def dial(self, address: str) -> Channel:
        """Raises OSError."""
        resolved = await interfaces.resolve_within(address, 5)
        return await tcp.dial([(each, port) for each in resolved for port in self.ports], self.tokens)

    def claim(self) -> Claim:
        return Claim(self.host, self.rank, self.nodes, INSTANCE, __version__, PROTOCOL)

    def validate(self, claim: Claim, places: int, holder: str) -> Fault | None:
        """Why `claim` cannot be granted. `holder` is the host that already has the rank, if any."""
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
        if holder:
            summary = f"{holder} and {claim.host} both claim node rank {claim.rank}."
            return refusal(summary, fix, hosts=unique((holder, claim.host)))
        return None
