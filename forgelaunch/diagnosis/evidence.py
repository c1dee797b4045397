"""What nodes and workers observe. These travel in messages, and the rest of this package judges them."""

from dataclasses import dataclass, field
from typing import Literal

from forgelaunch.network.outcomes import LinkOutcome

GateStage = Literal["absent", "arrived", "formed", "sent", "verified", "passed"]
RankState = Literal["starting", "running", "silent", "stopped", "exiting", "ended"]


@dataclass(frozen=True)
class Link:
    """The result of one host calling another."""

    source: str
    target: str
    outcome: LinkOutcome


@dataclass(frozen=True)
class Speed:
    """An all-reduce of one size. Bandwidths are in GB/s, as nccl-tests defines them."""

    size_bytes: int
    seconds: float
    algbw: float
    busbw: float
    best_busbw: float
    """From the quickest repeat, which a busy machine disturbs least."""


@dataclass(frozen=True)
class GateStep:
    """How far one rank has come in the gate or trial called `gate`."""

    gate: str
    rank: int
    stage: GateStage = "absent"
    problem: Literal["", "error", "wrong", "died", "stopped"] = ""
    detail: str = ""
    seconds: float = 0.0
    speeds: tuple[Speed, ...] = ()
    libraries: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Pending:
    """A collective that a rank has issued and that has not completed."""

    group: str
    number: int
    operation: str


@dataclass(frozen=True)
class Progress:
    """A rank's collective counters."""

    ticks: int = 0
    """Changes whenever a collective is issued or completes; 0 until the first."""
    waiting: str = ""
    """The call that the rank is waiting in, if any."""
    joined: bool = False
    """Whether it has ever had a process group."""
    groups: dict[str, int] = field(default_factory=dict)
    """Collectives issued, by the name of each live group that it belongs to."""
    pending: tuple[Pending, ...] = ()
    """Filled in only on request, since it is slow to read."""


@dataclass(frozen=True)
class Snapshot:
    """A rank, seen from its node at one moment."""

    rank: int
    host: str
    state: RankState
    progress: Progress = Progress()
    stack: str = ""
    pid: int = 0
    cpu_percent: float = 0.0
    memory_bytes: int = 0


@dataclass(frozen=True)
class Leaving:
    """A script has reached its end, and its process is about to exit with `code`."""

    rank: int
    code: int
    errors: tuple[str, ...] = ()
    """The exception's message, after those of its causes."""
    traceback: str = ""
    progress: Progress = Progress()
    unhealable: bool = False
    """A syntax or import error, which a restart would only repeat."""


@dataclass(frozen=True)
class Exited:
    """A worker's process has ended. `code` is negative for a signal."""

    rank: int
    code: int
    stopped: bool = False
    """Whether it had been told to stop."""
    out_of_memory: bool = False
    stderr: str = ""


@dataclass(frozen=True)
class Fate:
    """All that is known of how one rank ended."""

    rank: int
    host: str
    order: int
    """When the coordinator first heard of its end, counted in events, since hosts' clocks may disagree."""
    leaving: Leaving | None = None
    exited: Exited | None = None
    late: bool = False
    """Its end was first heard of after the order to stop."""


@dataclass(frozen=True)
class Gpu:
    """What NVML says of one device."""

    index: int
    uuid: str = ""
    lost: bool = False
    ecc_errors: int = 0
    throttled: tuple[str, ...] = ()
    holders: tuple[int, ...] = ()


@dataclass(frozen=True)
class Machine:
    """What a node knows of its host without torch. A limit of -1 means none."""

    cpus: int = 1
    shm_free_bytes: int = -1
    memlock_bytes: int = -1
    open_files: int = -1
    infiniband: dict[str, str] = field(default_factory=dict)
    """The state of each port."""
    nccl_settings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Software:
    """What a node knows once torch is imported and NVML has answered."""

    torch: str = ""
    nccl: str = ""
    driver: str = ""
    gpu_count: int = 0
    gpus: tuple[Gpu, ...] = ()
    nvml_error: str = ""
