"""What a node tells the coordinator: its replies, and what it has to say unasked."""

import collections
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from forgelaunch.protocol import codec
from forgelaunch.protocol.evidence import (
    Exited,
    HardwareEvent,
    HealthCheckStep,
    LinkOutcome,
    Logged,
    Machine,
    Progress,
    ScriptEnded,
    Snapshot,
    Software,
    Stacks,
)
from forgelaunch.protocol.fault import Fault
from forgelaunch.protocol.local import Description
from forgelaunch.protocol.network import Offer
from forgelaunch.protocol.pace import RankPace, RankProfile
from forgelaunch.protocol.training import Observed

Stream = Literal["out", "err"]
PROMPTS = (b"(Pdb) ", b"ipdb> ")
"""Output that ends with one of these is a debugger's, which now waits for a line."""
TORCHRUN_RANK = -1  # the source of what torchrun itself prints for --tee


@dataclass(frozen=True)
class LinkOutcomes:
    outcomes: tuple[LinkOutcome, ...]


@dataclass(frozen=True)
class Ready:
    workers: int
    backend: str
    warm: bool
    """As far as is known. WorkersWaiting has the last word."""
    software: Software
    uncertain_variables: tuple[str, ...] = ()
    """Those that the script may set, and that the health check therefore cannot copy."""
    suspicion: Fault | None = None
    """Of the host's GPUs."""
    code: dict[str, str] = field(default_factory=dict)
    """A digest of the script and of each module of the user's that it imports, by path."""


@dataclass(frozen=True)
class Imported:
    seconds: float = 0.0


@dataclass(frozen=True)
class WorkersWaiting:
    pids: dict[str, int]
    """By the rank that torchrun has given each."""
    warm: bool
    imported_ahead: tuple[str, ...] = ()
    imports_ended_at: str = ""


@dataclass(frozen=True)
class Snapshots:
    snapshots: tuple[Snapshot, ...]
    stacks: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The ranks by their stacks, as JSON. Most ranks of a job stand at one place, which is then read only once."""

    @classmethod
    def packed(cls, snapshots: Iterable[Snapshot]) -> "Snapshots":
        bare, ranks_with = [], collections.defaultdict(list)
        for each in snapshots:
            bare.append(replace(each, stacks=Stacks()))
            ranks_with[each.stacks].append(each.rank)
        return cls(tuple(bare), {codec.dumps_briefly(stacks): tuple(ranks) for stacks, ranks in ranks_with.items()})

    def unpacked(self, host: str) -> list[Snapshot]:
        stacks = {rank: _read_stacks(text) for text, ranks in self.stacks.items() for rank in ranks}
        return [replace(each, host=host, stacks=stacks.get(each.rank, each.stacks)) for each in self.snapshots]


@functools.lru_cache(maxsize=256)
def _read_stacks(text: str) -> Stacks:
    return codec.load(Stacks, codec.parse(text.encode()))


@dataclass(frozen=True)
class Paces:
    ranks: tuple[RankPace, ...]
    """Those that have taken a step."""
    peak_memory_bytes: dict[str, int] = field(default_factory=dict)
    """By rank."""
    memory_bytes: dict[str, int] = field(default_factory=dict)
    """With what its DataLoader's processes have gained."""


@dataclass(frozen=True)
class Parameters:
    listing: bytes
    """As in the WeightCheck. Empty if that is no longer kept."""


@dataclass(frozen=True)
class ScriptImported:
    code: dict[str, str]
    """A digest of each file of the user's, by path."""
    packages: dict[str, str]
    python: str


@dataclass(frozen=True)
class Profiles:
    ranks: tuple[RankProfile, ...]


@dataclass(frozen=True)
class HardwareEvents:
    events: tuple[HardwareEvent, ...]


@dataclass(frozen=True)
class Piped:
    was_read: bool
    """False if the attempt has ended first."""


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class Refused:
    """The node could not obey an order."""

    fault: Fault


@dataclass(frozen=True)
class Heartbeat:
    """Sent in both directions. A node adds its ranks' counters, by rank."""

    progress: dict[str, Progress] = field(default_factory=dict)
    reader_paused: bool = False
    """Whoever reads the launcher's output takes none, so the ranks may be waiting in print."""


@dataclass(frozen=True)
class Inventory:
    machine_id: str
    offer: Offer
    link_port: int
    link_key: str
    machine: Machine
    workers: int
    reads_stdin: bool = False


@dataclass(frozen=True)
class Resumed:
    """The first words of a node that has taken the place of another."""

    inventory: Inventory
    has_workers: bool


@dataclass(frozen=True)
class Kept:
    templates: tuple[Description, ...]


@dataclass(frozen=True)
class Output:
    attempt: int
    rank: int
    stream: Stream
    data: bytes
    """Empty at the end of the stream."""


@dataclass(frozen=True)
class Signalled:
    signal: int


@dataclass(frozen=True)
class Suspended:
    """The scheduler has suspended the job. The node will be silent until it is resumed."""


@dataclass(frozen=True)
class Orphaned:
    """The node has heard no launcher for --orphan-timeout, and stops its workers."""


@dataclass(frozen=True)
class NodeWarning:
    warning: Fault


@dataclass(frozen=True)
class NodeNote:
    text: str


@dataclass(frozen=True)
class NodeError:
    """The node cannot take part in the job."""

    fault: Fault


@dataclass(frozen=True)
class StoreOpen:
    port: int
    is_for_health_checks: bool = False


@dataclass(frozen=True)
class TorchrunLost:
    """It has been killed. Its workers go on."""

    fault: Fault


@dataclass(frozen=True)
class AttemptError:
    """The attempt cannot go on, though the node can."""

    fault: Fault


Reply = (LinkOutcomes | Ready | Imported | WorkersWaiting | Snapshots | Paces | Profiles | Parameters) | (
    HardwareEvents | Piped | Done
)
NodeUpdate = Inventory | Resumed | Output | Signalled | Suspended | Orphaned | NodeWarning | NodeNote | NodeError
AttemptUpdate = (
    Heartbeat | StoreOpen | TorchrunLost | AttemptError | Refused | HealthCheckStep | Logged | ScriptEnded | Exited
) | (Observed | ScriptImported)
Update = Kept | Reply | NodeUpdate | AttemptUpdate
