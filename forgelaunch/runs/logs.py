"""One log file for each rank of each attempt, capped in size."""

import os
import threading
from pathlib import Path

_MOST_OPEN = 128


def attempt_folder(run_folder: Path, attempt: int) -> Path:
    return run_folder / f"attempt-{attempt}"


class RankLogs:
    """At half the cap a log becomes `.1`, replacing the one before, so that the newest output is kept."""

    def __init__(self, run_folder: Path, limit_bytes: int) -> None:
        self._folder = run_folder
        self._half = limit_bytes // 2
        self._open: dict[tuple[int, int], int] = {}
        self._lock = threading.Lock()

    def write(self, attempt: int, rank: int, data: bytes) -> None:
        """Raises OSError. Empty `data` ends the stream, and still leaves a file."""
        with self._lock:
            descriptor = self._open.pop((attempt, rank), None) or self._opened(attempt, rank)
            if os.fstat(descriptor).st_size + len(data) > self._half:
                os.close(descriptor)
                path = self._path(attempt, rank)
                path.replace(f"{path}.1")
                descriptor = self._opened(attempt, rank)
            self._open[attempt, rank] = descriptor
            if not data:
                os.close(self._open.pop((attempt, rank)))
            elif len(self._open) > _MOST_OPEN:
                os.close(self._open.pop(next(iter(self._open))))
            while data:
                data = data[os.write(descriptor, data) :]

    def _path(self, attempt: int, rank: int) -> Path:
        return attempt_folder(self._folder, attempt) / f"rank-{rank}.log"

    def _opened(self, attempt: int, rank: int) -> int:
        path = self._path(attempt, rank)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
