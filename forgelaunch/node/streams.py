"""The input and output of one attempt's torchrun and workers."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable, Sequence

from forgelaunch import linux
from forgelaunch.node import custody
from forgelaunch.node.context import NodeContext
from forgelaunch.node.custody import Custody, RankRecord
from forgelaunch.node.rank import Rank
from forgelaunch.node.relay import OutputPipe
from forgelaunch.node.torchrun import Torchrun
from forgelaunch.protocol import codec
from forgelaunch.protocol.evidence import Logged
from forgelaunch.protocol.fault import DEBUGGER_FIX, Fault, FaultKind
from forgelaunch.protocol.local import Hold
from forgelaunch.protocol.orders import Terminal
from forgelaunch.protocol.updates import PROMPTS, TORCHRUN_RANK, Stream
from forgelaunch.runs.paths import RunPaths

_FIRST_LOOK_S, _LONGEST_LOOK_S = 0.001, 0.25
_STREAMS: dict[int, Stream] = {1: "out", 2: "err"}


class AttemptStreams:
    def __init__(
        self,
        context: NodeContext,
        attempt: int,
        terminal: Terminal,
        send: Callable[[Logged], None],
        held: Custody | None,
    ) -> None:
        self._context, self._config, self._attempt, self._send = context, context.config, attempt, send
        self._console_rank = self._config.debug_rank or 0
        self._input = next(iter(held.descriptors(custody.INPUT)), None) if held else None
        self._reading: int | None = None
        self._torchrun: Torchrun | None = None
        ends = held.descriptors(custody.CONSOLE) if held else []
        self.console = [
            OutputPipe(context.relay, (attempt, TORCHRUN_RANK, "out"), ends=ends[0:2]),
            OutputPipe(context.relay, (attempt, TORCHRUN_RANK, "err"), ends=ends[2:4]),
        ]
        """What torchrun itself prints for --tee."""
        self.torchrun_log = OutputPipe(context.relay, None, ends=ends[4:6])
        self.terminal = terminal

    @property
    def console_bytes(self) -> int:
        return sum(pipe.bytes_read for pipe in self.console)

    def close(self) -> None:
        for pipe in (*self.console, self.torchrun_log):
            pipe.close()
        self.type_in(b"")
        if self._reading is not None:
            os.close(self._reading)

    def type_in(self, data: bytes) -> None:
        if self._input is not None and data:
            with contextlib.suppress(OSError):
                os.write(self._input, data)
        elif self._input is not None:
            os.close(self._input)
            self._input = None
            if self._torchrun:
                self._torchrun.send(Hold(custody.INPUT))

    async def pipe_in(self, data: bytes) -> bool:
        """True once rank 0 has read it. What is still in the pipe is this same piece, from the node before."""
        if self._input is not None and not linux.unread_bytes(self._input):
            self.type_in(data)
        pause_s = _FIRST_LOOK_S
        while self._input is not None and linux.unread_bytes(self._input):
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_LOOK_S)
        return self._input is not None

    def entrust(self, torchrun: Torchrun, ranks: Sequence[Rank], paths: RunPaths) -> None:
        """With torchrun holding the pipes, they outlive this node. While there is none, it reads them into files."""
        self._torchrun = torchrun
        ends = [end for pipe in (*self.console, self.torchrun_log) for end in pipe.ends]
        torchrun.send(Hold(custody.CONSOLE, spill_paths=dict.fromkeys("024", os.devnull)), ends)
        torchrun.send(Hold(custody.INPUT), [] if self._input is None else [self._input])
        for rank in ranks:
            is_merged = len(set(rank.pipes.values())) < len(rank.pipes)
            piped = (1,) if is_merged else tuple(rank.pipes)
            record = codec.dumps(RankRecord(rank.number, rank.environment, piped, is_merged))
            spills = {
                str(3 + index): str(paths.unwatched_log(self._attempt, rank.number)) for index in range(len(piped))
            }
            readings = [rank.pipes[number].ends[0] for number in piped]
            torchrun.send(Hold(f"rank {rank.number}", record, rank.worker.pid, spills), [*rank.streams, *readings])

    def take_over(self, torchrun: Torchrun, rank: Rank, record: RankRecord, readings: Sequence[int]) -> None:
        self._torchrun = torchrun
        for number, reading in zip(record.piped, readings, strict=True):
            self._pipe(rank, number, ends=(reading, os.dup(rank.streams[number])))
        if record.is_merged:
            rank.merge_streams()

    def open_stdin(self, rank: int) -> int:
        if self._config.debug_rank not in (None, rank):  # or they would take what is typed for that one
            return os.open(os.devnull, os.O_RDONLY)
        # The ranks share what is typed, as they would a terminal.
        if self._config.stdin == "relayed" or (self._config.stdin == "piped" and rank == 0):
            if self._reading is None:
                self._reading, self._input = os.pipe()
                os.set_blocking(self._input, False)
            return os.dup(self._reading)
        return os.dup(0) if self._config.stdin == "inherited" else os.open(os.devnull, os.O_RDONLY)

    def pipe_rank(self, rank: Rank) -> None:
        """Replace the streams that the worker has merely inherited from torchrun. Those that it redirected stay."""
        may_merge = self._has_console(rank) and self.terminal.is_one_file
        for number, inherited in ((1, self.console[0]), (2, self.torchrun_log)):
            if not os.path.sameopenfile(rank.streams[number], inherited.descriptor):
                may_merge = False
            elif number == 2 and may_merge:
                rank.merge_streams()
            else:
                self._pipe(rank, number)
        rank.resize(self.terminal)

    def _all_have_the_terminal(self) -> bool:
        has_one = self._config.stdin == "relayed" or (self._config.stdin == "inherited" and os.isatty(0))
        return has_one and self._config.debug_rank is None

    def _has_console(self, rank: Rank) -> bool:
        return rank.number == self._console_rank or self._config.raw_console

    def _pipe(self, rank: Rank, number: int, ends: Sequence[int] = ()) -> None:
        stream = _STREAMS[number]
        on_terminal = stream in self.terminal.streams
        source, scan = (self._attempt, rank.number, stream), functools.partial(self._scan, rank, number)
        rank.redirect(number, OutputPipe(self._context.relay, source, terminal=on_terminal, on_data=scan, ends=ends))

    def _scan(self, rank: Rank, descriptor: int, data: bytes) -> None:
        if data.endswith(PROMPTS) and rank.number != self._console_rank and not self._all_have_the_terminal():
            summary = f"Rank {rank.number} on {self._config.host} is at a breakpoint, and does not have the terminal."
            fix = DEBUGGER_FIX.format(rank=rank.number)
            self._context.warn(
                Fault(FaultKind.DEBUGGER, summary, fix, hosts=(self._config.host,), ranks=(rank.number,))
            )
        if rank.scan(descriptor, data):
            self._send(Logged(rank.number, rank.nccl_errors.text(), alarm=rank.nccl_errors.from_watchdog))
