"""The one report that `run`, `probe`, `status` and `--dry-run` give. docs/reference/formats.md describes it."""

import enum
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from forgelaunch.protocol import codec
from forgelaunch.protocol.evidence import Link, Snapshot, Speed
from forgelaunch.protocol.fault import MISTAKES, OTHER_CODE_FIX, Fault, FaultKind, unique
from forgelaunch.protocol.training import Trained
from forgelaunch.text import StrEnum, listed

BAD_INPUT, UNHEALTHY, PREEMPTED, HUNG = 2, 69, 75, 124


class Status(StrEnum):
    PLANNED = enum.auto()
    RUNNING = enum.auto()
    OK = enum.auto()
    FAILED = enum.auto()
    UNHEALTHY = enum.auto()
    HUNG = enum.auto()
    PREEMPTED = enum.auto()
    INTERRUPTED = enum.auto()


@dataclass(frozen=True)
class NodeReport:
    host: str
    workers: int | None = None
    interface: str | None = None
    address: str | None = None
    role: str = "active"
    start: str | None = None
    torch: str | None = None
    nccl: str | None = None
    driver: str | None = None
    gpus: int | None = None
    libraries: dict[str, str] = field(default_factory=dict)
    busbw: float | None = None
    transports: tuple[str, ...] = ()
    imported_ahead: tuple[str, ...] = ()
    imports_ended_at: str | None = None


@dataclass(frozen=True)
class Health:
    backend: str
    seconds: float
    speeds: tuple[Speed, ...] = ()


@dataclass(frozen=True)
class RankPerformance:
    """`compute`, `waiting` and `input` are shares of its time."""

    rank: int
    host: str
    steps: int
    step_seconds: float | None
    compute: float
    waiting: float
    input: float
    peak_memory_bytes: int | None = None


@dataclass(frozen=True)
class Moment:
    time: float
    step_seconds: float | None
    median_memory_bytes: int
    memory_bytes: dict[str, int]
    """By rank. Of a large job, only those with the most and the least."""


@dataclass(frozen=True)
class Performance:
    phases: dict[str, float] = field(default_factory=dict)
    """The seconds that each part of the first start took."""
    slowest_hosts: dict[str, str] = field(default_factory=dict)
    steps: int = 0
    step_seconds: float | None = None
    goodput: float | None = None
    lost_seconds: dict[str, float] = field(default_factory=dict)
    recent_step_seconds: tuple[float, ...] = ()
    ranks: tuple[RankPerformance, ...] = ()
    course: tuple[Moment, ...] = ()
    """Spread over the whole run."""


@dataclass(frozen=True)
class Provenance:
    """What was run."""

    folder: str = ""
    settings: dict[str, str] = field(default_factory=dict)
    """Those that are not at their defaults."""
    git_commit: str | None = None
    git_has_changes: bool | None = None
    versions: dict[str, str] = field(default_factory=dict)
    """Of forgelaunch, Python, torch, NCCL and the packages that the script has imported."""
    code: dict[str, str] = field(default_factory=dict)
    """A digest of each of the user's files, by path, as the last attempt found them."""


@dataclass(frozen=True)
class AttemptReport:
    attempt: int
    status: Status
    exit_code: int
    hosts: tuple[str, ...]
    fault: Fault | None = None
    logs: str | None = None
    script_started: bool = True


@dataclass(frozen=True)
class ProcessIdentity:
    """The launcher, named so that a later process with its id is not mistaken for it."""

    host: str
    namespace: str
    pid: int
    start_ticks: str


@dataclass(frozen=True, kw_only=True)
class Report:
    schema: int = 1
    status: Status
    exit_code: int | None = None
    nodes: tuple[NodeReport, ...] = ()
    health: Health | None = None
    fault: Fault | None = None
    warnings: tuple[Fault, ...] = ()
    attempts: tuple[AttemptReport, ...] = ()
    faults: tuple[Fault, ...] = ()
    links_checked: int = 0
    bad_links: tuple[Link, ...] = ()
    ranks: tuple[Snapshot, ...] = ()
    stalled_seconds: float | None = None
    performance: Performance | None = None
    trained: Trained | None = None
    provenance: Provenance | None = None
    run_id: str | None = None
    name: str | None = None
    run_dir: str | None = None
    command: tuple[str, ...] = ()
    slurm_job_id: str | None = None
    slurm_task_job_id: str | None = None
    """An array's task has an id of its own too."""
    started: float | None = None
    ended: float | None = None
    launcher: ProcessIdentity | None = None

    def doubts(self) -> tuple[str, ...]:
        """The kinds of the warnings which say that a run that looks well may have trained wrongly."""
        if self.status not in (Status.OK, Status.RUNNING):
            return ()
        return unique(each.kind for each in self.warnings if each.kind in MISTAKES or each.fix == OTHER_CODE_FIX)

    def status_text(self) -> str:
        return f"{self.status}, but {listed(doubts)}" if (doubts := self.doubts()) else str(self.status)

    def command_text(self) -> str:
        return shlex.join(self.command) or "probe"

    def ended_by(self, fault: Fault) -> "Report":
        """For a node that is turned away, or cannot take part."""
        status, code = (Status.FAILED, BAD_INPUT) if fault.kind == FaultKind.INPUT else (Status.UNHEALTHY, UNHEALTHY)
        return replace(self, status=status, exit_code=code, fault=fault, faults=(fault,))


def to_json(report: object) -> str:
    return codec.dumps_public(report, indent=2) + "\n"


def read(path: Path) -> Report | None:
    try:
        return codec.load(Report, codec.parse(path.read_bytes()))
    except (OSError, codec.WireError):
        return None
