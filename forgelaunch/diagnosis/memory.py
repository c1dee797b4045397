"""Whether memory grows steadily enough to run out, and the words for that. Pure."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from forgelaunch.protocol.evidence import Room
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.text import duration_text, listed, ranks_text, size_text

Holder = Literal["rank", "loaders", "copies", "mapped", "shm", "gpu"]
"""A rank's process; its children; their copies of its pages; shared memory that they map; /dev/shm; or its GPU."""
WINDOWS_S = (150.0, 900.0, 5400.0)
"""The longer ones are for memory that grows in jumps."""
_BUCKET_S, _PARTS = 5.0, 6
_LEAST_BYTES = 16 << 20
_DAY_S = 86400
_RECENT_S = 120.0
_WORDS: dict[Holder, tuple[str, str]] = {
    "rank": ("The memory of {who}", "Look for a list or a cache that keeps tensors, such as losses without `.item()`."),
    "loaders": ("The memory of the DataLoader processes of {who}", "Look for a cache or a list in the dataset."),
    "copies": (
        "The memory of the DataLoader processes of {who}",
        "They copy each page of the dataset that they read. Keep it in arrays or tensors, not in Python objects.",
    ),
    "mapped": ("The shared memory of {who}", "Look for batches or shared tensors that are kept."),
    "shm": ("/dev/shm", "Look for batches or shared tensors that are kept, and for files there."),
    "gpu": ("The memory of the GPU of {who}", "Look for tensors that are kept, such as losses without `.item()`."),
}


@dataclass(frozen=True)
class Growth:
    holder: Holder
    rank: int | None
    pids: tuple[int, ...]
    bytes_per_s: float


class Series:
    """It keeps the least reading of every few seconds, since what a step takes and frees is no growth."""

    def __init__(self) -> None:
        self._floors: collections.deque[tuple[float, int]] = collections.deque(
            maxlen=int(WINDOWS_S[-1] / _BUCKET_S) + 2
        )

    def add(self, now: float, size: int) -> None:
        if self._floors and now - self._floors[-1][0] < _BUCKET_S:
            self._floors[-1] = self._floors[-1][0], min(size, self._floors[-1][1])
        else:
            self._floors.append((now, size))

    def rate(self) -> float:
        """In bytes a second; 0 unless it has grown steadily, and still does."""
        return next(filter(None, (_steady_rate(list(self._floors), window_s) for window_s in WINDOWS_S)), 0.0)


def _steady_rate(readings: Sequence[tuple[float, int]], window_s: float) -> float:
    """Each part of the window must lie clearly above the one before. A cache that fills up slows down, or stops."""
    if not readings or readings[-1][0] - readings[0][0] < window_s - _BUCKET_S:
        return 0.0
    part_s, parts = window_s / _PARTS, collections.defaultdict(list)
    for at, size in readings:
        parts[int((readings[-1][0] - at) / part_s)].append(size)
    if not all(parts[age] for age in range(_PARTS)):
        return 0.0
    floors = [min(parts[age]) for age in reversed(range(_PARTS))]
    rises = [later - earlier for earlier, later in itertools.pairwise(floors)]
    mean, newest = sum(rises) / len(rises), parts[0]
    is_steady = min(rises) > 0.4 * mean and sum(rises[-2:]) > 0.8 * sum(rises[:2])
    goes_on = len(newest) < 3 or max(newest[-len(newest) // 2 :]) - max(newest[: len(newest) // 2]) > 0.15 * mean
    return mean / part_s if sum(rises) >= _LEAST_BYTES and is_steady and goes_on else 0.0


def warning(host: str, growths: Sequence[Growth], room: Room) -> Fault | None:
    """Of all that takes from one `room`. Mapped memory is counted once, in /dev/shm, if that grows."""
    has_shm = any(each.holder == "shm" for each in growths)
    counted = [each for each in growths if not (has_shm and each.holder == "mapped")]
    total = sum(each.bytes_per_s for each in counted)
    if not total or room.free_bytes / total > _DAY_S:
        return None
    holder = max(counted, key=lambda each: each.bytes_per_s).holder
    named = [each for each in growths if each.holder == ("mapped" if holder == "shm" else holder)]
    ranks = tuple(sorted({each.rank for each in growths if each.rank is not None}))
    who = ranks_text(each.rank for each in named if each.rank is not None)
    what, fix = _WORDS[holder]
    summary = f"{what.format(who=who)} on {host} grows by {_rate_text(total)}."
    if pids := [str(pid) for each in named for pid in each.pids]:
        summary += f" It is held by process {listed(pids, 4)}" + (f", of {who}." if holder == "shm" else ".")
    summary += f"\nAt that rate it meets {room.limit} in about {duration_text(room.free_bytes / total)}."
    return Fault(FaultKind.MEMORY_GROWTH, summary, fix, hosts=(host,), ranks=ranks)


def _rate_text(bytes_per_s: float) -> str:
    is_quick = bytes_per_s * 60 >= 10 << 20
    return f"{size_text(60 * bytes_per_s)} a minute" if is_quick else f"{size_text(3600 * bytes_per_s)} an hour"


def last_moments(readings: Mapping[float, tuple[int, int]], room: Room) -> str:
    """`readings` are a rank's own memory and what its children have gained, by time."""
    if not readings:
        return ""
    end = max(readings)
    begin = min(at for at in readings if end - at <= _RECENT_S)
    (before, _), (last, loaders) = readings[begin], readings[end]
    if last - before > max(_LEAST_BYTES, before / 10):
        text = f"Its memory grew from {size_text(before)} to {size_text(last)} in its last {duration_text(end - begin)}"
    else:
        text = f"Its memory was {size_text(last)} when last read, and had not grown"
    if loaders > _LEAST_BYTES:
        text += f"; its DataLoader processes had gained {size_text(loaders)}"
    return f"{text}. {size_text(room.free_bytes)} of {room.limit} was then free."
