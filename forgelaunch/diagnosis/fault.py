"""What went wrong, where, and what to do about it."""

import enum
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import field, replace

from forgelaunch.text import StrEnum, listed
from forgelaunch.values import frozen
from forgelaunch.wire import INTERNAL


class FaultKind(StrEnum):
    """docs/report.md groups them."""

    INPUT = "input"
    VERSION = "version"
    HOST = "host"
    ABSENT = "absent"
    LOST = "lost"
    GPU = "gpu"
    CHECK = "check"
    SLOW = "slow"
    SPARE = "spare"
    LINK = "link"
    PARTITION = "partition"
    INTERFACE = "interface"
    GATE = "gate"
    TIMEOUT = "timeout"
    ERROR = "error"
    EXIT = "exit"
    EARLY_EXIT = "early-exit"
    CRASH = "crash"
    KILLED = "killed"
    OOM = "oom"
    NCCL = "nccl"
    HANG = "hang"
    LAUNCHER = "launcher"
    TEMPLATE = "template"
    TORCHRUN = "torchrun"
    INTERNAL = "internal"
    CPUS = "cpus"
    SHM = "shm"
    LIMIT = "limit"
    INFINIBAND = "infiniband"
    TRANSPORT = "transport"
    MISMATCH = "mismatch"
    ENVIRONMENT = "environment"
    HOSTFILE = "hostfile"
    START = "start"
    WATCH = "watch"
    SILENT = "silent"
    OUTPUT = "output"
    LEFTOVER = "leftover"
    LOGS = "logs"
    REQUEUE = "requeue"
    STRAGGLER = "straggler"
    DATA_WAIT = "data-wait"
    SLOWDOWN = "slowdown"
    NOT_RESUMED = "not-resumed"
    DEBUGGER = "debugger"
    SPACE = "space"
    HISTORY = "history"
    HOOK = "hook"


class Scope(StrEnum):
    """What a fault rules out."""

    NODE = enum.auto()
    """Certain nodes. The job can go on without them."""
    ATTEMPT = enum.auto()
    """This attempt. Another one may succeed."""
    JOB = enum.auto()
    """The job as it was asked for."""


@frozen()
class Predicate:
    """The rest of a sentence that opens with the name of one host, or with the names of several."""

    singular: str
    plural: str


def verb(singular: str, plural: str, rest: str) -> Predicate:
    return Predicate(f" {singular} {rest}", f" {plural} {rest}")


def has(rest: str) -> Predicate:
    return verb("has", "have", rest)


def was(rest: str) -> Predicate:
    return verb("was", "were", rest)


def invariant(text: str) -> Predicate:
    """One that reads the same for one host and for several. `text` opens with a space or a colon."""
    return Predicate(text, text)


@frozen()
class Fault:
    """A fault or a warning. `hosts` and `ranks` hold culprits only."""

    kind: FaultKind
    summary: str
    fix: str = ""
    detail: str = ""
    hosts: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    exclude: tuple[str, ...] = ()
    """The fewest hosts to leave out to avoid the fault; empty if leaving hosts out would not help."""
    scope: Scope = field(default=Scope.ATTEMPT, compare=False, metadata=INTERNAL)
    predicate: Predicate | None = field(default=None, compare=False, metadata=INTERNAL)
    """What the summary says of its one host, so that it can be said of several at once."""

    @property
    def headline(self) -> str:
        return self.summary.partition("\n")[0]

    def avoided_without(self, hosts: Sequence[str]) -> "Fault":
        return replace(self, exclude=tuple(hosts), scope=Scope.NODE) if hosts else self


