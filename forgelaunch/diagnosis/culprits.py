"""Wording that every verdict about ranks shares."""

from collections.abc import Iterable, Mapping

from forgelaunch.diagnosis.fault import Fault, FaultKind, unique
from forgelaunch.text import listed, ranks_text


def who(ranks: Iterable[int], hosts: Mapping[int, str]) -> str:
    """`Rank 3 on node02`."""
    numbers = sorted(ranks)
    return f"{ranks_text(numbers).capitalize()} on {listed(unique(hosts[rank] for rank in numbers), 4)}"


def rank_fault(
    kind: FaultKind,
    ranks: Iterable[int],
    hosts: Mapping[int, str],
    said: str,
    fix: str = "",
    detail: str = "",
    *,
    avoidable: bool = False,
) -> Fault:
    """`avoidable` says that the job might run if the culprits' hosts were left out."""
    numbers = tuple(sorted(ranks))
    guilty = unique(hosts[rank] for rank in numbers)
    fault = Fault(kind, f"{who(numbers, hosts)} {said}", fix, detail, guilty, numbers)
    others_remain = len(guilty) < len(set(hosts.values()))
    return fault.avoided_without(guilty) if avoidable and others_remain else fault
