"""The events of a running job, on the console. Nothing on the way to importing torch waits for rich to load."""

import asyncio
import importlib

from forgelaunch.cli import streams
from forgelaunch.diagnosis.all_reduce import transports_text
from forgelaunch.launcher.console import Console
from forgelaunch.protocol.fault import Fault
from forgelaunch.runs import events
from forgelaunch.text import count, printable

_QUIET_AFTER_S = 0.2  # by then the launcher only waits for its nodes
_HELD_BACK_S = 60.0


class LiveView:
    def __init__(self, console: Console, *, for_probe: bool) -> None:
        self._console, self._for_probe = console, for_probe
        self._start_line: list[str] = []  # its parts are held back until the script starts, so that it is one line
        self._timer: asyncio.TimerHandle | None = None
        self._cold_reason = self._last_warning = ""
        asyncio.get_running_loop().call_later(_QUIET_AFTER_S, importlib.import_module, "forgelaunch.cli.verdict")

    def take(self, record: events.Record) -> None:
        match event := record.event:
            case events.Phase(text):
                self._show_phase(text)
            case events.Note(text) if self._start_line:
                self._add_to_start_line(text)
            case events.Note(text):
                self._say(text)
            case events.Warned(fault):
                self._warn(fault)
                self._last_warning = fault.headline
            case events.HealthCheckPassed() if self._for_probe:  # whose verdict comes last
                self._say(_health_text(event))
            case events.HealthCheckPassed():
                self._add_to_start_line(f"healthy: {_health_text(event)}", within_s=_HELD_BACK_S)
            case events.NodesChanged(nodes):
                reasons = (node.imports_ended_at for node in nodes if node.start == "cold" and node.role == "active")
                self._cold_reason = next(filter(None, reasons), "")
            case events.ScriptStarted():
                self._add_to_start_line(f"starting cold, because {self._cold_reason}" if self._cold_reason else "")
            case events.AttemptEnded():
                self._say_start_line()
            case events.Restarted("failure", restarts, most, fault):
                if fault and fault.headline != self._last_warning:  # which --fail-on has made the fault
                    self._warn(fault)
                self._last_warning = ""
                self._say(f"restarting (restart {restarts} of {most})")
            case events.Restarted("new-node"):
                self._say("a node has joined: starting again with it")
            case events.Ended():
                self._show_phase("")

    def _add_to_start_line(self, text: str, *, within_s: float = 0) -> None:
        """The line is shown `within_s`. Even at 0 it takes in the other events of this moment."""
        self._start_line.append(text)
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(within_s, self._say_start_line)

    def _say_start_line(self) -> None:
        parts, self._start_line = self._start_line, []
        if text := "; ".join(filter(None, parts)):
            self._say(text)

    def _say(self, text: str) -> None:
        from forgelaunch.cli import drawing

        self._console.own(drawing.render(2, drawing.line("", "", text)))

    def _show_phase(self, text: str) -> None:
        """Off a terminal, only a probe shows its phases."""
        if streams.supports_color(2):
            shown = printable(f"forgelaunch: {text} ...")[: streams.width(2) - 1]
            self._console.transient(f"\x1b[2m{shown}\x1b[0m".encode() if text else b"")
        elif text and self._for_probe:
            self._say(text)

    def _warn(self, warning: Fault) -> None:
        from forgelaunch.cli import drawing

        self._console.own(drawing.render(2, *drawing.warning(warning)))


def _health_text(passed: events.HealthCheckPassed) -> str:
    where = f"{count(passed.ranks, 'rank')} on {count(passed.nodes, 'node')}, {'/'.join(passed.interfaces[:3])}"
    if passed.transports:
        where += f", over {transports_text(passed.transports)}"
    return f"{passed.health.backend} all-reduce in {passed.health.seconds * 1000:.1f} ms ({where})"
