"""One attempt on one node: a fresh torchrun, and a worker for each stand-in that it starts."""

import asyncio
import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from forgelaunch.control import messages
from forgelaunch.control.messages import TORCHRUN_RANK, Job, Ready, Start, Stream, Terminal, Trial
from forgelaunch.diagnosis import signatures
from forgelaunch.diagnosis.evidence import Exited, GateStep, Leaving, Logged, Progress, Snapshot
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.hosts import hostfile
from forgelaunch.node import environment, inventory
from forgelaunch.node.children import KILL_S, Children
from forgelaunch.node.door import Door, StandIn
from forgelaunch.node.environment import Environment
from forgelaunch.node.logs import GateLog
from forgelaunch.node.rank import Rank
from forgelaunch.node.scratch import Scratch
from forgelaunch.node.streams import Relay, Tap
from forgelaunch.node.template import Template
from forgelaunch.runs.logs import attempt_folder
from forgelaunch.text import ending_text, last_lines, signal_name
from forgelaunch.waiting import happens
from forgelaunch.worker.protocol import BEAT_S, Beat, Entry, ForkTorchrun, ForkWorker, Gate, Seat, Serving

_STREAMS: dict[int, Stream] = {1: "out", 2: "err"}
_LOGGING_FLAGS = ("--tee", "--redirects", "--logs-specs", "--event-log-handler")


@dataclass(frozen=True)
class Site:
    """What lasts from one attempt to the next."""

    job: Job
    environment: Environment
    scratch: Scratch
    children: Children
    template: Template
    relay: Relay
    send: Callable[[object], None]


