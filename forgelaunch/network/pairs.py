"""Who is paired with whom."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")
FULL_MESH_HOSTS, PROBES_FULL_MESH_HOSTS = 32, 128
_PROBES_SPREAD = 24


def link_offsets(hosts: int, *, thorough: bool) -> list[int]:
    """Host i calls host i + offset, around the ring. The sample holds near and far hosts, in both directions."""
    if hosts <= (PROBES_FULL_MESH_HOSTS if thorough else FULL_MESH_HOSTS):
        return list(range(1, hosts))
    steps = [1, 2, hosts // 3]
    if thorough:  # a whole rack of neighbours, and hosts all the way round
        steps += [*range(3, 9), *(hosts * part // (2 * _PROBES_SPREAD) for part in range(1, _PROBES_SPREAD + 1))]
    return sorted({offset % hosts for step in steps for offset in (step, -step)})


def rounds(items: Sequence[T]) -> list[list[tuple[T, T]]]:
    """The first few rounds of a tournament: in each, no item is in two pairs. Up to 8 items, all pairs meet."""
    size = len(items) + len(items) % 2
    result = []
    for turn in range(min(size - 1, 7)):
        circle = [0, *(1 + (seat + turn) % (size - 1) for seat in range(size - 1))]
        seats = (sorted((circle[i], circle[-1 - i])) for i in range(size // 2))
        result.append([(items[a], items[b]) for a, b in seats if b < len(items)])
    return result
