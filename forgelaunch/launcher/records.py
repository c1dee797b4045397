"""A run's folder: its events, logs and report. A disk that is full or stalls costs these, and never the job."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from forgelaunch import files
from forgelaunch.errors import BadInput
from forgelaunch.protocol import report
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.protocol.report import Report, Status
from forgelaunch.protocol.updates import TORCHRUN_RANK, Output
from forgelaunch.runs import asking, events, folder, logs
from forgelaunch.runs.disk import STALLED_S, DiskWriter
from forgelaunch.runs.events import EventStream, Record
from forgelaunch.runs.logs import RankLogs
from forgelaunch.runs.paths import RunPaths
from forgelaunch.settings.schema import Settings
from forgelaunch.waiting import call_within, in_thread

_OPEN_S = 3.0
_LEAST_ROOM_BYTES, _RESERVE_BYTES = 64 << 10, 256 << 10
_MOST_BACKLOG_BYTES = 64 << 20


class Records:
    def __init__(self, settings: Settings, stream: EventStream) -> None:
        self._settings, self._stream = settings, stream
        self._writer = DiskWriter(self._complain)
        self._report_writer = DiskWriter(self._complain)  # --report may well be on another disk
        self._logs: RankLogs | None = None
        self._stored: Report | None = None
        self._complained = self._owns_folder = False
        self.folder: Path | None = None

    async def open(self, run_id: str, *, leads: bool) -> Path | None:
        """For the launcher that leads, a --run-dir that cannot be made is bad input."""
        settings = self._settings
        create = partial(folder.create, run_id, settings.run_dir, leads=leads)
        try:
            self.folder = await in_thread(create, _OPEN_S)
        except TimeoutError:  # it will be made if the disk wakes up, and the writes wait behind that
            self.folder = Path(settings.run_dir or folder.runs_root() / run_id)
            self._writer.submit(partial(self.folder.mkdir, mode=0o700, parents=True, exist_ok=True))
        except OSError as error:
            if leads and settings.run_dir:
                raise BadInput(f"cannot make the run folder {settings.run_dir}: {error.strerror}") from None
            self._complain(error)
        if self.folder:
            limits = settings.log_limit_mb << 20, settings.run_log_limit_mb << 20
            self._logs = RankLogs(RunPaths(self.folder), *limits, self._stream.secrets.values)
        return self.folder

    def record_events(self) -> None:
        """For the coordinator alone. On a shared disk, followers only add their logs to its folder."""
        self._owns_folder = True
        if self.folder:
            self._writer.submit(partial(RunPaths(self.folder).mailbox.mkdir, mode=0o700, exist_ok=True))
            self._writer.submit(partial(_reserve_room, RunPaths(self.folder).reserve))
            self._writer.submit(partial(_set_earlier_run_aside, RunPaths(self.folder)))
        self._stream.subscribe(self._take)

    def log(self, output: Output) -> None:
        if self._logs is None or output.rank == TORCHRUN_RANK:
            return
        if self._writer.backlog_bytes > _MOST_BACKLOG_BYTES:
            self._complain(TimeoutError("the disk does not keep up"))
            return
        write = partial(self._logs.write, output.attempt, output.rank, output.data, time.time())
        self._writer.submit(write, len(output.data) + 200)

    def store_as_follower(self, verdict: Report) -> None:
        def unless_shared(path: Path) -> None:
            if not path.exists():
                _write(path, verdict)

        if self.folder:
            self._writer.submit(partial(unless_shared, RunPaths(self.folder).report))
        if self._settings.report:
            self._report_writer.submit(partial(_write, Path(self._settings.report), verdict))

    async def answer_questions(self, live_report: Callable[[bool], Awaitable[Report]]) -> None:
        """Serves `forgelaunch status` until it is cancelled. `live_report` is told whether stacks are wanted."""
        while run_folder := self.folder:
            await asyncio.sleep(asking.POLL_S)
            if not (questions := await in_thread(partial(asking.questions, run_folder))):
                continue
            try:
                now = self._stream.secrets.masked(await live_report(any(questions.values())))
            except Exception as error:
                self._stream.warn_of_error(error)
                now = self._stream.report
            for question in questions:
                await in_thread(partial(asking.answer, question, now))

    async def take_signals(self, receive: Callable[[int], None]) -> None:
        """Serves `forgelaunch stop` until it is cancelled."""
        while run_folder := self.folder:
            await asyncio.sleep(asking.POLL_S)
            for number in await in_thread(partial(asking.take_signals, run_folder, self._stream.run_id)):
                receive(number)

    async def watch_disk(self) -> None:
        """Runs until it is cancelled."""
        while True:
            if self.folder and self._owns_folder and not self._writer.busy_s:
                self._writer.submit(partial(_touch, RunPaths(self.folder).report))
            for _ in range(int(folder.REFRESH_S / STALLED_S)):
                await asyncio.sleep(STALLED_S)
                if self._writer.busy_s > STALLED_S:
                    self._complain(TimeoutError("the disk does not answer"))

    async def drain(self) -> None:
        drained = all(await asyncio.gather(self._writer.drained(), self._report_writer.drained()))
        if not drained:
            self._complain(TimeoutError("the disk is too slow, or does not answer"))

    async def close(self) -> None:
        if self.folder and self._owns_folder:
            self._writer.submit(partial(_remove_mailbox, RunPaths(self.folder)))
        self._writer.submit(partial(folder.prune, self._settings.keep_runs))
        await self.drain()

    def _take(self, record: Record) -> None:
        if isinstance(record.event, events.Progressed):
            return
        if self.folder and isinstance(record.event, events.Ended):
            self._writer.submit(partial(RunPaths(self.folder).reserve.unlink, missing_ok=True))
        if self.folder:
            self._writer.submit(partial(_append, RunPaths(self.folder).events, record))
        if self.folder and isinstance(stacks := record.event, events.StacksTaken):
            self._writer.submit(partial(logs.write_stacks, RunPaths(self.folder), stacks.attempt, stacks.text))
        now = self._stream.report
        if now is self._stored:
            return
        self._stored = now
        if self.folder:
            self._writer.submit(partial(self._write_unless_outdated, RunPaths(self.folder).report, now))
        if self._settings.report:
            self._report_writer.submit(partial(self._write_unless_outdated, Path(self._settings.report), now))

    def _write_unless_outdated(self, path: Path, now: Report) -> None:
        """A stream gets only the last report."""
        if now is self._stored and (now.status != Status.RUNNING or not files.is_stream(path)):
            _write(path, now)

    def _complain(self, error: Exception) -> None:
        if not self._complained:
            self._complained = True
            summary = f"Logs or reports cannot be written: {error}. The job goes on without them."
            self._stream.warn(Fault(FaultKind.LOGS, summary, "Free some space, or choose another --run-dir."))


def check_writable(path: str | None, flag: str) -> None:
    """Refuse now what could not be written at the end."""
    if path is None or files.is_stream(Path(path)):
        return
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"{flag}: cannot make the folder of {path}: {error.strerror}") from None
    if os.path.isdir(path) or not os.access(Path(path).parent, os.W_OK):
        raise BadInput(f"{flag}: cannot write {path}: it is a folder, or its folder is not writable")


def check_room_for_run(chosen: str | None) -> None:
    """A detached run has only its folder: without that, nobody could read its output, or find it to stop it."""

    def try_to_write() -> None:
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=place) as file:
            os.posix_fallocate(file.fileno(), 0, _LEAST_ROOM_BYTES)

    place = Path(chosen or folder.runs_root())
    try:
        call_within(try_to_write, _OPEN_S)
    except TimeoutError:
        return
    except OSError as error:
        raise BadInput(f"--detach cannot write to {place}: {error.strerror}. Choose another --run-dir") from None


def _write(path: Path, now: Report) -> None:
    files.write_text(path, report.to_json(now))


def _append(path: Path, record: Record) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600), "w") as file:
        file.write(record.to_line())


def _reserve_room(path: Path) -> None:
    path.unlink(missing_ok=True)  # that of a launcher that was killed
    try:
        with open(path, "xb") as file:
            file.write(os.urandom(_RESERVE_BYTES))  # which no file system can compress
    except OSError:
        path.unlink(missing_ok=True)


def _set_earlier_run_aside(paths: RunPaths) -> None:
    """A --run-dir may be used again, as by each requeue of a job."""
    earlier = report.read(paths.report)
    if earlier is None or not folder.is_run_id(earlier.run_id or ""):
        paths.events.unlink(missing_ok=True)
        return
    aside = paths.earlier_run(earlier.run_id or "")
    aside.mkdir(mode=0o700, exist_ok=True)
    for path in (paths.report, paths.events, paths.times, *map(paths.attempt, paths.attempts())):
        with contextlib.suppress(FileNotFoundError):
            path.rename(aside / path.name)


def _remove_mailbox(paths: RunPaths) -> None:
    with contextlib.suppress(OSError):
        paths.mailbox.rmdir()


def _touch(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.utime(path)
