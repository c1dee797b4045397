"""What forgelaunch says while a job runs."""

from rich.console import RenderableType

from forgelaunch.cli import drawing
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.launcher.console import Console


class LiveView:
    def __init__(self, console: Console, *, chatty: bool) -> None:
        """Off a terminal, progress is shown only if `chatty`."""
        self._console, self._chatty = console, chatty
        self.warned: list[Fault] = []

    def draw(self, *parts: RenderableType) -> None:
        self._console.own(drawing.render(2, *parts))

    def say(self, text: str) -> None:
        self.draw(drawing.line("", "", text))

    def progress(self, text: str) -> None:
        if drawing.is_lively(2):
            shown = drawing.plain(f"forgelaunch: {text} ..."[: drawing.width(2) - 1], "dim")
            self._console.transient(drawing.render(2, shown).rstrip(b"\n") if text else b"")
        elif text and self._chatty:
            self.say(text)

    def warn(self, warning: Fault) -> None:
        self.warned.append(warning)
        self.draw(*drawing.fault(warning, "warning: ", "bold yellow", advise=warning.kind == "slow"))
