"""The commands that only list something: `forgelaunch config`, `forgelaunch hosts` and `forgelaunch warm`."""

import asyncio
import json
import os
import shlex
from collections.abc import Mapping
from typing import Any

from rich.console import RenderableType

from forgelaunch.cli import drawing, status_view, streams
from forgelaunch.launcher import kept_hosts
from forgelaunch.protocol import report
from forgelaunch.protocol.local import Description
from forgelaunch.protocol.report import UNHEALTHY
from forgelaunch.runs import history
from forgelaunch.runs.history import Standing
from forgelaunch.settings import layers, nodelist
from forgelaunch.text import count

_MOST_ROWS = 40


def show_config(flags: Mapping[str, Any], config: str | None, *, as_json: bool) -> None:
    described = layers.describe(layers.resolve(flags, config, os.environ))
    if as_json:
        streams.write(1, json.dumps(described, indent=2).encode() + b"\n")
    else:
        drawing.show(1, settings_table(described))


def settings_table(described: Mapping[str, Mapping[str, Any]]) -> RenderableType:
    rows = [
        (
            name,
            layers.shown(each["value"]),
            drawing.plain(each["source"], "dim" if each["source"] == "default" else "cyan"),
        )
        for name, each in described.items()
    ]
    return drawing.table(["setting", "value", "from"], rows)


def show_hosts(flags: Mapping[str, Any], config: str | None, *, as_json: bool) -> None:
    root = history.location(layers.resolve(flags, config, os.environ).settings.history_dir)
    standings = history.read_standings(root)
    exclude = nodelist.compress(sorted(each.host for each in standings if each.marks))
    if as_json:
        streams.write(1, report.to_json({"schema": 1, "hosts": standings, "exclude": exclude}).encode())
        return
    if not standings:
        drawing.show(1, drawing.plain(f"No run or probe has been recorded in {root}."))
        return
    headings = ["host", "runs", "faults", "recent", "last fault"]
    parts: list[RenderableType] = [drawing.table(headings, map(_row, standings[:_MOST_ROWS]))]
    if len(standings) > _MOST_ROWS:
        parts.append(drawing.plain(f"... and {count(len(standings) - _MOST_ROWS, 'more host')}; --json has them all"))
    if exclude:
        parts += [
            "",
            drawing.plain(f"To run without those with a recent fault: --exclude {shlex.quote(exclude)}", "cyan"),
        ]
    drawing.show(1, *parts)


def _row(host: Standing) -> list[str]:
    last = f"{status_view.when(host.last_fault)} {host.summary}" if host.faults else "-"
    return [host.host, str(host.runs), str(host.faults), str(host.marks), last]


def show_warm(*, stop: bool) -> int:
    by_host, errors = asyncio.run(kept_hosts.ask_all(stop=stop))
    found = [(host, each) for host, templates in by_host.items() for each in templates]
    if stop:
        in_use = sum(bool(each.launches) for _, each in found)
        later = f"; {in_use} will end when the running launches do" if in_use else ""
        drawing.show(1, drawing.plain(f"Stopped {count(len(found), 'template')}{later}."))
    elif found:
        rows = [(host, str(each.pid), each.script, _state(each), each.folder, each.python) for host, each in found]
        drawing.show(1, drawing.table(["host", "pid", "script", "state", "folder", "interpreter"], rows))
    elif not errors:
        drawing.show(1, drawing.plain("No template is kept. `forgelaunch run --keep-warm S` keeps one."))
    for host, error in errors.items():
        drawing.show(2, drawing.plain(f"{host} may hold a template, and cannot be asked: {error}"))
    return UNHEALTHY if errors else 0


def _state(template: Description) -> str:
    return "in use" if template.launches else f"idle, ends in {template.seconds_left:.0f} s"
