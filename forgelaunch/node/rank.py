"""One rank on its node: its worker, its streams, and what its watch has said."""

import asyncio
import contextlib
import fcntl
import os
import re
import signal
import stat
import struct
import termios
import time
from collections.abc import Iterator
from dataclasses import replace

from forgelaunch import linux
from forgelaunch.node.children import Child
from forgelaunch.node.pace import Window
from forgelaunch.node.relay import OutputPipe
from forgelaunch.node.scanning import NcclErrors, PrintedErrors, Tail
from forgelaunch.protocol.evidence import PrintedError, Progress, ScriptEnded, Stacks
from forgelaunch.protocol.local import ABORTING_MODES, ASYNC_ERRORS, WATCH_INTERVAL_S, Entry, WatchEnded, WatchReport
from forgelaunch.protocol.orders import KILL_S, Terminal
from forgelaunch.waiting import call_within, wait_event

_SILENT_S = 2.2 * WATCH_INTERVAL_S
_LAST_MOMENT_S = 1.0
_REDIRECTED_BYTES = 1 << 20  # how far back to read in a stream that goes to a file
_REDIRECTED_S = 0.2
_DUMP = re.compile(rb"(?:Current thread|Thread) 0x\w+ .*\(most recent call first\):\n(?:  .*\n)*\n?")


