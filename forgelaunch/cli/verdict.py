"""The last screen of a run."""

from rich.console import RenderableType

from forgelaunch.cli import drawing
from forgelaunch.runs.report import BAD_INPUT, Report, Status
from forgelaunch.text import count, duration_text, signal_name

_MOST_FAULTS = 5
_SHORT_RUN_S = 180
_LOSSES = {
    "start": "before the first step",
    "restarts": "in restarts",
    "input": "waiting for the DataLoader",
    "waiting": "waiting in collectives",
    "pauses": "in unusually long steps",
    "debugger": "at breakpoints",
    "end": "after the last step",
}


def pace_line(report: Report) -> list[RenderableType]:
    """Nothing for a script that took no steps, or for a short run that went well."""
    if report.status is Status.OK and _was_short(report):
        return []
    return [drawing.line("", "", text)] if (text := pace_text(report)) else []


def pace_text(report: Report) -> str:
    performance = report.performance
    if not (performance and performance.steps and performance.goodput is not None):
        return ""
    each = f" of {performance.step_seconds:.3g} s" if performance.step_seconds else ""
    if _was_short(report):  # mostly its start
        return f"{count(performance.steps, 'step')}{each}"
    was_restarted = sum(attempt.script_started for attempt in report.attempts) > 1
    scope = " in the last attempt, overall" if was_restarted else ","
    cause, seconds = max(performance.lost_seconds.items(), key=lambda loss: loss[1])
    loss = f"time lost: {duration_text(seconds)} {_LOSSES.get(cause, cause)}"
    return f"{count(performance.steps, 'step')}{each}{scope} goodput {performance.goodput:.0%}; {loss}"


def verdict(report: Report) -> list[RenderableType]:
    """Nothing for a run that went well."""
    parts: list[RenderableType] = []
    label = _label(report)
    for fault in report.faults[:_MOST_FAULTS]:
        parts += drawing.fault(fault, label, "bold red", advise=False)
    if len(report.faults) > _MOST_FAULTS:
        parts.append(drawing.indented(f"The report has {count(len(report.faults) - _MOST_FAULTS, 'more fault')}."))
    if report.fault and 0 < len(report.fault.exclude) < len(report.nodes):
        parts.append(drawing.exclusion(report.fault))
    if not report.faults and report.status is Status.INTERRUPTED:
        parts.append(drawing.line("interrupted", "bold yellow", f" by {signal_name((report.exit_code or 0) - 128)}"))
    if not report.faults and report.status is Status.PREEMPTED:
        parts.append(drawing.line("preempted: ", "bold yellow", "the workers have ended"))
    if parts and (first := _first_failure(report)):
        parts.append(drawing.indented(first))
    if parts and report.run_dir and report.attempts:
        parts.append(drawing.indented(f"Logs: {report.run_dir}/{report.attempts[-1].logs}", "dim"))
    return parts


def _was_short(report: Report) -> bool:
    return report.ended is not None and report.ended - (report.started or 0) < _SHORT_RUN_S


def _label(report: Report) -> str:
    if report.exit_code == BAD_INPUT and not report.attempts:
        return "error: "
    # A job that is requeued for a fault has the status of a preempted one.
    return f"{Status.UNHEALTHY if report.status is Status.PREEMPTED else report.status}: "


def _first_failure(report: Report) -> str:
    """What ended an earlier attempt, if that differs from what ended the job."""
    for attempt in report.attempts:
        if attempt.fault:
            headline = attempt.fault.headline
            is_shown = any(fault.summary.startswith(headline) for fault in report.faults)
            return "" if is_shown else f"The first failure, in attempt {attempt.attempt}: {headline}"
    return ""
