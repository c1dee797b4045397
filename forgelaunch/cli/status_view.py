"""A run as `forgelaunch status` draws it."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from rich.console import RenderableType

from forgelaunch.cli import drawing, verdict
from forgelaunch.diagnosis import waits
from forgelaunch.diagnosis.stacks import in_full
from forgelaunch.protocol.evidence import Snapshot
from forgelaunch.protocol.fault import MISTAKES, Fault
from forgelaunch.protocol.report import AttemptReport, Performance, RankPerformance, Report, Status
from forgelaunch.settings import nodelist
from forgelaunch.text import count, duration_text, size_text

_ALL_RANKS, _NOTABLE_RANKS = 32, 12
_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE = 40
_STARVED = 0.2
_MOST_PAST, _LONGEST_HOSTS = 20, 200
_ROLES = {"active": "on ", "spare": "spare: ", "out": "left out: "}
_DOINGS = {"input": "loading", "compiling": "compiling", "debugger": "breakpoint", "output": "output blocked"}


def described(now: Report, *, stacks: bool, last_lines: tuple[int, str] = (0, "")) -> list[RenderableType]:
    """`last_lines` holds a rank, and the end of its log."""
    code, name = f" (exit status {now.exit_code})" if now.ended else "", f" ({now.name})" if now.name else ""
    heading = f"Run {now.run_id}{name}: {now.status_text()}{code}\n{now.command_text()}"
    parts: list[RenderableType] = [drawing.plain(heading, "bold"), drawing.plain(_when_and_where(now))]
    parts += [*_pace(now), *_ranks(now), *_past(now)]
    if last_lines[1]:
        parts += ["", drawing.plain(f"Rank {last_lines[0]}'s last lines:", "bold"), drawing.indented(last_lines[1])]
    if stacks and now.ranks:
        parts += ["", drawing.plain(in_full(now.ranks))]
        now = replace(now, faults=tuple(replace(fault, detail="") for fault in now.faults))
    elif stacks and now.ended:
        parts += ["", drawing.plain("The run has ended. Any stacks that were taken are in attempt-N/stacks.txt.")]
    if now.status is Status.RUNNING and now.fault:  # a wait that is no hang
        parts += ["", *drawing.fault(replace(now.fault, detail=""), "waiting: ", "bold yellow")]
    return [*parts, "", *verdict.verdict(replace(now, run_dir=None)), drawing.plain(f"Logs: {now.run_dir}", "dim")]


def restarted(run: Report) -> Sequence[AttemptReport]:
    """The attempts that another followed."""
    return run.attempts[:-1] if run.ended else run.attempts


def when(moment: float | None) -> str:
    return time.strftime("%m-%d %H:%M", time.localtime(moment or 0))


def sparkline(values: Sequence[float]) -> str:
    """From zero, so that mere noise looks flat."""
    return "".join(_BARS[round(value / max(values) * (len(_BARS) - 1))] for value in values)


def _when_and_where(now: Report) -> str:
    seconds = (now.ended or time.time()) - (now.started or 0)
    span = f"ended {when(now.ended)}, after {duration_text(seconds)}" if now.ended else f"{duration_text(seconds)} ago"
    by_role = {role: [node.host for node in now.nodes if node.role == role] for role in _ROLES}
    hosts = (f"{_ROLES[role]}{nodelist.compress(hosts)[:_LONGEST_HOSTS]}" for role, hosts in by_role.items() if hosts)
    return "; ".join([f"started {when(now.started)}, {span}", *hosts])


def _past(now: Report) -> list[RenderableType]:
    """A line for each of the last restarts and warnings."""
    restarts = [f"after attempt {each.attempt}: {_headline(each.fault) or 'a node joined'}" for each in restarted(now)]
    parts: list[RenderableType] = []
    for noun, lines in (("restart", restarts), ("warning", list(map(_with_advice, now.warnings)))):
        if lines:
            which = f", of which these are the last {_MOST_PAST}" if len(lines) > _MOST_PAST else ""
            parts += ["", drawing.plain(f"{count(len(lines), noun)}{which}:", "bold")]
            parts.append(drawing.indented("\n".join(lines[-_MOST_PAST:])))
    return parts


def _headline(fault: Fault | None) -> str:
    return fault.headline if fault else ""


def _with_advice(warning: Fault) -> str:
    evidence = warning.summary.replace("\n", " ") if warning.kind in MISTAKES else warning.headline
    return f"{evidence} {warning.fix}".rstrip()


def _pace(now: Report) -> list[RenderableType]:
    performance = now.performance
    if not (performance and performance.steps):
        return []
    recent = performance.recent_step_seconds[-_SPARKLINE:]
    if now.ended or not recent:
        return [drawing.plain(verdict.pace_text(now))]
    line = f"step {performance.steps}, {recent[-1]:.3g} s a step, goodput {performance.goodput or 0:.0%}"
    if performance.ranks and (loading := statistics.median(each.input for each in performance.ranks)) >= _STARVED:
        line += f", of which {loading:.0%} is waiting for data"
    return [drawing.plain(f"{line}  {sparkline(recent)}")]


def _ranks(now: Report) -> list[RenderableType]:
    performance = now.performance or Performance()
    paces, snapshots = {each.rank: each for each in performance.ranks}, {each.rank: each for each in now.ranks}
    if not (ranks := sorted(snapshots or paces)):
        return []
    shown = ranks if len(ranks) <= _ALL_RANKS else _notable(now, ranks)
    columns = {"rank": [str(rank) for rank in shown], "host": [(snapshots or paces)[rank].host for rank in shown]}
    if snapshots:
        columns["pid"] = [str(snapshots[rank].pid or "-") for rank in shown]
        columns["state"] = [_state(snapshots[rank]) for rank in shown]
    if any(each.step_seconds for each in paces.values()) and not (snapshots and now.fault):
        for use in ("compute", "waiting", "input"):
            columns[use] = [f"{getattr(paces[rank], use):.0%}" if rank in paces else "-" for rank in shown]
    elif snapshots:
        columns["collectives"] = [str(sum(snapshots[rank].progress.groups.values())) for rank in shown]
    if snapshots:
        columns["CPU"] = [f"{snapshots[rank].cpu_percent:.0f}%" if snapshots[rank].pid else "-" for rank in shown]
        columns["memory"] = [_size(snapshots[rank].memory_bytes) for rank in shown]
    if any(each.peak_memory_bytes for each in paces.values()):
        columns["peak memory"] = [_size(paces[rank].peak_memory_bytes if rank in paces else 0) for rank in shown]
    parts: list[RenderableType] = ["", drawing.table(list(columns), zip(*columns.values(), strict=True))]
    if len(shown) < len(ranks):
        typical = f" {_typical(performance.ranks)}" if "compute" in columns else ""
        parts.append(drawing.plain(f"These stand out most among {len(ranks)} ranks; --json has them all.{typical}"))
    return parts


def _notable(now: Report, ranks: Sequence[int]) -> list[int]:
    """The culprits, those in an unusual state, and then in turn those that wait least and longest for input."""
    paces = now.performance.ranks if now.performance else ()
    unusual = (each.rank for each in now.ranks if each.state != "running" or each.progress.doing not in ("", "input"))
    by_wait, by_input = sorted(paces, key=lambda each: each.waiting), sorted(paces, key=lambda each: -each.input)
    extremes = (each.rank for pair in zip(by_wait, by_input, strict=True) for each in pair)
    candidates = dict.fromkeys([*(now.fault.ranks if now.fault else ()), *unusual, *extremes, *ranks])
    known = set(ranks)
    return sorted([rank for rank in candidates if rank in known][:_NOTABLE_RANKS])


def _typical(paces: Sequence[RankPerformance]) -> str:
    compute, waiting, loading = (
        statistics.median(getattr(each, use) for each in paces) for use in ("compute", "waiting", "input")
    )
    return f"The typical rank has {compute:.0%} compute, {waiting:.0%} waiting and {loading:.0%} input."


def _state(rank: Snapshot) -> str:
    if waits.is_waiting(rank):
        return "waiting" if rank.progress.waiting in ("wait", "a collective") else f"in {rank.progress.waiting}"
    return _DOINGS.get(rank.progress.doing, rank.state) if rank.state == "running" else rank.state


def _size(size: int | None) -> str:
    return size_text(size) if size else "-"
