"""What a starter does, and what it tells the coordinator. It knows each node by its place in the list of hosts."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Literal, Protocol

from forgelaunch.protocol.channel import Channel
from forgelaunch.protocol.fault import Fault
from forgelaunch.protocol.handshake import Claim, Hello, Welcome
from forgelaunch.protocol.orders import NodeConfig
from forgelaunch.settings.hostfile import Host

Address = tuple[str, int]
StartMethod = Literal["local", "ssh", "srun"]
Configure = Callable[[Host, StartMethod], NodeConfig]


@dataclass(frozen=True)
class Closure:
    """Why a node's connection closed."""

    how: str
    detail: str = ""
    is_ours: bool = False
    """A process of ours has been killed, which says nothing of the node's host."""


async def _no_more_known(how: str) -> Closure:
    return Closure(how)


@dataclass(frozen=True)
class Arrived:
    place: int | None
    """None for a node of a job that gives out ranks on arrival."""
    channel: Channel
    first_words: Hello | Claim
    greeting: NodeConfig | Welcome
    """What to send it once it is accepted."""
    own_name: str = ""
    """For a node whose host was not known before."""
    shares_name: bool = False
    """Several tasks of one host go by its name, rather than each by a numbered one."""
    explain_closure: Callable[[str], Awaitable[Closure]] = _no_more_known
    start_successor: Callable[[], Awaitable[Channel | None]] | None = None
    """Asked when it has gone in mid-job. The channel is to a new node on that host, which waits for its NodeConfig."""
    vacate: Callable[[], bool] = lambda: False
    """Asked when it has gone. True if its place is free again, for the same node once that has been restarted."""


@dataclass(frozen=True)
class Failed:
    place: int | None
    """None if the whole job cannot be started."""
    fault: Fault


@dataclass(frozen=True)
class StartingAgain:
    """The nodes that have arrived are being ended, and will arrive once more."""


@dataclass(frozen=True)
class NoticeReceived:
    """SIGUSR1 or SIGUSR2 reached a node before it could catch the signal."""

    signal: int


@dataclass(frozen=True)
class StepCancelled:
    """The scheduler has killed the tasks of these nodes. Without cgroups, it has missed the nodes themselves."""

    places: tuple[int, ...]


@dataclass(frozen=True)
class StarterWarning:
    warning: Fault


News = Arrived | Failed | StarterWarning | StartingAgain | NoticeReceived | StepCancelled
Tell = Callable[[News], None]


class Starter(Protocol):
    def start(self, tell: Tell) -> None:
        """Get a node running on each host, or let in those that start themselves."""

    async def locate(self, place: int) -> Address | None:
        """Where a host has been called, if it has."""

    def last_words(self) -> str:
        """What the program that starts the nodes has said so far. It may explain a wait."""

    async def give_up(self, places: Collection[int]) -> None:
        """Carry on without these."""

    def end_join(self) -> None:
        """All nodes that are waited for have arrived."""

    async def close(self, seconds: float, in_touch: Collection[int]) -> None:
        """The nodes `in_touch` know that the job is over, and get `seconds` to end by themselves."""
