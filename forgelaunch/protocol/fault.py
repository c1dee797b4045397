"""What went wrong, where, and what to do about it."""

import enum
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from forgelaunch.protocol.codec import INTERNAL
from forgelaunch.text import StrEnum, listed, ranks_text

DEBUGGER_FIX = "To type there, launch from a terminal, or with --debug-rank {rank}."


class FaultKind(StrEnum):
    """docs/reference/formats.md groups them."""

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
    HEALTH_CHECK = "gate"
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
    CHANGED = "changed"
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
    REPLICAS_DIFFER = "replicas-differ"
    SAME_DATA = "same-data"
    SAME_ORDER = "same-order"
    NOT_FINITE = "not-finite"
    NOT_TRAINED = "not-trained"
    SAME_FILE = "same-file"
    MEMORY_GROWTH = "memory-growth"
    DEBUGGER = "debugger"
    SPACE = "space"
    HISTORY = "history"
    HOOK = "hook"


MISTAKES = (
    *(FaultKind.REPLICAS_DIFFER, FaultKind.SAME_DATA, FaultKind.SAME_ORDER, FaultKind.NOT_FINITE),
    *(FaultKind.NOT_TRAINED, FaultKind.NOT_RESUMED, FaultKind.SAME_FILE, FaultKind.MEMORY_GROWTH),
)
"""A run with a warning of one of these kinds is not simply ok."""
OTHER_CODE_FIX = "The ranks may train differently. Copy the same file to every host."


class Scope(StrEnum):
    """What a fault rules out."""

    NODE = enum.auto()
    """Certain nodes. The job can go on without them."""
    ATTEMPT = enum.auto()
    """This attempt. Another one may succeed."""
    JOB = enum.auto()
    """The job as it was asked for."""


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Finding:
    """What one check has found on one host."""

    check: str
    """Its name for --skip-check."""
    kind: FaultKind
    host: str
    said: str
    """The rest of a sentence that opens with the host's name."""
    fix: str
    fatal: bool = False
    """The job cannot be expected to succeed on this host."""

    def warning(self) -> Fault:
        return about_host(self.kind, self.host, self.said, self.fix)

    def fault(self) -> Fault:
        return host_fault(self.kind, self.host, self.said, f"{self.fix} To run all the same: --skip-check {self.check}")


def about_host(kind: FaultKind, host: str, said: str, fix: str = "", detail: str = "") -> Fault:
    """`said` is the rest of a sentence that opens with the host's name."""
    return Fault(kind, f"{host} {said}", fix, detail, hosts=(host,))


def host_fault(kind: FaultKind, host: str, said: str, fix: str = "", detail: str = "") -> Fault:
    """A fault of one host that another host would not have."""
    return about_host(kind, host, said, fix, detail).avoided_without([host])


def refusal(summary: str, fix: str = "", detail: str = "", hosts: Iterable[str] = ()) -> Fault:
    """Bad input that shows only once the nodes are up."""
    return Fault(FaultKind.INPUT, summary, fix, detail, tuple(hosts), scope=Scope.JOB)


def host_refusal(host: str, said: str, fix: str = "", detail: str = "") -> Fault:
    return replace(about_host(FaultKind.INPUT, host, said, fix, detail), scope=Scope.JOB)


def lost(host: str, how: str, detail: str = "") -> Fault:
    fix = "Check that the host is up and reachable, and its kernel log. --spares replaces a lost host."
    return host_fault(FaultKind.LOST, host, f"was lost: {how}.", fix, detail)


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
    alike: dict[tuple[FaultKind, str, str], list[Fault]] = {}
    for fault in faults:
        alike.setdefault((fault.kind, _said_of_host(fault) or fault.summary, fault.fix), []).append(fault)
    result = []
    for first, *others in alike.values():
        whole = replace(merged([first, *others]) or first, detail=first.detail)
        if (said := _said_of_host(first)) and len(whole.hosts) > 1:
            whole = replace(whole, summary=f"{whole.hosts[0]}, like {listed(whole.hosts[1:])}, {said}")
        result.append(whole)
    return result


def _said_of_host(fault: Fault) -> str:
    """The summary after the name of its one host. Empty if it does not open with that."""
    opens_with_host = len(fault.hosts) == 1 and fault.summary.startswith(f"{fault.hosts[0]} ")
    return fault.summary.removeprefix(f"{fault.hosts[0]} ") if opens_with_host else ""


def who(ranks: Iterable[int], hosts: Mapping[int, str]) -> str:
    """`Rank 3 on node02`."""
    numbers = sorted(ranks)
    return f"{ranks_text(numbers).capitalize()} on {listed(unique(hosts[rank] for rank in numbers), 4)}"


def about_ranks(kind: FaultKind, summary: str, fix: str, ranks: Iterable[int], hosts: Mapping[int, str]) -> Fault:
    numbers = tuple(sorted(ranks))
    return Fault(kind, summary, fix, hosts=unique(hosts[rank] for rank in numbers), ranks=numbers)


def rank_fault(
    kind: FaultKind,
    ranks: Iterable[int],
    hosts: Mapping[int, str],
    said: str,
    fix: str = "",
    detail: str = "",
    *,
    avoidable: bool = False,
) -> Fault:
    """`avoidable` says that the job might run if the culprits' hosts were left out."""
    numbers = tuple(sorted(ranks))
    guilty = unique(hosts[rank] for rank in numbers)
    fault = Fault(kind, f"{who(numbers, hosts)} {said}", fix, detail, guilty, numbers)
    others_remain = len(guilty) < len(set(hosts.values()))
    return fault.avoided_without(guilty) if avoidable and others_remain else fault
