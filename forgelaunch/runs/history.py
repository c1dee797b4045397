"""What earlier runs and probes have found of each host.

Each run replaces one file of its own, so that any number can write at once, on NFS too.
"""

import collections
import contextlib
import os
import stat
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from forgelaunch import files
from forgelaunch.protocol import codec
from forgelaunch.protocol.fault import Fault, FaultKind, unique
from forgelaunch.protocol.report import BAD_INPUT, Report, Status
from forgelaunch.runs import events, folder
from forgelaunch.runs.disk import DiskWriter
from forgelaunch.runs.events import EventStream
from forgelaunch.text import count, listed
from forgelaunch.waiting import Tasks, in_thread

SCHEMA = 1
MARK_LASTS_S, CLEAN_RUNS = 7 * 24 * 3600, 5
_REPEATEDLY = 2
_NEVER_THE_HOSTS = (FaultKind.INPUT, FaultKind.VERSION, FaultKind.LAUNCHER, FaultKind.SPARE, FaultKind.INTERNAL)
_EVEN_ALONE = (FaultKind.GPU, FaultKind.CHECK, FaultKind.INFINIBAND)

_CLEAN, _FAULTY = ".clean.json", ".faulty.json"
_MOST_FILES = 1000  # of each kind, so that a probe every minute does not push the faults out
_KEPT_S = 90 * 24 * 3600
_MOST_BYTES = 8 << 20


@dataclass(frozen=True)
class Mark:
    kind: str
    summary: str


@dataclass(frozen=True, kw_only=True)
class RunOutcomes:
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


def outcomes_of(report: Report, now: float) -> RunOutcomes | None:
    """None if it has shown nothing of any host. A host is not called clean while the run goes on."""
    if report.exit_code == BAD_INPUT and not any(attempt.script_started for attempt in report.attempts):
        return None
    found = (*report.warnings, *filter(None, (attempt.fault for attempt in report.attempts)), *report.faults)
    doubted = {_machine(host) for fault in found if fault.exclude for host in fault.hosts}
    clean, faulty = tuple(host for host in _used(report) if host not in doubted), _marks(report, found)
    return RunOutcomes(run_id=report.run_id or "", time=now, clean=clean, faulty=faulty) if clean or faulty else None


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


def standings(history: Iterable[RunOutcomes], now: float) -> list[Standing]:
    """The worst first. A mark lapses after a week, or once the host has had some clean runs in a row."""
    by_host: dict[str, list[tuple[float, Mark | None]]] = collections.defaultdict(list)
    for run in sorted(history, key=lambda run: run.time):
        for host in (*run.clean, *run.faulty):
            by_host[host].append((run.time, run.faulty.get(host)))
    found = (_standing(host, runs, now) for host, runs in by_host.items())
    return sorted(found, key=lambda each: (-each.marks, -each.faults, each.host))


def warning_about(hosts: Iterable[str], known: Mapping[str, Standing]) -> Fault | None:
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


def location(chosen: str | None) -> Path:
    return Path(chosen) if chosen else folder.runs_root().with_name("history")


def save_outcomes(root: Path, run: RunOutcomes) -> None:
    """A site's folder is for all its users to read. The user's own is the user's alone."""
    is_own = root == location(None)
    root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    root.mkdir(exist_ok=True)
    if is_own:
        root.chmod(0o700)
    path = root / (run.run_id + (_FAULTY if run.faulty else _CLEAN))
    files.write_text(path, codec.dumps(run))
    path.chmod(0o600 if is_own else 0o644)
    if run.faulty:
        path.with_name(run.run_id + _CLEAN).unlink(missing_ok=True)


def prune(root: Path) -> None:
    oldest = time.strftime("%Y%m%d", time.gmtime(time.time() - _KEPT_S))
    for suffix in (_CLEAN, _FAULTY):
        for number, path in enumerate(_paths(root, suffix)):
            if number >= _MOST_FILES or path.name < oldest:
                with contextlib.suppress(OSError):  # another user's, or another run has been quicker
                    path.unlink()


def read_standings(root: Path) -> list[Standing]:
    return standings([*_read_all(root, _FAULTY), *_read_all(root, _CLEAN)], time.time())


def read_marked(root: Path) -> dict[str, Standing]:
    """For a launch, which mostly finds no recent fault, and then need not read the clean runs."""
    if not any(time.time() - run.time < MARK_LASTS_S for run in _read_all(root, _FAULTY)):
        return {}
    return {each.host: each for each in read_standings(root) if each.marks}


def _paths(root: Path, suffix: str) -> list[Path]:
    """Newest first."""
    with contextlib.suppress(OSError):
        names = (name for name in os.listdir(root) if name.endswith(suffix) and folder.is_run_id(name[: -len(suffix)]))
        return [root / name for name in sorted(names, reverse=True)]
    return []


def _read_all(root: Path, suffix: str) -> list[RunOutcomes]:
    return [run for path in _paths(root, suffix)[:_MOST_FILES] if (run := _read(path))]


def _read(path: Path) -> RunOutcomes | None:
    """Others may write here, so whatever is not a small file in our format is passed over."""
    with contextlib.suppress(OSError, codec.WireError):
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            run = codec.load(RunOutcomes, codec.parse(file.read(_MOST_BYTES) if is_file else b""))
        if run.schema == SCHEMA and 0 < run.time < time.time() + MARK_LASTS_S:
            return run
    return None


class HistoryRecorder:
    def __init__(self, chosen_folder: str | None, stream: EventStream, tasks: Tasks) -> None:
        self._root, self._stream = location(chosen_folder), stream
        # If the usual folder cannot be written, the warning about the logs says enough.
        self._writer = DiskWriter(self._complain if chosen_folder else lambda error: None)
        self._marked: Mapping[str, Standing] = {}
        self._warned_of: set[str] = set()
        self._saved: Mapping[str, Mark] = {}
        tasks.start(self._recall())
        stream.subscribe(self._take)

    async def close(self) -> None:
        self._writer.submit(partial(prune, self._root))
        await self._writer.drained()

    async def _recall(self) -> None:
        self._marked = await in_thread(partial(read_marked, self._root))
        self._warn_of_hosts()

    def _take(self, record: events.Record) -> None:
        """A fault is saved at once, since the job may go on for days."""
        event = record.event
        if isinstance(event, events.NodesChanged):
            self._warn_of_hosts()
        if not isinstance(event, events.Warned | events.Restarted | events.Ended):
            return
        run = outcomes_of(self._stream.report, time.time())
        if run and (isinstance(event, events.Ended) or run.faulty != self._saved):
            self._saved = run.faulty
            self._writer.submit(partial(save_outcomes, self._root, run))

    def _warn_of_hosts(self) -> None:
        report = self._stream.report
        hosts = (node.host for node in report.nodes if node.role != "out" and node.host not in self._warned_of)
        is_a_job = bool(report.command) and not report.ended
        if is_a_job and self._marked and (warning := warning_about(hosts, self._marked)):
            self._warned_of.update(warning.hosts)
            self._stream.warn(warning)

    def _complain(self, error: Exception) -> None:
        reason = getattr(error, "strerror", None) or error
        self._stream.warn(Fault(FaultKind.HISTORY, f"The hosts' history in {self._root} cannot be written: {reason}."))
