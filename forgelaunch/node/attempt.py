"""One attempt on one node: a fresh torchrun, and a worker for each stand-in that it starts."""

import asyncio
import contextlib
import enum
import os
import signal
from dataclasses import replace

from forgelaunch.control import updates
from forgelaunch.control.orders import Start, Terminal, Trial
from forgelaunch.control.updates import Ready
from forgelaunch.diagnosis import signatures
from forgelaunch.diagnosis.evidence import Exited, GateStep, Logged, Progress, ScriptEnded, Snapshot
from forgelaunch.diagnosis.fault import Fault, FaultKind, about_host, host_refusal, invariant
from forgelaunch.node import attempt_files, inventory, leftovers, unwatched
from forgelaunch.node.attempt_files import AttemptFiles
from forgelaunch.node.attempt_setup import AttemptSetup
from forgelaunch.node.attempt_streams import AttemptStreams
from forgelaunch.node.children import KILL_S
from forgelaunch.node.context import NodeContext
from forgelaunch.node.hardware_watch import HardwareWatch
from forgelaunch.node.own_stores import OwnStores
from forgelaunch.node.rank import Rank
from forgelaunch.node.standins import StandIn, StandInListener
from forgelaunch.text import ending_text, last_lines, signal_name
from forgelaunch.waiting import wait_event
from forgelaunch.worker.protocol import (
    ForkWorker,
    Gate,
    GatePlace,
    Importing,
    LastTimings,
    Serving,
    WatchEnded,
    WatchReport,
    WorkerReport,
)


class _State(enum.Enum):
    RUNNING = enum.auto()
    STOPPING = enum.auto()
    KILLING = enum.auto()
    CLOSING = enum.auto()


