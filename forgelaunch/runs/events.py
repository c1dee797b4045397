"""What happens in a run. The console, the report and `events.jsonl` all derive from these events."""

import typing
from dataclasses import dataclass, field, replace

from forgelaunch import wire
from forgelaunch.diagnosis.evidence import Link
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.runs.report import AttemptReport, Health, NodeReport, Performance, ProcessIdentity, Report, Status

SCHEMA = 1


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
class GatePassed:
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
    text: str = field(default="", metadata=wire.INTERNAL)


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
    | GatePassed
    | ScriptStarted
    | Measured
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
        fields = {name: value for name, value in wire.public(self.event).items() if name != "fault" or value}
        return wire.dumps_public(head | fields) + "\n"


def report_after(report: Report, record: Record) -> Report:
    """A run's report is its events, applied in order."""
    match event := record.event:
        case Started():
            facts = {name.replace("run_name", "name"): value for name, value in vars(event).items()}
            return replace(report, run_id=record.run_id, started=record.time, **facts)
        case Warned(fault):
            return replace(report, warnings=(*report.warnings, fault))
        case NodesChanged() | LinksChecked() | Measured():
            return replace(report, **vars(event))
        case GatePassed(health):
            return replace(report, health=health)
        case AttemptEnded():
            return replace(report, attempts=(*report.attempts, AttemptReport(**vars(event))))
        case Ended():
            return replace(report, ended=record.time, **vars(event))
    return report
