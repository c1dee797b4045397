"""The rank that the others wait for is the one that waits least. No clocks are compared."""

import collections
import os
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from forgelaunch.protocol.fault import Fault, FaultKind, rank_fault
from forgelaunch.protocol.pace import PARTS, RankPace, RankProfile, Site, SiteShare
from forgelaunch.text import listed

EARLY_PARTS = 3
"""A suspicion this old is worth a profile, which is then ready by the time that a warning is due."""
_LEAST_DELAY = 0.12  # 15%, less the error of the sampling
_WORTH_A_PROFILE = 0.06
_STARVED = 0.05
_DRIFTING = 1.05
_MOST_PEERS = 3


@dataclass(frozen=True)
class Suspicion:
    suspects: tuple[RankPace, ...]
    """The one that waits least comes first."""
    peers: tuple[RankPace, ...]
    """A few typical ranks of the same role."""
    own_wait: float
    peer_wait: float
    slower: float
    """By how much the job's steps are longer for it."""
    by_gpu_timing: bool = False


def suspect(paces: Iterable[RankPace], parts: int) -> Suspicion | None:
    """The worst one that holds in each of the last `parts`."""
    roles: dict[str, list[RankPace]] = collections.defaultdict(list)
    for pace in paces:
        if pace.role:
            roles[pace.role].append(pace)
    found = []
    for alike in roles.values():
        timed = _least_waiting(alike, lambda pace: pace.gpu_waits[:parts], parts)
        found.append(replace(timed, by_gpu_timing=True) if timed else None)
        if not any(pace.gpu_waits for pace in alike):
            found.append(_least_waiting(alike, lambda pace: pace.waits[:parts], parts))
    return max(filter(None, found), key=lambda each: each.slower, default=None)


def warning(paces: Iterable[RankPace], profiles: Mapping[int, RankProfile], hosts: Mapping[int, str]) -> Fault | None:
    if (found := suspect(paces, PARTS)) is None:
        return None
    first = found.suspects[0]
    own = profiles.get(first.rank, RankProfile(rank=first.rank))
    peers = [profiles[each.rank] for each in found.peers if each.rank in profiles]
    slower = found.slower
    if first.on_gpu and not found.by_gpu_timing and not _drift(first, found.peers):
        # NCCL's counters lag by up to 0.1 s, and unequally. Where the peers' CPUs stand still is the better measure.
        slower = _slower(_largest_excess([each for peer in peers for each in peer.sites], len(peers), own.sites))
    if slower < _LEAST_DELAY:
        return None
    ranks, (cause, fix) = [each.rank for each in found.suspects], _cause(found, own, peers, hosts)
    holds, subject = ("holds", "it") if len(ranks) == 1 else ("hold", f"rank {first.rank}")
    where = "its GPU" if found.by_gpu_timing else "it"
    evidence = (
        f"For about a minute {where} has spent {found.own_wait:.0%} of each step in collectives, and its peers "
        f"{found.peer_wait:.0%}. A step takes {first.recent_step_s:.3g} s."
    )
    said = f"{holds} the job back by {slower:.0%}: {subject} {cause}.\n{evidence}"
    return rank_fault(FaultKind.STRAGGLER, ranks, hosts, said, fix)


