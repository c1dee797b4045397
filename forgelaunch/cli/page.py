"""`forgelaunch report`: one HTML file about a run. Every list on it is capped, so that it stays under 2 MB."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

import jinja2

from forgelaunch import __version__, files
from forgelaunch.cli import charts, drawing, status, streams, verdict
from forgelaunch.diagnosis.stacks import in_full
from forgelaunch.errors import BadInput
from forgelaunch.protocol.report import HUNG, Performance, Report
from forgelaunch.runs import asking, folder, logs
from forgelaunch.runs.paths import RunPaths
from forgelaunch.runs.secrets import Secrets
from forgelaunch.text import duration_text, last_lines, masked_output, printable, size_text

MOST_BYTES = 1_900_000
_MOST_LOGS, _LOG_LINES, _LOG_BYTES = 8, 40, 6000
_MOST_HOSTS, _LONGEST_STACKS = 64, 100_000
_LONGEST_TEXTS = (_LONGEST_STACKS, 8000, 1000, 100, 10)


def write(run: str | None, output: str | None) -> None:
    path, stored = folder.find(run, drawing.tell_of_guess)
    now = status.judged(asking.current([(path, stored)], thorough=True)[0])
    name = now.run_id if folder.is_run_id(now.run_id or "") else "run"
    target = Path("/dev/stdout" if output == "-" else output or f"forgelaunch-{name}.html")
    try:
        files.write_text(target.absolute(), render(now, RunPaths(path)))
    except OSError as error:
        raise BadInput(f"cannot write {target}: {error.strerror}") from None
    if not files.is_stream(target):
        streams.write(1, os.fsencode(target) + b"\n")


def render(now: Report, paths: RunPaths) -> str:
    """In ASCII, with entities for the rest. If it is too large all the same, each long text loses its middle."""
    facts, template = _facts(now, paths), Path(__file__).with_suffix(".html").read_text("utf-8")
    for longest in _LONGEST_TEXTS:

        def fit(value: object, longest: int = longest) -> object:
            if type(value) is not str:
                return "" if value is None else value
            return printable(
                value if len(value) <= longest else f"{value[: longest // 2]} [...] {value[-longest // 2 :]}"
            )

        jinja = jinja2.Environment(autoescape=True, finalize=fit, trim_blocks=True, lstrip_blocks=True)
        jinja.filters |= {"size": size_text, "duration": duration_text, "when": _when}
        if len(page := jinja.from_string(template).render(facts).encode("ascii", "xmlcharrefreplace")) < MOST_BYTES:
            break
    return page.decode()


def _facts(now: Report, paths: RunPaths) -> dict[str, Any]:
    # An earlier release has stored its secrets unmasked.
    secrets = Secrets(os.environ, now.command, logs.printed_secrets(paths))
    now, performance = secrets.masked(now), now.performance or Performance()
    end = now.ended or (time.time() if now.exit_code in (None, HUNG) else paths.report.stat().st_mtime)
    faults = now.faults or ((now.fault,) if now.fault else ())
    few = (each for each in (*faults, *now.warnings) if 2 * len(each.ranks) <= max(2, len(performance.ranks)))
    named = [rank for each in few for rank in each.ranks]
    odd = charts.odd_ranks(performance.ranks, set(named))
    blamed = {host for each in (*faults, *now.warnings) for host in each.hosts}
    return {
        "run": now,
        "version": __version__,
        "command": now.command_text(),
        "faults": faults,
        "length_s": end - (now.started or end),
        "pace": verdict.pace_text(now),
        "spans": charts.attempt_spans(now, _events(paths), end),
        "steps": charts.step_chart(now, end),
        "memory": charts.memory_chart(performance.course, len(performance.ranks), now.started or end, end),
        "size": len(performance.ranks),
        "odd": odd,
        "ranks": charts.shown_ranks(performance.ranks, odd),
        "columns": charts.rank_columns(performance.ranks, set(odd)),
        "stacks": "\n".join(map(masked_output, secrets.masked(_stacks(now, paths)).splitlines())),
        "logs": [(rank, secrets.masked(text)) for rank, text in _log_ends(paths, named)],
        "hosts": sorted(now.nodes, key=lambda node: node.host not in blamed)[:_MOST_HOSTS],
        "blamed": blamed,
    }


def _events(paths: RunPaths) -> list[dict[str, object]]:
    """Those that mark an attempt's times. A live run's last line may be half written."""
    found = []
    with contextlib.suppress(OSError, ValueError), open(paths.events, "rb") as file:
        for line in file:
            if b'"event": "script-started"' in line[:200] or b'"event": "attempt-ended"' in line[:200]:
                found.append(json.loads(line))
    return found


def _stacks(now: Report, paths: RunPaths) -> str:
    if now.ranks:
        return in_full(now.ranks)[:_LONGEST_STACKS]
    for attempt in reversed(paths.attempts()):
        with contextlib.suppress(OSError), open(paths.stacks(attempt), errors="replace") as file:
            return file.read(_LONGEST_STACKS)
    return ""


def _log_ends(paths: RunPaths, named: list[int]) -> list[tuple[int, str]]:
    """Of the last attempt, the culprits' first."""
    attempt = next((each for each in reversed(paths.attempts()) if paths.logged_ranks(each)), 0)
    ranks = list(dict.fromkeys([*named[: _MOST_LOGS // 2], *paths.logged_ranks(attempt)]))[:_MOST_LOGS]
    ends = ((rank, last_lines(logs.quotable_end(paths, attempt, rank, _LOG_BYTES), _LOG_LINES)) for rank in ranks)
    return [(rank, text) for rank, text in ends if text]


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))
