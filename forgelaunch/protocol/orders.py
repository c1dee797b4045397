"""What the coordinator tells a node.

A node gets its NodeConfig once; then for each attempt Prepare, Start, AwaitImports, StartWorkers, EndHealthChecks,
Release, Stop, AwaitOutput and Close; and last Leave.
"""

import os
from dataclasses import dataclass, field
from typing import ClassVar, Generic, Literal, TypeVar

from forgelaunch.protocol.local import Entry, HealthCheck, Sponsor
from forgelaunch.protocol.network import Target
from forgelaunch.protocol.report import Report
from forgelaunch.protocol.updates import (
    Done,
    HardwareEvents,
    Heartbeat,
    Imported,
    LinkOutcomes,
    Paces,
    Parameters,
    Piped,
    Profiles,
    Ready,
    Reply,
    Snapshots,
    Stream,
    WorkersWaiting,
)
from forgelaunch.settings.schema import Origin

INSPECT_S = 3.0
"""A node that is not slow answers Inspect within this time."""
LONGEST_LOAD_S = 600.0
"""A node whose template needs longer for its imports starts its workers cold."""
R = TypeVar("R", bound=Reply, covariant=True)

KILL_S = 20.0  # for SIGKILL to take effect: freeing a GPU's memory and pinned memory can be slow

FOLDER_S = 10.0
LONGEST_FOLDER_CHECKS_S = 3 * FOLDER_S

HARDWARE_S = 5.0


class Request(Generic[R]):
    """An order that the node answers, with a `reply` or with Refused."""

    reply: ClassVar[type]


@dataclass(frozen=True)
class Terminal:
    streams: tuple[Stream, ...] = ()
    """Which of the launcher's streams are terminals."""
    rows: int = 24
    columns: int = 80
    is_one_file: bool = False
    """The two streams lead to the same place, where their order shows."""


@dataclass(frozen=True)
class GpuGrant:
    """How many GPUs the scheduler has given the job on one host."""

    count: int = 0
    is_claimed: bool = False
    """We asked for them all for this node, so it is no choice of the user's if it sees fewer."""


@dataclass(frozen=True, kw_only=True)
class NodeConfig:
    """One host's share of the job."""

    host: str
    folder: str
    python: str
    launchers_path: str | None = None
    """The launcher's PATH, if the node may be in an image, whose own interpreter is then preferred to `python`."""
    entry: Entry | None
    forwarded: dict[str, str] = field(default_factory=dict)
    """The launcher's own variables, where the starter does not carry them."""
    defaults: dict[str, str] = field(default_factory=dict)
    """As `forwarded`, but an image's own values win."""
    variables: dict[str, str] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    """Where each of `variables`, and the interface, came from."""
    library_path: tuple[str, ...] = ()
    interface: str | None = None
    local_addr: str | None = None
    has_links: bool = True
    """False if the job can have no other host."""
    backend: str = "auto"
    workers: str | None = None
    grant: GpuGrant = GpuGrant()
    devices: tuple[int, ...] = ()
    skipped_devices: tuple[int, ...] = ()
    task_variables: dict[str, str] = field(default_factory=dict)
    """Overrides for torchrun's variables, where srun or mpirun runs one task for each GPU."""
    start: str = "auto"
    preload: tuple[str, ...] = ()
    keep_warm: float = 0.0
    compile_cache: str | None = None
    torchrun_flags: tuple[str, ...] = ()
    shutdown_timeout: float = 30.0
    orphan_timeout: float = 1800.0
    has_hang_timeout: bool = False
    terminal: Terminal = Terminal()
    raw_console: bool = False
    debug_rank: int | None = None
    measures_pace: bool = True
    fails_on_not_finite: bool = False
    stdin: Literal["inherited", "relayed", "piped", "none"] = "none"
    without_torch: bool = False
    skipped_checks: tuple[str, ...] = ()
    nvml_timeout: float = 60.0
    checks: tuple[str, ...] = ()
    check_timeout: float = 60.0
    instance: str = field(default_factory=lambda: os.urandom(12).hex())
    """It names what a node that takes this one's place has to find."""
    sponsor: Sponsor = Sponsor()
    is_successor: bool = False
    """It takes the place of a node that has died, or has lost its ssh."""
    outputs_received: int = 0
    """How many pieces of output the launcher has from that one."""


@dataclass(frozen=True)
class CheckLinks(Request[LinkOutcomes]):
    reply = LinkOutcomes
    targets: tuple[Target, ...]
    seconds: float


@dataclass(frozen=True)
class Reach(Request[LinkOutcomes]):
    """Try the path to hosts on which no node has arrived."""

    reply = LinkOutcomes
    addresses: tuple[str, ...]
    ports: tuple[int, ...]


@dataclass(frozen=True)
class Prepare(Request[Ready]):
    """Have torch imported, read the script again, and ask the GPUs."""

    reply = Ready
    workers: int = 0
    """From now on, this many. 0 changes nothing."""


