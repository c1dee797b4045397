"""Reading a rank's log, with its times, while it may still grow, be rotated or lose its beginning."""

import bisect
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from forgelaunch.runs import logs
from forgelaunch.runs.paths import RunPaths

_CHUNK_BYTES = 1 << 20
Piece = tuple[float | None, bytes]
"""When it was written, and what."""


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
            times = logs.read_times(self._paths, path)
            starts = [offset for offset, _ in times]
            file.seek(self._offset)
            while self._offset < about.st_size:
                place = bisect.bisect(starts, self._offset)
                end = starts[place] if place < len(starts) else about.st_size
                if not (data := file.read(min(end - self._offset, _CHUNK_BYTES))):
                    return
                self._offset += len(data)
                yield times[place - 1][1] if place else None, data


def last_text(path: Path, size: int = 4096) -> str:
    """Empty if it cannot be read."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - size))
        return file.read(size).decode(errors="replace")
    return ""


def _inode_of(path: Path) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        return os.stat(path).st_ino
    return None
