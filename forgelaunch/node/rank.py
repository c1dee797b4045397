"""One rank on its node: the stand-in that torchrun started, the real worker, and its streams."""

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
from forgelaunch.control.orders import Terminal
from forgelaunch.diagnosis.evidence import PrintedError, Progress, ScriptEnded, Stacks
from forgelaunch.node.children import KILL_S, Child
from forgelaunch.node.logs import GateLog, NcclErrors, Tail
from forgelaunch.node.pipes import OutputPipe
from forgelaunch.node.printed_errors import PrintedErrors
from forgelaunch.node.standins import StandIn
from forgelaunch.pace.window import Window
from forgelaunch.waiting import call_within, wait_event
from forgelaunch.worker.protocol import (
    ABORTING_MODES,
    ASYNC_ERRORS,
    LONGEST_IMPORTS_S,
    WATCH_INTERVAL_S,
    Entry,
    WatchEnded,
    WatchReport,
)

_SILENT_S = 2.2 * WATCH_INTERVAL_S
_LAST_MOMENT_S = 1.0
_REDIRECTED_BYTES = 1 << 20  # how far back to read in a stream that goes to a file
_REDIRECTED_S = 0.2
_DUMP = re.compile(rb"(?:Current thread|Thread) 0x\w+ .*\(most recent call first\):\n(?:  .*\n)*\n?")


