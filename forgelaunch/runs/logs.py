"""One log file for each rank of each attempt, capped by the rank and as a whole."""

import contextlib
import os
import struct
from pathlib import Path

from forgelaunch import linux
from forgelaunch.runs import report
from forgelaunch.runs.paths import RunPaths
from forgelaunch.text import printable

_MOST_OPEN = 128
_ATTEMPTS_KEPT_WHOLE = 2
_TIME = struct.Struct("<QI")


def read_times(paths: RunPaths, log: Path) -> list[tuple[int, int]]:
    """From which offset on the log was written in which second."""
    data = linux.read_bytes(paths.times_of(log))
    return list(_TIME.iter_unpack(data[: len(data) - len(data) % _TIME.size]))


def write_stacks(paths: RunPaths, attempt: int, text: str) -> None:
    paths.attempt(attempt).mkdir(mode=0o700, exist_ok=True)
    report.write_text(paths.stacks(attempt), printable(text) + "\n")


class RankLogs:
    """At half of a rank's limit its log becomes `.1`, replacing the one before, so that the newest output is kept."""

    def __init__(self, paths: RunPaths, rank_limit_bytes: int, run_limit_bytes: int) -> None:
        self._paths, self._rank_limit, self._run_limit = paths, rank_limit_bytes, run_limit_bytes
        self._open: dict[Path, int] = {}
        self._sizes: dict[Path, int] = {}
        self._seconds: dict[Path, int] = {}
        self._total = 0
        self._ranks: set[int] = set()

    def write(self, attempt: int, rank: int, data: bytes, at: float = 0) -> None:
        """Raises OSError. Empty `data` ends the stream, and still leaves a file."""
        path = self._paths.rank_log(attempt, rank)
        self._ranks.add(rank)
        if os.fstat(self._descriptor(path)).st_size + len(data) > self._rank_limit // 2:
            self._rotate(path)
        descriptor = self._descriptor(path)
        if not data:
            self._close(path)
        elif int(at) != self._seconds.get(path, 0):
            self._note_time(path, os.fstat(descriptor).st_size, int(at))
        while data:
            written = os.write(descriptor, data)
            self._set_size(path, self._sizes.get(path, 0) + written)
            data = data[written:]
        limit = min(self._run_limit, _ATTEMPTS_KEPT_WHOLE * len(self._ranks) * self._rank_limit)
        if self._total > limit:
            self._shrink_to(limit * 9 // 10, path.parent)

    def _note_time(self, path: Path, offset: int, second: int) -> None:
        self._paths.times.mkdir(mode=0o700, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | (os.O_APPEND if offset else os.O_TRUNC)
        with open(os.open(self._paths.times_of(path), flags, 0o600), "wb") as file:
            file.write(_TIME.pack(offset, second))
        self._seconds[path] = second

    def _descriptor(self, path: Path) -> int:
        if path not in self._open:
            if len(self._open) >= _MOST_OPEN:
                self._close(next(iter(self._open)))
            path.parent.mkdir(mode=0o700, exist_ok=True)
            self._open[path] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
        return self._open[path]

    def _close(self, path: Path) -> None:
        if path in self._open:
            os.close(self._open.pop(path))

    def _set_size(self, path: Path, size: int) -> None:
        self._total += size - self._sizes.get(path, 0)
        self._sizes[path] = size

    def _rotate(self, path: Path) -> None:
        self._close(path)
        older = self._paths.older_half(path)
        path.replace(older)
        self._seconds.pop(path, None)
        with contextlib.suppress(FileNotFoundError):
            self._paths.times_of(path).replace(self._paths.times_of(older))
        self._set_size(older, self._sizes.get(path, 0))
        self._set_size(path, 0)

    def _shrink_to(self, target: int, current_attempt: Path) -> None:
        """Older halves go first. Then the largest logs lose their beginnings, so that each keeps its last lines."""

        def urgency(path: Path) -> tuple[bool, bool, int]:
            return path.suffix == ".1", path.parent != current_attempt, self._sizes[path]

        while self._total > target:
            paths = [path for path, size in self._sizes.items() if size]
            average = self._total // len(paths)
            large = [path for path in paths if path.suffix == ".1" or self._sizes[path] >= average]
            for path in sorted(large, key=urgency, reverse=True):
                if self._total > target:
                    self._cut(path, 0 if path.suffix == ".1" else self._sizes[path] // 2)

    def _cut(self, path: Path, size: int) -> None:
        """Keep its last `size` bytes."""
        self._close(path)
        self._set_size(path, size)
        if not size:
            path.unlink(missing_ok=True)
            self._paths.times_of(path).unlink(missing_ok=True)
            return
        with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
            dropped = file.seek(-size, os.SEEK_END)
            end = file.read()
            file.seek(0)
            file.write(end)
            file.truncate()
        if times := {max(0, offset - dropped): second for offset, second in read_times(self._paths, path)}:
            self._paths.times_of(path).write_bytes(b"".join(_TIME.pack(*each) for each in times.items()))