class LocalAttempt:
    def __init__(
        self, context: NodeContext, number: int, start: Start, ready: Ready, files: AttemptFiles, terminal: Terminal
    ) -> None:
        self._context, self._config, self.number = context, context.config, number
        self._start, self._ready, self._files = start, ready, files
        self._state = _State.RUNNING
        self._stopping: asyncio.Future[list[None]] | None = None
        self._ranks: dict[int, Rank] = {}
        self._forks = 0
        self._is_warm = False
        self._oom_kills = inventory.out_of_memory_kills()
        self._setup = AttemptSetup(self._config, context.environment, context.preparation.script, start, ready, files)

        self.hardware = self._watch_hardware()

        self._listener = StandInListener(self._assign_rank)
        self.streams = AttemptStreams(context, number, terminal, self._send, self._warn)
        self._own_stores = OwnStores(context.template, number, self.streams.torchrun_log.descriptor, self._warn)
        order = self._setup.torchrun_order(number, self._listener.name)
        self._torchrun = context.template.fork(order, self.streams.torchrun_descriptors, self._torchrun_ended)

    @property
    def ranks(self) -> list[Rank]:
        return list(self._ranks.values())

    def take(self, report: WorkerReport) -> None:
        """A report from one of the attempt's processes."""
        match report:
            case Serving(port, ""):
                self._send(updates.StoreOpen(port))
            case Serving(port, error):
                said = invariant(f" cannot listen on port {port}.")
                self.fail(host_refusal(self._config.host, said, "Choose another --master-port.", error))
                self._state = _State.STOPPING
            case GateStep(_, number) if (rank := self._ranks.get(number)) and rank.gate_pipe:
                rank.gate_pipe.drain()  # what it printed comes before what it reports
                self._send(replace(report, transports=rank.gate_log.transports()))
            case WatchReport(number, progress) if rank := self._ranks.get(number):
                alarming = progress.watchdog == "aborting" and rank.progress.watchdog != "aborting"
                rank.take(report)
                if progress.store_call and progress.store_call.rank == 0:
                    self._context.tasks.start(self._own_stores.serve(progress.store_call))
                if alarming:
                    self._send(updates.Heartbeat(self.progress()))
            case LastTimings(number, timings) if rank := self._ranks.get(number):
                rank.window.take(timings)
            case WatchEnded(number) if rank := self._ranks.get(number):
                rank.take_end_of_watch(report)
            case Importing(number, module) if rank := self._ranks.get(number):
                rank.importing = module
            case ScriptEnded(number) if rank := self._ranks.get(number):
                rank.take_ending(report)
                if report.code:
                    self._context.relay.workers_are_stopping()
                self._send_logged(rank)
                self._send(report)

    def fail(self, fault: Fault) -> None:
        if self._state is _State.RUNNING:
            self._send(updates.AttemptError(fault))

    def all_exited(self) -> bool:
        return bool(self._ranks) and all(rank.released and not rank.alive for rank in self._ranks.values())

    def progress(self) -> dict[str, Progress]:
        return {str(number): rank.current_progress().brief() for number, rank in self._ranks.items() if rank.released}

    def release(self) -> None:
        for rank in self._ranks.values():
            rank.release()
        if 0 in self._ranks:
            self._context.compile_cache.start_saving()
        if program := self._program():
            patience_s = unwatched.SHORT_PATIENCE_S if self._config.has_hang_timeout else unwatched.PATIENCE_S
            self._context.tasks.start(unwatched.look_out(self._ranks.values(), program, self._warn, patience_s))

    def run_trial(self, trial: Trial) -> None:
        for number, position in trial.positions.items():
            rank = self._ranks[int(number)]
            self._fork(rank, self._gate_place(rank, trial.gate, position, trial.size, trial.variables))

    async def start_workers(self) -> updates.WorkersWaiting:
        """Raises Faulted. The gates must have gone first, or a GPU in exclusive mode would still be busy."""
        await self.end_gates()
        self._is_warm = await self._context.template.await_imports()
        await self._context.compile_cache.await_seed()
        if self._state is _State.RUNNING:
            for rank in self._ranks.values():
                self._fork(rank, None)
        return updates.WorkersWaiting(self._is_warm, self._context.template.import_seconds)

    def notify(self, number: int) -> None:
        """To each worker alone, and not to its DataLoader's processes."""
        for rank in self._ranks.values():
            if rank.worker and rank.released:
                rank.worker.signal(number, group=False)

    def resize(self, terminal: Terminal) -> None:
        self.streams.terminal = terminal
        for rank in self._ranks.values():
            rank.resize(terminal)
        self.notify(signal.SIGWINCH)

    async def inspect(self, *, thorough: bool) -> tuple[Snapshot, ...]:
        return await self._context.inspector.snapshots(self.ranks, thorough=thorough)

    async def end_gates(self) -> None:
        await asyncio.gather(*(rank.stop(signal.SIGKILL, 0) for rank in self._ranks.values()))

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
        elif self._state is _State.RUNNING:
            self._state = _State.STOPPING
        if self._stopping is None:
            self._context.relay.workers_are_stopping()
            self._stopping = asyncio.gather(*(rank.stop(number, seconds) for rank in self._ranks.values()))
        await asyncio.shield(self._stopping)

    async def close(self, *, spare_leftovers: bool) -> None:
        """After `stop`. Leaves nothing of the attempt: no descriptor, no socket, and no process that is not spared."""
        politely, self._state = self._state is not _State.KILLING, _State.CLOSING
        self._listener.close()
        for rank in self._ranks.values():
            if rank.died_importing and (rank.finished or rank.progress.joined):
                self._context.template.learn_to_start_cold(
                    f"a warm worker died while it imported {rank.died_importing}"
                )
        for rank in self._ranks.values():
            rank.dismiss_stand_in()
        if politely and self._setup.logs_for_user and self._ranks:
            self._context.relay.workers_are_stopping()
            await wait_event(self._torchrun.ended, 3)  # it still has files to copy to the console
        self._own_stores.close()
        self._torchrun.signal(signal.SIGKILL, group=True)
        await wait_event(self._torchrun.ended, KILL_S)
        stand_ins = (rank.stand_in.pid for rank in self._ranks.values())
        ours = {*self._context.template.pids, *stand_ins, *self._own_stores.pids, self.hardware.stop()}
        # Where no script has run, any other process is of a template that may still be importing.
        if not spare_leftovers and any(rank.released for rank in self._ranks.values()):
            await self._end_leftovers(ours, politely=politely)
        writers_remain = spare_leftovers and bool(self._context.children.descendants(ours))
        for rank in self._ranks.values():
            rank.close(writers_remain=writers_remain)
        self.streams.close()
        await self._context.compile_cache.finish_saving(is_whole=all(rank.finished for rank in self._ranks.values()))
        if self._setup.logs_for_user and (
            warning := await attempt_files.keep_torchrun_logs(self._files, self._config.host)
        ):
            self._warn(warning)

    async def _end_leftovers(self, ours: set[int], *, politely: bool) -> None:
        """The helpers of a worker that failed or was stopped end with it, so there only the detached ones are named."""
        host, scripts = self._config.host, [rank for rank in self._ranks.values() if rank.released]
        children = self._context.children
        unfinished = [rank.worker.pid for rank in scripts if rank.worker and not rank.finished]
        if scripts and not unfinished:
            await leftovers.await_own_end(children, ours)
        if scripts and (named := leftovers.outside_sessions(children.descendants(ours), unfinished)):
            self._warn(leftovers.warning(host, named))
        if stuck := await leftovers.end_all(host, children, self._context.template.pids, 2.0 if politely else 0):
            self._warn(stuck)

    def _watch_hardware(self) -> HardwareWatch:
        """From before the gate, so that it listens by the time that the script runs."""
        context = self._context
        gpus = self._ready.software.nvml.gpus if self._ready.backend == "nccl" else ()
        watch = HardwareWatch(self._config, gpus, self._warn)
        if self._config.entry and (gpus or context.has_infiniband):
            entries = context.preparation.gpu_entries(gpus)
            watch.start(context.children, context.relay, context.tasks, context.environment.variables, entries)
        return watch

    def _send(self, update: updates.AttemptUpdate) -> None:
        self._context.channel.send(update, attempt=self.number)

    def _warn(self, warning: Fault) -> None:
        self._context.channel.send(updates.NodeWarning(warning))

    def _program(self) -> str:
        """The name of the wrapper that the ranks run; empty if they run Python directly."""
        entry = self._config.entry
        return os.path.basename(entry.target) if entry and entry.kind == "program" else ""

    def _assign_rank(self, stand_in: StandIn) -> None:
        if self._state is not _State.RUNNING or not stand_in.environment:  # it has none once it is dead
            stand_in.reject()
            return
        number, size = (int(stand_in.environment[name]) for name in ("RANK", "WORLD_SIZE"))
        variables = stand_in.environment | self._setup.variables
        streams = [self.streams.open_stdin(number), *stand_in.outputs]
        rank = self._ranks[number] = Rank(number, stand_in, variables, streams, self._config.entry)
        self.streams.pipe_rank(rank)
        asyncio.get_running_loop().add_reader(stand_in.connection, self._stand_in_spoke, rank)
        self._send(updates.RankAssigned(number))
        if self._start.gate:
            self._fork(rank, self._gate_place(rank, self._start.gate, number, size, {}))

    def _gate_place(self, rank: Rank, gate: Gate, position: int, size: int, extra: dict[str, str]) -> GatePlace:
        own = self._context.environment.for_gate(whole_job=size == int(rank.environment["WORLD_SIZE"]))
        return GatePlace(gate, self._ready.backend, position, size, {**self._setup.gate_variables, **own, **extra})

    def _send_logged(self, rank: Rank) -> None:
        """At a rank's end, so that errors that are long past are forgotten."""
        self._send(Logged(rank.number, rank.logged_errors(), printed=rank.printed_errors()))

    def _fork(self, rank: Rank, place: GatePlace | None) -> None:
        """A gate, or with no `place` a worker."""
        self._forks += 1
        order = ForkWorker(
            name=f"worker-{self.number}-{self._forks}",
            rank=rank.number,
            inbox=self._context.children.inbox_name,
            environment=rank.environment,
            cpus=rank.stand_in.cpus,
            place=place,
            entry=None if place else self._config.entry,
            warm=self._is_warm and not place and not rank.died_importing,
            detail_flag=self._context.inspector.detail_flag,
            profile_flag=self._context.profiler.flag_path if self._config.measures_pace else "",
        )
        waiting = rank.expect_worker()
        descriptors = [*rank.streams, waiting, self.streams.pipe_gate(rank, place).descriptor]
        rank.worker = self._context.template.fork(order, descriptors, lambda code: self._ended(rank, place, code))
        rank.worker.on_start = rank.stand_in.guard
        os.close(waiting)

    def _ended(self, rank: Rank, place: GatePlace | None, code: int) -> None:
        if self._state is _State.CLOSING:
            return
        rank.stand_in.guard(0)
        rank.inspected.set()
        if not rank.released and (place or rank.told_to_stop):
            if place and not rank.told_to_stop:
                self.take(GateStep(place.gate.name, rank.number, problem="died", error=ending_text(code)))
            return
        if self._state is _State.RUNNING and rank.may_survive_cold(code):
            self._start_again_cold(rank)
            return
        self._send_logged(rank)
        exited = Exited(rank.number, code, rank.told_to_stop, stderr=rank.stderr_tail().last_words(100) if code else "")
        if code and rank.worker and not rank.told_to_stop:
            counted = inventory.out_of_memory_kills() > self._oom_kills
            logged = code == -signal.SIGKILL and inventory.kernel_says_out_of_memory(rank.worker.pid)
            exited = replace(exited, out_of_memory=counted or logged)
        self._send(exited)

    def _start_again_cold(self, rank: Rank) -> None:
        rank.died_importing, rank.importing = rank.importing, ""
        summary = f"A warm worker died while it imported {rank.died_importing}, so it is started again, cold."
        self._warn(Fault(FaultKind.START, summary, "What the script did before that import happens once more."))
        self._fork(rank, None)
        rank.release()

    def _stand_in_spoke(self, rank: Rank) -> None:
        asyncio.get_running_loop().remove_reader(rank.stand_in.connection)
        host, received = self._config.host, b""
        with contextlib.suppress(OSError):
            received = rank.stand_in.connection.recv(1)
        if received:
            said = invariant(f" had its torchrun or a worker told to stop, by {signal_name(received[0])}.")
            self.fail(about_host(FaultKind.TORCHRUN, host, said))
        else:
            said = invariant(f" lost the process that stands for rank {rank.number} in torchrun.")
            self.fail(replace(about_host(FaultKind.CRASH, host, said), ranks=(rank.number,)))

    def _torchrun_ended(self, code: int) -> None:
        log = self.streams.torchrun_log.text()
        last, detail = (f" {last_lines(log, 1)}", last_lines(log, 30)) if code > 0 else ("", "")
        said = invariant(f" lost its torchrun, which {ending_text(code)}.{last}")
        self.fail(about_host(FaultKind.TORCHRUN, self._config.host, said, signatures.explain(log), detail))
