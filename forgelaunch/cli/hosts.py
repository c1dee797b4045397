"""`forgelaunch hosts`."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from rich.console import RenderableType

from forgelaunch.cli import drawing, status_view, streams
from forgelaunch.history import store
from forgelaunch.history.outcomes import Standing
from forgelaunch.hosts import nodelist
from forgelaunch.runs import report
from forgelaunch.settings import layers
from forgelaunch.text import count

_MOST_ROWS = 40


def show(flags: Mapping[str, Any], config: str | None, *, as_json: bool) -> None:
    root = store.location(layers.resolve(flags, config, os.environ).settings.history_dir)
    standings = store.standings(root)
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
