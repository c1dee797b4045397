"""Asking this host's GPUs before an attempt, and following them and the InfiniBand ports through it."""

import asyncio
import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from forgelaunch.diagnosis import hardware
from forgelaunch.host import nvml
from forgelaunch.node.children import Child, Children
from forgelaunch.node.relay import OutputPipe, Relay
from forgelaunch.node.scanning import Lines
from forgelaunch.protocol import codec
from forgelaunch.protocol.evidence import Gpu, HardwareEvent, HardwareReading, Nvml
from forgelaunch.protocol.fault import Fault, FaultKind, about_host, own_process
from forgelaunch.protocol.orders import HARDWARE_S, NodeConfig
from forgelaunch.text import ending_text
from forgelaunch.waiting import Tasks, wait_event

_READER = "forgelaunch.host.hardware_reader"
_MOST_EVENTS = 50


class HardwareWatch:
    def __init__(self, config: NodeConfig, gpus: Sequence[Gpu], warn: Callable[[Fault], None]) -> None:
        """`gpus` are the job's, as they were before the attempt."""
        self._config, self._warn = config, warn
        self._last = HardwareReading(tuple(gpus))
        self._events: dict[str, tuple[float, HardwareEvent]] = {}
        self._warned_of: set[tuple[str, bool, bool]] = set()
        self._lines = Lines(1 << 20)
        self._heard, self._answered = asyncio.Event(), asyncio.Event()
        self._has_begun = False
        self._running: tuple[Child, OutputPipe, asyncio.Task[None]] | None = None

    def start(
        self, children: Children, relay: Relay, tasks: Tasks, variables: Mapping[str, str], entries: Sequence[str]
    ) -> None:
        pipe = OutputPipe(relay, None, on_data=self._take)
        command, output = [sys.executable, "-m", _READER, *entries], (pipe.descriptor, subprocess.DEVNULL)
        reader = children.spawn(command, folder="/", variables=variables, output=output, on_end=self._ended)
        self._running = reader, pipe, tasks.start(self._keep_deadline(reader))

    async def recent_events(self) -> tuple[HardwareEvent, ...]:
        """After a fresh reading, if one comes in time."""
        if self._running and self._running[0].code is None:
            if not self._has_begun:  # until then the signal would end it
                await wait_event(self._heard, HARDWARE_S / 2)
            if self._has_begun:
                self._answered.clear()
                self._running[0].signal(signal.SIGUSR1, group=False)
                await wait_event(self._answered, HARDWARE_S / 2)
        return tuple(replace(event, age_s=time.monotonic() - at) for at, event in self._events.values())

    def gpus(self) -> Sequence[Gpu]:
        """As last read."""
        return self._last.gpus

    def stop(self) -> int:
        """Returns the reader's id. Nobody waits for it, since it may be stuck in the driver."""
        if self._running is None:
            return 0
        (reader, pipe, deadline), self._running = self._running, None
        deadline.cancel()
        reader.signal(signal.SIGKILL, group=True)
        pipe.close()
        return reader.pid

    @property
    def pid(self) -> int:
        """The reader's; 0 if there is none."""
        return self._running[0].pid if self._running and self._running[0].code is None else 0

    def _ended(self, code: int) -> None:
        if self._running and not self._running[0].was_killed:
            what = f"process that reads the hardware {ending_text(code)}"
            self._warn(own_process(FaultKind.WATCH, self._config.host, what, "The job goes on, with that unwatched."))

    async def _keep_deadline(self, reader: Child) -> None:
        seconds = self._config.nvml_timeout + HARDWARE_S
        while await wait_event(self._heard, seconds):
            self._heard.clear()
        if reader.code is None:
            reader.signal(signal.SIGKILL, group=True)
            said = f"has a driver that has given no answer for {seconds:g} s, so its hardware is no longer watched."
            self._warn(about_host(FaultKind.GPU, self._config.host, said, "Nothing was stopped. Try nvidia-smi there."))

    def _take(self, data: bytes) -> None:
        for line in self._lines.complete(data).splitlines():
            with contextlib.suppress(codec.WireError):
                self._compare(codec.load(HardwareReading, codec.parse(line)))

    def _compare(self, reading: HardwareReading) -> None:
        for event in hardware.changes(self._last, reading):
            if event.check not in self._config.skipped_checks:
                self._note(event)
        self._last, self._has_begun = reading, True
        self._heard.set()
        if reading.is_answer:
            self._answered.set()

    def _note(self, event: HardwareEvent) -> None:
        """A counter that keeps growing is told of once."""
        self._events.pop(event.what, None)
        self._events[event.what] = time.monotonic(), event
        if len(self._events) > _MOST_EVENTS:
            del self._events[min(self._events, key=lambda what: self._events[what][1].is_damaging)]
        if (likeness := (event.check, event.is_damaging, event.is_applications)) not in self._warned_of:
            self._warned_of.add(likeness)
            self._warn(hardware.warning(self._config.host, event))


async def ask_nvml(
    children: Children, relay: Relay, variables: Mapping[str, str], entries: Sequence[str], seconds: float
) -> Nvml:
    """With no `entries`, all GPUs are asked."""
    output = bytearray()
    pipe = OutputPipe(relay, None, on_data=output.extend)
    child = children.spawn(
        [sys.executable, "-m", nvml.__name__, *entries],
        folder="/",
        variables=variables,
        output=(pipe.descriptor, subprocess.DEVNULL),
    )
    try:
        if not await wait_event(child.ended, seconds):
            return Nvml(timed_out_s=seconds)
        pipe.drain()
        return codec.load(Nvml, codec.parse(bytes(output)))
    except codec.WireError:
        return Nvml(error=f"the query {ending_text(child.code or 0)}")
    finally:
        child.signal(signal.SIGKILL, group=True)
        pipe.close()
