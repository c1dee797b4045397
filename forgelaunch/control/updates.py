"""What a node tells the coordinator: its replies, and what it has to say unasked."""

from dataclasses import dataclass, field
from typing import Literal

from forgelaunch.diagnosis.evidence import (
    Exited,
    GateStep,
    Logged,
    Machine,
    Progress,
    ScriptEnded,
    Snapshot,
    Software,
)
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.network.choice import Offer
from forgelaunch.network.outcomes import LinkOutcome
from forgelaunch.pace.evidence import RankPace, RankProfile

Stream = Literal["out", "err"]
TORCHRUN_RANK = -1  # the source of what torchrun itself prints for --tee


@dataclass(frozen=True)
class Outcomes:
    outcomes: tuple[LinkOutcome, ...]


@dataclass(frozen=True)
class Ready:
    workers: int
    backend: str
    warm: bool
    """As far as is known. WorkersWaiting has the last word."""
    software: Software
    uncertain_variables: tuple[str, ...] = ()
    """Those that the script may set, and that the gate therefore cannot copy."""


@dataclass(frozen=True)
class WorkersWaiting:
    warm: bool
    import_seconds: float = 0.0


@dataclass(frozen=True)
class Snapshots:
    snapshots: tuple[Snapshot, ...]


@dataclass(frozen=True)
class Paces:
    ranks: tuple[RankPace, ...]


@dataclass(frozen=True)
class Profiles:
    ranks: tuple[RankProfile, ...]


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


@dataclass(frozen=True)
class RankAssigned:
    """torchrun has given one of this node's workers its rank."""

    rank: int


@dataclass(frozen=True)
class AttemptError:
    """The attempt cannot go on, though the node can."""

    fault: Fault


Reply = Outcomes | Ready | WorkersWaiting | Snapshots | Paces | Profiles | Done
NodeUpdate = Inventory | Output | Signalled | Suspended | Orphaned | NodeWarning | NodeNote | NodeError
AttemptUpdate = Heartbeat | StoreOpen | RankAssigned | AttemptError | Refused | GateStep | Logged | ScriptEnded | Exited
Update = Reply | NodeUpdate | AttemptUpdate
