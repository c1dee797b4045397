"""Run folders, under the user's XDG state folder."""

import contextlib
import difflib
import fcntl
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from forgelaunch import files, linux
from forgelaunch.errors import BadInput
from forgelaunch.protocol import report
from forgelaunch.protocol.report import ProcessIdentity, Report, Status
from forgelaunch.runs.paths import RunPaths
from forgelaunch.text import listed

_RUN_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{6}")
REFRESH_S = 60.0
"""A live run touches its report this often, for readers on hosts that cannot see its process."""
_FRESH_S = 5 * REFRESH_S
_SHORTEST_PART = 4
_KEPT_S = 30 * 24 * 3600
_KEPT_BYTES = 4 << 30
_MOST_NEVER_STARTED = 100
_MANY_RUNS, _PRUNED_EVERY = 200, 10


@dataclass(frozen=True)
class StoredRun:
    path: Path
    report: Report | None
    alive: bool | None
    """None if it has not ended, and its launcher is on another host."""
    last_active: float
    """When it ended, or last wrote to its folder."""

    def is_live(self, *, within_s: float) -> bool:
        """Of a run on another host, all that is known is when it last wrote."""
        return time.time() - self.last_active < within_s if self.alive is None else self.alive

    @property
    def never_started(self) -> bool:
        """It was refused, or ended in the checks."""
        if self.report is None or self.report.status == Status.RUNNING:
            return False
        return not any(attempt.script_started for attempt in self.report.attempts)


def runs_root() -> Path:
    return files.user_folder("STATE") / "runs"


def new_run_id() -> str:
    """Sorts by time: UTC, then the fraction of the second, then a random part."""
    now = time.time()
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 256):02x}{secrets.token_hex(2)}"


def is_run_id(name: str) -> bool:
    return bool(_RUN_ID.fullmatch(name))


def create(run_id: str, chosen: str | None, *, leads: bool = True) -> Path:
    """Make the run's folder. One that the user chose is linked from the usual place, for `status`.

    If another live run has that one, this run gets a folder inside it.
    """
    usual = runs_root() / run_id
    if chosen is None:
        usual.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        usual.mkdir(mode=0o700, exist_ok=True)
        return usual
    (path := Path(chosen)).mkdir(mode=0o700, parents=True, exist_ok=True)
    if (path / run_id).is_dir() or _has_other_live_run(path, run_id) or (leads and not _claim(path)):
        (path := path / run_id).mkdir(mode=0o700, exist_ok=True)
    with contextlib.suppress(OSError):
        usual.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        usual.symlink_to(path)
    return path


def _has_other_live_run(path: Path, run_id: str) -> bool:
    run = _stored(path.resolve())
    return run.report is not None and run.report.run_id != run_id and run.is_live(within_s=_FRESH_S)


def _claim(path: Path) -> bool:
    """Against a run that starts at the same moment, and has no report yet. The lock lasts as long as this process."""
    try:
        fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some file systems have no locks
        return not isinstance(error, BlockingIOError)
    return True


def this_process() -> ProcessIdentity:
    return ProcessIdentity(socket.gethostname(), linux.namespace_id("pid"), os.getpid(), _start_ticks(os.getpid()))


def is_alive(process: ProcessIdentity | None) -> bool | None:
    """None if the process is on another machine."""
    if process is None or process.namespace != linux.namespace_id("pid"):
        return None
    return _start_ticks(process.pid) == process.start_ticks


def recent(keep: int, name: str | None = None) -> list[tuple[Path, Report]]:
    """The runs that may be live and those that ended last, the newest first. `name` is as for `find`."""
    return [(run.path, run.report) for run in worth_keeping(_fitting(name, list(_own_runs())), keep) if run.report]


def find(name: str | None, on_doubt: Callable[[str], None]) -> tuple[Path, Report]:
    """A run by its name, its job id, its folder, or its id or either end of that.

    Of several, or with no `name`, it is the newest live one, or else the latest. `on_doubt` hears of it if a
    `name` fits several live runs.
    """
    runs = list(_own_runs())
    fitting = _fitting(name, runs)
    live = [run for run in fitting if run.is_live(within_s=_FRESH_S)]
    if name and len(live) > 1:
        on_doubt(f"{name!r} could be any of the live runs {listed(run.path.name for run in live)}")
    if (chosen := next(iter(live or fitting), None)) and chosen.report:
        return chosen.path, chosen.report
    if not name:
        raise BadInput(f"there are no runs in {runs_root()}")
    close = difflib.get_close_matches(name, [run.report.name for run in runs if run.report and run.report.name], 1)
    hint = f"; did you mean {close[0]!r}?" if close else ""
    raise BadInput(f"there is no run {name!r} in {runs_root()}{hint}")


def live(name: str | None) -> list[tuple[Path, Report]]:
    """`name` is as for `find`."""
    fitting = _fitting(name, list(_own_runs()))
    return [(run.path, run.report) for run in fitting if run.report and run.is_live(within_s=_FRESH_S)]