@dataclass(frozen=True, kw_only=True)
class Start:
    rendezvous_flags: tuple[str, ...]
    first_rank: int
    """For the health checks. The workers get their ranks from torchrun."""
    world_size: int
    address: str
    is_one_host: bool
    check_port: int
    """Of the health checks' store. The node that gets 0 opens it, if there is a health check."""
    variables: dict[str, str]
    hostfile: str
    run_folder: str
    check: HealthCheck | None


@dataclass(frozen=True)
class Trial:
    """A further health check among some of the attempt's ranks. `positions` gives this node's ranks their places."""

    check: HealthCheck
    size: int
    positions: dict[str, int]
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class EndHealthChecks(Request[Done]):
    """Kill the health check's processes, to make room for a trial or for the workers. The attempt goes on."""

    reply = Done
    is_last: bool = False
    """Their store is then ended too."""


@dataclass(frozen=True)
class ImportRest:
    """To a spare: no health check is coming, so its template need not wait for one."""


@dataclass(frozen=True)
class AwaitImports(Request[Imported]):
    reply = Imported


@dataclass(frozen=True)
class StartWorkers(Request[WorkersWaiting]):
    """Fork torchrun. Its workers wait to be released, so the health checks may still be running."""

    reply = WorkersWaiting
    port: int
    """Of torchrun's store. 0 asks the node that serves it for a free one."""
    serves_store: bool


@dataclass(frozen=True)
class EndOrphans:
    """The workers, by their process ids, of a node that has died together with its torchrun."""

    pids: tuple[int, ...]
    age_s: float
    """A younger process is another, which has been given the same id."""


@dataclass(frozen=True)
class Release:
    """Let the workers go on into the script."""

    counters_every: int = 1
    """Beats."""


@dataclass(frozen=True)
class Inspect(Request[Snapshots]):
    reply = Snapshots
    thorough: bool


@dataclass(frozen=True)
class SendCounters(Request[Done]):
    """Send a heartbeat with the ranks' counters now, out of turn."""

    reply = Done


@dataclass(frozen=True)
class MeasurePace(Request[Paces]):
    reply = Paces


@dataclass(frozen=True)
class TakeProfile(Request[Profiles]):
    """Have the ranks note for `seconds` at which lines they are, and ask their GPUs whether they are throttled."""

    reply = Profiles
    seconds: float


@dataclass(frozen=True)
class ListParameters(Request[Parameters]):
    """Those of one of a rank's recent WeightChecks."""

    reply = Parameters
    rank: int
    optimizer: str
    steps: int


@dataclass(frozen=True)
class AskHardware(Request[HardwareEvents]):
    """For what the GPUs and the InfiniBand ports have reported in this attempt, up to now."""

    reply = HardwareEvents


@dataclass(frozen=True)
class CheckHost(Request[Done]):
    """Run the site's checks, and look at the folders."""

    reply = Done


@dataclass(frozen=True)
class Notify:
    signal: int


@dataclass(frozen=True)
class Stop(Request[Done]):
    """End the workers: `signal`, then SIGKILL after `seconds`. torchrun and its store stay."""

    reply = Done
    signal: int
    seconds: float


@dataclass(frozen=True)
class Kill:
    """This rank cannot use the rest of its time to stop."""

    rank: int


@dataclass(frozen=True)
class AwaitOutput(Request[Done]):
    """Once the workers have ended. torchrun may still have much to copy from --tee's files, for a slow reader."""

    reply = Done


@dataclass(frozen=True)
class Close(Request[Done]):
    """Leave nothing of the attempt."""

    reply = Done
    spare_leftovers: bool = False


@dataclass(frozen=True)
class Quit:
    """Leave, as on `signal`."""

    signal: int


@dataclass(frozen=True)
class Input:
    data: bytes


@dataclass(frozen=True)
class PipeIn(Request[Piped]):
    """The next piece of the launcher's standard input, for rank 0. An empty one is the end."""

    reply = Piped
    data: bytes


ForRanks = Kill | Notify | Input
"""Nothing answers these, so they are kept for a node that is being replaced."""


@dataclass(frozen=True)
class Credit:
    """This much output has been shown, so the node may send as much again."""

    size: int


@dataclass(frozen=True)
class DescribeKept:
    """In place of a NodeConfig. The node answers with Kept, and leaves."""

    stop: bool


@dataclass(frozen=True)
class Leave:
    report: Report


Requests = (
    CheckLinks
    | PipeIn
    | Reach
    | CheckHost
    | AskHardware
    | Prepare
    | EndHealthChecks
    | AwaitImports
    | StartWorkers
    | Inspect
    | SendCounters
    | MeasurePace
    | TakeProfile
    | ListParameters
    | Stop
    | AwaitOutput
    | Close
)
Order = (
    Requests
    | Heartbeat
    | NodeConfig
    | DescribeKept
    | Terminal
    | Start
    | Trial
    | ImportRest
    | EndOrphans
    | Release
    | Notify
    | Kill
    | Quit
    | Input
    | Credit
    | Leave
)
