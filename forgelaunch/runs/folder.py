"""Run folders, under the user's XDG state folder."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from forgelaunch import linux
from forgelaunch.errors import BadInput
from forgelaunch.runs import report
from forgelaunch.runs.report import Process, Report

REPORT = "report.json"
_RUN_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{6}")
_ABANDONED_S = 30 * 24 * 3600


def runs_root() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state")) / "forgelaunch" / "runs"


def new_run_id() -> str:
    """Sorts by time: UTC, then the fraction of the second, then a random part."""
    now = time.time()
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 256):02x}{secrets.token_hex(2)}"


def is_run_id(name: str) -> bool:
    return bool(_RUN_ID.fullmatch(name))


def create(run_id: str, chosen: str | None) -> Path:
    """Make the run's folder. One that the user chose is linked from the usual place, for `status`."""
    usual = runs_root() / run_id
    if chosen is None:
        usual.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        usual.mkdir(mode=0o700, exist_ok=True)
        return usual
    Path(chosen).mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(OSError):
        usual.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        usual.symlink_to(chosen)
    return Path(chosen)


def this_process() -> Process:
    return Process(socket.gethostname(), linux.namespace_id("pid"), os.getpid(), _start_ticks(os.getpid()))


def is_alive(process: Process | None) -> bool | None:
    """None if the process is on another machine."""
    if process is None or process.namespace != linux.namespace_id("pid"):
        return None
    return _start_ticks(process.pid) == process.start_ticks


def recent() -> Iterator[tuple[Path, Report]]:
    """Newest first."""
    for path in _entries():
        found = report.read(path / REPORT)
        if found and found.run_id == path.name:  # a chosen folder may since have been used again
            yield path, found


def find(run: str | None) -> tuple[Path, Report]:
    """A run by its id, SLURM job id or folder, else by the start of its id; the latest if `run` is None."""
    if run and (found := report.read(Path(run) / REPORT)):
        return Path(run), found
    for path, each in recent():
        job = each.slurm_job_id or ""
        if run is None or run in filter(None, (each.run_id, job, job.partition("_")[0], each.slurm_task_job_id)):
            return path, each
    for path, each in recent():
        if run and len(run) > 8 and path.name.startswith(run):
            return path, each
    raise BadInput(f"there is no run {run!r} in {runs_root()}" if run else f"there are no runs in {runs_root()}")


def prune(keep: int) -> None:
    """Remove all but the newest `keep` ended runs. A folder that the user chose only loses its link."""
    for path in _entries()[keep:]:
        with contextlib.suppress(OSError):
            found = report.read(path / REPORT)
            if found is None or found.status == "running":
                alive = is_alive(found.launcher if found else None)
                if alive or (alive is None and time.time() - path.lstat().st_mtime < _ABANDONED_S):
                    continue
            if path.is_symlink():
                path.unlink()
            else:
                shutil.rmtree(path)


def _entries() -> list[Path]:
    try:
        return sorted((path for path in runs_root().iterdir() if is_run_id(path.name)), reverse=True)
    except OSError:
        return []


def _start_ticks(pid: int) -> str:
    fields = linux.read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return fields[19] if fields and fields[0] != "Z" else ""
