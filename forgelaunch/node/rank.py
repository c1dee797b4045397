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
from dataclasses import dataclass, field

from forgelaunch import linux
from forgelaunch.control.messages import Terminal
from forgelaunch.diagnosis.evidence import Leaving, Progress, RankState, Snapshot
from forgelaunch.node.children import KILL_S, Child
from forgelaunch.node.streams import TAIL_BYTES, Tap
from forgelaunch.waiting import happens
from forgelaunch.worker.protocol import BEAT_S, STACK_SIGNAL
from forgelaunch.worker.watch import PACKAGE

_SILENT_S = 2.2 * BEAT_S
_DUMP_S = 0.25
_EXIT_S = 2.5  # for a rank that is already on its way out, before it is signalled too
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
    leaving: Leaving | None = None
    progress: Progress = field(default_factory=Progress)
    stacks: str = ""
    heard_at: float = 0.0
    watch_thread: int = 0
    inspected: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def alive(self) -> bool:
        return self.worker is not None and self.worker.code is None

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
        self._interrupt(signal.SIGKILL)
        worker.doomed = True
        await happens(worker.ended, KILL_S)

    def dismiss_stand_in(self) -> None:
        """Have it end as the worker did, so that torchrun sees what it would have seen."""
        asyncio.get_running_loop().remove_reader(self.stand_in)
        code = self.worker.code if self.worker and self.worker.code is not None else 1
        with contextlib.suppress(OSError):
            self.stand_in.send(bytes([code if code >= 0 else 128 - code]))
        self.stand_in.close()

    def close(self) -> None:
        self.let_go(into_script=False)
        for number, descriptor in enumerate(self.streams):
            self.taps[number].close() if number in self.taps else os.close(descriptor)

    def resize(self, terminal: Terminal) -> None:
        for tap in self.taps.values():
            if os.isatty(tap.descriptor):
                size = struct.pack("HHHH", terminal.rows, terminal.columns, 0, 0)
                fcntl.ioctl(tap.descriptor, termios.TIOCSWINSZ, size)

    def stderr_tail(self) -> str:
        if 2 in self.taps:
            return self.taps[2].text()
        with contextlib.suppress(OSError):
            if stat.S_ISREG((about := os.fstat(self.streams[2])).st_mode):
                with open(f"/proc/self/fd/{self.streams[2]}", "rb") as file:
                    file.seek(max(0, about.st_size - TAIL_BYTES))
                    return file.read(TAIL_BYTES).decode(errors="replace")
        return ""

    async def snapshot(self, host: str, *, watched: bool, thorough: bool) -> Snapshot:
        import psutil  # not on the way to a start

        progress, stacks = self.progress, self.stacks  # a brief beat may replace the detailed one while we measure
        pid, cpu, memory, stopped = self.worker.pid if self.worker else 0, 0.0, 0, False
        if self.alive and pid:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                process.cpu_percent()
                await asyncio.sleep(0.1)
                cpu, memory = process.cpu_percent(), process.memory_info().rss
                family = [process] if self.released else [process, *process.children()]  # the gate is a child
                stopped = any(each.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) for each in family)
        silent = watched and self.released and time.monotonic() - self.heard_at > _SILENT_S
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
            dump = self.stderr_tail().rpartition("(most recent call first):")[2]  # the main thread comes last
        finally:
            if tap:
                tap.muted = False
        frames = [each for each in _FRAME.findall(dump) if not each[0].startswith(PACKAGE)]
        return "\n".join(f'  File "{path}", line {line}, in {name}' for path, line, name in reversed(frames))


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
