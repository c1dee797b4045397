"""Telling the user's frames from the libraries', and folding the libraries' in a printed stack."""

import itertools
import re
from collections.abc import Sequence

from forgelaunch.text import listed

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(([^/.]+).*)")
_STANDARD = re.compile(r".*/lib(?:64)?/python3\.\d+t?/(.*)|(<frozen .*)")
_SHORTENED = re.compile(r"\.\.\./(([^/.]+).*)")
_FRAME = re.compile(r' {2}File "(.*)", line \d+,? in .*\n?(?: {4}.*\n?)*')
_FRAMES = re.compile(f"^(?:{_FRAME.pattern})+", re.M)
_PYTHON = "the standard library"
_SHORTEST_FOLD = 2


def library_of(path: str) -> str:
    """Empty for the user's own code."""
    if installed := _INSTALLED.match(path) or _SHORTENED.match(path):
        return installed[2]
    return _PYTHON if _STANDARD.match(path) else ""


def users_library(libraries: Sequence[str]) -> str:
    """Which of a stack's `libraries`, outermost first, counts as the user's. An installed program is its own."""
    return "" if "" in libraries else next((each for each in libraries if each != _PYTHON), _PYTHON)


def folded(text: str) -> str:
    """Each stack keeps the user's frames, the library calls that those make, and its two ends."""
    return _FRAMES.sub(lambda stack: _folded(list(_FRAME.finditer(stack[0]))), text)


def _folded(frames: Sequence[re.Match[str]]) -> str:
    own = users_library([library_of(frame[1]) for frame in frames])
    parts: list[str] = []
    runs = [(is_own, list(run)) for is_own, run in itertools.groupby(frames, lambda each: library_of(each[1]) == own)]
    for number, (is_own, run) in enumerate(runs):
        # faulthandler prints the innermost frame first, so either end may be the one that matters.
        tail = run[-1:] if number == len(runs) - 1 else []
        hidden = run[1 : len(run) - len(tail)]
        if is_own or len(hidden) < _SHORTEST_FOLD:
            parts += map(_shortened, run)
        else:
            libraries = listed(dict.fromkeys(library_of(each[1]) or "your code" for each in hidden), 3)
            parts += [_shortened(run[0]), f"  [{len(hidden)} more frames in {libraries}]\n", *map(_shortened, tail)]
    return "".join(parts)


def _shortened(frame: re.Match[str]) -> str:
    """A library's file is known by its place in the package, and then fits the screen."""
    found = _INSTALLED.match(frame[1]) or _STANDARD.match(frame[1])
    return frame[0].replace(frame[1], f".../{found[1]}", 1) if found and found[1] else frame[0]