def is_running(path: Path, *, within_s: float = _FRESH_S) -> bool:
    """As far as can be told without asking it."""
    return _stored(path.resolve()).is_live(within_s=within_s)


def before_requeue(job_id: str, now: Report) -> list[Report]:
    """The job's other runs, the newest first. Those that had the same --run-dir are there, or have been set aside."""
    folders = [Path(now.run_dir), *Path(now.run_dir).glob("earlier-*")] if now.run_dir else []
    found = filter(None, (report.read(RunPaths(each).report) for each in (*folders, *_paths())))
    runs = {run.run_id or "": run for run in found if run.slurm_job_id == job_id and run.run_id != now.run_id}
    return [runs[run_id] for run_id in sorted(runs, reverse=True)]


def worth_keeping(runs: Iterable[StoredRun], keep: int) -> list[StoredRun]:
    """Those that may be live, and the `keep` that ended last. Those that never started are counted apart."""
    by_end = sorted(runs, key=lambda run: run.last_active, reverse=True)
    kept = [run for run in by_end if run.is_live(within_s=_KEPT_S)]
    ended = [run for run in by_end if not run.is_live(within_s=_KEPT_S)]
    kept += [run for run in ended if not run.never_started][:keep]
    kept += [run for run in ended if run.never_started][:keep]
    return sorted(kept, key=lambda run: run.path.name, reverse=True)


def within_limits(runs: Iterable[StoredRun], size_of: Callable[[Path], int]) -> list[StoredRun]:
    """Those that may be live, the last to end, and those that ended lately and fit the space.

    One that does not fit takes none of the space, or a single large run would push all older ones out.
    """
    kept, used, never_started, is_last = [], 0, 0, True
    for run in sorted(runs, key=lambda run: run.last_active, reverse=True):
        never_started += run.never_started
        if run.is_live(within_s=_KEPT_S):
            kept.append(run)
        elif time.time() - run.last_active < _KEPT_S and not (
            run.never_started and never_started > _MOST_NEVER_STARTED
        ):
            own = size_of(run.path)
            if used + own <= _KEPT_BYTES:
                kept.append(run)
                used += own
            elif is_last:
                kept.append(run)
            is_last = False
    return kept


def prune(keep: int | None) -> None:
    """Remove the runs that are not worth keeping. A folder that the user chose only loses its link."""
    total = len(paths := _paths())
    if total <= (keep or 0) or (not keep and total > _MANY_RUNS and total % _PRUNED_EVERY):  # reading all takes time
        return
    runs = list(map(_stored, paths))
    kept = {run.path for run in (worth_keeping(runs, keep) if keep else within_limits(runs, size))}
    for run in runs:
        with contextlib.suppress(OSError):
            if run.alive:  # should it be killed, it is then known to have outlived this run
                os.utime(RunPaths(run.path).report)
            elif run.path not in kept:
                _remove(run.path)


def size(path: Path) -> int:
    """In bytes. A link to a folder that the user chose counts for nothing."""
    total = 0
    with contextlib.suppress(OSError):
        for each in () if path.is_symlink() else path.rglob("*"):
            total += each.lstat().st_size
    return total


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path)


def _fitting(name: str | None, runs: list[StoredRun]) -> list[StoredRun]:
    if not name:
        return runs if name is None else []
    named = [run for run in runs if run.report and name in _names(run.report)]
    if (not named or os.sep in name) and report.read(RunPaths(Path(name)).report):
        return [replace(_stored(Path(name).resolve()), path=Path(name))]
    if named or len(name) < _SHORTEST_PART:
        return named
    return [run for run in runs if run.path.name.startswith(name) or run.path.name.endswith(name)]


def _names(run: Report) -> tuple[str | None, ...]:
    job = run.slurm_job_id or ""
    return run.run_id, run.name, job, job.partition("_")[0], run.slurm_task_job_id


def _own_runs() -> Iterator[StoredRun]:
    """A folder that the user chose may since have been used again."""
    return (run for run in map(_stored, _paths()) if run.report and run.report.run_id == run.path.name)


def _stored(path: Path) -> StoredRun:
    found = report.read(RunPaths(path).report)
    if path.is_symlink() and (not path.exists() or (found and found.run_id != path.name)):
        return StoredRun(path, None, False, 0.0)  # the link no longer leads to this run
    if found and found.status != Status.RUNNING:
        return StoredRun(path, found, False, found.ended or _last_written(path))
    return StoredRun(path, found, is_alive(found.launcher if found else None), _last_written(path))


def _last_written(path: Path) -> float:
    paths, times = RunPaths(path), [0.0]
    with contextlib.suppress(OSError):
        written = (path, paths.report, *(paths.rank_log(attempt, 0) for attempt in paths.attempts()))
        times += (each.stat().st_mtime for each in written if each.exists())
    return max(times)


def _paths() -> list[Path]:
    """Newest first."""
    try:
        return sorted((path for path in runs_root().iterdir() if is_run_id(path.name)), reverse=True)
    except OSError:
        return []


def _start_ticks(pid: int) -> str:
    status = linux.process_status(pid)
    return status.start_ticks if status and status.state != "Z" else ""
