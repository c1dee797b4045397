"""A node's main loop: it carries out the coordinator's orders, and cleans up however it ends."""

import asyncio
import contextlib
import os
import random
import signal
import socket
from collections.abc import Iterator

from forgelaunch import linux
from forgelaunch.host import environment, inventory, link_check
from forgelaunch.host.environment import Environment
from forgelaunch.host.scratch import Scratch
from forgelaunch.node import attempt_setup, custody, pace, script
from forgelaunch.node.attempt import LocalAttempt
from forgelaunch.node.attempt_setup import AttemptSetup
from forgelaunch.node.children import Children
from forgelaunch.node.compile_cache import CompileCache
from forgelaunch.node.context import NodeContext
from forgelaunch.node.custody import AttemptRecord, Custody
from forgelaunch.node.inspection import Inspector
from forgelaunch.node.preparation import Preparation, check_room, check_working_folder, run_site_checks
from forgelaunch.node.relay import Relay
from forgelaunch.node.template import TemplateClient
from forgelaunch.protocol import orders, updates
from forgelaunch.protocol.channel import BARE_BEAT, Channel, ChannelClosed, CounterSchedule, Envelope, beats
from forgelaunch.protocol.fault import Fault, Faulted, FaultKind, about_host, host_fault, internal_error, own_process
from forgelaunch.protocol.local import WorkerReport, WorkerWarning
from forgelaunch.protocol.network import Offer
from forgelaunch.waiting import Tasks, in_thread, wait_event

_RESULT_KEPT_S = 24 * 3600.0
_SUCCESSOR_S = 3.0


class CannotObey(Exception):
    """An order does not fit the node's state."""


