"""Where the workers' output is shown: the launcher's own streams."""

import asyncio
import contextlib
import os
import queue
import select
import threading
from collections.abc import Callable
from dataclasses import replace

from forgelaunch.protocol.updates import PROMPTS, TORCHRUN_RANK, Output
from forgelaunch.waiting import call_from_thread, wait_event

MAX_LINE_BYTES = 1 << 20
_HOLD_S, _MOST_HELD_BYTES = 1.0, 16 << 20
_IMPATIENT_S = 1.0
_DESCRIPTORS = {"out": 1, "err": 2}
_QUESTIONS, _QUESTION_S = (b"? ", b": ", b"] ", b") ", b"> "), 3.0
_CURSOR_UP = b"\x1b[A"
Write = Callable[[], None]


class Writer:
    """A thread for one destination, so that a reader who stalls holds up only the output meant for them."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Write] = queue.SimpleQueue()
        self.writes = 0
        self.mid_line = False
        """Whether the last thing queued left a line open."""
        self.held: list[tuple[int, bytes]] = []
        """Whole lines, with their descriptor, that wait for rank 0 to finish the line that it is on."""
        self.held_bytes = 0
        self.timer: asyncio.TimerHandle | None = None
        threading.Thread(target=self._work, daemon=True).start()

    def do(self, task: Write) -> None:
        self._tasks.put(task)

    def write(self, descriptor: int, data: bytes) -> None:
        if data:
            self.mid_line = not data.endswith(b"\n")
            self.do(lambda: self._write(descriptor, memoryview(data)))

    async def drained(self, impatient: asyncio.Event) -> None:
        """Once `impatient` is set, it waits only for as long as the reader keeps taking output."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        self.do(lambda: call_from_thread(loop, done.set))
        while True:
            before = self.writes
            if await wait_event(done, _IMPATIENT_S) or (impatient.is_set() and self.writes == before):
                return

    def _work(self) -> None:
        while True:
            self._tasks.get()()

    def _write(self, descriptor: int, data: memoryview) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or a full disk loses this output, and not the job
            while data:
                try:
                    data = data[os.write(descriptor, data[:32768]) :]
                    self.writes += 1
                except BlockingIOError:
                    select.select([], [descriptor], [])