def _least_waiting(
    alike: Sequence[RankPace], waits: Callable[[RankPace], Sequence[float]], parts: int
) -> Suspicion | None:
    means = {pace.rank: statistics.fmean(waits(pace)) for pace in alike if len(waits(pace)) == parts}
    ordered = sorted((pace for pace in alike if pace.rank in means), key=lambda pace: means[pace.rank])
    if len(ordered) < max(2, len(alike)):
        return None
    first, upper = ordered[0], ordered[len(ordered) // 2 :]
    peers = upper[:_MOST_PEERS]
    typical = [statistics.median(part) for part in zip(*map(waits, upper), strict=True)]
    gap = statistics.fmean(typical) - means[first.rank]
    if any(peer - own < gap / 2 for own, peer in zip(waits(first), typical, strict=True)):
        return None
    suspects = [pace for pace in ordered[: len(ordered) // 2] if means[pace.rank] - means[first.rank] <= gap / 4]
    # Where all ranks fight for CPUs, one of them is always the unluckiest.
    if (starved := statistics.median(pace.recent.starved for pace in upper)) > _STARVED:
        gap -= max(0, first.recent.starved - starved)
    if _slower(gap) < _WORTH_A_PROFILE:
        return None
    slower = _drift(first, peers) or _slower(gap)
    return Suspicion(tuple(suspects), tuple(peers), means[first.rank], statistics.fmean(typical), slower)


def _slower(gap: float) -> float:
    """From the share of a step that is lost, to the amount by which the step has grown."""
    return gap / max(1 - gap, 0.01)


def _drift(slow: RankPace, peers: Sequence[RankPace]) -> float:
    """CPUs that never wait for their GPUs run further and further ahead of a slow one, and show the true pace."""
    ratio = slow.step_s / statistics.median(peer.step_s for peer in peers)
    return ratio - 1 if slow.on_gpu and ratio > _DRIFTING and peers[0].steps > slow.steps + 2 else 0


def _cause(
    found: Suspicion, own: RankProfile, peers: Collection[RankProfile], hosts: Mapping[int, str]
) -> tuple[str, str]:
    """What the slow rank does, and what to try."""
    first, lost = found.suspects[0], found.slower / (1 + found.slower)
    host, elsewhere = hosts[first.rank], ""
    if any(other != host for other in hosts.values()):
        elsewhere = f" If other hosts do the same work in less time, leave this one out: --exclude {host}"

    def explains(share: Callable[[RankPace], float]) -> bool:
        return share(first) - statistics.median(map(share, found.peers)) >= lost / 2

    site, excess = _extra_site(own, peers)
    if own.throttled:
        return f"has a GPU that is throttled ({listed(own.throttled)})", f"Check its cooling and power.{elsewhere}"
    if explains(lambda pace: pace.recent.starved):
        return "spends the extra time waiting for a free CPU", f"See what else runs on {host}, or ask for more CPUs."
    if explains(lambda pace: pace.recent.collecting):
        return "spends the extra time collecting garbage", "Call gc.freeze() once the model and the data are loaded."
    if explains(lambda pace: pace.recent.input):
        fix = "Look at the disk that it reads, and at the size of its samples. More loader workers may hide the wait."
        return "spends the extra time waiting for its DataLoader" + (f", {_place(site)}" if site else ""), fix
    if site and excess >= lost / 3 and not (found.by_gpu_timing and site.may_wait_for_gpu):
        return f"spends the extra time {_place(site)}", f"Look at what only this rank does there.{elsewhere}"
    if found.by_gpu_timing:
        return "has a GPU that reaches the collectives last", f"Check that its batches are no larger.{elsewhere}"
    return "is slower throughout the step", f"Check that its batches are no larger.{elsewhere}"


def _extra_site(own: RankProfile, peers: Collection[RankProfile]) -> tuple[Site | None, float]:
    """The line in the function where the rank spends the most time beyond its peers', and that function's excess."""
    excess: dict[tuple[str, str], dict[int, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for profile, weight in ((own, 1.0), *((peer, -1 / len(peers)) for peer in peers)):
        for each in profile.sites:
            excess[each.site.path, each.site.function][each.site.line] += weight * each.share
    gains = {function: sum(max(0, share) for share in lines.values()) for function, lines in excess.items()}
    if not gains or not max(gains.values()):
        return None, 0
    path, function = max(gains, key=gains.__getitem__)
    line = max(excess[path, function], key=excess[path, function].__getitem__)
    sites = (each.site for each in own.sites)  # the most frequent come first
    return next(site for site in sites if (site.path, site.line) == (path, line)), gains[path, function]


def _largest_excess(peers: Iterable[SiteShare], number: int, own: Collection[SiteShare]) -> float:
    """At a line where a CPU can be waiting for its GPU."""
    excess: dict[tuple[str, int], float] = collections.defaultdict(float)
    for sites, weight in ((peers, 1 / max(1, number)), (own, -1)):
        for each in (each for each in sites if each.site.may_wait_for_gpu):
            excess[each.site.path, each.site.line] += weight * each.share
    return max(excess.values(), default=0) if own else 0


def _place(site: Site) -> str:
    line = f"{os.path.basename(site.path)}:{site.line}"
    place = f"at {line}" if site.function == "<module>" else f"in {site.function} ({line})"
    return f"{place}, inside {site.inside}" if site.inside else place
