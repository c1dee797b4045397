"""One attempt on one node: its health checks, a fresh torchrun, and the workers that torchrun starts."""

import asyncio
import contextlib
import enum
import os
import signal
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from forgelaunch import linux
from forgelaunch.host import inventory
from forgelaunch.node import attempt_setup, custody, inspection, pace, script
from forgelaunch.node.attempt_setup import AttemptSetup
from forgelaunch.node.children import await_leftovers, end_leftovers, leftovers_warning, outside_sessions
from forgelaunch.node.context import NodeContext
from forgelaunch.node.custody import AttemptRecord, Custody, RankRecord, UnconfirmedOutput
from forgelaunch.node.hardware_watch import HardwareWatch
from forgelaunch.node.health_check import HealthCheckProcesses
from forgelaunch.node.memory import MemoryWatch
from forgelaunch.node.observations import Observations
from forgelaunch.node.pace import Window
from forgelaunch.node.rank import Rank
from forgelaunch.node.sockets import Connection
from forgelaunch.node.streams import AttemptStreams
from forgelaunch.node.torchrun import OwnStores, Torchrun, WorkerCalls
from forgelaunch.protocol import codec, updates
from forgelaunch.protocol.evidence import Exited, HealthCheckStep, Logged, Progress, ScriptEnded, Snapshot
from forgelaunch.protocol.fault import Faulted, FaultKind, about_host, own_process
from forgelaunch.protocol.local import (
    Assignment,
    Calling,
    Hold,
    Imports,
    LastTimings,
    Loaded,
    Serving,
    WatchEnded,
    WatchOrder,
    WatchReport,
    WorkerReport,
)
from forgelaunch.protocol.orders import StartWorkers, Terminal, Trial
from forgelaunch.protocol.training import Observed
from forgelaunch.text import listed
from forgelaunch.waiting import in_thread, wait_event, wait_for

_TEE_IDLE_S, _LAST_OUTPUT_S = 3.0, 10.0


class _State(enum.Enum):
    """An attempt goes through these in order, and may skip any."""

    STARTING = enum.auto()
    """The health check runs, the template imports, or the workers wait to be released."""
    TRAINING = enum.auto()
    STOPPING = enum.auto()
    """The workers have been signalled, and have their time to save."""
    KILLING = enum.auto()
    CLOSING = enum.auto()


