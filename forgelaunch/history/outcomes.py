"""From a run's report to each host's outcome, and from many outcomes to each host's standing. Pure."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from forgelaunch.diagnosis.fault import Fault, FaultKind, unique
from forgelaunch.runs.report import BAD_INPUT, Report, Status
from forgelaunch.text import count, listed

SCHEMA = 1
MARK_LASTS_S, CLEAN_RUNS = 7 * 24 * 3600, 5
_REPEATEDLY = 2
_NEVER_THE_HOSTS = (FaultKind.INPUT, FaultKind.VERSION, FaultKind.LAUNCHER, FaultKind.SPARE, FaultKind.INTERNAL)
_EVEN_ALONE = (FaultKind.GPU, FaultKind.CHECK, FaultKind.INFINIBAND)


@dataclass(frozen=True)
class Mark:
    kind: str
    summary: str


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    """One run's."""

    schema: int = SCHEMA
    run_id: str
    time: float
    clean: tuple[str, ...] = ()
    faulty: dict[str, Mark] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Standing:
    host: str
    runs: int
    faults: int
    marks: int
    """The faults that have not lapsed."""
    last_fault: float | None = None
    kind: str | None = None
    summary: str | None = None


def of_run(report: Report, now: float) -> Outcomes | None:
    """None if it has shown nothing of any host. A host is not called clean while the run goes on."""
    if report.exit_code == BAD_INPUT and not any(attempt.script_started for attempt in report.attempts):
        return None
    found = (*report.warnings, *filter(None, (attempt.fault for attempt in report.attempts)), *report.faults)
    doubted = {_machine(host) for fault in found if fault.exclude for host in fault.hosts}
    clean, faulty = tuple(host for host in _used(report) if host not in doubted), _marks(report, found)
    return Outcomes(run_id=report.run_id or "", time=now, clean=clean, faulty=faulty) if clean or faulty else None


def _used(report: Report) -> tuple[str, ...]:
    is_finished_probe = not report.command and report.status in (Status.OK, Status.UNHEALTHY)
    if is_finished_probe:
        return unique(_machine(node.host) for node in report.nodes if node.address)
    return unique(_machine(host) for attempt in report.attempts if attempt.script_started for host in attempt.hosts)


def _marks(report: Report, found: Iterable[Fault]) -> dict[str, Mark]:
    hosts = unique(_machine(node.host) for node in report.nodes)
    faults = [fault for fault in found if _is_the_hosts(fault)]
    # What every host shares comes from the job or from the launcher's host, and one host alone shows no difference.
    shared = {fault.kind for fault in faults if _all_have(fault.kind, faults, hosts)}
    excused = shared - set(_EVEN_ALONE) if len(hosts) < 2 else shared - {FaultKind.GPU}
    return {
        _machine(host): Mark(fault.kind, fault.headline[:300])
        for fault in faults
        if fault.kind not in excused
        for host in fault.hosts
    }


def standings(history: Iterable[Outcomes], now: float) -> list[Standing]:
    """The worst first. A mark lapses after a week, or once the host has had some clean runs in a row."""
    by_host: dict[str, list[tuple[float, Mark | None]]] = collections.defaultdict(list)
    for run in sorted(history, key=lambda run: run.time):
        for host in (*run.clean, *run.faulty):
            by_host[host].append((run.time, run.faulty.get(host)))
    found = (_standing(host, runs, now) for host, runs in by_host.items())
    return sorted(found, key=lambda each: (-each.marks, -each.faults, each.host))


def warning(hosts: Iterable[str], known: Mapping[str, Standing]) -> Fault | None:
    """For those among a job's `hosts` that have failed repeatedly and recently."""
    bad = [known[host] for host in unique(map(_machine, hosts)) if host in known and known[host].marks >= _REPEATEDLY]
    if not bad:
        return None
    names, last = tuple(each.host for each in bad), max(bad, key=lambda each: each.last_fault or 0)
    how_often = f"has failed {count(bad[0].marks, 'time')}" if len(bad) == 1 else "have each failed repeatedly"
    summary = f"{listed(names)} {how_often} recently.\nThe last fault: {last.summary}"
    fix = "`forgelaunch hosts` has an --exclude for such hosts, and --avoid-bad-hosts uses them last."
    return Fault(FaultKind.HISTORY, summary, fix, hosts=names)


def _standing(host: str, runs: Sequence[tuple[float, Mark | None]], now: float) -> Standing:
    marks = clean_in_a_row = 0
    for at, mark in runs:
        clean_in_a_row = 0 if mark else clean_in_a_row + 1
        if clean_in_a_row >= CLEAN_RUNS:
            marks = 0
        elif mark and now - at < MARK_LASTS_S:
            marks += 1
    if not (faults := [(at, mark) for at, mark in runs if mark]):
        return Standing(host=host, runs=len(runs), faults=0, marks=0)
    at, last = faults[-1]
    return Standing(
        host=host, runs=len(runs), faults=len(faults), marks=marks, last_fault=at, kind=last.kind, summary=last.summary
    )


def _is_the_hosts(fault: Fault) -> bool:
    """Of two hosts that cannot reach each other, either may be sound."""
    return bool(fault.exclude) and set(fault.exclude) == set(fault.hosts) and fault.kind not in _NEVER_THE_HOSTS


def _all_have(kind: FaultKind, faults: Sequence[Fault], hosts: Sequence[str]) -> bool:
    return {_machine(host) for fault in faults if fault.kind == kind for host in fault.hosts}.issuperset(hosts)


def _machine(name: str) -> str:
    """A second node on one host has a number after its name."""
    return name.partition("#")[0]
