"""`forgelaunch warm`."""

import asyncio

from forgelaunch.cli import drawing
from forgelaunch.launcher import kept_hosts
from forgelaunch.runs.report import UNHEALTHY
from forgelaunch.text import count
from forgelaunch.worker.protocol import Description


def show(*, stop: bool) -> int:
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
