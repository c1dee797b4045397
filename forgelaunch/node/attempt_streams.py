"""The input and output of one attempt's processes: torchrun, the gates and the workers."""

import contextlib
import functools
import os
from collections.abc import Callable

from forgelaunch.control.orders import Terminal
from forgelaunch.control.updates import TORCHRUN_RANK, Stream
from forgelaunch.diagnosis.evidence import Logged
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.node.context import NodeContext
from forgelaunch.node.logs import GateLog
from forgelaunch.node.pipes import OutputPipe
from forgelaunch.node.rank import Rank
from forgelaunch.worker.protocol import (
    GatePlace,
)

_STREAMS: dict[int, Stream] = {1: "out", 2: "err"}
_PROMPTS = (b"(Pdb) ", b"ipdb> ")


class AttemptStreams:
    def __init__(
        self,
        context: NodeContext,
        attempt: int,
        terminal: Terminal,
        send: Callable[[Logged], None],
        warn: Callable[[Fault], None],
    ) -> None:
        self._context, self._config, self._attempt = context, context.config, attempt
        self._send, self._warn = send, warn
        self._console_rank = self._config.debug_rank or 0
        self._input: int | None = None
        self._console = [OutputPipe(context.relay, (attempt, TORCHRUN_RANK, stream)) for stream in _STREAMS.values()]
        self.torchrun_log = OutputPipe(context.relay, None)
        self.terminal = terminal

    @property
    def torchrun_descriptors(self) -> list[int]:
        return [pipe.descriptor for pipe in (*self._console, self.torchrun_log)]

    def close(self) -> None:
        for pipe in (*self._console, self.torchrun_log):
            pipe.close()
        self.type_in(b"")

    def type_in(self, data: bytes) -> None:
        if self._input is not None and data:
            with contextlib.suppress(OSError):
                os.write(self._input, data)
        elif self._input is not None:
            os.close(self._input)
            self._input = None

    def pipe_gate(self, rank: Rank, place: GatePlace | None) -> OutputPipe:
        """The gate's output is shown only in a probe, and only if the user has asked for NCCL's log."""
        if rank.gate_pipe:
            rank.gate_pipe.close()
        log = rank.gate_log = GateLog()

        def scan(data: bytes) -> None:
            if place and log.feed(data):
                self._send(Logged(rank.number, log.text(), place.gate.name))

        asked = self._context.environment.nccl_settings().get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
        shown = asked and self._config.entry is None
        rank.gate_pipe = OutputPipe(
            self._context.relay, (self._attempt, rank.number, "err") if shown else None, on_data=scan
        )
        return rank.gate_pipe

    def open_stdin(self, rank: int) -> int:
        if self._config.debug_rank not in (None, rank):  # or they would take what is typed for that one
            return os.open(os.devnull, os.O_RDONLY)
        if self._config.stdin == "relayed" and rank == self._console_rank:
            reading, self._input = os.pipe()
            os.set_blocking(self._input, False)
            return reading
        return os.dup(0) if self._config.stdin == "inherited" else os.open(os.devnull, os.O_RDONLY)

    def pipe_rank(self, rank: Rank) -> None:
        """Replace the streams that the stand-in merely inherited. Those that torchrun redirected stay."""
        has_console = rank.number == self._console_rank or self._config.raw_console
        may_merge = has_console and self.terminal.is_one_file
        for number, inherited in ((1, self._console[0]), (2, self.torchrun_log)):
            if not os.path.sameopenfile(rank.streams[number], inherited.descriptor):
                may_merge = False
            elif number == 2 and may_merge:
                rank.merge_streams()
            else:
                stream = _STREAMS[number]
                on_terminal = stream in self.terminal.streams and has_console
                source, scan = (self._attempt, rank.number, stream), functools.partial(self._scan, rank, number)
                rank.redirect(number, OutputPipe(self._context.relay, source, terminal=on_terminal, on_data=scan))
        rank.resize(self.terminal)

    def _scan(self, rank: Rank, descriptor: int, data: bytes) -> None:
        if rank.number != self._console_rank and any(prompt in data for prompt in _PROMPTS):
            summary = f"Rank {rank.number} on {self._config.host} is at a breakpoint, and does not have the terminal."
            fix = f"To type there, run with --debug-rank {rank.number}."
            self._warn(Fault(FaultKind.DEBUGGER, summary, fix, hosts=(self._config.host,), ranks=(rank.number,)))
        if rank.scan(descriptor, data):
            self._send(Logged(rank.number, rank.nccl_errors.text(), alarm=rank.nccl_errors.from_watchdog))