class Attempt:
    def __init__(self, site: Site, start: Start, ready: Ready, terminal: Terminal) -> None:
        self._site, self._start, self._ready, self.terminal = site, start, ready, terminal
        self.ranks: dict[int, Rank] = {}
        self._stopping = self._closing = False
        self._forks = 0
        self._input: int | None = None
        self._oom_kills = inventory.out_of_memory_kills()
        self._detail_flag = site.scratch.path / "detail"
        self._inspecting = asyncio.Lock()
        self._logs_for_user = any(flag.startswith(_LOGGING_FLAGS) for flag in site.job.torchrun_flags)
        self._is_program = site.job.entry is not None and site.job.entry.kind == "program"
        self._watched = site.job.entry is not None and not self._is_program
        self._variables = self._prepare_files()
        self._gate_variables: dict[str, str | None] = {}
        touched, has_gpus = site.template.script.touched, ready.software.gpu_count > 0
        for name in site.environment.withheld(
            site.environment.with_network(start.variables), touched, has_gpus=has_gpus
        ):
            self._gate_variables[name] = self._variables.pop(name)
        self._gate_variables |= site.template.script.constants

        self._door = Door(site.scratch.socket_path(f"stand-ins-{start.attempt}"), self._seat)
        self._console = [Tap(site.relay, (start.attempt, TORCHRUN_RANK, stream)) for stream in _STREAMS.values()]
        self._log = Tap(site.relay, None)
        self._torchrun = site.template.fork(
            self._torchrun_order(), [tap.descriptor for tap in (*self._console, self._log)], self._torchrun_ended
        )

    def take(self, report: object) -> None:
        """A report from one of the attempt's processes."""
        match report:
            case Serving(port, ""):
                self._site.send(messages.StoreOpen(port))
            case Serving(port, error):
                self._trouble("input", f"cannot listen on port {port}.", "Choose another --master-port.", error)
                self._stopping = True
            case GateStep(_, number) if (rank := self.ranks.get(number)) and rank.gate_tap:
                rank.gate_tap.drain()  # what it printed comes before what it reports
                self._site.send(replace(report, transports=rank.gate_log.transports()))
            case Beat(number, progress, stacks, detailed, thread) if rank := self.ranks.get(number):
                alarming = progress.watchdog == "aborting" and rank.progress.watchdog != "aborting"
                rank.take(progress)
                rank.stacks, rank.heard_at, rank.watch_thread = stacks, time.monotonic(), thread
                if detailed:
                    rank.inspected.set()
                if alarming:
                    self._site.send(messages.Pulse(self.progress()))
            case Leaving(number) if rank := self.ranks.get(number):
                rank.leaving, rank.progress = report, report.progress
                self._send_logged(rank)
                self._site.send(report)

    def progress(self) -> dict[str, Progress]:
        return {str(number): rank.current_progress().brief() for number, rank in self.ranks.items() if rank.released}

    def release(self) -> None:
        for rank in self.ranks.values():
            rank.let_go(into_script=True)

    def run_trial(self, trial: Trial) -> None:
        self._stopping = False
        entry = self._site.job.entry if trial.may_release else None
        for number, place in trial.seats.items():
            rank = self.ranks[int(number)]
            self._fork(rank, self._gate_seat(rank, trial.gate, place, trial.size, trial.variables), entry)

    def notify(self, number: int) -> None:
        """To each worker alone, and not to its DataLoader's processes."""
        for rank in self.ranks.values():
            if rank.worker and rank.released:
                rank.worker.signal(number, group=False)

    def type_in(self, data: bytes) -> None:
        if self._input is not None and data:
            with contextlib.suppress(OSError):
                os.write(self._input, data)
        elif self._input is not None:
            os.close(self._input)
            self._input = None

    async def inspect(self, *, thorough: bool) -> list[Snapshot]:
        ranks = list(self.ranks.values())
        async with self._inspecting:
            if thorough and self._watched:
                awaited = [rank for rank in ranks if rank.alive and rank.released]
                for rank in awaited:
                    rank.inspected.clear()
                with contextlib.suppress(OSError):
                    self._detail_flag.touch()
                await asyncio.gather(*(happens(rank.inspected, 1.4 * BEAT_S) for rank in awaited))
                self._detail_flag.unlink(missing_ok=True)
            host = self._site.job.host
            return await asyncio.gather(*(rank.snapshot(host, thorough=thorough) for rank in ranks))

    async def stop(self, number: int, seconds: float) -> None:
        self._stopping = True
        await asyncio.gather(
            *(rank.stop(number, seconds, whole_group=self._is_program) for rank in self.ranks.values())
        )

    async def close(self, *, politely: bool) -> None:
        """After `stop`. Leaves nothing of the attempt: no process, descriptor or socket."""
        self._closing = True
        self._door.close()
        for rank in self.ranks.values():
            rank.dismiss_stand_in()
        if politely and self._logs_for_user and self.ranks:
            await happens(self._torchrun.ended, 3)  # it still has files to copy to the console
        self._torchrun.signal(signal.SIGKILL, group=True)
        await happens(self._torchrun.ended, KILL_S)
        if left := await self._site.children.sweep(self._site.template.pid, 2.0 if politely else 0):
            host = self._site.job.host
            summary = f"{host} has processes that not even SIGKILL ends: {', '.join(map(str, left))}."
            fix = "They are stuck in the kernel, usually in a GPU or file system driver. The host may need a reboot."
            self._site.send(messages.Warn(Fault("host", summary, fix, hosts=(host,))))
        for rank in self.ranks.values():
            rank.close()
        for tap in (*self._console, self._log):
            tap.close()
        self.type_in(b"")

    def _prepare_files(self) -> dict[str, str]:
        """Write the host file, make the folder for dumps, and return the variables that the attempt adds."""
        site, start = self._site, self._start
        hosts = site.scratch.path / "hostfile"
        with contextlib.suppress(OSError):  # a full disk is no reason not to train
            hosts.write_text(hostfile.render(hostfile.parse(start.hostfile, "the job").hosts))
        self._folder = attempt_folder(Path(start.run_folder), start.attempt)
        try:
            for folder in (self._folder.parent, self._folder):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            self._folder = site.scratch.path
        given = site.environment.variables
        return {
            **{name: value for name, value in given.items() if name.startswith("PET_")},
            **environment.flight_recorder(
                {*given, *site.template.script.touched}, str(self._folder), self._ready.software.torch
            ),
            **site.environment.with_network(start.variables),
            **site.job.task_variables,
            "FORGELAUNCH_HOSTFILE": str(hosts),
        }

    def _torchrun_order(self) -> ForkTorchrun:
        start = self._start
        # Left alone, torchrun would leave a folder in /tmp at every start.
        logs = (self._folder if self._logs_for_user else self._site.scratch.path) / "torchrun"
        own = [f"--nproc-per-node={self._ready.workers}", f"--log-dir={logs}"]
        if not self._logs_for_user:  # nothing then waits for torchrun to notice a worker's end
            own.append("--monitor-interval=5")
        flags = (*own, *start.rendezvous_flags, *self._site.job.torchrun_flags)
        name = f"torchrun-{start.attempt}"
        return ForkTorchrun(name, flags, start.address, start.port, start.serves_store, self._door.path)

    def _seat(self, stand_in: StandIn) -> None:
        if self._stopping or not stand_in.environment:  # it has none once it is dead
            stand_in.turn_away()
            return
        number, size = (int(stand_in.environment[name]) for name in ("RANK", "WORLD_SIZE"))
        variables, streams = stand_in.environment | self._variables, [self._stdin(number), *stand_in.outputs]
        rank = self.ranks[number] = Rank(number, stand_in.connection, variables, stand_in.cpus, streams, {})
        rank.watched = self._watched
        self._tap_streams(rank)
        asyncio.get_running_loop().add_reader(rank.stand_in, self._stand_in_spoke, rank)
        self._site.send(messages.Seated(number))
        self._fork(rank, self._gate_seat(rank, self._start.gate, number, size, {}), self._site.job.entry)

    def _gate_seat(self, rank: Rank, gate: Gate | None, place: int, size: int, extra: dict[str, str]) -> Seat | None:
        if gate is None:
            return None
        own = self._site.environment.for_gate(whole_job=size == int(rank.environment["WORLD_SIZE"]))
        return Seat(gate, self._ready.backend, place, size, {**self._gate_variables, **own, **extra})

    def _stdin(self, rank: int) -> int:
        if self._site.job.stdin == "relayed" and rank == 0:
            reading, self._input = os.pipe()
            os.set_blocking(self._input, False)
            return reading
        return os.dup(0) if self._site.job.stdin == "inherited" else os.open(os.devnull, os.O_RDONLY)

    def _tap_streams(self, rank: Rank) -> None:
        """Replace the streams that the stand-in merely inherited. Those that torchrun redirected stay."""
        for number, inherited in ((1, self._console[0]), (2, self._log)):
            if os.path.sameopenfile(rank.streams[number], inherited.descriptor):
                os.close(rank.streams[number])
                stream = _STREAMS[number]
                on_terminal = stream in self.terminal.streams and (rank.number == 0 or self._site.job.raw_console)
                source = (self._start.attempt, rank.number, stream)
                scan = functools.partial(self._scan, rank, number)
                rank.taps[number] = Tap(self._site.relay, source, terminal=on_terminal, on_data=scan)
                rank.streams[number] = rank.taps[number].descriptor
        rank.resize(self.terminal)

    def _scan(self, rank: Rank, descriptor: int, data: bytes) -> None:
        if rank.scan(descriptor, data):
            self._site.send(Logged(rank.number, rank.nccl_errors.text(), alarm=rank.nccl_errors.from_watchdog))

    def _send_logged(self, rank: Rank) -> None:
        """At a rank's end, so that errors that are long past are forgotten."""
        for tap in rank.taps.values():
            tap.drain()
        self._site.send(Logged(rank.number, rank.logged_errors()))

    def _tap_gate(self, rank: Rank, seat: Seat | None) -> Tap:
        """The gate's output is shown only in a probe, and only if the user has asked for NCCL's log."""
        if rank.gate_tap:
            rank.gate_tap.close()
        log = rank.gate_log = GateLog()

        def scan(data: bytes) -> None:
            if seat and log.feed(data):
                self._site.send(Logged(rank.number, log.text(), seat.gate.name))

        given = self._site.environment.nccl_settings()
        asked = given.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
        shown = asked and self._site.job.entry is None
        rank.gate_tap = Tap(
            self._site.relay, (self._start.attempt, rank.number, "err") if shown else None, on_data=scan
        )
        return rank.gate_tap

    def _fork(self, rank: Rank, seat: Seat | None, entry: Entry | None) -> None:
        rank.let_go(into_script=False)
        self._forks += 1
        waiting, rank.release = os.pipe()
        order = ForkWorker(
            name=f"worker-{self._start.attempt}-{self._forks}",
            rank=rank.number,
            inbox=self._site.children.inbox_path,
            environment=rank.environment,
            cpus=rank.cpus,
            seat=seat,
            entry=entry,
            warm=self._ready.warm,
            detail_flag=str(self._detail_flag),
        )
        rank.told_to_stop = False
        descriptors = [*rank.streams, waiting, self._tap_gate(rank, seat).descriptor]
        rank.worker = self._site.template.fork(order, descriptors, lambda code: self._ended(rank, seat, code))
        os.close(waiting)

    def _ended(self, rank: Rank, seat: Seat | None, code: int) -> None:
        if self._closing:
            return
        rank.inspected.set()
        if not rank.released and (seat or rank.told_to_stop):
            if seat and not rank.told_to_stop:
                self.take(GateStep(seat.gate.name, rank.number, problem="died", error=ending_text(code)))
            return
        self._send_logged(rank)
        exited = Exited(rank.number, code, rank.told_to_stop, stderr=rank.stderr_tail().last_words(100) if code else "")
        if code and rank.worker and not rank.told_to_stop:
            counted = inventory.out_of_memory_kills() > self._oom_kills
            killed = code == -signal.SIGKILL
            exited = replace(
                exited, out_of_memory=counted or (killed and inventory.kernel_says_out_of_memory(rank.worker.pid))
            )
        self._site.send(exited)

    def _stand_in_spoke(self, rank: Rank) -> None:
        asyncio.get_running_loop().remove_reader(rank.stand_in)
        said = b""
        with contextlib.suppress(OSError):
            said = rank.stand_in.recv(1)
        if said:
            self._trouble("torchrun", f"had its torchrun or a worker told to stop, by {signal_name(said[0])}.")
        else:
            self._trouble(
                "crash", f"lost the process that stands for rank {rank.number} in torchrun.", rank=rank.number
            )

    def _torchrun_ended(self, code: int) -> None:
        log = self._log.text()
        last = f" {last_lines(log, 1)}" if code > 0 else ""
        summary = f"lost its torchrun, which {ending_text(code)}.{last}"
        self._trouble("torchrun", summary, signatures.explain(log), last_lines(log, 30) if code > 0 else "")

    def _trouble(self, kind: str, said: str, fix: str = "", detail: str = "", rank: int | None = None) -> None:
        if not (self._stopping or self._closing):
            host, ranks = self._site.job.host, () if rank is None else (rank,)
            self._site.send(messages.Trouble(Fault(kind, f"{host} {said}", fix, detail, (host,), ranks)))
