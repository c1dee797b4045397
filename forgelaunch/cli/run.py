"""`forgelaunch run`, which may detach, and `forgelaunch probe`.

Nothing on the way to importing torch waits for rich to load.
"""

import asyncio
import math
import os
import signal
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from forgelaunch import files, linux
from forgelaunch.cli import streams
from forgelaunch.cli.live import LiveView
from forgelaunch.coordinator.probe import Bound
from forgelaunch.errors import BadInput
from forgelaunch.launcher import invocation, launch, records, stdin
from forgelaunch.launcher.console import Console
from forgelaunch.launcher.invocation import Invocation
from forgelaunch.protocol import report
from forgelaunch.protocol.report import BAD_INPUT, Report, Status
from forgelaunch.runs import events
from forgelaunch.runs.events import Consumer
from forgelaunch.settings import hostfile, kinds, layers, nodelist
from forgelaunch.settings.hostfile import Host
from forgelaunch.starters import headstart
from forgelaunch.starters.meeting import OnlyTorchrunCanMeet

_PROBE_S, _PROBE_ON_GPUS_S = 120.0, 600.0  # NCCL hangs where gloo raises, so its trials run to their deadlines

_EARLY_FAILURE_S = 3.0  # a script that fails at once is a failed start too
_LONGEST_WAIT_S = 30.0  # from the script's first start, for one that keeps failing and restarting


def run(flags: Mapping[str, Any], config: str | None, script: list[str], *, dry_run: bool = False) -> int:
    """Only a dry run returns. A launch ends the process."""
    resolved = _resolve(flags, config)
    entry = invocation.entry(resolved.settings, script)
    try:
        asked = invocation.make(resolved, entry)
    except OnlyTorchrunCanMeet as reason:
        if dry_run or not launch.can_hand_over(resolved.settings):
            raise
        streams.write(2, f"forgelaunch: warning: torchrun runs this job unwatched, since {reason}.\n".encode())
        headstart.discard()
        launch.hand_over_to_torchrun(resolved, entry)
    if dry_run:
        return _dry_run(asked, as_json=False)
    if asked.is_detached:
        records.check_room_for_run(asked.settings.run_dir)
    return _launch(asked, _verdict)


def probe(
    flags: Mapping[str, Any],
    config: str | None,
    timeout: str | None,
    write_hostfile: str | None,
    *,
    quick: bool,
    as_json: bool,
    dry_run: bool,
) -> int:
    resolved = _resolve(flags, config)
    records.check_writable(write_hostfile, "--write-hostfile")
    if quick and flags.get("min_bandwidth"):
        raise BadInput("--quick measures no bandwidth, so it does not go with --min-bandwidth")
    seconds, on_gpus = _PROBE_S, _PROBE_ON_GPUS_S
    if timeout is not None:
        seconds = on_gpus = layers.convert(kinds.SECONDS, timeout, "--timeout")
    asked = invocation.make(resolved, None, quick=quick, bound=Bound(seconds, on_gpus))
    if dry_run:
        return _dry_run(asked, as_json=as_json)

    def present(ended: Report) -> bytes:
        from forgelaunch.cli import drawing, verdict

        if write_hostfile and ended.status in (Status.OK, Status.UNHEALTHY):
            files.write_text(Path(write_hostfile).absolute(), _healthy_hosts(ended, asked), 0o644)
        if as_json:
            streams.write(1, report.to_json(ended).encode())
        brief = as_json or ended.exit_code == BAD_INPUT
        return _verdict(ended) if brief else drawing.render(2, *verdict.probe_findings(ended))

    return _launch(asked, present)


def _verdict(ended: Report) -> bytes:
    from forgelaunch.cli import drawing, verdict

    return drawing.render(2, *verdict.pace_line(ended), *verdict.verdict(ended))


def _resolve(flags: Mapping[str, Any], config: str | None) -> layers.Resolved:
    try:
        os.getcwd()
    except OSError:
        raise BadInput("the working folder no longer exists") from None
    resolved = layers.resolve(flags, config, os.environ)
    for hosts in resolved.settings.interfaces:
        nodelist.expand(hosts)
    records.check_writable(resolved.settings.report, "--report")
    return resolved


