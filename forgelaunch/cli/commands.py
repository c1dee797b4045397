"""`forgelaunch run` and `forgelaunch probe`."""

import asyncio
import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from rich.console import RenderableType

from forgelaunch.cli import configuration, drawing, probe_view, verdict
from forgelaunch.cli.live import LiveView
from forgelaunch.errors import BadInput, Faulted
from forgelaunch.hosts import hostfile, nodelist
from forgelaunch.hosts.hostfile import Host
from forgelaunch.launcher import plan, records, request
from forgelaunch.launcher.console import Console
from forgelaunch.launcher.request import Request
from forgelaunch.runs import report
from forgelaunch.runs.report import BAD_INPUT, Report
from forgelaunch.settings import kinds, layers
from forgelaunch.text import count

_WAYS = {"local": "on this host", "ssh": "by ssh", "srun": "by srun", "self": "on this host, as one of the job's nodes"}
_MOST_ROWS = 40


def run(flags: Mapping[str, Any], config: str | None, script: list[str], *, dry_run: bool) -> int:
    resolved = _resolve(flags, config)
    entry = request.entry(resolved.settings, script)
    asked = Request(resolved, plan.make(resolved.settings, os.environ), entry)
    if dry_run:
        return _dry_run(asked, as_json=False)
    return _launch(asked, verdict.verdict)


def probe(
    flags: Mapping[str, Any],
    config: str | None,
    timeout: str,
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
    seconds = layers.convert(kinds.SECONDS, timeout, "--timeout")
    asked = Request(resolved, plan.make(resolved.settings, os.environ), None, quick, seconds)
    if dry_run:
        return _dry_run(asked, as_json=as_json)

    def present(ended: Report) -> list[RenderableType]:
        if write_hostfile and ended.status in ("ok", "unhealthy"):
            report.write_text(Path(write_hostfile).absolute(), _healthy_hosts(ended, asked), 0o644)
        if as_json:
            drawing.write(1, report.to_json(ended).encode())
        return verdict.verdict(ended) if as_json or ended.exit_code == BAD_INPUT else probe_view.findings(ended)

    return _launch(asked, present)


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


def _launch(asked: Request, present: Callable[[Report], list[RenderableType]]) -> NoReturn:
    from forgelaunch.launcher import session

    async def launch() -> Report:
        console = Console(asked.settings.console)
        view = LiveView(console, chatty=asked.entry is None)

        def show(ended: Report) -> None:
            view.progress("")
            for warning in ended.warnings:
                if warning.kind == "requeue":
                    view.warn(warning)
            view.draw(*present(ended))

        return await session.launch(asked, console, view, show)

    ended = asyncio.new_event_loop().run_until_complete(launch())
    os._exit(ended.exit_code or 0)  # a plain exit would wait for any thread that is stuck in DNS or on a dead disk


def _healthy_hosts(ended: Report, asked: Request) -> str:
    out = {host for fault in ended.faults for host in fault.exclude or fault.hosts}
    users = {host.name: host.user for host in asked.plan.hosts}
    # Without torch, the number of workers is only a guess, unless the user gave it.
    slots = {host.name: host.slots for host in asked.plan.hosts}
    healthy = (node for node in ended.nodes if node.host not in out and node.role != "out")
    return hostfile.render(
        Host(n.host, slots.get(n.host) if asked.quick else n.workers, users.get(n.host, "")) for n in healthy
    )


def _dry_run(asked: Request, *, as_json: bool) -> int:
    from forgelaunch.launcher import preview

    try:
        found = preview.preview(asked)
    except Faulted as error:
        drawing.show(2, *(part for fault in error.faults for part in drawing.fault(fault, "error: ", "bold red")))
        return BAD_INPUT
    keeper = records.Records(asked.settings, lambda fault: drawing.refuse(fault.summary))
    planned = keeper.without_secrets(found.report)
    keeper.write(planned)
    drawing.show(2, *(part for each in planned.warnings for part in drawing.fault(each, "warning: ", "bold yellow")))
    if as_json:
        drawing.write(1, report.to_json(planned).encode())
        return 0
    what = f"run {shlex.join(planned.command)}" if asked.entry else "probe"
    rows = [
        (n.host, str(n.workers or "one for each GPU"), n.interface or "to be proven", n.role) for n in planned.nodes
    ]
    given = {name: each for name, each in layers.describe(asked.resolved).items() if each["source"] != "default"}
    parts: list[RenderableType] = [drawing.plain(f"Would {what} {_WAYS[asked.plan.way]}.", "bold"), ""]
    parts.append(drawing.table(["host", "workers", "interface", "role"], rows[:_MOST_ROWS]))
    if len(rows) > _MOST_ROWS:
        parts.append(drawing.plain(f"... and {count(len(rows) - _MOST_ROWS, 'more host')}; --report has them all"))
    parts += ["", drawing.table(["variable", "value"], found.variables.items())]
    drawing.show(1, *parts, *(["", configuration.settings_table(given)] if given else []))
    return 0