class Rank:
    def __init__(
        self, number: int, stand_in: StandIn, environment: dict[str, str], streams: list[int], entry: Entry | None
    ) -> None:
        self.number, self.stand_in, self.environment = number, stand_in, environment
        self.streams = streams
        """The worker's standard input, output and error."""
        self._pipes: dict[int, OutputPipe] = {}  # by descriptor, for the streams that torchrun has not sent to a file
        self._is_program = entry is not None and entry.kind == "program"
        self._is_python = entry is not None and not self._is_program
        self._wrapped_pid = 0  # of the Python process behind a wrapper whose watch speaks for the rank

        self.worker: Child | None = None
        self._release: int | None = None
        self.released = self.told_to_stop = False
        self.importing = ""
        """The module that a warm worker is importing, at the start of its script."""
        self.died_importing = ""
        self._released_at = 0.0
        self.gate_log = GateLog()
        self.gate_pipe: OutputPipe | None = None

        self.progress, self.stacks = Progress(), Stacks()
        self.watch_thread = 0
        self.inspected = asyncio.Event()
        self.script_ended: ScriptEnded | None = None
        self.nccl_errors, self._printed_errors = NcclErrors(), PrintedErrors()
        self.window = Window(number)
        self.loader_process = 0
        self._alarmed_while_silent = False
        self._heard_at = self._script_ended_at = 0.0

    @property
    def alive(self) -> bool:
        return self.worker is not None and self.worker.code is None

    @property
    def finished(self) -> bool:
        return self.worker is not None and self.worker.code == 0 and not self.told_to_stop

    @property
    def watched(self) -> bool:
        return self._is_python or bool(self._wrapped_pid)

    @property
    def pid(self) -> int:
        """Of the process that runs the script."""
        return self._wrapped_pid or (self.worker.pid if self.worker else 0)

    @property
    def local_rank(self) -> int:
        return int(self.stand_in.environment["LOCAL_RANK"])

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

    def take_end_of_watch(self, report: WatchEnded) -> None:
        """Without this, a wrapped script that is slow to exit would seem to hold the GIL at its last known line."""
        if report.pid == self._wrapped_pid:
            self.progress, self.stacks = replace(report.progress, exiting=True), Stacks()

    def current_progress(self) -> Progress:
        """What the watch last said, and what it would say if it could."""
        self._forget_ended_script()
        progress = self.progress
        if self.alive and self._alarmed_while_silent:
            return replace(progress, watchdog="aborting", blocked=True)
        if progress.watchdog == "unknown" and self.nccl_errors.from_watchdog:  # torch 2.6 cannot be asked
            return replace(progress, watchdog="aborting")
        if self.silent and self.script_ended and progress.waiting:  # the watch has stopped with the interpreter
            return replace(progress, blocked=True)
        return progress

    def may_survive_cold(self, code: int) -> bool:
        """Whether the warm start may be why the worker has ended with `code`."""
        by_itself = not self.told_to_stop and (code > 0 or -code in linux.CRASH_SIGNALS)
        is_at_the_start = not self.progress.joined and time.monotonic() - self._released_at < LONGEST_IMPORTS_S
        return bool(self.importing) and by_itself and is_at_the_start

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
        self.streams[descriptor], self._pipes[descriptor] = pipe.descriptor, pipe
        pipe.enlarge()

    def merge_streams(self) -> None:
        """Standard error goes the way of standard output, so that the two keep their order."""
        os.close(self.streams[2])
        self.streams[2], self._pipes[2] = self.streams[1], self._pipes[1]

    def expect_worker(self) -> int:
        """Returns the descriptor on which the next process waits: a gate for its end, a worker for its release."""
        self._close_release()
        waiting, self._release = os.pipe()
        self.told_to_stop = False
        return waiting

    def release(self) -> None:
        """Let the worker go on into the script."""
        if self._release is not None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._release, b"\1")
            self.released = True
            self._released_at = self._heard_at = time.monotonic()
        self._close_release()

    async def stop(self, number: int, seconds: float) -> None:
        """Signal `number`, then SIGKILL after `seconds`."""
        if (worker := self.worker) is None or not self.alive:
            return
        if self.released and number != signal.SIGKILL:
            await self._stop_politely(worker, number, seconds)
        self.kill()
        await wait_event(worker.ended, KILL_S)

    def kill(self) -> None:
        self._interrupt(signal.SIGKILL)
        if self.worker:
            self.worker.kill_pending = True

    def dismiss_stand_in(self) -> None:
        """Have it end as the worker did, so that torchrun sees what it would have seen."""
        code = self.worker.code if self.worker and self.worker.code is not None else 1
        self.stand_in.dismiss(code if code >= 0 else 128 - code)

    def close(self, *, writers_remain: bool) -> None:
        self._close_release()
        if self.gate_pipe:
            self.gate_pipe.close()
        for pipe in dict.fromkeys(self._pipes.values()):
            pipe.close(writers_remain=writers_remain)
        for number in {0, 1, 2} - self._pipes.keys():
            os.close(self.streams[number])

    def resize(self, terminal: Terminal) -> None:
        for pipe in self._pipes.values():
            if os.isatty(pipe.descriptor):
                size = struct.pack("HHHH", terminal.rows, terminal.columns, 0, 0)
                fcntl.ioctl(pipe.descriptor, termios.TIOCSWINSZ, size)

    def stderr_tail(self) -> Tail:
        if 2 in self._pipes:
            self._pipes[2].drain()
            return self._pipes[2].tail
        tail = Tail()
        tail.feed(self._end_of_redirected(2))
        return tail

    @contextlib.contextmanager
    def hiding_dumps(self) -> Iterator[None]:
        """The stacks that faulthandler writes meanwhile reach the tail, and not the console."""
        if (pipe := self._pipes.get(2)) is None:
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
        for pipe in self._pipes.values():
            pipe.drain()
        redirected = NcclErrors()
        for number in {1, 2} - self._pipes.keys():
            redirected.feed(number, self._end_of_redirected(number))
        return "\n".join(filter(None, [self.nccl_errors.text(), redirected.text()]))

    def printed_errors(self) -> tuple[PrintedError, ...]:
        redirected = PrintedErrors()
        for number in {1, 2} - self._pipes.keys():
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

    async def _stop_politely(self, worker: Child, number: int, seconds: float) -> None:
        if self.script_ended and self.script_ended.code:
            # A signal would cut short its exit handlers, and a save that runs in the background.
            await wait_event(worker.ended, seconds - (time.monotonic() - self._script_ended_at))
            seconds = min(seconds, _LAST_MOMENT_S)
        self._interrupt(number)
        deadline = time.monotonic() + seconds
        await wait_event(worker.ended, seconds)
        # A shell dies at once, while the program that it started may still be saving.
        while self._is_program and time.monotonic() < deadline and not worker.kill_pending and _group_lives(worker.pid):
            await asyncio.sleep(0.05)

    def _interrupt(self, number: int) -> None:
        """Signal the worker's whole group, as torchrun does. A stopped process has to be woken to act on it."""
        if self.worker and self.alive:
            self.told_to_stop = True
            self.worker.signal(number, group=True)
            self.worker.signal(signal.SIGCONT, group=True)

    def _close_release(self) -> None:
        if self._release is not None:
            os.close(self._release)
            self._release = None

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
