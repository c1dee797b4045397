"""The last screen of a run, and that of a probe: the hosts, the links and the speeds, with the verdict last."""

from collections.abc import Sequence

from rich.console import RenderableType
from rich.text import Text

from forgelaunch.cli import drawing
from forgelaunch.diagnosis.all_reduce import transports_text
from forgelaunch.protocol.network import PROBES_FULL_MESH_HOSTS
from forgelaunch.protocol.report import BAD_INPUT, NodeReport, Report, Status
from forgelaunch.text import count, duration_text, listed, signal_name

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

MOST_HOSTS = 64
_MARKS = {"refused": "R", "dropped": "D", "unreachable": "U", "small-only": "M", "mute": "S", "impostor": "I"}
_LEGEND = {
    ".": "ok",
    "R": "refused",
    "D": "dropped",
    "U": "no route",
    "M": "only small packets (MTU)",
    "S": "silent",
    "I": "another host answers",
    "?": "not checked",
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
    if report.status is Status.OK and (doubts := report.doubts()):
        text = f"the script has ended with status 0, but there was a warning of {listed(doubts)}."
        return [drawing.line("finished in doubt: ", "bold yellow", text)]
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


def probe_findings(report: Report) -> list[RenderableType]:
    blamed = {host for fault in report.faults for host in fault.hosts}
    nodes = list(report.nodes)
    if len(nodes) > MOST_HOSTS:  # those of interest first
        nodes = sorted(nodes, key=lambda node: node.host not in blamed)[:MOST_HOSTS]
    parts: list[RenderableType] = [_hosts(nodes, blamed, report)] if nodes else []
    if len(report.nodes) > len(nodes):
        parts.append(drawing.plain(f"... and {len(report.nodes) - len(nodes)} more; --json has them all"))
    if report.links_checked:
        parts += ["", *matrix(nodes, report)]
    if report.links_checked and len(report.nodes) > PROBES_FULL_MESH_HOSTS:
        parts.append(drawing.plain("Among so many hosts only a sample of the pairs is checked.", "dim"))
    if libraries := sorted({path for node in report.nodes for path in node.libraries.values()}):
        parts += ["", drawing.plain("\n".join(f"loaded: {path}" for path in libraries[:6]))]
    if transports := tuple(sorted({each for node in report.nodes for each in node.transports})):
        parts.append(drawing.plain(f"NCCL used: {transports_text(transports)}"))
    if report.health and report.health.speeds:
        rows = [
            (_size(s.size_bytes), f"{s.seconds * 1e6:,.0f} us", f"{s.algbw:.3f}", f"{s.busbw:.3f}")
            for s in report.health.speeds
        ]
        parts += ["", drawing.table(["all-reduce", "time", "algbw GB/s", "busbw GB/s"], rows)]
    if report.status is not Status.OK:
        return [*parts, "", *verdict(report)]
    checked = [
        count(len(report.nodes), "host"),
        count(report.links_checked, "link"),
        count(len(report.warnings), "warning"),
    ]
    return [*parts, "", drawing.line("healthy: ", "bold green", ", ".join(checked))]


def matrix(nodes: Sequence[NodeReport], report: Report) -> list[Text]:
    """One character a link, from the row's host to the column's: 64 hosts fit 80 columns."""
    bad = {(link.source, link.target): _MARKS[link.outcome] for link in report.bad_links}
    gap = " " * (len(nodes) <= 24)

    def mark(source: NodeReport, target: NodeReport) -> str:
        checked = "." if source.address and target.address else "?"
        return "\\" if source is target else bad.get((source.host, target.host), checked)

    rows = [[mark(source, target) for target in nodes] for source in nodes]
    room = min(max(len(node.host) for node in nodes), 75 - len(nodes) * len(gap + "."))
    numbers = [f"{number:>2}" for number in range(1, len(nodes) + 1)]
    lines = [
        Text(" " * (room + 4) + gap.join(digits), "dim")
        for digits in zip(*numbers, strict=True)
        if any(map(str.strip, digits))
    ]
    for number, node, row in zip(numbers, nodes, rows, strict=True):
        cells = Text(gap).join(Text(each, "bold red" if each.isalpha() else "") for each in row)
        lines.append(Text.assemble((number, "dim"), " ", drawing.plain(node.host[-room:].ljust(room)), " ", cells))
    used = {each for row in rows for each in row}
    return [
        *lines,
        Text("from row to column: " + ", ".join(f"{k} {v}" for k, v in _LEGEND.items() if k in used), "dim"),
    ]


def _hosts(nodes: Sequence[NodeReport], blamed: set[str], report: Report) -> RenderableType:
    warned = {host: warning.kind for warning in report.warnings for host in warning.hosts}

    def state(node: NodeReport) -> Text:
        if node.host in blamed:
            return Text("FAULT", "bold red")
        if not node.address:
            return Text("not checked", "dim")
        return drawing.plain(warned[node.host], "yellow") if node.host in warned else Text("ok", "green")

    columns: dict[str, list[object]] = {
        "workers": [node.workers for node in nodes],
        "GPUs": [node.gpus or None for node in nodes],
        "interface": [node.interface for node in nodes],
        "address": [node.address for node in nodes],
        "torch": [node.torch for node in nodes],
        "GB/s": [node.busbw and f"{node.busbw:.3g}" for node in nodes],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    rows: list[list[str | Text]] = [
        [node.host, *(str(cells[i] or "-") for cells in columns.values()), state(node)] for i, node in enumerate(nodes)
    ]
    return drawing.table(["host", *columns, "state"], rows)


def _size(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 1 << 20 else f"{size} B"
