"""SLURM's node lists, such as `ash,elm[001-003,7]`. Order and repeats are kept."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator

from forgelaunch.errors import BadInput

MAX_HOSTS = 100_000
MAX_NAME_LENGTH = 255
_BRACKET = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_NUMBERED = re.compile(r"([^:]*?)([0-9]{1,18})")

Span = tuple[int, int, int]  # first, last, digits


def split(text: str) -> list[str]:
    """Cut at the commas and spaces that are outside brackets."""
    return re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", text)


def size(text: str) -> int:
    """How many names `text` stands for, without making them."""
    return sum(math.prod(sum(b - a + 1 for a, b, _ in spans) for spans in _parse(item)[1]) for item in split(text))


def expand(text: str) -> list[str]:
    """The names, as `scontrol show hostnames` prints them."""
    if size(text) > MAX_HOSTS:
        raise BadInput(f"{text[:80]!r} is more than {MAX_HOSTS:,} hosts")
    return [name for item in split(text) for name in _expand_item(item)]


def compress(names: Iterable[str]) -> str:
    """A node list that expands to `names`."""
    items = []
    for prefix, group in itertools.groupby(names, lambda name: (m := _NUMBERED.fullmatch(name)) and m[1]):
        members = list(group)
        if not prefix or len(members) == 1:
            items += members
            continue
        spans: list[list[str]] = []
        for digits in (name[len(prefix) :] for name in members):
            if spans and digits == str(int(spans[-1][-1]) + 1).zfill(len(spans[-1][0])):
                spans[-1][1:] = [digits]
            else:
                spans.append([digits])
        items.append(f"{prefix}[{','.join('-'.join(span) for span in spans)}]")
    return ",".join(items)


def _parse(item: str) -> tuple[list[str], list[list[Span]]]:
    """The literal parts of one item, and the spans of each bracket between them."""
    parts = _BRACKET.split(item)
    literals = parts[::2]
    if any("[" in literal or "]" in literal for literal in literals):
        raise BadInput(f"{item[:80]!r} has unmatched brackets")
    brackets = [[_span(item, span) for span in bracket.split(",")] for bracket in parts[1::2]]
    if sum(map(len, literals)) + len(brackets) > MAX_NAME_LENGTH:
        raise BadInput(f"{item[:40]!r}... is longer than a host name can be ({MAX_NAME_LENGTH} characters)")
    return literals, brackets


def _span(item: str, text: str) -> Span:
    match = _SPAN.fullmatch(text.strip())
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise BadInput(f"{item[:80]!r}: {text[:40]!r} is not a number or a rising range such as 01-08")
    return int(match[1]), int(match[2] or match[1]), len(match[1])


def _expand_item(item: str) -> Iterator[str]:
    literals, brackets = _parse(item)
    numbers = [[str(n).zfill(width) for a, b, width in spans for n in range(a, b + 1)] for spans in brackets]
    # scontrol turns the last bracket fastest, then the first, the second, and so on.
    for *leading, last in itertools.product(*reversed(numbers[:-1]), numbers[-1] if numbers else [""]):
        yield "".join(itertools.chain(*itertools.zip_longest(literals, [*reversed(leading), last], fillvalue="")))
