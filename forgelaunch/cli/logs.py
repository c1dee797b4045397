"""`forgelaunch logs`."""

import heapq
import resource
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from forgelaunch import linux
from forgelaunch.cli import drawing, streams
from forgelaunch.errors import BadInput
from forgelaunch.protocol import report
from forgelaunch.protocol.fault import Fault
from forgelaunch.protocol.report import Report
from forgelaunch.runs import folder
from forgelaunch.runs.logs import LogReader, Piece, last_lines_of
from forgelaunch.runs.paths import RunPaths
from forgelaunch.text import listed

_LOOK_S = 0.2


def show(run: str | None, which: str, attempt: int | None, tail: int | None, *, follow: bool, timestamps: bool) -> None:
    """With no `attempt`, it begins at the last one, and follows the run into later ones."""
    if which != "all" and not (which.removeprefix("-").isdecimal() and len(which) < 10):
        raise BadInput(f"--rank takes a number or `all`, not {which[:40]!r}")
    path, stored = folder.find(run, drawing.tell_of_guess)
    paths, rank = RunPaths(path), None if which == "all" else int(which)
    attempts = paths.attempts()
    _refuse_unknown(stored, rank or 0, attempt, attempts, is_waiting=follow and folder.is_running(path))
    number = max(attempts, default=0) if attempt is None else attempt
    logs, warnings = _AttemptLogs(paths, number, rank, tail, timestamps), _Warnings(paths.report)
    while True:
        # These are asked first, so that nothing is missed that is written in between.
        is_running = follow and folder.is_running(path)
        later = [each for each in paths.attempts() if each > number]
        logs.show_new(is_last=not is_running or bool(later))
        warnings.show_new()
        if follow and later and attempt is None:
            number = min(later)
            logs = _AttemptLogs(paths, number, rank, None, timestamps)
            streams.write(2, f"forgelaunch: attempt {number}\n".encode())
        elif not is_running or later or streams.has_lost_its_reader(1):
            break
        else:
            time.sleep(_LOOK_S)
    if any(reader.has_found_it for reader in logs.readers.values()):
        return
    if not folder.is_running(path):
        raise BadInput(_why_absent(paths, number, rank or 0))
    streams.write(2, f"forgelaunch: no output of rank {rank or 0} has reached the run's folder so far\n".encode())


class _AttemptLogs:
    """One rank's log as it is, or all ranks' with a tag before each line, in the order of their seconds."""

    def __init__(self, paths: RunPaths, attempt: int, rank: int | None, tail: int | None, timestamps: bool) -> None:
        self._paths, self._attempt, self._rank, self._tail, self._timestamps = paths, attempt, rank, tail, timestamps
        self.readers: dict[int, LogReader] = {}
        self._unfinished: dict[int, Piece] = {}
        self._is_mid_line = False

    def show_new(self, *, is_last: bool) -> None:
        for rank in self._paths.logged_ranks(self._attempt) if self._rank is None else [self._rank]:
            self.readers.setdefault(rank, LogReader(self._paths, self._attempt, rank))
        linux.raise_limit(resource.RLIMIT_NOFILE)
        news = [self._read(rank, self._tail, is_last=is_last) for rank in self.readers]
        self._tail = None
        for (written_at, data), rank in heapq.merge(*news, key=lambda each: each[0][0] or 0):
            # A log that an earlier version wrote has no times.
            stamp = time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(written_at)) if written_at else ""
            tag = (stamp * self._timestamps + f"[rank {rank}] " * (self._rank is None)).encode()
            ending = b"\n" if data.endswith(b"\n") else b""
            lines = data.removesuffix(b"\n").replace(b"\n", b"\n" + tag)
            streams.write(1, tag * (not self._is_mid_line) + lines + ending)
            self._is_mid_line = not ending

    def _read(self, rank: int, tail: int | None, *, is_last: bool) -> Iterator[tuple[Piece, int]]:
        """Where several ranks are shown, only whole lines."""
        pieces: Iterable[Piece] = self.readers[rank].read()
        for written_at, data in pieces if tail is None else last_lines_of(pieces, tail):
            if self._rank is None:
                lines, newline, rest = (self._unfinished.pop(rank, (0, b""))[1] + data).rpartition(b"\n")
                self._unfinished[rank], data = (written_at, rest), lines + newline
            if data:
                yield (written_at, data), rank
        if is_last and (rest_of_it := self._unfinished.get(rank)) and rest_of_it[1]:
            yield (rest_of_it[0], rest_of_it[1] + b"\n"), rank


class _Warnings:
    """The run's own, on standard error, where its launcher would have shown them."""

    def __init__(self, report_path: Path) -> None:
        self._path = report_path
        self._read_version_ns = 0
        self._shown: set[str] = set()

    def show_new(self) -> None:
        for warning in self._warnings_if_rewritten():
            if warning.summary not in self._shown:
                self._shown.add(warning.summary)
                drawing.show(2, *drawing.warning(warning))

    def _warnings_if_rewritten(self) -> tuple[Fault, ...]:
        try:
            written_ns = self._path.stat().st_mtime_ns
        except OSError:
            return ()
        if written_ns == self._read_version_ns:
            return ()
        self._read_version_ns, now = written_ns, report.read(self._path)
        return now.warnings if now else ()


def _refuse_unknown(stored: Report, rank: int, attempt: int | None, attempts: list[int], *, is_waiting: bool) -> None:
    size = sum(node.workers or 0 for node in stored.nodes)
    if rank < 0 or ((attempts or stored.health) and rank >= size):
        raise BadInput(f"run {stored.run_id} has no rank {rank}")
    if attempt is not None and attempt not in attempts and (attempt < 0 or not is_waiting):
        known = f"only of attempt {listed(map(str, attempts))}" if attempts else "nor of any other"
        raise BadInput(f"run {stored.run_id} has no logs of attempt {attempt}, {known}")


def _why_absent(paths: RunPaths, attempt: int, rank: int) -> str:
    if not paths.attempts():
        return f"there are no logs in {paths.folder}, since the script never started"
    return f"there is no log of rank {rank} in {paths.attempt(attempt)}"
