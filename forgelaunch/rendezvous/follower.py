"""A follower's half of the handshake. It then relays between the coordinator and its own node, and shows the output."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from forgelaunch.control import heartbeat, orders, updates
from forgelaunch.control.channel import Channel, ChannelClosed
from forgelaunch.control.envelope import Envelope
from forgelaunch.control.handshake import Welcome
from forgelaunch.control.tcp import WrongToken
from forgelaunch.diagnosis.fault import Fault, FaultKind, internal_error, launcher_was_silent, refusal
from forgelaunch.linux import NOTICE_SIGNALS
from forgelaunch.rendezvous.meeting import Meeting
from forgelaunch.runs import folder
from forgelaunch.runs.report import BAD_INPUT, UNHEALTHY, Report, Status
from forgelaunch.runs.stream import EventStream
from forgelaunch.starters.process import Process
from forgelaunch.waiting import Tasks, wait_for

_REDIAL_S = 0.2
_CLEAN_UP_S = 20.0
_HEARTBEAT = Envelope(updates.Heartbeat()).encode()


class Follower:
    def __init__(
        self,
        meeting: Meeting,
        node: tuple[Process, Channel],
        config: orders.NodeConfig,
        events: EventStream,
        *,
        open_folder: Callable[[str], Awaitable[Path | None]],
        show: Callable[[updates.Output, Callable[[int], None]], None],
    ) -> None:
        """`open_folder` gets the run's id, and `show` some output with what to call once that is shown."""
        self._meeting, self._config, self._events = meeting, config, events
        self._open_folder, self._show = open_folder, show
        self._process, self._node = node
        self._tasks = Tasks(lambda error: self._fail(internal_error("in the launcher", error)))
        self._coordinator: Channel | None = None
        self._backlog: list[Envelope] = []
        self._run_id = events.run_id
        self._folder: Path | None = None
        self._verdict: asyncio.Future[Report] = asyncio.get_running_loop().create_future()
        self.interrupted = False
        self.heard_verdict = False
        """Whether the verdict is the coordinator's."""

    async def follow(self, join_timeout: float) -> Report:
        self._node.send(self._config)
        below = self._tasks.start(self._serve_node())
        others = [self._tasks.start(self._serve_coordinator(join_timeout)), self._tasks.start(self._keep_heartbeat())]
        verdict = await self._verdict
        self._node.send(orders.Finish(Report(status=Status.OK)) if self.heard_verdict else orders.Quit(signal.SIGTERM))
        await asyncio.wait([below], timeout=self._config.shutdown_timeout + _CLEAN_UP_S)
        await self._process.end(1)
        for task in others:
            task.cancel()
        if self._coordinator:
            await self._coordinator.close()
        return verdict

    def interrupt(self, number: int) -> None:
        forced = self.interrupted and number == signal.SIGINT
        self._node.send(orders.Quit(signal.SIGKILL if forced else number))
        self.interrupted = True
        self._conclude(replace(self._so_far(), status=Status.INTERRUPTED, exit_code=128 + number))

    def notice(self, number: int) -> None:
        self._pass_up(Envelope(updates.Signalled(number)))

    def _pass_up(self, envelope: Envelope) -> None:
        is_heartbeat = isinstance(envelope.message, updates.Heartbeat)
        if self._coordinator is None:
            self._backlog += [] if is_heartbeat else [envelope]
        elif not (is_heartbeat and self._coordinator.is_backed_up):
            self._coordinator.send_encoded(envelope.encode())

    async def _serve_node(self) -> None:
        with contextlib.suppress(ChannelClosed):
            await self._node.receive_hello()
            while True:
                envelope = await self._node.receive()
                match envelope.message:
                    case updates.Output() as output:
                        self._show(output, lambda size: self._node.send(orders.Credit(size)))
                    case updates.Signalled(number) if number in NOTICE_SIGNALS:
                        pass  # the scheduler may signal our node as well as us, and we have passed that notice on
                    case updates.Orphaned():
                        self._pass_up(envelope)
                        self._fail(launcher_was_silent(self._config.orphan_timeout))
                    case _:
                        self._pass_up(envelope)
        host = self._meeting.host
        self._fail(Fault(FaultKind.LOST, f"{host} has lost its node process.", "", self._process.errors(), (host,)))

    async def _serve_coordinator(self, join_timeout: float) -> None:
        if not (channel := await self._call(join_timeout)):
            return
        self._coordinator = channel
        for envelope in self._backlog:
            self._pass_up(envelope)
        try:
            while True:
                await self._pass_down(await channel.receive())
        except ChannelClosed as error:
            self._lose_coordinator(str(error))

    async def _pass_down(self, envelope: Envelope) -> None:
        match envelope.message:
            case Welcome(run_id) if folder.is_run_id(run_id):
                self._run_id, self._folder = run_id, await self._open_folder(run_id)
            case orders.Finish(report):
                self.heard_verdict |= not self._verdict.done()
                self._conclude(report)
            case orders.Start() as start if self._folder:
                self._node.send(replace(start, run_folder=str(self._folder)), attempt=envelope.attempt)
            case updates.Heartbeat() | orders.NodeConfig() | Welcome():
                pass
            case _:
                self._node.send_encoded(envelope.encode())

    async def _keep_heartbeat(self) -> None:
        """The node's own heartbeats go on to the coordinator, so that it hears nothing if either of us is frozen."""
        orphan_timeout, address = self._config.orphan_timeout, self._meeting.address
        async for _ in heartbeat.beats():
            self._node.beat(_HEARTBEAT)
            if self._coordinator is None:
                continue
            self._coordinator.count_silence()
            if self._coordinator.silent_s > orphan_timeout:
                self._lose_coordinator(f"it has been silent for {orphan_timeout:g} s")
            elif self._coordinator.silent_s == heartbeat.WARNING_S:
                summary = f"The job's coordinator on {address} has been silent for {heartbeat.WARNING_S:g} s."
                fix = f"The workers go on for up to {orphan_timeout:g} s of silence (--orphan-timeout)."
                self._events.warn(Fault(FaultKind.SILENT, summary, fix, hosts=(address,)))

    async def _call(self, seconds: float) -> Channel | None:
        meeting = self._meeting
        place, began, said_at = f"{meeting.address}:{meeting.ports[0]}", time.monotonic(), 1.5
        while True:
            try:
                return await wait_for(meeting.claim_place(), seconds - (time.monotonic() - began))
            except OSError as error:
                why, waited = error.strerror or str(error) or "no answer", time.monotonic() - began
                if isinstance(error, WrongToken) and len(meeting.ports) == 1:
                    self._fail(refusal(f"At {place}, {why}."))
                    return None
                if waited + _REDIAL_S >= seconds:
                    summary = f"The first node (node rank 0), at {place}, did not answer within {seconds:g} s: {why}."
                    fix = "Check that it was started, and can be reached from here."
                    self._fail(Fault(FaultKind.ABSENT, summary, fix, hosts=(meeting.address,)))
                    return None
                if waited > 2 * said_at:
                    said_at = waited
                    self._events.note(f"waiting for the first node at {place} ({waited:.0f} s): {why}")
            await asyncio.sleep(_REDIAL_S)

    def _lose_coordinator(self, how: str) -> None:
        summary = f"The job's coordinator on {self._meeting.address} was lost: {how}."
        fix = "The job cannot go on without it. Look at that host, and start the job again."
        self._fail(Fault(FaultKind.LOST, summary, fix, hosts=(self._meeting.address,)))

    def _fail(self, fault: Fault) -> None:
        status, code = (Status.FAILED, BAD_INPUT) if fault.kind == FaultKind.INPUT else (Status.UNHEALTHY, UNHEALTHY)
        self._conclude(replace(self._so_far(), status=status, exit_code=code, fault=fault, faults=(fault,)))

    def _so_far(self) -> Report:
        return replace(self._events.report, run_id=self._run_id)

    def _conclude(self, verdict: Report) -> None:
        if not self._verdict.done():
            self._verdict.set_result(verdict)
