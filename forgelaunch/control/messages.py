"""Everything that crosses the control channel, with the evidence in `diagnosis.evidence`.

A node's life: Hello, Job, Inventory; then for each attempt Prepare, Start, Release, Stop and
Close; then Finish.
"""

from dataclasses import dataclass, field
from typing import Literal

from forgelaunch.diagnosis import evidence
from forgelaunch.diagnosis.evidence import Machine, Progress, Snapshot, Software
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.network.choice import Offer
from forgelaunch.network.links import Target
from forgelaunch.network.outcomes import LinkOutcome
from forgelaunch.runs.report import Report
from forgelaunch.wire import Codec
from forgelaunch.worker.protocol import Entry, Gate

PROTOCOL = 2
Stream = Literal["out", "err"]
TORCHRUN_RANK = -1  # the source of what torchrun itself prints for --tee

# Meeting


@dataclass(frozen=True)
class Hello:
    """A node's first words. Its shape never changes, so that any two versions can name each other."""

    protocol: int
    version: str
    hostname: str = ""
    slurm_name: str = ""


@dataclass(frozen=True)
class Dial:
    """Tells a node started by srun where its coordinator listens."""

    addresses: tuple[str, ...]
    port: int
    token: str
    seconds: float


@dataclass(frozen=True)
class Claim:
    """A node that started itself asks for a place in the job."""

    host: str
    rank: int | None
    nodes: tuple[int, ...]
    instance: str
    version: str


@dataclass(frozen=True)
class Welcome:
    run_id: str


@dataclass(frozen=True)
class Pulse:
    """The heartbeat, in both directions. A node adds its ranks' counters, by rank."""

    progress: dict[str, Progress] = field(default_factory=dict)


# To a node


@dataclass(frozen=True)
class Terminal:
    streams: tuple[Stream, ...] = ()
    """Which of the launcher's streams are terminals."""
    rows: int = 24
    columns: int = 80


@dataclass(frozen=True, kw_only=True)
class Job:
    host: str
    folder: str
    python: str
    entry: Entry | None
    forwarded: dict[str, str] = field(default_factory=dict)
    """The launcher's own variables, where the starter does not carry them."""
    variables: dict[str, str] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    """Where each of `variables`, and the interface, came from."""
    library_path: tuple[str, ...] = ()
    interface: str | None = None
    local_addr: str | None = None
    backend: str = "auto"
    workers: str | None = None
    devices: tuple[int, ...] = ()
    skipped_devices: tuple[int, ...] = ()
    task_variables: dict[str, str] = field(default_factory=dict)
    """Overrides for torchrun's variables, where srun runs one task for each GPU."""
    start: str = "auto"
    preload: tuple[str, ...] = ()
    torchrun_flags: tuple[str, ...] = ()
    shutdown_timeout: float = 30.0
    heartbeat_timeout: float | None = None
    """None where the launcher is on the node's host, so that its death shows by itself."""
    terminal: Terminal = Terminal()
    raw_console: bool = False
    stdin: Literal["inherited", "relayed", "none"] = "none"
    without_torch: bool = False
    skipped_checks: tuple[str, ...] = ()
    nvml_timeout: float = 60.0


@dataclass(frozen=True)
class CheckLinks:
    targets: tuple[Target, ...]
    seconds: float


@dataclass(frozen=True)
class Knock:
    addresses: tuple[str, ...]
    ports: tuple[int, ...]


@dataclass(frozen=True)
class Prepare:
    workers: int = 0
    """From now on, this many. 0 changes nothing."""


@dataclass(frozen=True, kw_only=True)
class Start:
    attempt: int
    rendezvous_flags: tuple[str, ...]
    address: str
    port: int
    """0 asks the node that serves the store for a free one."""
    serves_store: bool
    variables: dict[str, str]
    hostfile: str
    run_folder: str
    gate: Gate | None


@dataclass(frozen=True)
class Trial:
    """A further gate among some of the attempt's ranks. `seats` gives this node's ranks their places."""

    gate: Gate | None
    """None starts the workers with no gate."""
    size: int
    seats: dict[str, int]
    variables: dict[str, str] = field(default_factory=dict)
    may_release: bool = False
    """Its workers can go on into the script."""


@dataclass(frozen=True)
class Release:
    pass


@dataclass(frozen=True)
class Inspect:
    thorough: bool


@dataclass(frozen=True)
class Notify:
    signal: int


@dataclass(frozen=True)
class Stop:
    """End the workers: `signal`, then SIGKILL after `seconds`. torchrun and its store stay."""

    signal: int
    seconds: float


@dataclass(frozen=True)
class Kill:
    """During a stop: this rank cannot use the rest of its time."""

    rank: int


@dataclass(frozen=True)
class Close:
    pass


@dataclass(frozen=True)
class Quit:
    """From a launcher that follows a coordinator elsewhere to its own node: leave, as on `signal`."""

    signal: int


@dataclass(frozen=True)
class Input:
    data: bytes


@dataclass(frozen=True)
class Credit:
    """This much output has been written, so the node may send as much again."""

    size: int


@dataclass(frozen=True)
class Finish:
    report: Report


# From a node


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
class Outcomes:
    outcomes: tuple[LinkOutcome, ...]


@dataclass(frozen=True)
class Ready:
    workers: int
    backend: str
    warm: bool
    software: Software
    uncertain_variables: tuple[str, ...] = ()
    """Those that the script may set, and that the gate therefore cannot copy."""


@dataclass(frozen=True)
class StoreOpen:
    port: int


@dataclass(frozen=True)
class Seated:
    """torchrun has given one of this node's workers its rank."""

    rank: int


@dataclass(frozen=True)
class Snapshots:
    snapshots: tuple[Snapshot, ...]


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
class Stopped:
    pass


@dataclass(frozen=True)
class Closed:
    pass


@dataclass(frozen=True)
class Warn:
    warning: Fault


@dataclass(frozen=True)
class Trouble:
    """The attempt cannot go on, though the node can."""

    fault: Fault


@dataclass(frozen=True)
class Unfit:
    """The node cannot take part in the job."""

    fault: Fault


CODEC = Codec(
    *(kind for kind in list(globals().values()) if isinstance(kind, type) and kind.__module__ == __name__),
    evidence.GateStep,
    evidence.Logged,
    evidence.Leaving,
    evidence.Exited,
)
