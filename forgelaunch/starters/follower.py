"""A follower's half of the handshake. It then relays between the coordinator and its own node, and shows the output."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from pathlib import Path

from forgelaunch.host import interfaces
from forgelaunch.linux import NOTICE_SIGNALS
from forgelaunch.protocol import orders, updates
from forgelaunch.protocol.channel import SILENCE_WARNING_S, Channel, ChannelClosed, Envelope, beats
from forgelaunch.protocol.fault import (
    Fault,
    Faulted,
    FaultKind,
    internal_error,
    launcher_was_silent,
    own_process,
    refusal,
)
from forgelaunch.protocol.handshake import Welcome
from forgelaunch.protocol.report import Report, Status
from forgelaunch.protocol.tcp import WrongSecret, WrongToken
from forgelaunch.runs import folder
from forgelaunch.runs.events import EventStream, ScriptStarted
from forgelaunch.starters.meeting import Meeting
from forgelaunch.starters.process import Process
from forgelaunch.waiting import Tasks

_CLEAN_UP_S = 20.0
_VANISHED_S = 30.0
_MOST_NODES = 100

_REDIAL_S = 0.2
_LOOK_S = 1.0
_FIRST_NOTE_S = 3.0
TakeLead = Callable[[Meeting], Awaitable[bool]]


class Follower:
    def __init__(
        self,
        meeting: Meeting,
        node: tuple[Process, Channel],
        config: orders.NodeConfig,
        events: EventStream,
        *,
        start_node: Callable[[], Awaitable[tuple[Process, Channel]]],
        open_folder: Callable[[str], Awaitable[Path | None]],
        show: Callable[[updates.Output, Callable[[int], None]], None],
    ) -> None:
        """`open_folder` gets the run's id, and `show` some output with what to call once that is shown."""
        self._meeting, self._config, self._events = meeting, config, events
        self._start_node, self._open_folder, self._show = start_node, open_folder, show
        self._process, self._node = node
        self._tasks = Tasks(lambda error: self._fail(internal_error("in the launcher", error)))
        self._coordinator: Channel | None = None
        self._introduction: list[Envelope] | None = []
        """What the node has said unasked during the join, for a leader that is late or restarted. None after that."""
        self._missed: list[Envelope] | None = None  # while the node is being replaced
        self._is_welcome = self._has_node_left = False
        self._run_id = events.run_id
        self._folder: Path | None = None
        self._verdict: asyncio.Future[Report | None] = asyncio.get_running_loop().create_future()
        self.interrupted = False
        self.lost_coordinator = False
        self.heard_verdict = False
        """Whether the verdict is the coordinator's."""

    async def follow(self, join_timeout: float, take_lead: TakeLead) -> Report | None:
        """None if `take_lead` has succeeded meanwhile. The node has then been ended."""
        self._node.send(self._config)
        below = self._tasks.start(self._serve_node())
        others = [
            self._tasks.start(self._serve_coordinator(join_timeout, take_lead)),
            self._tasks.start(self._keep_heartbeat()),
        ]
        verdict = await self._verdict
        self._node.send(orders.Leave(Report(status=Status.OK)) if self.heard_verdict else orders.Quit(signal.SIGTERM))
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
        if self._introduction is not None and not is_heartbeat and envelope.request is None:
            self._introduction.append(envelope)
        if self._coordinator and not (is_heartbeat and self._coordinator.is_backed_up):
            self._coordinator.send_encoded(envelope.encode())

    async def _serve_node(self) -> None:
        """A node's workers outlive it, so another takes its place."""
        for _ in range(_MOST_NODES):
            await self._relay_from_node()
            if self._verdict.done() or self._introduction is not None or self._has_node_left:
                break
            missed = self._missed = []
            await self._process.end(0)
            self._process, self._node = await self._start_node()
            self._node.send(replace(self._config, is_successor=True))
            self._missed = None
            for envelope in missed:
                self._node.send_encoded(envelope.encode())
        what, log = "node process has died", self._process.errors()
        self._fail(own_process(FaultKind.LAUNCHER, self._meeting.host, what, detail=log))

    async def _relay_from_node(self) -> None:
        with contextlib.suppress(ChannelClosed):
            await self._node.receive_hello()
            while True:
                envelope = await self._node.receive()
                with self._losing_only_this():
                    self._take_from_node(envelope)

    def _take_from_node(self, envelope: Envelope) -> None:
        match envelope.message:
            case updates.Output() as output:
                self._show(output, lambda size: self._node.send(orders.Credit(size)))
            case updates.Signalled(number) if number in NOTICE_SIGNALS:
                pass  # the scheduler may signal our node as well as us, and we have passed that notice on
            case updates.Signalled():
                self._has_node_left = True
                self._pass_up(envelope)
            case updates.Orphaned():
                self._pass_up(envelope)
                self._fail(launcher_was_silent(self._config.orphan_timeout))
            case _:
                self._pass_up(envelope)

    @contextlib.contextmanager
    def _losing_only_this(self) -> Iterator[None]:
        """One message or beat that we mishandle must not cost the node."""
        try:
            yield
        except Exception as error:
            self._events.warn_of_error(error)

    async def _serve_coordinator(self, join_timeout: float, take_lead: TakeLead) -> None:
        try:
            while True:
                await self._relay_from(await Caller(self._meeting, take_lead, self._events.note).call(join_timeout))
        except NowLeading:
            self._conclude(None)
        except Faulted as error:
            self._fail(error.faults[0])
        except ChannelClosed as error:
            self._lose_coordinator(str(error))

    async def _relay_from(self, channel: Channel) -> None:
        """Returns if the leader has gone during the join, and so may be restarted. Raises ChannelClosed."""
        self._coordinator, self._is_welcome = channel, False
        for envelope in self._introduction or ():
            channel.send_encoded(envelope.encode())
        try:
            while True:
                envelope = await channel.receive()
                with self._losing_only_this():
                    await self._pass_down(envelope)
        except ChannelClosed:
            if not self._may_be_restarted():
                raise
        self._coordinator = None

    def _may_be_restarted(self) -> bool:
        """Whether a leader that has gone is worth calling again."""
        return self._introduction is not None and self._is_welcome and not self._meeting.started_by

    async def _pass_down(self, envelope: Envelope) -> None:
        if not isinstance(envelope.message, Welcome | updates.Heartbeat | orders.Prepare):
            self._introduction = None
        match envelope.message:
            case Welcome(run_id) if folder.is_run_id(run_id):
                self._is_welcome = True
                self._run_id, self._folder = run_id, await self._open_folder(run_id)
                self._events.run_id = run_id
            case orders.Leave(report):
                self.heard_verdict |= not self._verdict.done()
                self._conclude(report)
            case orders.Start() as start if self._folder:
                self._node.send(replace(start, run_folder=str(self._folder)), attempt=envelope.attempt)
            case orders.Release():
                self._events.emit(ScriptStarted(envelope.attempt or 0))
                self._node.send_encoded(envelope.encode())
            case updates.Heartbeat() | orders.NodeConfig() | Welcome():
                pass
            case _ if self._missed is not None and isinstance(envelope.message, orders.ForRanks):
                self._missed.append(envelope)
            case _:
                self._node.send_encoded(envelope.encode())

    async def _keep_heartbeat(self) -> None:
        """The node's own heartbeats go on to the coordinator, so that it hears nothing if either of us is frozen."""
        async for _ in beats():
            self._node.beat()
            with self._losing_only_this():
                if self._coordinator:
                    self._count_silence(self._coordinator)

    def _count_silence(self, coordinator: Channel) -> None:
        orphan_timeout, address = self._config.orphan_timeout, self._meeting.address
        coordinator.count_silence()
        if coordinator.silent_s > orphan_timeout:
            self._lose_coordinator(f"it has been silent for {orphan_timeout:g} s")
        elif coordinator.silent_s > _VANISHED_S and self._may_be_restarted():
            coordinator.abort()  # a pod can vanish without closing its connection
        elif coordinator.silent_s == SILENCE_WARNING_S:
            summary = f"The job's coordinator on {address} has been silent for {SILENCE_WARNING_S:g} s."
            fix = f"The workers go on for up to {orphan_timeout:g} s of silence (--orphan-timeout)."
            self._events.warn(Fault(FaultKind.SILENT, summary, fix, hosts=(address,)))

    def _lose_coordinator(self, how: str) -> None:
        summary = f"The job's coordinator on {self._meeting.address} was lost: {how}."
        fix = "The job cannot go on without it. Look at that host, and start the job again."
        self.lost_coordinator |= not self._verdict.done()
        self._fail(Fault(FaultKind.LOST, summary, fix, hosts=(self._meeting.address,)))

    def _fail(self, fault: Fault) -> None:
        self._conclude(self._so_far().ended_by(fault))

    def _so_far(self) -> Report:
        return replace(self._events.report, run_id=self._run_id)

    def _conclude(self, verdict: Report | None) -> None:
        if not self._verdict.done():
            self._verdict.set_result(verdict)