class Supervisor:
    def __init__(self, channel: Channel, config: orders.NodeConfig) -> None:
        self._channel, self._config = channel, config
        self._tasks = Tasks(self._warn_of_error)
        self._relay = Relay(channel.send, config.host)
        self._responder = link_check.Responder(patience_s=60)
        self._terminal = config.terminal
        self._scratch = Scratch()
        self._compile_cache = CompileCache(config, self._tasks, self._warn)
        self._context: NodeContext | None = None
        self._preparing: asyncio.Task[None] | None = None
        self._ready: updates.Ready | None = None
        self._attempt: LocalAttempt | None = None
        self._counters = CounterSchedule()
        self._spares_leftovers = self._has_lost_task = False
        self._relieved, self._waker = asyncio.Event(), linux.Waker()
        self._leave_on: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        """The signal with which the workers are stopped once the node is to leave."""

    async def serve(self) -> None:
        self._tasks.catch_callback_errors()
        setting_up = self._tasks.start(self._set_up())
        self._tasks.start(self._listen(setting_up))
        self._tasks.start(self._keep_heartbeat())
        self._tasks.start(self._leave_when_relieved())
        try:
            number = await self._leave_on
            setting_up.cancel()
            if attempt := self._attempt:
                await attempt.stop(number, self._config.shutdown_timeout)
                await self._close_attempt(spare_leftovers=False)
        finally:
            if self._context:
                self._context.template.close()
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

    def on_task_killed(self) -> None:
        """Where the scheduler has done it, the launcher has gone too, and the workers are to have no more time."""
        self._has_lost_task = True
        if self._leave_on.done() or not (self._attempt and self._attempt.script_started):
            self.on_signal(signal.SIGKILL)
        else:
            self._tasks.start(self._outlive_task())

    async def _outlive_task(self) -> None:
        from forgelaunch.starters import slurm  # no start waits for this import

        if await slurm.has_taken_host_away(os.environ):
            self.on_signal(signal.SIGKILL)
        else:
            fix = "The job goes on, but the scheduler's signals no longer reach it there."
            self._warn(own_process(FaultKind.LAUNCHER, self._config.host, "task has been killed", fix))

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
            held = await custody.claim(self._config) if self._config.is_successor else None
            found = await self._take_inventory(held)
            self._channel.send(updates.Resumed(found, bool(held)) if self._config.is_successor else found)
            if held:
                self._take_over(held)
        except Faulted as error:
            self._channel.send(updates.NodeError(error.faults[0]))
        except Exception as error:
            said = f"cannot set the job up: {error}"
            self._channel.send(updates.NodeError(host_fault(FaultKind.HOST, self._config.host, said)))

    def _read_disks(self) -> tuple[Environment, orders.NodeConfig]:
        built = environment.build(self._config, os.environ)
        built = self._compile_cache.placed_in(built)
        config = script.settle_entry(self._config, built.variables)
        if not config.is_successor:
            script.check_present(config, built.variables)
        return built, config

    async def _take_inventory(self, held: Custody | None) -> updates.Inventory:
        if not held:
            await check_working_folder(self._config, self._warn)
        built, config = await in_thread(self._read_disks)
        machine = inventory.machine(built)
        children = Children(
            self._take_report, socket.socket(fileno=held.descriptors(custody.ATTEMPT)[0]) if held else None
        )
        template = TemplateClient(config, children, self._relay, self._warn, self._note)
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
            inspector=Inspector(config.host, self._relay, f"forgelaunch-detail-{config.instance}"),
            profiler=pace.Profiler(preparation.ask_gpus, f"forgelaunch-profile-{config.instance}"),
            tasks=self._tasks,
            scratch=self._scratch,
            has_infiniband=bool(machine.active_ports()),
            relieved=self._relieved,
        )
        if not config.without_torch:
            if not held:
                preparation.start_importing()  # the slowest step, so the network is checked while it runs
            self._compile_cache.start(built.variables)

        def look_around() -> Offer:
            self._scratch.create()
            return inventory.offer(config, built)

        offer = await in_thread(look_around)
        for warning in () if config.is_successor else built.warnings:
            self._warn(warning)
        if self._scratch.refused:
            said = f"has a link or another user's folder at {self._scratch.refused}, so it is not used."
            self._warn(about_host(FaultKind.HOST, config.host, said, "Have it removed."))
        if config.has_links:
            await self._responder.start()
        port, key = self._responder.port, self._responder.key
        reads_stdin = config.stdin == "inherited"
        return updates.Inventory(linux.namespace_id("net"), offer, port, key, machine, preparation.workers, reads_stdin)

    def _take_over(self, held: Custody) -> None:
        """The attempt of the node whose place this one takes."""
        context, record = self._set_up_context(), held.record(AttemptRecord, custody.ATTEMPT)
        self._scratch.take_over(dict(zip(record.temp_folders, held.descriptors(custody.ATTEMPT)[1:], strict=True)))
        setup = AttemptSetup(context, record.number, record.start, record.ready, record.files)
        self._ready, self._attempt = record.ready, LocalAttempt(context, setup, self._terminal, held)

    async def _listen(self, setting_up: "asyncio.Task[None]") -> None:
        if self._config.is_successor:  # orders are for workers that it has yet to take over
            await asyncio.wait([setting_up])
        with contextlib.suppress(ChannelClosed):
            while True:
                envelope = await self._channel.receive()
                self._relay.launcher_is_silent(False)
                with self._refusing_on_error(envelope):
                    await self._obey(envelope)
        if self._config.sponsor.port and self._attempt and self._attempt.script_started and not self._leave_on.done():
            await self._outlast_ssh()
        self._relay.discard_from_now()
        if self._has_lost_task:
            self.on_signal(signal.SIGKILL)
        self._leave(signal.SIGTERM)

    async def _outlast_ssh(self) -> None:
        """Returns if it is the launcher that has gone. Its ssh then lives on, and so does this session's stderr."""
        self._relay.launcher_is_silent(True)
        await wait_event(self._relieved, _SUCCESSOR_S)
        if linux.is_hung_up(2):
            self._leave_to_next_node()

    async def _leave_when_relieved(self) -> None:
        await self._relieved.wait()
        self._leave_to_next_node()

    def _leave_to_next_node(self) -> None:
        """It cleans up nothing that the workers need. Returns only if there is no torchrun to look after them."""
        if self._attempt and self._context and self._attempt.leave_to_next_node():
            self._context.template.close()
            os._exit(0)

    async def _keep_heartbeat(self) -> None:
        async for _ in beats():
            self._channel.beat(self._next_beat())
            self._relay.launcher_is_silent(self._channel.is_silent)
            if self._context:
                self._look_after_processes(self._context)
            if self._channel.silent_s > self._patience_s() and not self._leave_on.done():
                self._channel.send(updates.Orphaned())
                self._leave(signal.SIGTERM)

    def _look_after_processes(self, context: NodeContext) -> None:
        context.children.look()
        for name, pid in {
            "template": context.template.pid,
            **(self._attempt.own_processes if self._attempt else {}),
        }.items():
            if self._waker.wake_if_left_stopped(pid):
                context.warn_of_waking(name)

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
        return BARE_BEAT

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
            case orders.ImportRest() if self._context:
                self._context.template.import_rest()
            case orders.EndOrphans(pids, age_s):
                for pid in (pid for pid in pids if linux.age_s(pid) >= age_s):
                    linux.send(-pid, signal.SIGKILL)
            case orders.Release(every):
                self._counters = CounterSchedule(every, turn=random.randrange(every))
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
            case orders.Leave():
                self._leave(signal.SIGTERM)

    async def _answer(self, request: orders.Requests, envelope: Envelope) -> None:
        with self._refusing_on_error(envelope):
            self._channel.send(await self._reply_to(request), request=envelope.request)

    async def _reply_to(self, request: orders.Requests) -> updates.Reply:
        attempt = self._attempt
        match request:
            case orders.CheckLinks(targets, seconds):
                return updates.LinkOutcomes(tuple(await link_check.check_all(targets, seconds)))
            case orders.Reach(addresses, ports):
                return updates.LinkOutcomes(tuple(await asyncio.gather(*map(link_check.reach, addresses, ports))))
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
            case orders.PipeIn(data):
                return updates.Piped(attempt is not None and await attempt.streams.pipe_in(data))
            case orders.MeasurePace():
                return attempt.paces() if attempt else updates.Paces(())
            case orders.ListParameters():
                return updates.Parameters(attempt.observations.listing(request) if attempt else b"")
            case orders.TakeProfile(seconds):
                profiler = self._set_up_context().profiler
                return updates.Profiles(await profiler.profiles(attempt.windows if attempt else (), seconds))
            case orders.AwaitImports() | orders.StartWorkers() if attempt is None:
                raise CannotObey("it has no attempt")
            case orders.AwaitImports() if attempt:
                return await attempt.await_imports()
            case orders.StartWorkers() if attempt:
                return await attempt.start_workers(request)
            case orders.EndHealthChecks(is_last) if attempt:
                await attempt.health_checks.end(with_store=is_last)
            case orders.Stop(number, seconds) if attempt:
                await attempt.stop(number, seconds)
            case orders.AwaitOutput() if attempt:
                await attempt.await_output()
            case orders.Close(spare_leftovers):
                await self._close_attempt(spare_leftovers=spare_leftovers)
        return updates.Done()

    async def _check_host(self, context: NodeContext) -> None:
        config = context.config
        await check_working_folder(config, self._warn)
        await check_room(config, self._warn)
        await run_site_checks(config, context.children, self._relay, context.environment.variables)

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
            fault = about_host(FaultKind.HOST, host, f"cannot obey {type(envelope.message).__name__}: {error}")
        except Exception as error:
            fault = internal_error(f"on {host}", error)
        self._channel.send(updates.Refused(fault), request=envelope.request, attempt=envelope.attempt)

    async def _start_attempt(self, start: orders.Start, envelope: Envelope) -> None:
        """Later orders wait for this, so that a Stop cannot overtake it."""
        context, number = self._set_up_context(), envelope.attempt
        if self._ready is None or self._attempt or number is None:
            raise CannotObey("it is not ready for an attempt")
        files = await attempt_setup.create_files(self._scratch, self._config, start, number)
        if not self._leave_on.done():
            self._attempt = LocalAttempt(
                context, AttemptSetup(context, number, start, self._ready, files), self._terminal
            )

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
        if isinstance(report, WorkerWarning):
            self._warn(report.warning)
        elif self._attempt:
            self._attempt.take(report)

    def _warn(self, warning: Fault) -> None:
        self._channel.send(updates.NodeWarning(warning))

    def _note(self, text: str) -> None:
        self._channel.send(updates.NodeNote(text))

    def _warn_of_error(self, error: BaseException) -> None:
        self._warn(internal_error(f"on {self._config.host}", error))

    def _leave(self, number: int) -> None:
        if not self._leave_on.done():
            self._leave_on.set_result(number)
