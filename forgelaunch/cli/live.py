"""The events of a running job, on the console. Nothing on the way to importing torch waits for rich to load."""

import asyncio
import importlib

from forgelaunch.cli import streams
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.diagnosis.gate import transports_text
from forgelaunch.launcher.console import Console
from forgelaunch.runs import events
from forgelaunch.text import count, printable

_QUIET_AFTER_S = 0.2  # by then the launcher only waits for its nodes
_HELD_BACK_S = 15.0


class LiveView:
    def __init__(self, console: Console, *, for_probe: bool) -> None:
        self._console, self._for_probe = console, for_probe
        self._health_text = ""  # held back until the script starts, so that the start takes one line
        self._cold_reason = ""
        asyncio.get_running_loop().call_later(_QUIET_AFTER_S, importlib.import_module, "forgelaunch.cli.verdict")

    def take(self, record: events.Record) -> None:
        match event := record.event:
            case events.Phase(text):
                self._show_phase(text)
            case events.Note(text):
                self._say(text)
            case events.Warned(fault):
                self._warn(fault)
            case events.GatePassed() if self._for_probe:  # whose verdict comes last
                self._say(_gate_text(event))
            case events.GatePassed():
                self._health_text = f"healthy: {_gate_text(event)}"
                asyncio.get_running_loop().call_later(_HELD_BACK_S, self._tell_of_start)
            case events.NodesChanged(nodes):
                reasons = (node.imports_ended_at for node in nodes if node.start == "cold" and node.role == "active")
                self._cold_reason = next(filter(None, reasons), "")
            case events.ScriptStarted():
                self._tell_of_start(self._cold_reason)
            case events.AttemptEnded():
                self._tell_of_start()
            case events.Restarted("failure", restarts, most, fault):
                if fault:
                    self._warn(fault)
                self._say(f"restarting (restart {restarts} of {most})")
            case events.Restarted("new-node"):
                self._say("a node has joined: starting again with it")
            case events.Ended():
                self._show_phase("")

    def _tell_of_start(self, cold_reason: str = "") -> None:
        parts = [self._health_text, f"starting cold, because {cold_reason}" if cold_reason else ""]
        self._health_text = ""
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


def _gate_text(passed: events.GatePassed) -> str:
    where = f"{count(passed.ranks, 'rank')} on {count(passed.nodes, 'node')}, {'/'.join(passed.interfaces[:3])}"
    if passed.transports:
        where += f", over {transports_text(passed.transports)}"
    return f"{passed.health.backend} all-reduce in {passed.health.seconds * 1000:.1f} ms ({where})"
