"""One rank on its node: the stand-in that torchrun started, the real worker, and its streams."""

import asyncio
import contextlib
import fcntl
import linecache
import os
import re
import signal
import socket
import stat
import struct
import termios
import time
from dataclasses import dataclass, field, replace

from forgelaunch import linux
from forgelaunch.control.messages import Terminal
from forgelaunch.diagnosis.evidence import Leaving, Progress, RankState, Snapshot
from forgelaunch.node.children import KILL_S, Child
from forgelaunch.node.logs import GateLog, NcclErrors, Tail
from forgelaunch.node.streams import Tap
from forgelaunch.waiting import happens
from forgelaunch.worker.protocol import ABORTING_MODES, ASYNC_ERRORS, BEAT_S, PACKAGE, STACK_SIGNAL

_SILENT_S = 2.2 * BEAT_S
_DUMP_S = 0.25
_EXIT_S = 2.5  # for a rank that is already on its way out, before it is signalled too
_REDIRECTED_BYTES = 1 << 20  # how far back to read in a stream that goes to a file
_FRAME = re.compile(r'  File "(.*)", line (\d+),? in (.*)')


@dataclass
class Rank:
    number: int
    stand_in: socket.socket
    environment: dict[str, str]
    cpus: tuple[int, ...]
    streams: list[int]
    """The worker's standard input, output and error."""
    taps: dict[int, Tap]
    """By descriptor, for the streams that torchrun has not sent to a file."""
    worker: Child | None = None
    release: int | None = None
    released: bool = False
    told_to_stop: bool = False
    watched: bool = False
    """Whether a watch runs in it, as it does in any Python script."""
    leaving: Leaving | None = None
    progress: Progress = field(default_factory=Progress)
    nccl_errors: NcclErrors = field(default_factory=NcclErrors)
    alarmed_while_silent: bool = False
    gate_log: GateLog = field(default_factory=GateLog)
    gate_tap: Tap | None = None
    stacks: str = ""
    heard_at: float = 0.0
    watch_thread: int = 0
    inspected: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def alive(self) -> bool:
        return self.worker is not None and self.worker.code is None

    @property
    def silent(self) -> bool:
        return self.watched and self.released and time.monotonic() - self.heard_at > _SILENT_S

    def take(self, progress: Progress) -> None:
        """A full read of the recorder stays true for as long as the rank does not move."""
        if progress.history is None and progress.ticks == self.progress.ticks and progress.waiting:
            progress = replace(progress, pending=self.progress.pending, history=self.progress.history)
        if progress.history is None and self.leaving and progress.ticks == self.leaving.progress.ticks:
            progress = replace(progress, history=self.leaving.progress.history)
        self.progress, self.alarmed_while_silent = progress, False

    def current_progress(self) -> Progress:
        """What the watch last said, and what it would say if it could."""
        progress = self.progress
        if self.alive and self.alarmed_while_silent:
            return replace(progress, watchdog="aborting", blocked=True)
        if progress.watchdog == "unknown" and self.nccl_errors.from_watchdog:  # torch 2.6 cannot be asked
            return replace(progress, watchdog="aborting")
        if self.silent and self.leaving and progress.waiting:  # the watch has stopped with the interpreter
            return replace(progress, blocked=True)
        return progress

    def scan(self, descriptor: int, data: bytes) -> bool:
        """Whether its output holds a new error of NCCL's or the watchdog's."""
        if not self.nccl_errors.feed(descriptor, data):
            return False
        # While a call holds the GIL the watch cannot confirm the line, but nor can the script have printed it.
        aborts = self.environment.get(ASYNC_ERRORS) in ABORTING_MODES
        if self.silent and self.progress.groups and aborts and self.nccl_errors.from_watchdog:
            self.alarmed_while_silent = True
        return True

    def let_go(self, *, into_script: bool) -> None:
        """End the worker's wait after the gate."""
        if self.release is not None:
            if into_script:
                with contextlib.suppress(BrokenPipeError):
                    os.write(self.release, b"\1")
                self.released, self.heard_at = True, time.monotonic()
            os.close(self.release)
            self.release = None

    async def stop(self, number: int, seconds: float, *, whole_group: bool) -> None:
        """Signal `number`, then SIGKILL after `seconds`. With `whole_group`, its children get that time too."""
        if (worker := self.worker) is None or not self.alive:
            return
        if self.released and number != signal.SIGKILL:
            if self.leaving and self.leaving.code:
                await happens(worker.ended, min(seconds, _EXIT_S))
            self._interrupt(number)
            deadline = time.monotonic() + seconds
            await happens(worker.ended, seconds)
            # A shell dies at once, while the program that it started may still be saving.
            while whole_group and time.monotonic() < deadline and not worker.doomed and _group_lives(worker.pid):
                await asyncio.sleep(0.05)
        self.kill()
        await happens(worker.ended, KILL_S)
        # The gate is the worker's child. Until it has gone, a GPU in exclusive mode is busy for the next trial.
        deadline = time.monotonic() + KILL_S
        while not self.released and worker.pid and _group_lives(worker.pid) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def kill(self) -> None:
        self._interrupt(signal.SIGKILL)
        if self.worker:
            self.worker.doomed = True

    def dismiss_stand_in(self) -> None:
        """Have it end as the worker did, so that torchrun sees what it would have seen."""
        asyncio.get_running_loop().remove_reader(self.stand_in)
        code = self.worker.code if self.worker and self.worker.code is not None else 1
        with contextlib.suppress(OSError):
            self.stand_in.send(bytes([code if code >= 0 else 128 - code]))
        self.stand_in.close()

    def close(self) -> None:
        self.let_go(into_script=False)
        if self.gate_tap:
            self.gate_tap.close()
        for number, descriptor in enumerate(self.streams):
            self.taps[number].close() if number in self.taps else os.close(descriptor)

    def resize(self, terminal: Terminal) -> None:
        for tap in self.taps.values():
            if os.isatty(tap.descriptor):
                size = struct.pack("HHHH", terminal.rows, terminal.columns, 0, 0)
                fcntl.ioctl(tap.descriptor, termios.TIOCSWINSZ, size)

    def stderr_tail(self) -> Tail:
        if 2 in self.taps:
            self.taps[2].drain()
            return self.taps[2].tail
        tail = Tail()
        tail.feed(_end_of_file(self.streams[2]))
        return tail

    def logged_errors(self) -> str:
        """Streams that torchrun has sent to files did not come past us, so their ends are read now."""
        redirected = NcclErrors()
        for number in {1, 2} - self.taps.keys():
            redirected.feed(number, _end_of_file(self.streams[number]))
        return "\n".join(filter(None, [self.nccl_errors.text(), redirected.text()]))

    async def snapshot(self, host: str, *, thorough: bool) -> Snapshot:
        import psutil  # not on the way to a start

        progress, stacks = (
            self.current_progress(),
            self.stacks,
        )  # a brief beat may replace the detailed one while we measure
        pid, cpu, memory, stopped = self.worker.pid if self.worker else 0, 0.0, 0, False
        if self.alive and pid:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                process.cpu_percent()
                await asyncio.sleep(0.1)
                cpu, memory = process.cpu_percent(), process.memory_info().rss
                family = [process] if self.released else [process, *process.children()]  # the gate is a child
                stopped = any(each.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) for each in family)
        silent = self.silent
        stack = stacks if thorough and self.alive else ""
        if thorough and self.alive and silent and not stopped:
            stack = await self._forced_stack(pid) or stack
        return Snapshot(
            self.number, host, self._state(stopped, silent), progress, _with_source(stack), pid, cpu, memory
        )

    def _interrupt(self, number: int) -> None:
        """Signal the worker's whole group, as torchrun does. A stopped process has to be woken to act on it."""
        if self.worker and self.alive:
            self.told_to_stop = True
            self.worker.signal(number, group=True)
            self.worker.signal(signal.SIGCONT, group=True)

    def _state(self, stopped: bool, silent: bool) -> RankState:
        if self.worker and not self.alive:
            return "ended"
        if stopped:
            return "stopped"
        if not self.released:
            return "starting"
        return "exiting" if self.leaving else "silent" if silent else "running"

    async def _forced_stack(self, pid: int) -> str:
        """From faulthandler, which needs no GIL. It writes to standard error, which is kept off the console."""
        caught = re.search(r"^SigCgt:\s*(\w+)", linux.read(f"/proc/{pid}/status"), re.M)
        if not caught or not int(caught[1], 16) >> (STACK_SIGNAL - 1) & 1:
            return ""  # the signal would kill it
        self.stderr_tail()
        tap = self.taps.get(2)
        if tap:
            tap.muted = True
        try:
            # Linux prefers the thread that is named, so none of the script's own calls is interrupted.
            watching = os.path.exists(f"/proc/{pid}/task/{self.watch_thread}")
            linux.send(self.watch_thread if watching else pid, STACK_SIGNAL)
            await asyncio.sleep(_DUMP_S)
            dump = self.stderr_tail().text().rpartition("(most recent call first):")[2]  # the main thread comes last
        finally:
            if tap:
                tap.muted = False
        frames = [each for each in _FRAME.findall(dump) if not each[0].startswith(PACKAGE)]
        return "\n".join(f'  File "{path}", line {line}, in {name}' for path, line, name in reversed(frames))


def _end_of_file(descriptor: int) -> bytes:
    with contextlib.suppress(OSError):
        if stat.S_ISREG((about := os.fstat(descriptor)).st_mode):
            with open(f"/proc/self/fd/{descriptor}", "rb") as file:
                file.seek(max(0, about.st_size - _REDIRECTED_BYTES))
                return file.read(_REDIRECTED_BYTES)
    return b""


def _group_lives(leader: int) -> bool:
    try:
        os.killpg(leader, 0)
    except OSError:
        return False
    return True


def _with_source(stack: str) -> str:
    lines = []
    for line in stack.splitlines():
        lines.append(line)
        if (frame := _FRAME.fullmatch(line)) and (source := linecache.getline(frame[1], int(frame[2])).strip()):
            lines.append(f"    {source[:200]}")
    linecache.clearcache()
    return "\n".join(lines)
