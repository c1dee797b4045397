"""`forgelaunch status`, for one run or as a list."""

import collections
import os
import re
import shlex
import textwrap
import time
from collections.abc import Sequence
from dataclasses import replace

from rich.console import RenderableType

from forgelaunch.cli import drawing, status_view, streams
from forgelaunch.diagnosis import hangs, waits
from forgelaunch.protocol import codec, report
from forgelaunch.protocol.fault import FaultKind
from forgelaunch.protocol.report import HUNG, Report, Status
from forgelaunch.runs import asking, folder, logs
from forgelaunch.runs.paths import RunPaths
from forgelaunch.settings import kinds, layers
from forgelaunch.settings.schema import Settings
from forgelaunch.text import count, last_lines

_MOST_RUNS = 20
_LAST_LINES = 5
_WATCH_S = 2.0
_REDRAW = b"\x1b[H\x1b[J"

_SHORT_COMMAND, _LONGEST_COMMAND, _LONGEST_CAUSE = 40, 100, 160


def show(run: str | None, stalled_after: str, *, stacks: bool, as_json: bool, watch: bool) -> int:
    """With `watch`, again and again until the run has ended."""
    seconds = layers.convert(kinds.SECONDS, stalled_after, "--stalled-after")
    found = folder.find(run, drawing.tell_of_guess)
    while True:
        answer = asking.current([found], thorough=stacks)[0]
        now = judged(answer, seconds)
        if as_json:
            streams.write(1, (codec.dumps_public(now) + "\n" if watch else report.to_json(now)).encode())
        else:
            _draw(
                status_view.described(now, stacks=stacks, last_lines=_last_lines(RunPaths(found[0]), now)), again=watch
            )
        if not watch or answer.status is not Status.RUNNING or streams.has_lost_its_reader(1):
            return now.exit_code or 0
        time.sleep(_WATCH_S)


def list_runs(name: str | None, stalled_after: str, *, as_json: bool, only_live: bool, watch: bool) -> int:
    """With `watch`, again and again until no run is live."""
    seconds = layers.convert(kinds.SECONDS, stalled_after, "--stalled-after")
    while True:
        answers = asking.current(folder.recent(0 if only_live else _MOST_RUNS, name), thorough=False)
        live = [each for each in answers if each.status is Status.RUNNING]
        runs = [judged(each, seconds) for each in (live if only_live else answers)]
        if as_json:
            streams.write(1, (codec.dumps_public(runs) + "\n" if watch else report.to_json(runs)).encode())
        else:
            _draw(listed_runs(runs, "live" if only_live else "recent"), again=watch)
        if not watch or not live or streams.has_lost_its_reader(1):
            return 0
        time.sleep(_WATCH_S)


def _draw(parts: Sequence[RenderableType], *, again: bool) -> None:
    """What is drawn again and again replaces its last drawing on a terminal, and follows it in a file."""
    drawn = drawing.render(1, *parts)
    if again:
        drawn = (_REDRAW if os.isatty(1) else b"\n") + drawn
    streams.write(1, drawn)


def _last_lines(paths: RunPaths, now: Report) -> tuple[int, str]:
    """A rank, and the end of its log. A traceback in the verdict is not shown twice."""
    culprits = now.fault.ranks if now.fault and "Traceback" not in now.fault.detail else ()
    rank, attempts = min(culprits, default=0), paths.attempts()
    if not attempts:
        return rank, ""
    text = logs.quotable_end(paths, attempts[-1], rank)
    if now.fault and "Traceback" in now.fault.detail:
        text = re.split(r"(?m)^.*Traceback \(most recent call last\):$", text)[0]
    return rank, last_lines(text, _LAST_LINES)


def judged(now: Report, seconds: float = 10) -> Report:
    """Where nobody waits for anybody, a pause must last longer before it is called a stall."""
    if now.status is not Status.RUNNING or asking.is_silent(now):
        return now
    if now.fault and now.fault.kind == FaultKind.HANG and hangs.common_doing(now.ranks) in hangs.EXPLAINED:
        return now
    named = now.fault is not None and (now.fault.hosts or any(map(waits.is_waiting, now.ranks)))
    if now.fault and (now.stalled_seconds or 0) >= (seconds if named else max(seconds, Settings.hang_warning)):
        return replace(now, status=Status.HUNG, exit_code=HUNG, faults=(now.fault,))
    return replace(now, fault=None)


def listed_runs(runs: Sequence[Report], which: str) -> list[RenderableType]:
    if not runs:
        return [drawing.plain(f"There are no {which} runs.")]
    columns = {
        "run": [run.run_id or "" for run in runs],
        "started": [status_view.when(run.started) for run in runs],
        "status": [run.status_text() for run in runs],
        "job": [run.slurm_job_id or "" for run in runs],
        "what": [_what(run, command) for run, command in zip(runs, shortened_commands(runs), strict=True)],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    return [drawing.table(list(columns), zip(*columns.values(), strict=True))]


def shortened_commands(runs: Sequence[Report]) -> list[str]:
    """A long one loses the arguments that every run of its script has, so that a sweep's runs differ."""
    by_script = collections.defaultdict(set)
    for run in runs:
        by_script[_target(run.command)].add(tuple(_arguments(run.command)))
    shown = []
    for run in runs:
        text, alike = run.command_text(), by_script[_target(run.command)]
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
        facts.append(shortened_cause(run.fault.headline))
    return "; ".join(facts)


def shortened_cause(headline: str) -> str:
    """A long one is cut between words. A word that would never fit, such as a long path, keeps its beginning."""
    first, *rest = textwrap.wrap(headline, _LONGEST_CAUSE, break_on_hyphens=False) or [""]
    return f"{first} ..." if rest else first
