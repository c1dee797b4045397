"""`forgelaunch run` and `forgelaunch probe`."""

import asyncio
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from forgelaunch.cli import detaching, streams
from forgelaunch.cli.live import LiveView
from forgelaunch.coordinator.probe import Bound
from forgelaunch.errors import BadInput
from forgelaunch.hosts import hostfile, nodelist
from forgelaunch.hosts.hostfile import Host
from forgelaunch.launcher import invocation, launch, records, stock_torchrun
from forgelaunch.launcher.console import Console
from forgelaunch.launcher.invocation import Invocation
from forgelaunch.rendezvous.planning import OnlyTorchrunCanMeet
from forgelaunch.runs import report
from forgelaunch.runs.report import BAD_INPUT, Report, Status
from forgelaunch.runs.stream import Consumer
from forgelaunch.settings import kinds, layers
from forgelaunch.starters import headstart

_PROBE_S, _PROBE_ON_GPUS_S = 120.0, 600.0  # NCCL hangs where gloo raises, so its trials run to their deadlines


def run(flags: Mapping[str, Any], config: str | None, script: list[str], *, dry_run: bool) -> int:
    """Only a dry run returns. A launch ends the process."""
    resolved = _resolve(flags, config)
    entry = invocation.entry(resolved.settings, script)
    try:
        asked = invocation.make(resolved, entry)
    except OnlyTorchrunCanMeet as reason:
        if dry_run or not stock_torchrun.can_run(resolved.settings):
            raise
        streams.write(2, f"forgelaunch: warning: torchrun runs this job unwatched, since {reason}.\n".encode())
        headstart.discard()
        stock_torchrun.become(resolved, entry)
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
        from forgelaunch.cli import drawing, probe_view

        if write_hostfile and ended.status in (Status.OK, Status.UNHEALTHY):
            report.write_text(Path(write_hostfile).absolute(), _healthy_hosts(ended, asked), 0o644)
        if as_json:
            streams.write(1, report.to_json(ended).encode())
        brief = as_json or ended.exit_code == BAD_INPUT
        return _verdict(ended) if brief else drawing.render(2, *probe_view.findings(ended))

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
    detached = detaching.detach() if asked.is_detached else None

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
