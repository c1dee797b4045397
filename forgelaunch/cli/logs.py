"""`forgelaunch logs`."""

import time
from pathlib import Path

from forgelaunch.cli import drawing, streams
from forgelaunch.errors import BadInput
from forgelaunch.protocol import report
from forgelaunch.protocol.fault import Fault
from forgelaunch.protocol.report import Report
from forgelaunch.runs import folder
from forgelaunch.runs.logs import LogReader
from forgelaunch.runs.paths import RunPaths
from forgelaunch.text import listed

_LOOK_S = 0.2


def show(run: str | None, rank: int, attempt: int | None, *, follow: bool, timestamps: bool) -> None:
    """With no `attempt`, it begins at the last one, and follows the run into later ones."""
    path, stored = folder.find(run, drawing.tell_of_guess)
    paths = RunPaths(path)
    attempts = paths.attempts()
    _refuse_unknown(stored, rank, attempt, attempts, is_waiting=follow and folder.is_running(path))
    number, printer = max(attempts, default=0) if attempt is None else attempt, _Printer(timestamps)
    reader, warnings = LogReader(paths, number, rank), _Warnings(paths.report)
    while True:
        # These are asked first, so that nothing is missed that is written in between.
        is_running = follow and folder.is_running(path)
        later = [each for each in paths.attempts() if each > number]
        for written_at, data in reader.read():
            printer.write(written_at, data)
        warnings.show_new()
        if follow and later and attempt is None:
            number = min(later)
            reader = LogReader(paths, number, rank)
            streams.write(2, f"forgelaunch: attempt {number}\n".encode())
        elif not is_running or later or streams.has_lost_its_reader(1):
            break
        else:
            time.sleep(_LOOK_S)
    if reader.has_found_it:
        return
    if not folder.is_running(path):
        raise BadInput(_why_absent(paths, number, rank))
    streams.write(2, f"forgelaunch: no output of rank {rank} has reached the run's folder so far\n".encode())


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


class _Printer:
    def __init__(self, timestamps: bool) -> None:
        self._timestamps, self._is_mid_line = timestamps, False

    def write(self, written_at: float | None, data: bytes) -> None:
        """A log that an earlier version wrote has no times."""
        if self._timestamps and written_at:
            stamp = time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(written_at)).encode()
            ending = b"\n" if data.endswith(b"\n") else b""
            data = stamp * (not self._is_mid_line) + data.removesuffix(b"\n").replace(b"\n", b"\n" + stamp) + ending
            self._is_mid_line = not ending
        streams.write(1, data)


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
