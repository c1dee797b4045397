"""The ranks' stacks as text: each distinct one is shown once, with the libraries' frames folded."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from forgelaunch.protocol.evidence import Frame, Snapshot, Stacks
from forgelaunch.text import listed, ranks_text

_MOST_STACKS = 4
_MOST_THREADS = 3

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(([^/.]+).*)")
_STANDARD = re.compile(r".*/lib(?:64)?/python3\.\d+t?/(.*)|(<frozen .*)")
_SHORTENED = re.compile(r"\.\.\./(([^/.]+).*)")
_FRAME = re.compile(r' {2}File "(.*)", line \d+,? in .*\n?(?: {4}.*\n?)*')
_FRAMES = re.compile(f"^(?:{_FRAME.pattern})+", re.M)
_PYTHON = "the standard library"
_SHORTEST_FOLD = 2


def text(stacks: Stacks) -> str:
    """All threads of one rank."""
    others = (f"Another thread:\n{_listing(frames)}" for frames in stacks.others)
    return "\n".join(filter(None, [_main_thread(stacks), _loader(stacks), *others]))


def in_brief(snapshots: Sequence[Snapshot], culprits: Collection[int] = ()) -> str:
    """For a verdict. The culprits' stacks lead, and then the rarer ones."""
    fold = functools.cache(fold_frames)
    parts = _grouped(snapshots, _texts(snapshots, lambda stacks: fold(_telling(stacks))), culprits)
    if len(parts) > _MOST_STACKS:
        more = len(parts) - _MOST_STACKS
        parts[_MOST_STACKS:] = [f"... and {more} more; stacks.txt in the run's folder has them all."]
    return "\n".join(parts)


def whole(snapshots: Sequence[Snapshot]) -> str:
    return "\n".join(_grouped(snapshots, _texts(snapshots, text), ()))


def in_full(snapshots: Sequence[Snapshot]) -> str:
    """For the ranks of a report, whose stacks are text already."""
    return "\n".join(_grouped(snapshots, {each.rank: each.stack for each in snapshots}, ()))


def _texts(snapshots: Sequence[Snapshot], write: Callable[[Stacks], str]) -> dict[int, str]:
    """Ranks that stand at one place share one object, which is then written once."""
    distinct = {id(each.stacks): each.stacks for each in snapshots}
    written = {key: write(stacks) for key, stacks in distinct.items()}
    return {each.rank: written[id(each.stacks)] for each in snapshots}


def _grouped(snapshots: Sequence[Snapshot], texts: Mapping[int, str], culprits: Collection[int]) -> list[str]:
    alike: dict[str, list[int]] = {}
    for rank, stack in texts.items():
        if stack:
            alike.setdefault(stack, []).append(rank)
    leading = set(culprits)
    stopped = {each.rank for each in snapshots if each.state == "stopped"}
    parts = []
    for stack, ranks in sorted(alike.items(), key=lambda item: (leading.isdisjoint(item[1]), len(item[1]))):
        when = ", as last seen" if stopped.issuperset(ranks) else ""
        parts.append(f"Stack of {ranks_text(ranks)}{when}:\n{stack}")
    return parts


def _telling(stacks: Stacks) -> str:
    only_joins_threads = not stacks.main or any(frame.function == "_shutdown" for frame in stacks.main)
    if only_joins_threads and stacks.others:
        return "\n".join(f"Another thread:\n{_listing(frames)}" for frames in stacks.others[:_MOST_THREADS])
    return "\n".join(filter(None, [_main_thread(stacks), _loader(stacks)]))


def _loader(stacks: Stacks) -> str:
    return f"The DataLoader's process that it waits for:\n{_listing(stacks.loader)}" if stacks.loader else ""


def _main_thread(stacks: Stacks) -> str:
    handling = f"It is handling {stacks.handling}" if stacks.handling else ""
    return "\n".join(filter(None, [_listing(stacks.main), handling, _listing(stacks.raised_at)]))


def _listing(frames: Iterable[Frame]) -> str:
    lines = []
    for frame, repeats in itertools.groupby(frames):
        lines.append(f'  File "{frame.path}", line {frame.line}, in {frame.function}')
        if frame.source:
            lines.append(f"    {frame.source}")
        if (times := len(list(repeats))) > 1:
            lines.append(f"    [{times} times]")
    return "\n".join(lines)


def library_of(path: str) -> str:
    """Empty for the user's own code."""
    if installed := _INSTALLED.match(path) or _SHORTENED.match(path):
        return installed[2]
    return _PYTHON if _STANDARD.match(path) else ""


def users_library(libraries: Sequence[str]) -> str:
    """Which of a stack's `libraries`, outermost first, counts as the user's. An installed program is its own."""
    return "" if "" in libraries else next((each for each in libraries if each != _PYTHON), _PYTHON)


def fold_frames(text: str) -> str:
    """Each stack keeps the user's frames, the library calls that those make, and its two ends."""
    return _FRAMES.sub(lambda stack: _folded_stack(list(_FRAME.finditer(stack[0]))), text)


def _folded_stack(frames: Sequence[re.Match[str]]) -> str:
    own = users_library([library_of(frame[1]) for frame in frames])
    parts: list[str] = []
    runs = [(is_own, list(run)) for is_own, run in itertools.groupby(frames, lambda each: library_of(each[1]) == own)]
    for number, (is_own, run) in enumerate(runs):
        # faulthandler prints the innermost frame first, so either end may be the one that matters.
        tail = run[-1:] if number == len(runs) - 1 else []
        hidden = run[1 : len(run) - len(tail)]
        if is_own or len(hidden) < _SHORTEST_FOLD:
            parts += map(_with_short_path, run)
        else:
            libraries = listed(dict.fromkeys(library_of(each[1]) or "your code" for each in hidden), 3)
            parts += [
                _with_short_path(run[0]),
                f"  [{len(hidden)} more frames in {libraries}]\n",
                *map(_with_short_path, tail),
            ]
    return "".join(parts)


def _with_short_path(frame: re.Match[str]) -> str:
    """A library's file is known by its place in the package, and then fits the screen."""
    found = _INSTALLED.match(frame[1]) or _STANDARD.match(frame[1])
    return frame[0].replace(frame[1], f".../{found[1]}", 1) if found and found[1] else frame[0]
