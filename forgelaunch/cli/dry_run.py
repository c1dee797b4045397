"""`--dry-run`."""

import shlex
from pathlib import Path

from rich.console import RenderableType

from forgelaunch.cli import configuration, drawing, streams
from forgelaunch.diagnosis.fault import Faulted
from forgelaunch.launcher import preview
from forgelaunch.launcher.invocation import Invocation
from forgelaunch.runs import report
from forgelaunch.runs.report import BAD_INPUT
from forgelaunch.settings import layers
from forgelaunch.text import count

_WAYS = {"local": "on this host", "ssh": "by ssh", "srun": "by srun", "self": "on this host, as one of the job's nodes"}
_MOST_ROWS = 40


def show(asked: Invocation, *, as_json: bool) -> int:
    try:
        found = preview.preview(asked)
    except Faulted as error:
        drawing.show(2, *(part for fault in error.faults for part in drawing.fault(fault, "error: ", "bold red")))
        return BAD_INPUT
    planned = asked.secrets().masked(found.report)
    if asked.settings.report:
        try:
            report.write_text(Path(asked.settings.report), report.to_json(planned))
        except OSError as error:
            drawing.refuse(f"cannot write {asked.settings.report}: {error.strerror}")
    drawing.show(2, *(part for each in planned.warnings for part in drawing.warning(each)))
    if as_json:
        streams.write(1, report.to_json(planned).encode())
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
    if found.also_sent:
        parts += ["", drawing.plain(f"Also sent over ssh: {' '.join(found.also_sent)}")]
    drawing.show(1, *parts, *(["", configuration.settings_table(given)] if given else []))
    return 0
