"""A node's main loop: it carries out the coordinator's orders, and cleans up however it ends."""

import asyncio
import contextlib
import os
import random
import signal
from collections.abc import Iterator

from forgelaunch import linux
from forgelaunch.control import heartbeat, orders, updates
from forgelaunch.control.channel import Channel, ChannelClosed
from forgelaunch.control.envelope import Envelope
from forgelaunch.diagnosis.fault import (
    Fault,
    Faulted,
    FaultKind,
    about_host,
    has,
    host_fault,
    internal_error,
    invariant,
)
from forgelaunch.network import links
from forgelaunch.network.choice import Offer
from forgelaunch.network.reach import reach
from forgelaunch.node import attempt_files, entry, environment, folder_checks, inventory, pace, script, site_checks
from forgelaunch.node.attempt import LocalAttempt
from forgelaunch.node.children import Children
from forgelaunch.node.compile_cache import CompileCache
from forgelaunch.node.context import NodeContext
from forgelaunch.node.environment import Environment
from forgelaunch.node.inspection import Inspector
from forgelaunch.node.preparation import Preparation
from forgelaunch.node.relay import Relay
from forgelaunch.node.scratch import Scratch
from forgelaunch.node.start_memory import StartMemory
from forgelaunch.node.template import Listener, Template
from forgelaunch.waiting import Tasks, in_thread
from forgelaunch.worker.protocol import ImportedTooEarly, OwnImports, WorkerReport, WorkerWarning

_RESULT_KEPT_S = 24 * 3600.0


class CannotObey(Exception):
    """An order does not fit the node's state."""


