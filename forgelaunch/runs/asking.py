"""Questions to a live run, through its folder.

Files reach wherever the home folder does, and its permissions keep other users out.
"""

import contextlib
import os
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from forgelaunch import files, linux
from forgelaunch.errors import BadInput
from forgelaunch.protocol import report
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.protocol.report import UNHEALTHY, Report, Status
from forgelaunch.runs import folder
from forgelaunch.runs.paths import RunPaths
from forgelaunch.settings.schema import Settings

POLL_S = 0.5
ANSWER_S = 8.0
_RANKS_A_SECOND = 1000  # about how fast a launcher examines a stalled job, and writes its answer
_GIVEN_UP_S = Settings.orphan_timeout + 300  # the nodes of a launcher that is silent for so long have ended the job
_BRIEF, _THOROUGH, _ANSWER = ".brief", ".thorough", ".answer"
_SIGNAL = ".signal"


def questions(run_folder: Path) -> dict[Path, bool]:
    """The open questions, and whether each wants stacks."""
    try:
        paths = list(RunPaths(run_folder).mailbox.iterdir())
    except OSError:
        return {}
    return {path: path.suffix == _THOROUGH for path in paths if path.suffix in (_BRIEF, _THOROUGH)}


def answer(question: Path, now: Report) -> None:
    with contextlib.suppress(OSError):
        question.unlink()
        files.write_text(question.with_suffix(_ANSWER), report.to_json(now))


def take_signals(run_folder: Path, run_id: str) -> list[int]:
    """The signals that `forgelaunch stop` has left for this run. Removing each file tells that it was taken."""
    numbers = []
    for path in RunPaths(run_folder).mailbox.glob(f"{run_id}.*{_SIGNAL}"):
        with contextlib.suppress(OSError, ValueError):
            is_owners = path.lstat().st_uid in (os.getuid(), run_folder.stat().st_uid)
            number = int(path.name.split(".")[2])
            if is_owners:
                path.unlink()
                numbers.append(number)
    return numbers


def send_signal(run_folder: Path, stored: Report, number: int) -> bool:
    """Whether the run has taken it, or has ended meanwhile."""
    request = RunPaths(run_folder).mailbox / f"{stored.run_id}.{secrets.token_hex(8)}.{number:d}{_SIGNAL}"
    deadline = time.monotonic() + ANSWER_S
    try:
        request.touch(0o600)
        while request.name in os.listdir(request.parent) and time.monotonic() < deadline:
            time.sleep(0.05)
    except PermissionError:
        raise BadInput(f"run {stored.run_id} is another user's") from None
    except OSError:
        return not folder.is_running(run_folder)
    try:
        request.unlink()
    except FileNotFoundError:
        return True
    return not folder.is_running(run_folder)


def current(runs: Sequence[tuple[Path, Report]], *, thorough: bool) -> list[Report]:
    """Each run as it is now. Those that are said to be running are asked, all at once."""
    name = secrets.token_hex(8) + (_THOROUGH if thorough else _BRIEF)
    results = {path: stored for path, stored in runs if stored.status != Status.RUNNING}
    asked = {path: RunPaths(path).mailbox / name for path, _ in runs if path not in results}
    deadline = time.monotonic() + max((patience_s(stored) for path, stored in runs if path in asked), default=0)
    try:
        for question in asked.values():
            with contextlib.suppress(OSError):
                question.touch(0o600)
        while len(results) < len(runs):
            for path, stored in runs:
                if path not in results and (now := _look(path, stored, asked[path], time.monotonic() > deadline)):
                    results[path] = now
            time.sleep(0.02)
    finally:
        for question in asked.values():
            with contextlib.suppress(OSError):
                question.unlink(missing_ok=True)
                question.with_suffix(_ANSWER).unlink(missing_ok=True)
    return [results[path] for path, _ in runs]


def patience_s(stored: Report) -> float:
    """For how long a run may be silent before it is no longer waited for."""
    return ANSWER_S + sum(node.workers or 0 for node in stored.nodes) // _RANKS_A_SECOND


def _look(path: Path, stored: Report, question: Path, overdue: bool) -> Report | None:
    alive = folder.is_alive(stored.launcher)
    with contextlib.suppress(OSError):
        os.listdir(question.parent)  # makes NFS look again
    if answered := report.read(question.with_suffix(_ANSWER)):
        return answered
    if (ended := report.read(RunPaths(path).report)) and ended.status != Status.RUNNING:
        return ended
    if alive is not False and not overdue:
        return None
    launcher = f"The launcher on {stored.launcher.host if stored.launcher else 'its host'}"
    if alive is not False and folder.is_running(path, within_s=_GIVEN_UP_S):
        return replace(stored, fault=Fault(FaultKind.LAUNCHER, f"{launcher} {_why_silent(path, stored, alive)}."))
    what = "was killed before it could give a verdict" if alive is False else "has long ceased to answer"
    if alive is False and _is_disk_full(path):
        what = "has ended with no stored verdict, since the disk with the run's folder is full"
    fault = Fault(FaultKind.LAUNCHER, f"{launcher} {what}.", "The ranks' logs show how far the job came.")
    return replace(stored, status=Status.FAILED, exit_code=UNHEALTHY, fault=fault, faults=(fault,))


def is_silent(now: Report) -> bool:
    """Whether the run has not answered, though it may well be live."""
    return now.status is Status.RUNNING and now.fault is not None and now.fault.kind == FaultKind.LAUNCHER


def _why_silent(path: Path, stored: Report, alive: bool | None) -> str:
    if alive and stored.launcher and linux.is_stopped(stored.launcher.pid):
        return "is paused. The workers go on for a while, and SIGCONT lets it go on too"
    if _is_disk_full(path):
        return "cannot answer, because the disk with the run's folder is full"
    return "is alive, but does not answer" if alive else "does not answer: it is paused or cut off, or has died"


def _is_disk_full(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return not (disk := os.statvfs(path)).f_bavail or bool(disk.f_files and not disk.f_favail)
    return False
