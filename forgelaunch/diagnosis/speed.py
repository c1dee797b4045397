"""From the bandwidth of pairs of hosts to the slow ones."""

import statistics
from collections.abc import Iterable

from forgelaunch.diagnosis.fault import Fault, FaultKind, host_fault
from forgelaunch.text import listed

FAR_BELOW = 5  # times slower than its peers
# RDMA and NVLink are steady enough to show a dead rail or a narrow PCIe link. Only they reach such speeds.
_STEADY_FROM_GB_S = 10.0
_STEADY_SHARE = 0.75
_FIX = "Check its link speed, cable and port error counters, and what else is using its network."
Sample = tuple[tuple[str, ...], float]  # the hosts, and their bus bandwidth in GB/s


def scores(samples: Iterable[Sample]) -> dict[str, float]:
    """A failed trial counts as 0. A host is as fast as its best result, since a slow partner can only pull one down."""
    best: dict[str, float] = {}
    for hosts, bandwidth in samples:
        for host in hosts:
            best[host] = max(bandwidth, best.get(host, 0))
    return best


def typical(best: dict[str, float]) -> float:
    return statistics.median_high(best.values())


def suspects(best: dict[str, float], minimum: float | None) -> list[str]:
    if not best:
        return []
    usual = typical(best)
    share = _STEADY_SHARE if usual >= _STEADY_FROM_GB_S else 1 / FAR_BELOW
    bar = max(usual * share, minimum or 0)
    return [host for host, score in best.items() if score < bar]


def blame(best: dict[str, float], minimum: float | None) -> tuple[list[Fault], list[Fault]]:
    """The faults, and the warnings."""
    faults, warnings = [], []
    slow = suspects(best, minimum)
    if minimum and slow and len(slow) == len(best):
        doubt = " With two hosts there is no telling which is slow." if len(best) == 2 else ""
        summary = f"The all-reduce on {listed(slow)} reaches only {max(best.values()):.3g} GB/s, below {minimum:g}."
        return [
            Fault(FaultKind.SLOW, summary + doubt, "Check the network, or lower --min-bandwidth.", hosts=tuple(slow))
        ], []
    for host in slow:
        if minimum and best[host] < minimum:
            faults.append(_slow_host(host, best[host], typical(best), f" and --min-bandwidth is {minimum:g}."))
        else:
            warnings.append(_slow_host(host, best[host], typical(best), "."))
    return faults, warnings


def _slow_host(host: str, score: float, usual: float, ending: str) -> Fault:
    if score:
        said = f"is slow: {score:.3g} GB/s with its best partner, where others reach {usual:.3g}{ending}"
    else:
        said = f"finished none of its bandwidth trials, where others reach {usual:.3g} GB/s{ending}"
    return host_fault(FaultKind.SLOW, host, said, _FIX)
