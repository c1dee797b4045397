"""The ranks' stacks as text, with each distinct one shown once."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from forgelaunch.diagnosis.evidence import Frame, Snapshot, Stacks
from forgelaunch.diagnosis.folding import folded
from forgelaunch.text import ranks_text

_MOST_STACKS = 4
_MOST_THREADS = 3


def text(stacks: Stacks) -> str:
    """All threads of one rank."""
    others = (f"Another thread:\n{_listing(frames)}" for frames in stacks.others)
    return "\n".join(filter(None, [_main_thread(stacks), _loader(stacks), *others]))


def in_brief(snapshots: Sequence[Snapshot], culprits: Collection[int] = ()) -> str:
    """For a verdict. The culprits' stacks lead, and then the rarer ones."""
    fold = functools.cache(folded)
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
