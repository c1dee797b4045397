"""Writing and reading the log of each rank of each attempt. They are capped by the rank and as a whole."""

import bisect
import collections
import contextlib
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from forgelaunch import files, linux
from forgelaunch.runs.paths import RunPaths
from forgelaunch.runs.secrets import Secrets
from forgelaunch.text import masked_output, printable

_MOST_OPEN = 128
_ATTEMPTS_KEPT_WHOLE = 2
_TIME = struct.Struct("<QI")

_CHUNK_BYTES = 1 << 20
Piece = tuple[float | None, bytes]
"""When it was written, and what."""


def read_times(paths: RunPaths, log: Path) -> list[tuple[int, int]]:
    """From which offset on the log was written in which second."""
    data = linux.read_bytes(paths.times_of(log))
    return list(_TIME.iter_unpack(data[: len(data) - len(data) % _TIME.size]))


def write_stacks(paths: RunPaths, attempt: int, text: str) -> None:
    paths.attempt(attempt).mkdir(mode=0o700, exist_ok=True)
    files.write_text(paths.stacks(attempt), printable(text) + "\n")


class RankLogs:
    """At half of a rank's limit its log becomes `.1`, replacing the one before, so that the newest output is kept."""

    def __init__(
        self, paths: RunPaths, rank_limit_bytes: int, run_limit_bytes: int, secrets: Sequence[str] = ()
    ) -> None:
        self._unprinted = [each.encode(errors="replace") for each in secrets]
        self._ends: dict[int, bytes] = {}  # a secret may come in two pieces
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
        if self._unprinted:
            self._note_secrets(rank, data)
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

    def _note_secrets(self, rank: int, data: bytes) -> None:
        recent = self._ends.get(rank, b"") + data
        self._ends[rank] = recent[-max(map(len, self._unprinted)) :]
        for secret in [each for each in self._unprinted if each in recent]:
            self._unprinted.remove(secret)
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_APPEND
            with open(os.open(self._paths.printed_secrets, flags, 0o600), "wb") as file:
                file.write(secret + b"\n")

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


class LogReader:
    def __init__(self, paths: RunPaths, attempt: int, rank: int) -> None:
        self._paths, self._path = paths, paths.rank_log(attempt, rank)
        self._older = paths.older_half(self._path)
        self._inode: int | None = None
        self._offset = 0
        self.has_found_it = False

    def read(self) -> Iterator[Piece]:
        """What is new since the last call. Each file is opened afresh, which also makes NFS look again."""
        with contextlib.suppress(FileNotFoundError):
            older = os.stat(self._older).st_ino
            # Unless it is the file that we were reading, it is new to us only if that one has gone altogether.
            if older == self._inode or self._inode != _inode_of(self._path) or not self.has_found_it:
                yield from self._read(self._older)
        with contextlib.suppress(FileNotFoundError):
            yield from self._read(self._path)

    def _read(self, path: Path) -> Iterator[Piece]:
        with open(path, "rb") as file:
            about = os.fstat(file.fileno())
            if about.st_ino != self._inode:
                self._inode, self._offset = about.st_ino, 0
            self._offset, self.has_found_it = min(self._offset, about.st_size), True
            if self._offset == about.st_size:
                return
            times = read_times(self._paths, path)
            starts = [offset for offset, _ in times]
            file.seek(self._offset)
            while self._offset < about.st_size:
                place = bisect.bisect(starts, self._offset)
                end = starts[place] if place < len(starts) else about.st_size
                if not (data := file.read(min(end - self._offset, _CHUNK_BYTES))):
                    return
                self._offset += len(data)
                yield times[place - 1][1] if place else None, data


def last_lines_of(pieces: Iterable[Piece], most: int) -> list[Piece]:
    """A last line counts even if it is unfinished."""
    lines = collections.deque[Piece](maxlen=most)
    for written_at, data in pieces:
        if lines and not lines[-1][1].endswith(b"\n"):
            data = lines.pop()[1] + data
        *whole, rest = data.rsplit(b"\n", most + 1)
        lines.extend((written_at, line) for line in (*(each + b"\n" for each in whole), rest) if line)
    return list(lines)


def printed_secrets(paths: RunPaths) -> list[str]:
    return linux.read(paths.printed_secrets).splitlines()


def quotable_end(paths: RunPaths, attempt: int, rank: int, size: int = 4096) -> str:
    """With secrets masked, and only the last drawing of a progress bar. Empty if it cannot be read."""
    log, data = paths.rank_log(attempt, rank), b""
    for path in (paths.older_half(log), log):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 2 * size))
            data += file.read(2 * size)
    # It is cut only once it is masked, since half a secret would not be known.
    secrets = Secrets(os.environ, known=printed_secrets(paths))
    lines = secrets.masked(data.decode(errors="replace"))[-size:].split("\n")
    return "\n".join(masked_output(printable(line.rstrip("\r").rpartition("\r")[2])) for line in lines)


def _inode_of(path: Path) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        return os.stat(path).st_ino
    return None