class LocalAttempt:
    def __init__(
        self, context: NodeContext, setup: AttemptSetup, terminal: Terminal, held: Custody | None = None
    ) -> None:
        """With `held`, it takes over the attempt of an earlier node."""
        self._context, self._config, self._setup, self.number = context, context.config, setup, setup.number
        self._state = _State.STARTING
        self.script_started = False
        self._stopping: asyncio.Future[list[None]] | None = None
        self._starting: list[asyncio.Task[Any]] = []
        self._ranks: dict[int, Rank] = {}
        self._waiting: list[Connection] = []
        self._all_wait = asyncio.Event()
        self._loaded = Loaded()
        self._oom_kills = inventory.out_of_memory_kills()
        self.hardware = self._watch_hardware()
        self.streams = AttemptStreams(context, self.number, terminal, self._send, held)
        self.health_checks = HealthCheckProcesses(context, setup, self._send)
        self._torchrun = Torchrun(context, self.streams.torchrun_log, self._send)
        self.observations = Observations(self._send)
        self._memory: MemoryWatch | None = None
        self._watching: list[asyncio.Task[None]] = []
        self._calls = WorkerCalls(self._assign)
        self._own_stores = OwnStores(self._torchrun.send, context.warn, is_one_host=setup.start.is_one_host)
        if held:
            self._take_over(held)
        else:
            self._start_aside(self._run_first_health_check())

    @property
    def own_processes(self) -> dict[str, int]:
        """By what each is called. An id is 0 where there is none."""
        return {"torchrun": self._torchrun.pid, "process that reads the hardware": self.hardware.pid}

    @property
    def ranks(self) -> list[Rank]:
        return list(self._ranks.values())

    @property
    def windows(self) -> list[Window]:
        """In the order of their ranks."""
        return [self._ranks[number].window for number in sorted(self._ranks)]

    def take(self, report: WorkerReport) -> None:
        """A report from one of the attempt's processes."""
        match report:
            case Serving(port):
                self.health_checks.store_is_open(port)
            case HealthCheckStep():
                self.health_checks.take(report)
            case WatchReport(number, progress) if rank := self._ranks.get(number):
                alarming = progress.watchdog == "aborting" and rank.progress.watchdog != "aborting"
                rank.take(report)
                if progress.store_call and progress.store_call.rank == 0:
                    self._context.tasks.start(self._own_stores.serve(progress.store_call))
                if alarming:
                    self._send(updates.Heartbeat(self.progress()))
            case LastTimings(number, timings) if rank := self._ranks.get(number):
                rank.window.take(timings)
            case Observed():
                self.observations.take(report)
            case Imports():
                self._watching.append(self._context.tasks.start(self._send_imports(report)))
            case WatchEnded(number) if rank := self._ranks.get(number):
                rank.take_end_of_watch(report)
            case ScriptEnded(number) if rank := self._ranks.get(number):
                rank.take_ending(report)
                if report.code:
                    self._context.relay.workers_are_stopping()
                self._send_logged(rank)
                self._send(report)

    def paces(self) -> updates.Paces:
        peaks = {str(number): rank.peak_memory_bytes for number, rank in self._ranks.items()}
        return updates.Paces(pace.paces(self.windows), peaks, self._memory.last_sizes() if self._memory else {})

    def all_exited(self) -> bool:
        return bool(self._ranks) and all(rank.released and not rank.alive for rank in self._ranks.values())

    def progress(self) -> dict[str, Progress]:
        return {str(number): rank.current_progress().brief() for number, rank in self._ranks.items() if rank.released}

    def release(self) -> None:
        """torchrun first gets what another node would need to take this one's place."""
        setup, locks = self._setup, self._context.scratch.locks
        record = AttemptRecord(self.number, setup.start, setup.ready, setup.files, tuple(locks))
        self._torchrun.send(
            Hold(custody.ATTEMPT, codec.dumps(record)), [self._context.children.inbox.fileno(), *locks.values()]
        )
        self.streams.entrust(self._torchrun, self.ranks, setup.files.paths)
        for connection in self._waiting:
            with contextlib.suppress(OSError):
                connection.socket.send(b"\1")
        self._follow_script()

    def leave_to_next_node(self) -> bool:
        """False if there is no torchrun to look after the workers until then."""
        first, pieces = self._context.relay.unconfirmed()
        self.hardware.stop()
        return self._torchrun.send(Hold(custody.UNCONFIRMED, codec.dumps(UnconfirmedOutput(first, tuple(pieces)))))

    def _follow_script(self) -> None:
        if self._state is _State.STARTING:
            self._state = _State.TRAINING
        self.script_started = True
        self._torchrun.note_release()
        self._calls.close()
        for rank in self._ranks.values():
            rank.mark_released()
        warn = self._context.warn if "memory" not in self._config.skipped_checks else lambda warning: None
        self._memory = MemoryWatch(self._config.host, self.ranks, self.hardware.gpus, warn)
        self._watching.append(self._context.tasks.start(self._memory.follow()))
        if 0 in self._ranks:
            self._context.compile_cache.start_saving()
        if program := self._program():
            patience_s = inspection.SHORT_PATIENCE_S if self._config.has_hang_timeout else inspection.PATIENCE_S
            self._context.tasks.start(
                inspection.look_out_for_unwatched(self._ranks.values(), program, self._context.warn, patience_s)
            )

    def run_trial(self, trial: Trial) -> None:
        positions = {int(rank): position for rank, position in trial.positions.items()}
        self._start_aside(self.health_checks.run(trial.check, positions, trial.size, trial.variables))

    async def await_imports(self) -> updates.Imported:
        """Raises Faulted."""
        await asyncio.wait(self._starting[:1])  # the first health checks are forked before the rest is imported
        self._loaded = await self._context.template.await_imports()
        await self._context.compile_cache.await_seed()
        return updates.Imported(self._loaded.seconds)

    async def start_workers(self, request: StartWorkers) -> updates.WorkersWaiting:
        """Raises Faulted."""
        self._starting.append(task := asyncio.ensure_future(self._start_torchrun(request)))
        await task
        pids, loaded = {str(number): rank.worker.pid for number, rank in self._ranks.items()}, self._loaded
        return updates.WorkersWaiting(pids, loaded.is_warm, loaded.imported, loaded.end)

    def notify(self, number: int) -> None:
        """To each worker alone, and not to its DataLoader's processes."""
        for rank in self._ranks.values():
            if rank.released:
                rank.worker.signal(number, group=False)

    def resize(self, terminal: Terminal) -> None:
        self.streams.terminal = terminal
        for rank in self._ranks.values():
            rank.resize(terminal)
        self.notify(signal.SIGWINCH)

    async def inspect(self, *, thorough: bool) -> tuple[Snapshot, ...]:
        if self._state is _State.STARTING or not self._ranks:
            return self.health_checks.snapshots()
        return await self._context.inspector.snapshots(self.ranks, thorough=thorough)

    def kill(self, number: int | None = None) -> None:
        """One rank, or all."""
        if number is None:
            self._state = _State.KILLING
        for rank in self._ranks.values():
            if number in (None, rank.number):
                rank.kill()

    async def stop(self, number: int, seconds: float) -> None:
        """A worker gets one polite signal, however many reasons to stop arrive. SIGKILL always goes through."""
        if number == signal.SIGKILL:
            self.kill()
        elif self._state in (_State.STARTING, _State.TRAINING):
            self._state = _State.STOPPING
        if self._stopping is None:
            self._context.relay.workers_are_stopping()
            if not self._torchrun.pid:  # the workers' orphans would go to a kept template, out of this node's sight
                living = (rank.worker.pid for rank in self._ranks.values() if rank.alive)
                self._context.children.foreign_roots.update(linux.descendants(*living))
            self._stopping = asyncio.gather(*(rank.stop(number, seconds) for rank in self._ranks.values()))
        await asyncio.shield(self._stopping)

    async def close(self, *, spare_leftovers: bool) -> None:
        """After `stop`. Leaves nothing of the attempt: no descriptor, no socket, and no process that is not spared."""
        politely, self._state = self._state is not _State.KILLING, _State.CLOSING
        for task in (*self._starting, *self._watching):
            task.cancel()
        self._calls.close()
        await self.health_checks.close()
        ours = {self._context.template.pid, self._torchrun.pid, self.hardware.stop()}
        # Where no script has run, any other process is of a template that may still be importing.
        if not spare_leftovers and self.script_started:
            await self._end_leftovers(ours, politely=politely)
        elif spare_leftovers:
            await await_leftovers(self._context.children, ours)
        writers_remain = spare_leftovers and bool(self._context.children.descendants(ours))
        if politely:
            with contextlib.suppress(TimeoutError):
                await wait_for(self.await_output(), _LAST_OUTPUT_S)
        await self._torchrun.end()
        for rank in self._ranks.values():
            rank.kill()  # one that torchrun has started since the stop
            rest_to = self._setup.files.paths.left_running_log(self.number, rank.number)
            rank.close(rest_to=str(rest_to) if writers_remain else "")
        self.streams.close()
        await self._context.compile_cache.finish_saving(is_whole=all(rank.finished for rank in self._ranks.values()))
        if self._setup.logs_for_user:
            await self._keep_torchrun_logs(are_open=writers_remain)

    async def _keep_torchrun_logs(self, *, are_open: bool) -> None:
        files, host = self._setup.files, self._config.host
        if await attempt_setup.keep_torchrun_logs(files, self.number, are_open=are_open):
            return
        if are_open:
            note = f"what is left running on {host} prints to {files.torchrun_logs}"
            self._context.channel.send(updates.NodeNote(note))
        else:
            said = f"could not move the redirected streams to the run's folder, so they stay in {files.torchrun_logs}"
            fix = "They are too large, or that disk is full or slow. With --log-dir they are written where they stay."
            self._context.warn(about_host(FaultKind.LOGS, host, said, fix))

    async def await_output(self) -> None:
        """For as long as torchrun copies from --tee's files to the console, or is held up in that."""
        if not (self._setup.logs_for_user and self.script_started):
            return
        if self._torchrun.pid:  # its orphans would go to a kept template, out of this node's sight
            self._context.children.foreign_roots.update(linux.descendants(self._torchrun.pid))
        self._torchrun.dismiss()
        copied = self.streams.console_bytes
        while self._torchrun.pid and not await wait_event(self._torchrun.gone, _TEE_IDLE_S):
            if copied == self.streams.console_bytes and self._context.relay.is_open:
                return
            copied = self.streams.console_bytes

    async def _end_leftovers(self, ours: set[int], *, politely: bool) -> None:
        """The helpers of a worker that failed or was stopped end with it, so there only the detached ones are named."""
        host, scripts = self._config.host, [rank for rank in self._ranks.values() if rank.released]
        children = self._context.children
        unfinished = [rank.worker.pid for rank in scripts if not rank.finished]
        if scripts and not unfinished:
            await await_leftovers(children, ours)
        if scripts and (named := outside_sessions(children.descendants(ours), unfinished)):
            self._context.warn(leftovers_warning(host, named))
        if stuck := await end_leftovers(host, children, ours, 2.0 if politely else 0):
            self._context.warn(stuck)

    def _watch_hardware(self) -> HardwareWatch:
        """From before the health check, so that it listens by the time that the script runs."""
        context = self._context
        gpus = self._setup.ready.software.nvml.gpus if self._setup.ready.backend == "nccl" else ()
        watch = HardwareWatch(self._config, gpus, context.warn)
        if self._config.entry and (gpus or context.has_infiniband):
            entries = context.preparation.gpu_entries(gpus)
            watch.start(context.children, context.relay, context.tasks, context.environment.variables, entries)
        return watch

    def _send(self, update: updates.AttemptUpdate) -> None:
        self._context.channel.send(update, attempt=self.number)

    async def _send_imports(self, imports: Imports) -> None:
        code = await in_thread(lambda: script.digests_of(imports.files, self._config.folder))
        self._send(updates.ScriptImported(code, imports.packages, imports.python))

    def _program(self) -> str:
        """The name of the wrapper that the ranks run; empty if they run Python directly."""
        entry = self._config.entry
        return os.path.basename(entry.target) if entry and entry.kind == "program" else ""

    def _start_aside(self, work: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            try:
                await work
            except Faulted as error:
                self._send(updates.AttemptError(error.faults[0]))

        self._starting.append(self._context.tasks.start(run()))

    async def _run_first_health_check(self) -> None:
        if check := self._setup.start.check:
            await self.health_checks.run_first(check, self._setup.start.check_port)
        self._context.template.import_rest()

    async def _start_torchrun(self, request: StartWorkers) -> None:
        self._loaded = await self._context.template.await_imports()  # it may have been replaced meanwhile
        order = self._setup.torchrun_order(request, self._calls.name)
        await self._torchrun.start(order, [pipe.descriptor for pipe in self.streams.console])
        await self._all_wait.wait()

    def _assign(self, connection: Connection, pid: int, call: Calling, outputs: list[int]) -> None:
        """torchrun has started a worker, and has given it its rank."""
        context, entry, variables = self._context, self._config.entry, call.variables | self._setup.variables
        assert entry
        number, size, port = (int(call.variables[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        rank = self._add_rank(number, pid, variables, [self.streams.open_stdin(number), *outputs])
        self.streams.pipe_rank(rank)
        if self._loaded.is_warm and (
            reason := _why_not_warm(call, variables, context.template.variables, self._loaded)
        ):
            self._loaded = Loaded(end=reason)
        flags = context.inspector.detail_flag, context.profiler.flag if self._config.measures_pace else ""
        watch = WatchOrder(number, size, variables["MASTER_ADDR"], port, context.children.inbox_name, *flags)
        watch = replace(
            watch,
            checks_training="training" not in self._config.skipped_checks,
            holds_not_finite=self._config.fails_on_not_finite,
            tells_imports=len(self._ranks) == 1,
        )
        entry = entry.for_worker(number - self._setup.ranks.start)
        connection.send(Assignment(entry, variables, self._loaded.is_warm, watch), rank.streams)
        self._waiting.append(connection)
        if len(self._ranks) == self._setup.ready.workers:
            self._all_wait.set()

    def _add_rank(self, number: int, pid: int, variables: dict[str, str], streams: list[int]) -> Rank:
        assert self._config.entry
        worker = self._context.children.follow(pid, lambda code: self._ended(self._ranks[number], code))
        self._ranks[number] = Rank(number, worker, variables, streams, self._config.entry)
        return self._ranks[number]

    def _take_over(self, held: Custody) -> None:
        self._torchrun.attach(held.connection, held.torchrun.torchrun)
        self._torchrun.send(Hold(custody.UNCONFIRMED))
        for output in held.output_after(self._config.outputs_received):
            self._context.relay.forward(output)
        for name, pid in held.workers().items():
            record, descriptors = held.record(RankRecord, name), held.descriptors(name)
            rank = self._add_rank(record.number, pid, record.environment, descriptors[:3])
            self.streams.take_over(self._torchrun, rank, record, descriptors[3:])
        if spilled := held.torchrun.spilled:
            what = f"torchrun has kept what was printed while there was no node in {listed(spilled)}"
            self._context.warn(own_process(FaultKind.OUTPUT, self._config.host, what))
        self._follow_script()

    def _send_logged(self, rank: Rank) -> None:
        """At a rank's end, so that errors that are long past are forgotten."""
        self._send(Logged(rank.number, rank.logged_errors(), printed=rank.printed_errors()))

    def _ended(self, rank: Rank, code: int) -> None:
        rank.inspected.set()
        if self._state is _State.CLOSING or (rank.told_to_stop and not rank.released):
            return
        self._send_logged(rank)
        self.observations.flush()
        exited = Exited(rank.number, code, rank.told_to_stop, stderr=rank.stderr_tail().last_words(100) if code else "")
        if code and not rank.told_to_stop:
            counted = inventory.out_of_memory_kills() > self._oom_kills
            logged = code == -signal.SIGKILL and inventory.kernel_says_out_of_memory(rank.worker.pid)
            memory = self._memory.last_moments(rank) if self._memory else ""
            exited = replace(exited, out_of_memory=counted or logged, memory=memory)
        self._send(exited)


def _why_not_warm(call: Calling, variables: dict[str, str], templates: dict[str, str], loaded: Loaded) -> str:
    """Of a worker with these `variables`, whose template was started with the `templates`."""
    if not call.is_fork:
        return "torchrun has executed the workers itself"
    differing = (name for name in sorted(loaded.variables_read) if variables.get(name) != templates.get(name))
    return next((f"an import reads {name}, which differs in the workers" for name in differing), "")
