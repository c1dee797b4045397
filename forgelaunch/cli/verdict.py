"""The last screen of a run."""

from rich.console import RenderableType

from forgelaunch.cli import drawing
from forgelaunch.runs.report import BAD_INPUT, Report
from forgelaunch.text import count, signal_name

_MOST_FAULTS = 5


def verdict(report: Report) -> list[RenderableType]:
    """Nothing for a run that went well."""
    parts: list[RenderableType] = []
    label = "error: " if report.exit_code == BAD_INPUT and not report.attempts else f"{report.status}: "
    for fault in report.faults[:_MOST_FAULTS]:
        parts += drawing.fault(fault, label, "bold red", advise=False)
    if len(report.faults) > _MOST_FAULTS:
        parts.append(drawing.indented(f"The report has {count(len(report.faults) - _MOST_FAULTS, 'more fault')}."))
    leave_out = report.fault.exclude if report.fault else ()
    # A node that was started by hand and never came has no name to give.
    if report.fault and 0 < len(leave_out) < len(report.nodes) and not any(" " in name for name in leave_out):
        parts.append(drawing.exclusion(report.fault))
    if not report.faults and report.status == "interrupted":
        parts.append(drawing.line("interrupted", "bold yellow", f" by {signal_name((report.exit_code or 0) - 128)}"))
    if not report.faults and report.status == "preempted":
        parts.append(drawing.line("preempted: ", "bold yellow", "the workers have ended"))
    if parts and report.run_dir and report.attempts:
        parts.append(drawing.verbatim(f"Logs: {report.run_dir}/{report.attempts[-1].logs}", "dim", 2))
    return parts
