"""How an attempt ended, from all that happened in it. Pure."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from forgelaunch.protocol.fault import Fault, FaultKind, folded
from forgelaunch.protocol.report import BAD_INPUT, UNHEALTHY

_SAME_MOMENT_S = 1.0


class Cause(enum.Enum):
    FINISHED = enum.auto()
    """Every rank exited with 0, unasked."""
    FAILED = enum.auto()
    """A rank failed, or the input was bad."""
    HUNG = enum.auto()
    UNHEALTHY = enum.auto()
    """A check failed, or a node was lost."""
    NEW_NODE = enum.auto()
    """It was stopped to take in a node."""
    INTERRUPTED = enum.auto()
    NOTICE = enum.auto()
    """SIGUSR1 or SIGUSR2 came before the script ran, in a job that is requeued for that."""


@dataclass(frozen=True)
class Incident:
    """Something that would end an attempt by itself."""

    at: float
    cause: Cause
    exit_code: int = 0
    faults: tuple[Fault, ...] = ()
    unhealable: bool = False
    """Another attempt would end in the same way."""
    lasting_error: str = ""
    """It would, if this has come before."""


@dataclass(frozen=True)
class StopSignal:
    at: float
    number: int
    reached_nodes: bool = False
    """A scheduler signals every process at once, so the ranks may have died of it before we heard of it."""


@dataclass(frozen=True, kw_only=True)
class Ending:
    cause: Cause
    exit_code: int = 0
    faults: tuple[Fault, ...] = ()
    """The first cause leads."""
    unhealable: bool = False
    lasting_error: str = ""
    stop_signal: int = 0
    """The job was also told to stop, whatever came first."""


def unhealthy(at: float, faults: Sequence[Fault]) -> Incident:
    if refusals := tuple(fault for fault in faults if fault.kind == FaultKind.INPUT):
        return Incident(at, Cause.FAILED, BAD_INPUT, refusals, unhealable=True)
    return Incident(at, Cause.UNHEALTHY, UNHEALTHY, tuple(faults))


def without_torchrun(incident: Incident, lost: Sequence[Fault]) -> Incident:
    """As under torchrun itself, the workers may finish without it, but the status then tells of its death."""
    if not lost or incident.cause not in (Cause.FINISHED, Cause.FAILED, Cause.HUNG):
        return incident
    if incident.cause is Cause.FINISHED:
        finished = tuple(replace(fault, fix="Every rank has finished all the same, with status 0.") for fault in lost)
        return replace(incident, exit_code=UNHEALTHY, faults=finished)
    return replace(incident, faults=(*incident.faults, *lost))


def conclude(incidents: Iterable[Incident], signal: StopSignal | None) -> Ending:
    """The first incident is the cause. Nothing that came later erases it, and nothing that it found is lost."""
    found = sorted(incidents, key=_precedence)
    number = signal.number if signal else 0
    if signal:
        cutoff = signal.at - _SAME_MOMENT_S if signal.reached_nodes else signal.at
        found = [each for each in found if each.at < cutoff and each.cause is not Cause.NEW_NODE]
    if not found:
        return Ending(cause=Cause.INTERRUPTED, exit_code=128 + number, stop_signal=number)
    first, *later = found
    if first.cause is Cause.FINISHED:
        return Ending(cause=Cause.FINISHED, exit_code=first.exit_code, faults=first.faults, stop_signal=number)
    faults = list(first.faults)
    for incident in later:
        if _is_refusal(first) and not _is_refusal(incident):
            continue
        follows = incident.cause is Cause.FAILED and first.cause is not Cause.FAILED
        faults += map(_as_consequence, incident.faults) if follows else incident.faults
    return Ending(
        cause=first.cause,
        exit_code=first.exit_code,
        faults=tuple(folded(dict.fromkeys(faults))),
        unhealable=first.unhealable,
        lasting_error=first.lasting_error,
        stop_signal=number,
    )


def _precedence(incident: Incident) -> tuple[int, float]:
    """A job whose ranks have all finished has succeeded. Bad input explains whatever else failed. Then time decides."""
    if incident.cause is Cause.FINISHED:
        return 0, incident.at
    return 1 if _is_refusal(incident) else 2, incident.at


def _is_refusal(incident: Incident) -> bool:
    return any(fault.kind == FaultKind.INPUT for fault in incident.faults)


def _as_consequence(fault: Fault) -> Fault:
    """A rank that fails after a host was lost may only have missed that host, whatever its error says."""
    return Fault(fault.kind, f"After that: {fault.headline}", detail=fault.detail)
