"""Text for people. Everything goes through `plain`, so that users' text is never markup or escape codes."""

import io
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from forgelaunch.cli.streams import supports_color, width, write
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.hosts import nodelist
from forgelaunch.text import printable


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def render(descriptor: int, *parts: RenderableType) -> bytes:
    file, colored = io.StringIO(), supports_color(descriptor)
    console = Console(
        file=file, width=width(descriptor), force_terminal=colored, color_system="standard" if colored else None
    )
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text) and bool(part.no_wrap))
    return "".join(line.rstrip(" ") + "\n" for line in file.getvalue().splitlines()).encode(errors="backslashreplace")


def show(descriptor: int, *parts: RenderableType) -> None:
    write(descriptor, render(descriptor, *parts))


def refuse(message: str) -> None:
    show(2, line("error: ", "bold red", message))


def line(label: str, style: str, text: str) -> Text:
    return Text.assemble(("forgelaunch: ", "dim"), (label, style), plain(text))


def indented(text: str, style: str = "") -> RenderableType:
    return Padding(plain(text, style), (0, 0, 0, 2), expand=False)


def verbatim(text: str, style: str = "", depth: int = 0) -> Text:
    """Left to the terminal to wrap, so that a path or a flag can be copied whole."""
    return Text(textwrap.indent(printable(text), " " * depth), style=style, no_wrap=True)


def fault(found: Fault, label: str, style: str, *, advise: bool = True) -> list[RenderableType]:
    """What and where, then the evidence, then what to do."""
    first, _, rest = found.summary.partition("\n")
    parts: list[RenderableType] = [line(label, style, first)]
    if rest:
        parts.append(indented(rest))
    if found.detail.strip() and found.detail.strip() not in found.summary:
        parts.append(verbatim(found.detail.rstrip(), depth=4))
    if found.fix:
        parts.append(indented(found.fix, "cyan"))
    if advise and found.exclude:
        parts.append(exclusion(found))
    return parts


def warning(found: Fault) -> list[RenderableType]:
    return fault(found, "warning: ", "bold yellow", advise=found.kind == FaultKind.SLOW)


def exclusion(found: Fault) -> RenderableType:
    hosts = sorted(found.exclude)
    value = nodelist.compress(hosts)
    if len(value) > 400:
        return indented(f"The report lists the {len(hosts)} hosts to leave out, in fault.exclude.", "cyan")
    quoted = f"'{value}'" if "[" in value else value
    whom = "them" if len(hosts) > 1 else "it" if len(found.hosts) == 1 else "one of them"
    return verbatim(f"To run without {whom}: --exclude {quoted}", "bold cyan", 2)


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return result
