"""The runs as `forgelaunch status --list` draws them."""

import collections
import shlex
import textwrap
from collections.abc import Sequence

from rich.console import RenderableType

from forgelaunch.cli import drawing, status_view
from forgelaunch.runs.report import Report
from forgelaunch.text import count

_SHORT_COMMAND, _LONGEST_COMMAND, _LONGEST_CAUSE = 40, 100, 160


def described(runs: Sequence[Report], which: str) -> list[RenderableType]:
    if not runs:
        return [drawing.plain(f"There are no {which} runs.")]
    columns = {
        "run": [run.run_id or "" for run in runs],
        "started": [status_view.when(run.started) for run in runs],
        "status": [str(run.status) for run in runs],
        "job": [run.slurm_job_id or "" for run in runs],
        "what": [_what(run, command) for run, command in zip(runs, commands(runs), strict=True)],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    return [drawing.table(list(columns), zip(*columns.values(), strict=True))]


def commands(runs: Sequence[Report]) -> list[str]:
    """A long one loses the arguments that every run of its script has, so that a sweep's runs differ."""
    by_script = collections.defaultdict(set)
    for run in runs:
        by_script[_target(run.command)].add(tuple(_arguments(run.command)))
    shown = []
    for run in runs:
        text, alike = shlex.join(run.command) or "probe", by_script[_target(run.command)]
        if len(text) > _SHORT_COMMAND and len(alike) > 1:
            own = (each for each in _arguments(run.command) if not all(each in other for other in alike))
            text = " ".join([shlex.join(_target(run.command)), "...", *own])
        shown.append(text if len(text) <= _LONGEST_COMMAND else f"{text[:_LONGEST_COMMAND]}...")
    return shown


def _target(command: Sequence[str]) -> tuple[str, ...]:
    return tuple(command[: 2 if "-m" in command[:1] else 1])


def _arguments(command: Sequence[str]) -> list[str]:
    """A flag stays with its value."""
    found: list[list[str]] = []
    for word in command[len(_target(command)) :]:
        takes_value = found and len(found[-1]) == 1 and found[-1][0].startswith("-") and "=" not in found[-1][0]
        if takes_value and not word.startswith("--"):
            found[-1].append(word)
        else:
            found.append([word])
    return list(map(shlex.join, found))


def _what(run: Report, command: str) -> str:
    restarts = len(status_view.restarted(run))
    facts = [f"{run.name}: {command}" if run.name else command]
    if restarts:
        facts.append(count(restarts, "restart"))
    if run.fault:
        facts.append(cause(run.fault.headline))
    return "; ".join(facts)


def cause(headline: str) -> str:
    """A long one is cut between words. A word that would never fit, such as a long path, keeps its beginning."""
    first, *rest = textwrap.wrap(headline, _LONGEST_CAUSE, break_on_hyphens=False) or [""]
    return f"{first} ..." if rest else first