class NowLeading(Exception):
    """The meeting's address has turned out to be this host's, as it does when DNS comes late."""


class Caller:
    """Each address is called by itself, so that one which swallows packets does not hold up the right one."""

    def __init__(self, meeting: Meeting, take_lead: TakeLead, note: Callable[[str], None]) -> None:
        self._meeting, self._take_lead, self._note = meeting, take_lead, note
        self._answer: asyncio.Future[Channel] = asyncio.get_running_loop().create_future()
        self._calls: dict[str, asyncio.Task[None]] = {}
        self._errors: dict[str, OSError] = {}

    async def call(self, seconds: float) -> Channel:
        """Returns with our place claimed. Raises Faulted or NowLeading."""
        try:
            channel = await self._await_answer(seconds)
        finally:
            for task in self._calls.values():
                task.cancel()
        channel.send(self._meeting.claim())
        return channel

    async def _await_answer(self, seconds: float) -> Channel:
        began, note_at = time.monotonic(), _FIRST_NOTE_S
        place = f"{self._meeting.address}:{self._meeting.ports[0]}"
        if self._meeting.look_up and not await interfaces.resolve_within(self._meeting.address):
            self._meeting = await self._meeting.with_schedulers_address()
        while True:
            for address in set(self._meeting.addresses) - self._calls.keys():
                self._calls[address] = asyncio.create_task(self._keep_calling(address))
            await asyncio.wait([self._answer], timeout=min(_LOOK_S, max(0, began + seconds - time.monotonic())))
            if self._answer.done():
                return self._answer.result()
            if self._meeting.leads is None and await self._take_lead(self._meeting):
                raise NowLeading
            waited = time.monotonic() - began
            if waited >= seconds:
                summary = (
                    f"The first node (node rank 0), at {place}, did not answer within {seconds:g} s: {self._why()}."
                )
                fix = "Check that it was started, and can be reached from here. --master-addr gives its address."
                raise Faulted(Fault(FaultKind.ABSENT, summary, fix, hosts=(self._meeting.address,)))
            if waited > note_at:
                note_at = 2 * waited
                self._note(f"waiting for the first node at {place} ({waited:.0f} s): {self._why()}")
                self._meeting = await self._meeting.with_schedulers_address()

    async def _keep_calling(self, address: str) -> None:
        while not self._answer.done():
            try:
                channel = await self._meeting.dial(address)
            except OSError as error:
                self._errors[address] = error
                is_taken = isinstance(error, WrongToken) and len(self._meeting.ports) == 1
                if is_taken or (isinstance(error, WrongSecret) and error.is_final):
                    with contextlib.suppress(asyncio.InvalidStateError):
                        self._answer.set_exception(Faulted(refusal(f"At {address}:{self._meeting.ports[0]}, {error}.")))
                await asyncio.sleep(_REDIAL_S)
                continue
            if self._answer.done():
                channel.abort()
            else:
                self._answer.set_result(channel)

    def _why(self) -> str:
        error = self._errors.get(self._meeting.address)
        return (error.strerror or str(error) if error else "") or "no answer"