class Faulted(Exception):
    """The work cannot go on, for the reasons given."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__(*faults)
        self.faults = faults


@frozen()
class Finding:
    """What one check has found on one host."""

    check: str
    """Its name for --skip-check."""
    kind: FaultKind
    host: str
    said: Predicate
    fix: str
    fatal: bool = False
    """The job cannot be expected to succeed on this host."""

    def warning(self) -> Fault:
        return about_host(self.kind, self.host, self.said, self.fix)

    def fault(self) -> Fault:
        return host_fault(self.kind, self.host, self.said, f"{self.fix} To run all the same: --skip-check {self.check}")


def about_host(kind: FaultKind, host: str, said: Predicate, fix: str = "", detail: str = "") -> Fault:
    return Fault(kind, host + said.singular, fix, detail, hosts=(host,), predicate=said)


def host_fault(kind: FaultKind, host: str, said: Predicate, fix: str = "", detail: str = "") -> Fault:
    """A fault of one host that another host would not have."""
    return about_host(kind, host, said, fix, detail).avoided_without([host])


def refusal(summary: str, fix: str = "", detail: str = "", hosts: Iterable[str] = ()) -> Fault:
    """Bad input that shows only once the nodes are up."""
    return Fault(FaultKind.INPUT, summary, fix, detail, tuple(hosts), scope=Scope.JOB)


def host_refusal(host: str, said: Predicate, fix: str = "", detail: str = "") -> Fault:
    return replace(about_host(FaultKind.INPUT, host, said, fix, detail), scope=Scope.JOB)


def lost(host: str, how: str, detail: str = "") -> Fault:
    fix = "Check that the host is up and reachable, and its kernel log. --spares replaces a lost host."
    return host_fault(FaultKind.LOST, host, was(f"lost: {how}."), fix, detail)


def own_process(kind: FaultKind, host: str, what: str, fix: str = "", detail: str = "") -> Fault:
    """What happens to a process of forgelaunch's says nothing of its host, which is therefore no culprit."""
    return Fault(kind, f"On {host}, forgelaunch's {what}.", fix, detail)


def was_woken(host: str, process: str) -> Fault:
    return own_process(FaultKind.LAUNCHER, host, f"{process} had been stopped", "It has been continued.")


def launcher_was_silent(seconds: float) -> Fault:
    """The nodes did as they should, so none of them is named."""
    summary = f"The launcher was stopped or cut off for more than {seconds:g} s, so the workers were ended."
    fix = "Keep it running and reachable, or raise --orphan-timeout."
    return Fault(FaultKind.LAUNCHER, summary, fix, scope=Scope.NODE)


def internal_error(where: str, error: BaseException) -> Fault:
    summary = f"forgelaunch had an error of its own {where}: {error!r}"[:400]
    return Fault(FaultKind.INTERNAL, summary, "Please report it.", "".join(traceback.format_exception(error))[-8000:])


def unique(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def merged(faults: Sequence[Fault]) -> Fault | None:
    """All of `faults` as one, for readers that look at a single fault."""
    if len(faults) < 2:
        return faults[0] if faults else None
    return replace(
        faults[0],
        summary="\n".join(unique(fault.summary for fault in faults)),
        fix="\n".join(unique(fault.fix for fault in faults if fault.fix)),
        detail="\n".join(unique(fault.detail for fault in faults if fault.detail)),
        hosts=unique(host for fault in faults for host in fault.hosts),
        ranks=tuple(sorted({rank for fault in faults for rank in fault.ranks})),
        exclude=unique(host for fault in faults for host in fault.exclude),
    )


def folded(faults: Iterable[Fault]) -> list[Fault]:
    """One fault for each thing said, however many hosts it is said of."""
    alike: dict[tuple[FaultKind, Predicate | str, str], list[Fault]] = {}
    for fault in faults:
        alike.setdefault((fault.kind, _said(fault), fault.fix), []).append(fault)
    result = []
    for (_, said, _), group in alike.items():
        whole = replace(merged(group) or group[0], detail=group[0].detail)
        if isinstance(said, Predicate) and len(whole.hosts) > 1:
            whole = replace(whole, summary=listed(whole.hosts) + said.plural)
        result.append(whole)
    return result


def _said(fault: Fault) -> Predicate | str:
    """The predicate, unless the summary has since been added to."""
    if fault.predicate and fault.hosts and fault.summary == fault.hosts[0] + fault.predicate.singular:
        return fault.predicate
    return fault.summary
