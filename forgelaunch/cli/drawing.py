"""Text for people. Everything goes through `plain`, so that users' text is never markup or escape codes."""

import io
import itertools
import re
import textwrap
from collections.abc import Iterable, Sequence
from functools import partial

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from forgelaunch.cli.streams import supports_color, width, write
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.settings import nodelist
from forgelaunch.text import printable

_SHORT_CELL, _LONGEST_CELL, _MOST_ROWS = 24, 10_000, 1000
_FRAME = re.compile(r'(File ".*",) (line \d+)')
_CARETS = re.compile(r" *[~^]+")


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def render(descriptor: int, *parts: RenderableType) -> bytes:
    file, colored = io.StringIO(), supports_color(descriptor)
    console = Console(
        file=file, width=width(descriptor), force_terminal=colored, color_system="standard" if colored else None
    )
    for part in parts:
        if isinstance(part, Text):
            console.print(_wrapped(part, console.width), soft_wrap=True)
        else:
            console.print(part)
    return "".join(line.rstrip(" ") + "\n" for line in file.getvalue().splitlines()).encode(errors="backslashreplace")


def show(descriptor: int, *parts: RenderableType) -> None:
    write(descriptor, render(descriptor, *parts))


def refuse(message: str) -> None:
    show(2, line("error: ", "bold red", message))


def tell_of_guess(doubt: str) -> None:
    show(2, line("warning: ", "bold yellow", f"{doubt}; this is the newest"))


def line(label: str, style: str, text: str) -> Text:
    return Text.assemble(("forgelaunch: ", "dim"), (label, style), plain(text))


def indented(text: str, style: str = "", depth: int = 2) -> Text:
    return Text(textwrap.indent(printable(text), " " * depth), style=style)


def _wrapped(text: Text, columns: int) -> Text:
    """Only at spaces, so that a path or a flag can be copied whole. A line's indentation carries on."""
    rows, was_wrapped = [], False
    for whole in text.split("\n", allow_blank=True):
        whole.expand_tabs()
        if was_wrapped and _CARETS.fullmatch(whole.plain):  # they would point at the wrong words
            continue
        was_wrapped = len(whole) > columns
        rest = whole.plain.lstrip(" ")
        margin = whole.plain.removesuffix(rest)
        start, room = len(margin), max(1, columns - len(margin))
        joined = margin + _FRAME.sub(partial(_unbreakable, room), rest)
        for words in textwrap.wrap(joined[start:], room, break_long_words=False, break_on_hyphens=False):
            start = joined.index(words, start)
            rows.append(Text(margin[: max(0, columns - len(words))]) + whole[start : start + len(words)])
            start += len(words)
        rows += [] if rest else [Text()]
    return Text("\n").join(rows)


def _unbreakable(room: int, frame: re.Match[str]) -> str:
    """A path may hold spaces. One that cannot fit anyway keeps the form that editors link to."""
    between = "_" if len(frame[1]) > room else " "
    return between.join(part.replace(" ", "_") for part in frame.groups())


def fault(found: Fault, label: str, style: str, *, advise: bool = True) -> list[RenderableType]:
    """What and where, then the evidence, then what to do."""
    first, _, rest = found.summary.partition("\n")
    parts: list[RenderableType] = [line(label, style, first)]
    if found.detail.strip() and found.detail.strip() not in found.summary:
        parts.append(indented(found.detail.rstrip(), depth=4))
    if rest:  # such as the bystanders
        parts.append(indented(rest))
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
    return indented(f"To run without {whom}: --exclude {quoted}", "bold cyan")


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """Only the columns of long texts give way on a narrow screen. What nobody could read is left out."""
    rest = iter(rows)
    cells = [list(map(_cell, row)) for row in itertools.islice(rest, _MOST_ROWS)]
    result = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0) if len(headings) > 7 else (0, 1), header_style="bold")
    for number, heading in enumerate(headings):
        texts = [heading, *(row[number].plain for row in cells)]
        result.add_column(heading, overflow="fold", no_wrap=max(map(len, texts)) <= _SHORT_CELL)
    for row in cells:
        result.add_row(*map(_Cell, row))
    if more := sum(1 for _ in rest):
        result.add_row(f"... and {more:,} more")
    return result


class _Cell:
    """rich would break a path that is too long for its column in the middle of a name."""

    def __init__(self, text: Text) -> None:
        self._text = text

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, self._text)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        breaks = []
        for word in re.finditer(rf"\S{{{options.max_width + 1},}}", self._text.plain):
            start = word.start()
            while word.end() - start > options.max_width:
                start = (
                    self._text.plain.rfind("/", start + 1, start + options.max_width) + 1 or start + options.max_width
                )
                breaks.append(start)
        yield Text("\n").join(self._text.divide(breaks)) if breaks else self._text


def _cell(content: str | Text) -> Text:
    if isinstance(content, Text):
        return content
    return plain(content if len(content) <= _LONGEST_CELL else f"{content[:_LONGEST_CELL]}...")
