"""What forgelaunch says while a job runs. Nothing on the way to importing torch waits for rich to load."""

import asyncio
import importlib

from forgelaunch.cli import streams
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.launcher.console import Console
from forgelaunch.text import printable

_QUIET_AFTER_S = 0.2  # by then the launcher only waits for its nodes


class LiveView:
    def __init__(self, console: Console, *, chatty: bool) -> None:
        """Off a terminal, progress is shown only if `chatty`."""
        self._console, self._chatty = console, chatty
        asyncio.get_running_loop().call_later(_QUIET_AFTER_S, importlib.import_module, "forgelaunch.cli.verdict")

    def say(self, text: str) -> None:
        from forgelaunch.cli import drawing

        self._console.own(drawing.render(2, drawing.line("", "", text)))

    def progress(self, text: str) -> None:
        if streams.is_lively(2):
            shown = printable(f"forgelaunch: {text} ...")[: streams.width(2) - 1]
            self._console.transient(f"\x1b[2m{shown}\x1b[0m".encode() if text else b"")
        elif text and self._chatty:
            self.say(text)

    def warn(self, warning: Fault) -> None:
        from forgelaunch.cli import drawing

        self._console.own(drawing.render(2, *drawing.warning(warning)))