class Supervisor:
    def __init__(self, channel: Channel, config: orders.NodeConfig) -> None:
        self._channel, self._config = channel, config
        self._tasks = Tasks(self._warn_of_error)
        self._relay = Relay(channel.send, config.host)
        self._responder = links.Responder(patience_s=60)
        self._terminal = config.terminal
        self._scratch = Scratch()
        self._compile_cache = CompileCache(config, self._tasks, self._warn)
        self._context: NodeContext | None = None
        self._preparing: asyncio.Task[None] | None = None
        self._ready: updates.Ready | None = None
        self._attempt: LocalAttempt | None = None
        self._counters = heartbeat.CounterSchedule()
        self._spares_leftovers = False
        self._leave_on: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        """The signal with which the workers are stopped once the node is to leave."""

    async def serve(self) -> None:
        self._tasks.catch_callback_errors()
        self._tasks.start(self._listen())
        self._tasks.start(self._keep_heartbeat())
        setting_up = self._tasks.start(self._set_up())
        try:
            number = await self._leave_on
            setting_up.cancel()
            if attempt := self._attempt:
                await attempt.stop(number, self._config.shutdown_timeout)
                await self._close_attempt(spare_leftovers=False)
        finally:
            if self._context:
                self._context.template.discard()
            if not self._spares_leftovers:
                linux.kill_all()
            with contextlib.suppress(TimeoutError):
                await in_thread(self._scratch.remove, 2)
            await self._channel.close()

    def on_signal(self, number: int) -> None:
        self._channel.send(updates.Signalled(number))
        if number == signal.SIGKILL and self._attempt:
            self._attempt.kill()
        if number not in linux.NOTICE_SIGNALS:
            self._leave(number)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self._channel.send(updates.Suspended())
        stopped = linux.stop_all(self._context.children.descendants if self._context else linux.own_descendants)
        try:
            yield
        finally:
            for pid in stopped:
                linux.send(pid, signal.SIGCONT)

    async def _set_up(self) -> None:
        try:
            self._channel.send(await self._take_inventory())
        except Faulted as error:
            self._channel.send(updates.NodeError(error.faults[0]))
        except Exception as error:
            said = invariant(f" cannot set the job up: {error}")
            self._channel.send(updates.NodeError(host_fault(FaultKind.HOST, self._config.host, said)))

    def _read_disks(self) -> tuple[Environment, orders.NodeConfig, StartMemory]:
        built = environment.build(self._config, os.environ)
        built = self._compile_cache.placed_in(built)
        config = entry.settle(self._config, built.variables)
        script.check_present(config, built.variables)
        return built, config, StartMemory(config)

    async def _take_inventory(self) -> updates.Inventory:
        await folder_checks.check_working_folder(self._config, self._warn)
        built, config, known = await in_thread(self._read_disks)
        machine = inventory.machine(built)
        children = Children(self._take_report)
        template = Template(config, known, children, self._relay, Listener(self._warn, self._note, self._template_died))
        preparation = Preparation(config, built, template, children, self._relay, self._warn)
        self._context = NodeContext(
            config=config,
            environment=built,
            children=children,
            template=template,
            preparation=preparation,
            compile_cache=self._compile_cache,
            relay=self._relay,
            channel=self._channel,
            inspector=Inspector(config.host, self._relay),
            profiler=pace.Profiler(preparation.ask_gpus),
            tasks=self._tasks,
            has_infiniband=bool(machine.active_ports()),
        )
        if not config.without_torch:
            preparation.start_importing()  # the slowest step, so the network is checked while it runs
            self._compile_cache.start(built.variables)

        def look_around() -> Offer:
            self._scratch.create()
            return inventory.offer(config, built)

        offer = await in_thread(look_around)
        for warning in built.warnings:
            self._warn(warning)
        if self._scratch.refused:
            said = has(f"a link or another user's folder at {self._scratch.refused}, so it is not used.")
            self._warn(about_host(FaultKind.HOST, config.host, said, "Have it removed."))
        await self._responder.start()
        port, key = self._responder.port, self._responder.key
        reads_stdin = config.stdin == "inherited"
        return updates.Inventory(linux.namespace_id("net"), offer, port, key, machine, preparation.workers, reads_stdin)

    async def _listen(self) -> None:
        with contextlib.suppress(ChannelClosed):
            while True:
                envelope = await self._channel.receive()
                self._relay.launcher_is_silent(False)
                with self._refusing_on_error(envelope):
                    await self._obey(envelope)
        self._relay.discard_from_now()
        self._leave(signal.SIGTERM)

    async def _keep_heartbeat(self) -> None:
        async for _ in heartbeat.beats():
            self._channel.beat(self._next_beat())
            self._relay.launcher_is_silent(self._channel.is_silent)
            if self._channel.silent_s > self._patience_s() and not self._leave_on.done():
                self._channel.send(updates.Orphaned())
                self._leave(signal.SIGTERM)

    def _next_beat(self) -> bytes:
        """An error in reading the counters must not silence the node."""
        try:
            if attempt := self._attempt:
                beat = self._beat_with_counters(attempt)
                position = [(each.ticks, each.waiting) for each in beat.progress.values()], beat.reader_paused
                if self._counters.is_due(position):
                    return Envelope(beat, attempt=attempt.number).encode()
        except Exception as error:
            self._tasks.report(error)
        return heartbeat.BARE

    def _beat_with_counters(self, attempt: LocalAttempt) -> updates.Heartbeat:
        return updates.Heartbeat(attempt.progress(), self._relay.reader_has_paused())

    def _patience_s(self) -> float:
        """Once the workers have exited the node holds no GPU, only the job's result, which is worth a longer wait."""
        if self._attempt and self._attempt.all_exited():
            return max(self._config.orphan_timeout, _RESULT_KEPT_S)
        return self._config.orphan_timeout

    async def _obey(self, envelope: Envelope) -> None:
        """The orders that act on ranks have nothing to do while there are none."""
        attempt = self._attempt
        match order := envelope.message:
            case orders.Prepare():
                if self._preparing:
                    self._preparing.cancel()
                self._preparing = self._tasks.start(self._answer(order, envelope))
            case _ if isinstance(order, orders.Requests):
                self._tasks.start(self._answer(order, envelope))
            case orders.Start():
                await self._start_attempt(order, envelope)
            case orders.Trial():
                self._current(envelope).run_trial(order)
            case orders.Release(every):
                self._counters = heartbeat.CounterSchedule(every, turn=random.randrange(every))
                self._current(envelope).release()
            case orders.Credit(size):
                self._relay.credit(size)
            case orders.Kill(rank) if attempt:
                attempt.kill(rank)
            case orders.Notify(number) if attempt:
                attempt.notify(number)
            case orders.Input(data) if attempt:
                attempt.streams.type_in(data)
            case orders.Terminal():
                self._terminal = order
                if attempt:
                    attempt.resize(order)
            case orders.Quit(number):
                self.on_signal(number)
            case orders.Finish():
                self._leave(signal.SIGTERM)

    async def _answer(self, request: orders.Requests, envelope: Envelope) -> None:
        with self._refusing_on_error(envelope):
            self._channel.send(await self._reply_to(request), request=envelope.request)

    async def _reply_to(self, request: orders.Requests) -> updates.Reply:
        attempt = self._attempt
        match request:
            case orders.CheckLinks(targets, seconds):
                return updates.Outcomes(tuple(await links.check_all(targets, seconds)))
            case orders.Reach(addresses, ports):
                return updates.Outcomes(tuple(await asyncio.gather(*map(reach, addresses, ports))))
            case orders.Prepare(workers):
                self._ready = await self._set_up_context().preparation.prepare(workers)
                return self._ready
            case orders.Inspect(thorough):
                return updates.Snapshots.packed(await attempt.inspect(thorough=thorough) if attempt else ())
            case orders.SendCounters() if attempt:
                self._channel.send(self._beat_with_counters(attempt), attempt=attempt.number)
            case orders.CheckHost():
                await self._check_host(self._set_up_context())
            case orders.AskHardware():
                return updates.HardwareEvents(await attempt.hardware.recent_events() if attempt else ())
            case orders.MeasurePace():
                return updates.Paces(pace.paces(attempt.ranks if attempt else ()))
            case orders.TakeProfile(seconds):
                profiler = self._set_up_context().profiler
                return updates.Profiles(await profiler.profiles(attempt.ranks if attempt else (), seconds))
            case orders.StartWorkers():
                if attempt is None:
                    raise CannotObey("it has no attempt")
                return await attempt.start_workers()
            case orders.EndGates() if attempt:
                await attempt.end_gates()
            case orders.Stop(number, seconds) if attempt:
                await attempt.stop(number, seconds)
            case orders.Close(spare_leftovers):
                await self._close_attempt(spare_leftovers=spare_leftovers)
        return updates.Done()

    async def _check_host(self, context: NodeContext) -> None:
        config = context.config
        await folder_checks.check_working_folder(config, self._warn)
        await folder_checks.check_room(config, self._warn)
        await site_checks.run(config, context.children, self._relay, context.environment.variables)

    @contextlib.contextmanager
    def _refusing_on_error(self, envelope: Envelope) -> Iterator[None]:
        """The coordinator is told, and decides what follows. The workers are not touched."""
        host = self._config.host
        try:
            yield
            return
        except Faulted as error:
            fault = error.faults[0]
        except (CannotObey, OSError) as error:
            fault = about_host(
                FaultKind.HOST, host, invariant(f" cannot obey {type(envelope.message).__name__}: {error}")
            )
        except Exception as error:
            fault = internal_error(f"on {host}", error)
        self._channel.send(updates.Refused(fault), request=envelope.request, attempt=envelope.attempt)

    async def _start_attempt(self, start: orders.Start, envelope: Envelope) -> None:
        """Later orders wait for this, so that a Stop cannot overtake it."""
        context, number = self._set_up_context(), envelope.attempt
        if self._ready is None or self._attempt or number is None:
            raise CannotObey("it is not ready for an attempt")
        files = await attempt_files.create(self._scratch, start, number)
        if not self._leave_on.done():
            self._attempt = LocalAttempt(context, number, start, self._ready, files, self._terminal)

    async def _close_attempt(self, *, spare_leftovers: bool) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt:
            self._spares_leftovers = spare_leftovers
            await attempt.close(spare_leftovers=spare_leftovers)
        self._relay.flush()

    def _set_up_context(self) -> NodeContext:
        if self._context is None:
            raise CannotObey("it is not set up")
        return self._context

    def _current(self, envelope: Envelope) -> LocalAttempt:
        if self._attempt is None or self._attempt.number != envelope.attempt:
            raise CannotObey(f"it has no attempt {envelope.attempt}")
        return self._attempt

    def _take_report(self, report: WorkerReport) -> None:
        if isinstance(report, OwnImports) and self._context:
            self._context.template.memory.note_last_run(report)
        elif isinstance(report, ImportedTooEarly) and self._context:
            self._context.template.learn_too_late(report)
        elif isinstance(report, WorkerWarning):
            self._warn(Fault(report.kind, report.summary, report.fix))
        elif self._attempt:
            self._attempt.take(report)

    def _template_died(self, fault: Fault) -> None:
        """Between attempts that costs nothing, since the next Prepare starts another."""
        if self._attempt:
            self._attempt.fail(fault)

    def _warn(self, warning: Fault) -> None:
        self._channel.send(updates.NodeWarning(warning))

    def _note(self, text: str) -> None:
        self._channel.send(updates.NodeNote(text))

    def _warn_of_error(self, error: BaseException) -> None:
        self._warn(internal_error(f"on {self._config.host}", error))

    def _leave(self, number: int) -> None:
        if not self._leave_on.done():
            self._leave_on.set_result(number)
