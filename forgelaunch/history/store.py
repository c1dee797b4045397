"""The history's folder. Each run replaces one file of its own, so that any number can write at once, on NFS too."""

import contextlib
import os
import stat
import time
from pathlib import Path

from forgelaunch import wire
from forgelaunch.history import outcomes
from forgelaunch.history.outcomes import Outcomes, Standing
from forgelaunch.runs import folder, report

_CLEAN, _FAULTY = ".clean.json", ".faulty.json"
_MOST_FILES = 1000  # of each kind, so that a probe every minute does not push the faults out
_KEPT_S = 90 * 24 * 3600
_MOST_BYTES = 8 << 20


def location(chosen: str | None) -> Path:
    return Path(chosen) if chosen else folder.runs_root().with_name("history")


def save(root: Path, run: Outcomes) -> None:
    """A site's folder is for all its users to read. The user's own is the user's alone."""
    is_own = root == location(None)
    root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    root.mkdir(exist_ok=True)
    if is_own:
        root.chmod(0o700)
    path = root / (run.run_id + (_FAULTY if run.faulty else _CLEAN))
    report.write_text(path, wire.dumps(run))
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


def standings(root: Path) -> list[Standing]:
    return outcomes.standings([*_read_all(root, _FAULTY), *_read_all(root, _CLEAN)], time.time())


def marked(root: Path) -> dict[str, Standing]:
    """For a launch, which mostly finds no recent fault, and then need not read the clean runs."""
    if not any(time.time() - run.time < outcomes.MARK_LASTS_S for run in _read_all(root, _FAULTY)):
        return {}
    return {each.host: each for each in standings(root) if each.marks}


def _paths(root: Path, suffix: str) -> list[Path]:
    """Newest first."""
    with contextlib.suppress(OSError):
        names = (name for name in os.listdir(root) if name.endswith(suffix) and folder.is_run_id(name[: -len(suffix)]))
        return [root / name for name in sorted(names, reverse=True)]
    return []


def _read_all(root: Path, suffix: str) -> list[Outcomes]:
    return [run for path in _paths(root, suffix)[:_MOST_FILES] if (run := _read(path))]


def _read(path: Path) -> Outcomes | None:
    """Others may write here, so whatever is not a small file in our format is passed over."""
    with contextlib.suppress(OSError, wire.WireError):
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            run = wire.load(Outcomes, wire.parse(file.read(_MOST_BYTES) if is_file else b""))
        if run.schema == outcomes.SCHEMA and 0 < run.time < time.time() + outcomes.MARK_LASTS_S:
            return run
    return None