class Rank:
    def __init__(
        self, number: int, worker: Child, environment: dict[str, str], streams: list[int], entry: Entry
    ) -> None:
        self.number, self.worker, self.environment = number, worker, environment
        self.streams = streams
        """The worker's standard input, output and error."""
        self.pipes: dict[int, OutputPipe] = {}  # by descriptor, for the streams that torchrun has not sent to a file
        self._is_program = entry.kind == "program"
        self._has_been_replaced = False
        self._wrapped_pid = 0  # of the Python process behind a wrapper whose watch speaks for the rank

        self.released = self.told_to_stop = False
        self.progress, self.stacks = Progress(), Stacks()
        self.watch_thread = 0
        self.inspected = asyncio.Event()
        self.script_ended: ScriptEnded | None = None
        self.nccl_errors, self._printed_errors = NcclErrors(), PrintedErrors()
        self.window = Window(number)
        self.loader_process = self.peak_memory_bytes = 0
        self._alarmed_while_silent = False
        self._heard_at = self._script_ended_at = 0.0

    @property
    def alive(self) -> bool:
        return self.worker.code is None

    @property
    def finished(self) -> bool:
        return self.worker.code == 0 and not self.told_to_stop

    @property
    def watched(self) -> bool:
        return not (self._is_program or self._has_been_replaced) or bool(self._wrapped_pid)

    @property
    def pid(self) -> int:
        """Of the process that runs the script."""
        return self._wrapped_pid or self.worker.pid

    @property
    def silent(self) -> bool:
        return self.watched and self.released and time.monotonic() - self._heard_at > _SILENT_S

    @property
    def exiting(self) -> bool:
        return self.script_ended is not None or self.progress.exiting

    def take(self, report: WatchReport) -> None:
        """A full read of the recorder stays true for as long as the rank does not move."""
        if self._is_program and not self._adopt(report):
            return
        progress, ended = report.progress, self.script_ended
        if progress.history is None and progress.ticks == self.progress.ticks and progress.waiting:
            progress = replace(progress, pending=self.progress.pending, history=self.progress.history)
        if progress.history is None and ended and progress.ticks == ended.progress.ticks:
            progress = replace(progress, history=ended.progress.history)
        self.progress, self.stacks, self.watch_thread = progress, report.stacks, report.thread
        self._heard_at, self._alarmed_while_silent = time.monotonic(), False
        self.loader_process = report.loader_process
        if report.timings:
            self.window.take(report.timings)
        if report.detailed:
            self.inspected.set()

    def take_ending(self, report: ScriptEnded) -> None:
        self.script_ended, self.progress, self._script_ended_at = report, report.progress, time.monotonic()
        self.worker.presumed_code = report.code
        self.peak_memory_bytes = max(self.peak_memory_bytes, report.peak_memory_bytes)

    def take_end_of_watch(self, report: WatchEnded) -> None:
        """Without this, a wrapped script that is slow to exit would seem to hold the GIL at its last known line."""
        self.peak_memory_bytes = max(self.peak_memory_bytes, report.peak_memory_bytes)
        if report.pid == self._wrapped_pid:
            self.progress, self.stacks = replace(report.progress, exiting=True), Stacks()

    def current_progress(self) -> Progress:
        """What the watch last said, and what it would say if it could."""
        self._forget_ended_script()
        self._notice_exec()
        progress = self.progress
        if self.alive and self._alarmed_while_silent:
            return replace(progress, watchdog="aborting", blocked=True)
        if progress.watchdog == "unknown" and self.nccl_errors.from_watchdog:  # torch 2.6 cannot be asked
            return replace(progress, watchdog="aborting")
        if self.silent and self.script_ended and progress.waiting:  # the watch has stopped with the interpreter
            return replace(progress, blocked=True)
        if self.alive and self.silent and (status := linux.process_status(self.pid)) and status.state == "S":
            return replace(progress, is_frozen=True)
        return progress

    def scan(self, descriptor: int, data: bytes) -> bool:
        """Whether its output holds a new error of NCCL's or the watchdog's."""
        self._printed_errors.feed(descriptor, data)
        if not self.nccl_errors.feed(descriptor, data):
            return False
        # While a call holds the GIL the watch cannot confirm the line, but nor can the script have printed it.
        aborts = self.environment.get(ASYNC_ERRORS) in ABORTING_MODES
        if self.silent and self.progress.groups and aborts and self.nccl_errors.from_watchdog:
            self._alarmed_while_silent = True
        return True

    def redirect(self, descriptor: int, pipe: OutputPipe) -> None:
        os.close(self.streams[descriptor])
        self.streams[descriptor], self.pipes[descriptor] = pipe.descriptor, pipe
        pipe.enlarge()

    def merge_streams(self) -> None:
        """Standard error goes the way of standard output, so that the two keep their order."""
        os.close(self.streams[2])
        self.streams[2], self.pipes[2] = self.streams[1], self.pipes[1]

    def mark_released(self) -> None:
        self.released, self._heard_at = True, time.monotonic()

    async def stop(self, number: int, seconds: float) -> None:
        """Signal `number`, then SIGKILL after `seconds`."""
        if not self.alive:
            return
        if self.released and number != signal.SIGKILL:
            await self._stop_politely(self.worker, number, seconds)
        self.kill()
        await wait_event(self.worker.ended, KILL_S)

    def kill(self) -> None:
        self._interrupt(signal.SIGKILL)
        self.worker.was_killed = True

    def close(self, *, rest_to: str) -> None:
        for pipe in dict.fromkeys(self.pipes.values()):
            pipe.close(rest_to=rest_to)
        for number in {0, 1, 2} - self.pipes.keys():
            os.close(self.streams[number])

    def resize(self, terminal: Terminal) -> None:
        for pipe in self.pipes.values():
            if os.isatty(pipe.descriptor):
                size = struct.pack("HHHH", terminal.rows, terminal.columns, 0, 0)
                fcntl.ioctl(pipe.descriptor, termios.TIOCSWINSZ, size)

    def stderr_tail(self) -> Tail:
        if 2 in self.pipes:
            self.pipes[2].drain()
            return self.pipes[2].tail
        tail = Tail()
        tail.feed(self._end_of_redirected(2))
        return tail

    @contextlib.contextmanager
    def hiding_dumps(self) -> Iterator[None]:
        """The stacks that faulthandler writes meanwhile reach the tail, and not the console."""
        if (pipe := self.pipes.get(2)) is None:
            yield
            return
        pipe.drain()
        pipe.hold()
        try:
            yield
        finally:
            pipe.release(without=_DUMP)

    def logged_errors(self) -> str:
        """Streams that torchrun has sent to files did not come past us, so their ends are read now."""
        for pipe in self.pipes.values():
            pipe.drain()
        redirected = NcclErrors()
        for number in {1, 2} - self.pipes.keys():
            redirected.feed(number, self._end_of_redirected(number))
        return "\n".join(filter(None, [self.nccl_errors.text(), redirected.text()]))

    def printed_errors(self) -> tuple[PrintedError, ...]:
        redirected = PrintedErrors()
        for number in {1, 2} - self.pipes.keys():
            redirected.feed(number, self._end_of_redirected(number))
        return (*redirected.recent(), *self._printed_errors.recent())

    def _adopt(self, report: WatchReport) -> bool:
        """Whether the sender is the rank. A wrapper may run several Python processes, in turn or side by side."""
        self._forget_ended_script()
        if not self._wrapped_pid or (_takes_part(report.progress) and not _takes_part(self.progress)):
            self._wrapped_pid = report.pid
        return report.pid == self._wrapped_pid

    def _forget_ended_script(self) -> None:
        """What a wrapper does after its script, such as copying a checkpoint, is no stall."""
        if self._wrapped_pid and not ((status := linux.process_status(self._wrapped_pid)) and status.is_alive):
            self._wrapped_pid, self.stacks = 0, Stacks()
            self.progress = Progress(joined=self.progress.joined)

    def _notice_exec(self) -> None:
        """A script that calls os.exec loses the watch's thread. What it then does is no stall."""
        if not self._is_program and self.alive and self.silent and self.watch_thread and not self.exiting:
            status = linux.process_status(self.pid)
            if status and status.is_alive and not os.path.exists(f"/proc/{self.pid}/task/{self.watch_thread}"):
                self._has_been_replaced, self.stacks = True, Stacks()
                self.progress = Progress(joined=self.progress.joined)

    async def _stop_politely(self, worker: Child, number: int, seconds: float) -> None:
        if self.script_ended and self.script_ended.code:
            # A signal would cut short its exit handlers, and a save that runs in the background.
            await wait_event(worker.ended, seconds - (time.monotonic() - self._script_ended_at))
            seconds = min(seconds, _LAST_MOMENT_S)
        self._interrupt(number)
        deadline = time.monotonic() + seconds
        await wait_event(worker.ended, seconds)
        # A shell dies at once, while the program that it started may still be saving.
        while self._is_program and time.monotonic() < deadline and not worker.was_killed and _group_lives(worker.pid):
            await asyncio.sleep(0.05)

    def _interrupt(self, number: int) -> None:
        """Signal the worker's whole group, as torchrun does. A stopped process has to be woken to act on it."""
        if self.alive:
            self.told_to_stop = True
            self.worker.signal(number, group=True)
            self.worker.signal(signal.SIGCONT, group=True)

    def _end_of_redirected(self, number: int) -> bytes:
        """The file may be on a disk that stalls."""
        with contextlib.suppress(OSError):
            return call_within(lambda: _end_of_file(self.streams[number]), _REDIRECTED_S)
        return b""


def _takes_part(progress: Progress) -> bool:
    return bool(progress.groups or progress.waiting)


def _end_of_file(descriptor: int) -> bytes:
    if not stat.S_ISREG((about := os.fstat(descriptor)).st_mode):
        return b""
    with open(f"/proc/self/fd/{descriptor}", "rb") as file:
        file.seek(max(0, about.st_size - _REDIRECTED_BYTES))
        return file.read(_REDIRECTED_BYTES)


def _group_lives(leader: int) -> bool:
    try:
        os.killpg(leader, 0)
    except OSError:
        return False
    return True
