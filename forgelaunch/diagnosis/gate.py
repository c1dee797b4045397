"""From how far each rank came in a gate to the ranks at fault."""

import typing
from collections.abc import Mapping
from dataclasses import replace

from forgelaunch.diagnosis import signatures
from forgelaunch.diagnosis.culprits import rank_fault
from forgelaunch.diagnosis.evidence import GateStage, GateStep
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.text import last_lines

STAGES: tuple[GateStage, ...] = typing.get_args(GateStage)
CHECK_HOST = "Check the host's GPUs and kernel log, or leave it out."
_BEHIND = {
    "absent": "never checked in for the health check",
    "arrived": "checked in for the health check, but never joined its group",
    "formed": "never entered the health all-reduce",
    "sent": "never finished the health all-reduce",
    "verified": "never finished the bandwidth check",
}


def advanced(before: GateStep, news: GateStep) -> GateStep:
    """A problem leaves the stage where it was, and the first problem stands."""
    if before.problem:
        return before
    return replace(news, stage=before.stage) if news.problem else news


def reached(step: GateStep, stage: GateStage) -> bool:
    return STAGES.index(step.stage) >= STAGES.index(stage)


def blame(steps: Mapping[int, GateStep], hosts: Mapping[int, str], version: str, seconds: float) -> list[Fault]:
    """The faults that single ranks out. None means that all failed alike, and only isolation can tell more."""
    faults = []
    groups: dict[tuple[str, str, str], list[GateStep]] = {}
    for step in steps.values():
        if described := _own_problem(step, version):
            groups.setdefault(described, []).append(step)
    for (problem, said, fix), group in groups.items():
        # A wrong sum spreads to every rank, whichever one spoiled it.
        if problem != "wrong" or len(group) < len(steps) or len(steps) == 1 or "matrix" in group[0].detail:
            ranks, detail = (step.rank for step in group), group[0].detail if problem in ("error", "wrong") else ""
            faults.append(rank_fault("gate", ranks, hosts, said, fix, detail, avoidable=True))
    if groups:
        return faults
    last = min((step.stage for step in steps.values()), key=STAGES.index)
    behind = [step.rank for step in steps.values() if step.stage == last and not step.problem]
    if last == "passed" or not behind or (len(behind) == len(steps) > 1):
        return []
    # Past its entry, a rank that has not finished may only be waiting for another.
    if last in ("sent", "verified") and len(steps) > 1:
        return []
    return [rank_fault("gate", behind, hosts, f"{_BEHIND[last]} within {seconds:g} s.", CHECK_HOST, avoidable=True)]


def symptom(steps: Mapping[int, GateStep]) -> str:
    """What went wrong, when no rank stands out."""
    problems = {step.problem for step in steps.values()}
    return "gives a wrong sum" if "wrong" in problems else "fails" if problems != {""} else "does not finish in time"


def first_detail(steps: Mapping[int, GateStep]) -> str:
    return next((step.detail for step in steps.values() if step.detail), "")


def _own_problem(step: GateStep, version: str) -> tuple[str, str, str] | None:
    if step.problem == "died":
        return step.problem, f"{step.detail} during the health check.", CHECK_HOST
    if step.problem == "stopped":
        return step.problem, "was stopped (by SIGSTOP or a debugger) during the health check.", CHECK_HOST
    if step.problem == "wrong":
        return step.problem, "got a wrong result in the health check.", CHECK_HOST
    if step.problem != "error":
        return None
    known = signatures.find(step.detail)
    if known and known.role in ("timeout", "secondary"):
        return None
    error = signatures.unknown_nccl_error(step.detail, step.detail, version) or last_lines(step.detail, 1)[:300]
    return step.problem, f"failed the health check: {error}", signatures.explain(step.detail) or CHECK_HOST
