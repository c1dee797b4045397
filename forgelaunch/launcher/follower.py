"""A launcher whose coordinator is elsewhere. It passes messages to and from its own node, and shows the output."""

import asyncio
import contextlib
import signal
import time
from dataclasses import replace

from forgelaunch.control import messages as m
from forgelaunch.control.channel import HEARTBEAT_S, Channel, ChannelClosed
from forgelaunch.control.tcp import WrongToken
from forgelaunch.coordinator.cluster import View
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.launcher import signals
from forgelaunch.launcher.console import Console
from forgelaunch.launcher.records import Records
from forgelaunch.launcher.request import Request
from forgelaunch.linux import NOTICE_SIGNALS
from forgelaunch.runs import folder
from forgelaunch.runs.report import BAD_INPUT, UNHEALTHY, Report
from forgelaunch.starters import local
from forgelaunch.starters.meeting import Meeting
from forgelaunch.waiting import patiently

_REDIAL_S = 0.2


class Follower:
    def __init__(
        self, request: Request, meeting: Meeting, console: Console, view: View, records: Records, base: Report
    ) -> None:
        self._request, self._meeting, self._base = request, meeting, base
        self._console, self._view, self._records = console, view, records
        self._coordinator: Channel | None = None
        self._backlog: list[object] = []
        self._interrupted = False
        self._verdict: asyncio.Future[Report] = asyncio.get_running_loop().create_future()
        self.heard_verdict = False

    async def follow(self) -> Report:
        settings = self._request.settings
        process, self._node = await local.start()
        self._node.send(self._request.job(self._request.plan.hosts[0], "local"))
        signals.handle(settings, self._interrupt, lambda number: self._pass_up(m.Signalled(number)))
        below, above = asyncio.create_task(self._serve_node()), asyncio.create_task(self._serve_coordinator())
        lost = Fault("lost", f"{self._meeting.host} has lost its node process.", hosts=(self._meeting.host,))
        below.add_done_callback(lambda _: self._fail(replace(lost, detail=process.errors())))
        await self._verdict
        self._node.send(m.Quit(signal.SIGTERM) if not self.heard_verdict else m.Finish(Report(status="ok")))
        await asyncio.wait([below], timeout=settings.shutdown_timeout + 20)
        await process.end(1)
        above.cancel()
        if self._coordinator:
            await self._coordinator.close()
        ended = self._verdict.result()
        if self._records.folder:
            ended = replace(ended, run_dir=str(self._records.folder))
        # On a shared disk the folder is the coordinator's, and so is the report in it.
        own_folder = bool(self._records.folder and not (self._records.folder / folder.REPORT).exists())
        # srun signals every task, and the coordinator then has the fuller story.
        if self.heard_verdict or not (self._meeting.names and self._interrupted):
            self._records.write(ended, in_folder=own_folder)
        return ended

    def _interrupt(self, number: int) -> None:
        forced = self._interrupted and number == signal.SIGINT
        self._node.send(m.Quit(signal.SIGKILL if forced else number))
        self._interrupted = True
        self._conclude(replace(self._base, status="interrupted", exit_code=128 + number))

    def _pass_up(self, message: object) -> None:
        if self._coordinator:
            self._coordinator.send(message)
        elif not isinstance(message, m.Pulse):
            self._backlog.append(message)

    async def _serve_node(self) -> None:
        with contextlib.suppress(ChannelClosed):
            await self._node.receive_hello()
            while True:
                message = await self._node.receive()
                if isinstance(message, m.Output):
                    self._console.take(self._meeting.host, message, self._node.send)
                # SLURM may signal our node as well as us, and the coordinator has had that notice from us.
                elif not (isinstance(message, m.Signalled) and message.signal in NOTICE_SIGNALS):
                    self._pass_up(message)

    async def _serve_coordinator(self) -> None:
        meeting, patience = self._meeting, self._request.settings.heartbeat_timeout
        if not (channel := await self._call()):
            return
        self._coordinator = channel
        for message in self._backlog:
            channel.send(message)
        try:
            while not isinstance(message := await patiently(channel.receive(), patience + HEARTBEAT_S), m.Finish):
                self._pass_down(message)
            self.heard_verdict = not self._verdict.done()
            self._conclude(message.report)
        except (ChannelClosed, TimeoutError) as error:
            how = str(error) or f"it has been silent for {patience:g} s"
            summary = f"The job's coordinator on {meeting.address} was lost: {how}."
            fix = "The job cannot go on without it. Look at that host, and start the job again."
            self._fail(Fault("lost", summary, fix, hosts=(meeting.address,)))

    def _pass_down(self, message: object) -> None:
        if isinstance(message, m.Welcome) and folder.is_run_id(message.run_id):
            self._base = replace(self._base, run_id=message.run_id)
            self._console.logs = self._records.open(message.run_id)
        elif isinstance(message, m.Start) and self._records.folder:
            self._node.send(replace(message, run_folder=str(self._records.folder)))
        elif not isinstance(message, m.Pulse | m.Job):
            self._node.send(message)

    async def _call(self) -> Channel | None:
        meeting, request = self._meeting, self._request
        seconds = min(request.settings.join_timeout, 0.8 * request.timeout_s if request.timeout_s else float("inf"))
        place, began, said_at = f"{meeting.address}:{meeting.ports[0]}", time.monotonic(), 1.5
        while True:
            try:
                return await patiently(meeting.call(), seconds - (time.monotonic() - began))
            except OSError as error:
                why, waited = error.strerror or str(error) or "no answer", time.monotonic() - began
                if isinstance(error, WrongToken) and len(meeting.ports) == 1:
                    self._fail(Fault("input", f"At {place}, {why}."), BAD_INPUT)
                    return None
                if waited + _REDIAL_S >= seconds:
                    summary = f"The first node (node rank 0), at {place}, did not answer within {seconds:g} s: {why}."
                    fix = "Check that it was started, and can be reached from here."
                    self._fail(Fault("absent", summary, fix, hosts=(meeting.address,)))
                    return None
                if waited > 2 * said_at:
                    said_at = waited
                    self._view.say(f"waiting for the first node at {place} ({waited:.0f} s): {why}")
            await asyncio.sleep(_REDIAL_S)

    def _fail(self, fault: Fault, code: int = UNHEALTHY) -> None:
        status = "unhealthy" if code == UNHEALTHY else "failed"
        self._conclude(replace(self._base, status=status, exit_code=code, fault=fault, faults=(fault,)))

    def _conclude(self, ended: Report) -> None:
        if not self._verdict.done():
            self._verdict.set_result(ended)
