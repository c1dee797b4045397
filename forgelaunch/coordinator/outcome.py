"""How an attempt, or a whole job, came out."""

from dataclasses import dataclass

from forgelaunch.diagnosis.fault import Fault
from forgelaunch.runs.report import BAD_INPUT, UNHEALTHY


@dataclass(frozen=True)
class Outcome:
    status: str
    exit_code: int
    faults: tuple[Fault, ...] = ()
    unhealable: bool = False


OK = Outcome("ok", 0)
REGROUP = Outcome("interrupted", 0)
"""An attempt that was ended to let another node in."""


def unhealthy(faults: list[Fault]) -> Outcome:
    if refusals := [fault for fault in faults if fault.kind == "input"]:
        return Outcome("failed", BAD_INPUT, tuple(refusals), unhealable=True)
    return Outcome("unhealthy", UNHEALTHY, tuple(faults))


def interrupted(number: int) -> Outcome:
    return Outcome("interrupted", 128 + number)
