"""What happens in a run, and the one stream that carries it to the console, the report and all other consumers."""

import collections
import time
import typing
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from forgelaunch.protocol import codec
from forgelaunch.protocol.evidence import Link
from forgelaunch.protocol.fault import Fault, FaultKind, internal_error
from forgelaunch.protocol.report import (
    AttemptReport,
    Health,
    NodeReport,
    Performance,
    ProcessIdentity,
    Provenance,
    Report,
    Status,
)
from forgelaunch.protocol.training import Trained
from forgelaunch.runs.secrets import Secrets

SCHEMA = 1

_MOST_WARNINGS_ALIKE, _ALIKE_S = 3, 3600.0


@dataclass(frozen=True, kw_only=True)
class Started:
    """The launch has begun."""

    name = "started"
    run_dir: str | None
    command: tuple[str, ...]
    slurm_job_id: str | None
    slurm_task_job_id: str | None
    launcher: ProcessIdentity
    run_name: str | None = None


@dataclass(frozen=True)
class Phase:
    """What the launch is busy with; empty once the script runs."""

    name = "phase"
    text: str


@dataclass(frozen=True)
class Note:
    name = "note"
    text: str


@dataclass(frozen=True)
class Warned:
    name = "warning"
    fault: Fault


@dataclass(frozen=True)
class NodesChanged:
    name = "nodes"
    nodes: tuple[NodeReport, ...]


@dataclass(frozen=True)
class LinksChecked:
    name = "links"
    links_checked: int
    bad_links: tuple[Link, ...]


@dataclass(frozen=True)
class HealthCheckPassed:
    name = "gate-passed"
    health: Health
    ranks: int
    nodes: int
    interfaces: tuple[str, ...]
    transports: tuple[str, ...]


@dataclass(frozen=True)
class ScriptStarted:
    name = "script-started"
    attempt: int


@dataclass(frozen=True)
class Measured:
    name = "performance"
    performance: Performance


@dataclass(frozen=True)
class ProvenanceFound:
    name = "provenance"
    provenance: Provenance


@dataclass(frozen=True)
class TrainingSeen:
    name = "trained"
    trained: Trained


@dataclass(frozen=True)
class Progressed:
    """Every few seconds while the script runs, for the metrics. It is not stored."""

    name = "progress"
    steps: int = 0
    """In all attempts."""
    step_seconds: float | None = None
    goodput: float | None = None
    at: float | None = None
    """When the job last took a step or got through a collective."""


@dataclass(frozen=True)
class StacksTaken:
    """The whole stacks, of which a verdict shows the folded ones. They go to a file of their own."""

    name = "stacks"
    attempt: int
    text: str = field(default="", metadata=codec.INTERNAL)


@dataclass(frozen=True)
class AttemptEnded:
    name = "attempt-ended"
    attempt: int
    status: Status
    exit_code: int
    hosts: tuple[str, ...]
    fault: Fault | None
    logs: str
    script_started: bool


@dataclass(frozen=True)
class Restarted:
    """Another attempt follows."""

    name = "restart"
    reason: typing.Literal["failure", "bad-node", "new-node"]
    restarts: int
    max_restarts: int
    fault: Fault | None = None


@dataclass(frozen=True)
class Ended:
    name = "ended"
    status: Status
    exit_code: int
    fault: Fault | None = None
    faults: tuple[Fault, ...] = ()


Event = (
    Started
    | Phase
    | Note
    | Warned
    | NodesChanged
    | LinksChecked
    | HealthCheckPassed
    | ScriptStarted
    | Measured
    | TrainingSeen
    | ProvenanceFound
    | Progressed
    | StacksTaken
    | AttemptEnded
    | Restarted
    | Ended
)


@dataclass(frozen=True)
class Record:
    """An event with its time and its run: one line of the file."""

    time: float
    run_id: str
    event: Event

    def to_line(self) -> str:
        head = {"schema": SCHEMA, "time": self.time, "run_id": self.run_id, "event": self.event.name}
        fields = {name: value for name, value in codec.public(self.event).items() if name != "fault" or value}
        return codec.dumps_public(head | fields) + "\n"


def report_after(report: Report, record: Record) -> Report:
    """A run's report is its events, applied in order."""
    match event := record.event:
        case Started():
            facts = {name.replace("run_name", "name"): value for name, value in vars(event).items()}
            return replace(report, run_id=record.run_id, started=record.time, **facts)
        case Warned(fault):
            return replace(report, warnings=(*report.warnings, fault))
        case NodesChanged() | LinksChecked() | Measured() | TrainingSeen() | ProvenanceFound():
            return replace(report, **vars(event))
        case HealthCheckPassed(health):
            return replace(report, health=health)
        case AttemptEnded():
            return replace(report, attempts=(*report.attempts, AttemptReport(**vars(event))))
        case Ended():
            return replace(report, ended=record.time, **vars(event))
    return report


Consumer = Callable[[Record], None]
"""It is called on the event loop, so it must hand anything slow to a thread."""


class EventStream:
    def __init__(self, run_id: str, secrets: Secrets) -> None:
        self.run_id, self.secrets = run_id, secrets
        self.report = Report(status=Status.RUNNING)
        """As of the last event."""
        self.on_warning: Callable[[Fault], None] = lambda warning: None
        """It also hears of those that are not given again."""
        self._consumers: list[Consumer] = []
        self._warned: set[Fault] = set()
        self._advised_at: dict[tuple[FaultKind, str], list[float]] = collections.defaultdict(list)

    def subscribe(self, consumer: Consumer) -> None:
        self._consumers.append(consumer)

    def emit(self, event: Event) -> None:
        record = Record(time.time(), self.run_id, self.secrets.masked(event))
        self.report = report_after(self.report, record)
        for consumer in self._consumers:
            try:
                consumer(record)
            except Exception as error:
                if not isinstance(event, Warned):
                    self.warn_of_error(error)

    def phase(self, text: str) -> None:
        self.emit(Phase(text))

    def note(self, text: str) -> None:
        self.emit(Note(text))

    def add_provenance(self, **facts: typing.Any) -> None:
        known = self.report.provenance or Provenance()
        if (now := replace(known, **facts)) != known:
            self.emit(ProvenanceFound(now))

    def warn(self, warning: Fault) -> None:
        """Each warning is given once, and the same advice for only a few hosts an hour. Each stall is a new one."""
        self.on_warning(warning)
        if warning in self._warned and warning.kind != FaultKind.HANG:
            return
        now, advised_at = time.monotonic(), self._advised_at[warning.kind, warning.fix]
        is_limited = bool(warning.hosts) or warning.kind == FaultKind.INTERNAL
        if is_limited and sum(now - each < _ALIKE_S for each in advised_at) >= _MOST_WARNINGS_ALIKE:
            return
        self._warned.add(warning)
        advised_at.append(now)
        self.emit(Warned(warning))

    def warn_of_error(self, error: BaseException) -> None:
        """An error of our own costs a diagnosis, and never the job."""
        self.warn(internal_error("in the launcher", error))