class Console:
    def __init__(self, mode: str, rank: int = 0) -> None:
        """The output of `rank` passes through unchanged."""
        self.mode, self._rank = mode, rank
        out = Writer()
        self._writers = {1: out, 2: out if os.path.sameopenfile(1, 2) else Writer()}
        self._partial: dict[tuple[int, str], bytearray] = {}
        self._transient = False
        self._endings: dict[int, bytes] = {}
        self._debugged: set[int] = set()
        self.typing_rank = rank
        """The one that has last shown a debugger's prompt."""

    def take(self, host: str, output: Output, credit: Callable[[int], None]) -> None:
        """Show `output`, then give its node the `credit` to send as much again."""
        loop, descriptor = asyncio.get_running_loop(), _DESCRIPTORS[output.stream]
        writer = self._writers[descriptor]

        def shown() -> None:
            if output.data:
                call_from_thread(loop, lambda: credit(len(output.data)))

        # readline writes a prompt letter by letter.
        self._endings[output.rank] = ending = (self._endings.get(output.rank, b"") + output.data[-8:])[-8:]
        is_prompt = bool(output.data) and ending.endswith(PROMPTS)
        if self.mode == "none":
            pass
        elif output.rank in (self._rank, TORCHRUN_RANK) or self.mode == "raw":
            self._pass_through(descriptor, output.data)
        elif is_prompt:
            self._debugged.add(output.rank)
            lines = self._tagged(host, output) + self._tagged(host, replace(output, data=b""))
            self._whole_lines(descriptor, lines.removesuffix(b"\n"))
        elif (self.mode == "tagged" or output.rank in self._debugged) and (lines := self._tagged(host, output)):
            self._whole_lines(descriptor, lines)
        if is_prompt:
            self.typing_rank = output.rank
        elif self.mode == "tagged" and (asked := self._partial.get((output.rank, output.stream))):
            self._show_if_left_open(host, output, asked)
        # Lines that are held get their credit too, or their node could not send the end of rank 0's line.
        if writer.held_bytes > _MOST_HELD_BYTES:
            self._release(descriptor)
        writer.do(shown)

    def own(self, text: bytes) -> None:
        """forgelaunch's own lines."""
        self._whole_lines(2, text)

    def after_own(self, task: Write) -> None:
        """In the writer's thread, once forgelaunch's own lines so far are out."""
        self._writers[2].do(task)

    def transient(self, text: bytes) -> None:
        """A line for a terminal that the next output replaces."""
        self._wipe()
        if text and not self._writers[2].mid_line:
            self._writers[2].write(2, text)
            self._transient, self._writers[2].mid_line = True, False

    async def flush(self, impatient: asyncio.Event) -> None:
        self._wipe()
        for descriptor in self._writers:
            self._release(descriptor)
        await asyncio.gather(*(writer.drained(impatient) for writer in set(self._writers.values())))

    def _show_if_left_open(self, host: str, output: Output, line: bytearray) -> None:
        """A question such as input()'s has no newline, and the rank waits for an answer."""
        if line.endswith(_QUESTIONS):
            asked = bytes(line)

            def show() -> None:
                if line == asked:
                    self._whole_lines(_DESCRIPTORS[output.stream], self._tagged(host, replace(output, data=b"")))

            asyncio.get_running_loop().call_later(_QUESTION_S, show)

    def _wipe(self) -> None:
        if self._transient:
            self._writers[2].write(2, b"\r\x1b[K")
            self._transient = self._writers[2].mid_line = False

    def _pass_through(self, descriptor: int, data: bytes) -> None:
        writer = self._writers[descriptor]
        if data:
            self._wipe()
        if writer.held and b"\n" in data:
            end = data.index(b"\n") + 1
            writer.write(descriptor, data[:end])
            self._release(descriptor)
            data = data[end:]
        writer.write(descriptor, data)

    def _whole_lines(self, descriptor: int, lines: bytes) -> None:
        """print() writes its newline separately, so rank 0 gets a moment to finish before its line is broken."""
        self._wipe()
        writer = self._writers[descriptor]
        if not writer.mid_line:
            writer.write(descriptor, lines)
            return
        writer.held.append((descriptor, lines))
        writer.held_bytes += len(lines)
        writer.timer = writer.timer or asyncio.get_running_loop().call_later(_HOLD_S, self._release, descriptor)

    def _release(self, descriptor: int) -> None:
        writer = self._writers[descriptor]
        if writer.timer:
            writer.timer.cancel()
        held, writer.held, writer.held_bytes, writer.timer = writer.held, [], 0, None
        if held and writer.mid_line:
            writer.write(descriptor, b"\n")
        for piece in held:
            writer.write(*piece)

    def _tagged(self, host: str, output: Output) -> bytes:
        unfinished = self._partial.setdefault((output.rank, output.stream), bytearray())
        unfinished += output.data
        ended = not output.data or len(unfinished) > MAX_LINE_BYTES
        end = len(unfinished) if ended else unfinished.rfind(b"\n", len(unfinished) - len(output.data)) + 1
        lines = bytes(unfinished[:end])
        del unfinished[:end]
        tag = f"[{host} rank {output.rank}] ".encode()
        shown = _last_drawings(lines) if b"\r" in lines else lines
        return tag + shown.removesuffix(b"\n").replace(b"\n", b"\n" + tag) + b"\n" if shown else b""


def _last_drawings(lines: bytes) -> bytes:
    """A progress bar returns to the line's start to draw itself again, which would wipe the tag out."""
    drawings = (line.split(b"\r") for line in lines.replace(_CURSOR_UP, b"").split(b"\n"))
    return b"\n".join(next((each for each in reversed(line) if each.strip()), b"") for line in drawings)