def _launch(asked: Invocation, present: Callable[[Report], bytes]) -> NoReturn:
    detached = detach() if asked.is_detached else None

    async def run_to_the_end() -> Report:
        console = Console("none" if detached else asked.settings.console, asked.settings.debug_rank or 0)
        views: list[Consumer] = [LiveView(console, for_probe=asked.entry is None).take]
        if detached:
            views.append(partial(detached.take, console))
        return await launch.launch(asked, console, views, lambda ended: console.own(present(ended)))

    ended = asyncio.new_event_loop().run_until_complete(run_to_the_end())
    os._exit(ended.exit_code or 0)  # a plain exit would wait for any thread that is stuck in DNS or on a dead disk


def _healthy_hosts(ended: Report, asked: Invocation) -> str:
    out = {host for fault in ended.faults for host in fault.exclude or fault.hosts}
    users = {host.name: host.user for host in asked.plan.hosts}
    # Without torch, the number of workers is only a guess, unless the user gave it.
    slots = {host.name: host.slots for host in asked.plan.hosts}
    healthy = (node for node in ended.nodes if node.host not in out and node.role != "out")
    return hostfile.render(
        Host(n.host, slots.get(n.host) if asked.quick else n.workers, users.get(n.host, "")) for n in healthy
    )


def _dry_run(asked: Invocation, *, as_json: bool) -> int:
    from forgelaunch.cli import dry_run

    return dry_run.show(asked, as_json=as_json)


def detach() -> "Detached":
    """Returns in the launcher. The process that the user started waits for its word, and exits with that."""
    headstart.discard()  # it would be the child of the wrong process
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        os._exit(_await_start(pid, reading))
    os.close(reading)
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    detached = Detached(writing, os.dup(1))
    _redirect_to_null(1)
    if not stdin.is_piped():
        _redirect_to_null(0)
    return detached


class Detached:
    """Until the start is over, forgelaunch's own lines still go to standard error."""

    def __init__(self, verdict_pipe: int, output: int) -> None:
        self._verdict_pipe = verdict_pipe
        self._output: int | None = output
        self._leaving: asyncio.TimerHandle | None = None
        self._leaves_by = math.inf
        self._has_left = False

    def take(self, console: Console, record: events.Record) -> None:
        loop = asyncio.get_running_loop()
        match record.event:
            case events.ScriptStarted():
                self._leaves_by = min(self._leaves_by, loop.time() + _LONGEST_WAIT_S)
                moment = min(self._leaves_by, loop.time() + _EARLY_FAILURE_S)
            case events.AttemptEnded() if self._leaving:  # a verdict or another start follows
                moment = self._leaves_by
            case events.Ended():  # a sweep collects the ids of its short runs too
                self._print_id(record.run_id)
                return
            case _:
                return
        if self._leaving:
            self._leaving.cancel()
        if not self._has_left:
            self._leaving = loop.call_at(moment, self._leave, console, record.run_id)

    def _leave(self, console: Console, run_id: str) -> None:
        self._has_left = True
        console.own(f"forgelaunch: the job goes on in the background; see `forgelaunch status {run_id}`\n".encode())
        if stdin.is_still_being_written():
            console.own(
                b"forgelaunch: warning: Its input is still being piped in, and ends with this login; use <FILE.\n"
            )
        console.after_own(lambda: self._let_go(run_id))

    def _let_go(self, run_id: str) -> None:
        self._print_id(run_id)
        _redirect_to_null(2)
        streams.write(self._verdict_pipe, b"\0")

    def _print_id(self, run_id: str) -> None:
        output, self._output = self._output, None
        if output is not None:
            streams.write(output, f"{run_id}\n".encode())
            os.close(output)


def _await_start(launcher: int, verdict_pipe: int) -> int:
    """Ctrl-C still ends a job that has not started."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, lambda received, _: linux.send(launcher, received))
    if os.read(verdict_pipe, 1):
        return 0
    code = os.waitstatus_to_exitcode(os.waitpid(launcher, 0)[1])
    return code if code >= 0 else 128 - code


def _redirect_to_null(*descriptors: int) -> None:
    with open(os.devnull, "r+b") as nowhere:
        for descriptor in descriptors:
            os.dup2(nowhere.fileno(), descriptor)
