"""What earlier starts of a script have shown, kept so that the next start need not find it out again."""

import contextlib
import hashlib
import time
from dataclasses import field
from pathlib import Path

from forgelaunch import files, wire
from forgelaunch.values import frozen

SCHEMA = 1
_KEPT_S = 7 * 24 * 3600  # a package may have been mended since


@frozen()
class LastRun:
    """What a worker did before it had a process group."""

    modules: tuple[str, ...] = ()
    """The installed ones that it imported itself."""
    variables: tuple[str, ...] = ()
    """The names of those that it changed."""
    arguments: str = ""
    """A digest, since they may hold secrets."""


@frozen()
class Lessons:
    digest: str = ""
    """Of the prelude that they are true of."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why, by the key of each step. A reason is empty if it is not worth telling."""
    written: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The variables that each of those sets."""
    restarts: int = 0
    cold_reason: str = ""
    last_run: LastRun = LastRun()
    schema: int = SCHEMA


def digest_of(words: tuple[str, ...]) -> str:
    return hashlib.sha256(repr(words).encode(errors="backslashreplace")).hexdigest()[:32]


def path_for(*identity: str) -> Path:
    return files.user_folder("CACHE") / "starts" / f"{digest_of(identity)}.json"


def recall(path: Path) -> Lessons:
    """This can block on a disk."""
    with contextlib.suppress(OSError, wire.WireError):
        found = wire.load(Lessons, wire.parse(path.read_bytes()))
        if found.schema == SCHEMA and not _is_old(path):
            return found
    return Lessons()


def remember(path: Path, lessons: Lessons) -> None:
    """Many hosts may do this at once. It can block on a disk."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with files.replacing(path) as partial:
            partial.write_text(wire.dumps(lessons))
        for old in filter(_is_old, list(path.parent.iterdir())):
            old.unlink()


def _is_old(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > _KEPT_S
