"""From the results of the health check's all-reduce to the ranks at fault, and to the hosts that are slow."""

import statistics
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from forgelaunch.diagnosis import signatures
from forgelaunch.protocol.evidence import HealthCheckStage, HealthCheckStep, Machine
from forgelaunch.protocol.fault import Fault, FaultKind, about_host, host_fault, rank_fault
from forgelaunch.text import listed

STAGES: tuple[HealthCheckStage, ...] = typing.get_args(HealthCheckStage)
CHECK_HOST = "Check the host's GPUs and kernel log, or leave it out."
SOCKETS = "NET/Socket"
_BEHIND = {
    "absent": "never checked in for the health check",
    "arrived": "checked in for the health check, but never got its device ready",
    "device-ready": "checked in for the health check, but never joined its group",
    "formed": "never entered the health check's all-reduce",
    "entered": "never finished the health check's first all-reduce",
    "connected": "never finished the health check's all-reduce",
    "verified": "never finished the bandwidth check",
}
# At any other stage, a rank that is behind may only be waiting for a peer. NCCL connects inside its calls.
_OWN_STAGES = {"nccl": ("absent", "arrived"), "gloo": ("absent", "arrived", "device-ready", "formed")}

FAR_BELOW = 5  # times slower than its peers
# RDMA and NVLink are steady enough to show a dead rail or a narrow PCIe link. Only they reach such speeds.
_STEADY_FROM_GB_S = 10.0
_STEADY_SHARE = 0.75
_FIX = "Check its link speed, cable and port error counters, and what else is using its network."
Measurement = tuple[tuple[str, ...], float]  # the hosts, and their bus bandwidth in GB/s


def advanced(before: HealthCheckStep, news: HealthCheckStep) -> HealthCheckStep:
    """A problem leaves the stage where it was, and the first problem stands."""
    if before.problem:
        return before
    return replace(news, stage=before.stage) if news.problem else news


def reached(step: HealthCheckStep, stage: HealthCheckStage) -> bool:
    return STAGES.index(step.stage) >= STAGES.index(stage)


def blame(
    steps: Mapping[int, HealthCheckStep], hosts: Mapping[int, str], backend: str, version: str, seconds: float
) -> list[Fault]:
    """The faults that single ranks out. If there are none, only isolation can tell more."""
    faults = []
    groups: dict[tuple[str, str, str], list[HealthCheckStep]] = {}
    for step in steps.values():
        if described := _own_problem(step, version):
            groups.setdefault(described, []).append(step)
    for (problem, said, fix), group in groups.items():
        # A wrong sum spreads to every rank, whichever one spoiled it.
        if problem != "wrong-sum" or len(group) < len(steps) or len(steps) == 1:
            ranks = (step.rank for step in group)
            faults.append(
                rank_fault(FaultKind.HEALTH_CHECK, ranks, hosts, said, fix, _evidence(group[0]), avoidable=True)
            )
    if groups:
        return faults
    last = min((step.stage for step in steps.values()), key=STAGES.index)
    behind = {rank: step for rank, step in steps.items() if step.stage == last and not step.problem}
    if last == "passed" or not behind:
        return []
    if len(steps) > 1 and (len(behind) == len(steps) or last not in _OWN_STAGES[backend]):
        return []
    said = f"{_BEHIND[last]} within {seconds:g} s."
    return [rank_fault(FaultKind.HEALTH_CHECK, behind, hosts, said, CHECK_HOST, best_evidence(behind), avoidable=True)]


def unexplained(steps: Mapping[int, HealthCheckStep], hosts: Mapping[int, str]) -> Fault:
    """What is known of a failed health check before isolation has narrowed it down."""
    detail = best_evidence(steps)
    unfinished = [rank for rank, step in steps.items() if step.stage != "passed"]
    said = f"failed the health check together: the all-reduce {symptom(steps)}. No single one has been isolated."
    return rank_fault(FaultKind.HEALTH_CHECK, unfinished, hosts, said, signatures.explain(detail), detail)


def shows_bad_hardware(steps: Mapping[int, HealthCheckStep]) -> bool:
    """Whether the failure is one that no variable would cure."""
    known = (signatures.find(step.detail) for step in steps.values())
    wrong = any(step.problem in ("wrong-sum", "wrong-product") for step in steps.values())
    return wrong or any(each and each.role == "hardware" for each in known)


def symptom(steps: Mapping[int, HealthCheckStep]) -> str:
    """What went wrong, when no rank stands out."""
    problems = {step.problem for step in steps.values()}
    if "wrong-sum" in problems:
        return "gives a wrong sum"
    return "does not finish in time" if problems == {""} else "fails"


def best_evidence(steps: Mapping[int, HealthCheckStep]) -> str:
    """One rank's account. NCCL's own warning is the best, since it names the peer and the adapter."""
    accounts = [(rank, text) for rank, step in steps.items() if (text := _evidence(step))]
    if not accounts:
        return ""
    rank, text = min(accounts, key=lambda account: ("NCCL WARN" not in account[1], not signatures.find(account[1])))
    return f"From rank {rank}:\n{text}"


def transports_text(transports: tuple[str, ...]) -> str:
    return listed(each.removeprefix("NET/").replace("/GDRDMA", " with GPUDirect") for each in transports)


def socket_fallbacks(transports: Mapping[str, tuple[str, ...]], machines: Mapping[str, Machine]) -> Iterator[Fault]:
    """Hosts on which NCCL sends over TCP, though they have RDMA. It falls back without a word."""
    for host, used in transports.items():
        machine = machines[host]
        if SOCKETS in used and machine.active_ports():
            said = f"has an active RDMA port ({listed(machine.active_ports(), 3)}), but NCCL uses sockets."
            fix = (
                "That is much slower. Unless it is meant, check NCCL_IB_DISABLE, NCCL_NET and NCCL_IB_HCA, and that "
                "the job has /dev/infiniband, libibverbs and, on EFA, NCCL's plug-in."
            )
            yield about_host(FaultKind.TRANSPORT, host, said, fix)


def _evidence(step: HealthCheckStep) -> str:
    return "\n".join(filter(None, [step.error if step.problem.startswith("wrong") else "", step.detail]))


def _own_problem(step: HealthCheckStep, version: str) -> tuple[str, str, str] | None:
    if not step.problem:
        return None
    if step.problem == "stopped":
        return step.problem, "was stopped (by SIGSTOP or a debugger) during the health check.", CHECK_HOST
    if step.problem in ("wrong-sum", "wrong-product"):
        return step.problem, "got a wrong result in the health check.", CHECK_HOST
    # A bad host's neighbours get network errors too, and torch's watchdog then aborts them.
    known = signatures.find(step.detail)
    if known and known.role in ("timeout", "secondary", "mismatch"):
        return None
    fix = signatures.explain(step.detail) or CHECK_HOST
    if unknown := signatures.unknown_nccl_error(step.detail, step.detail, version):
        return step.problem, f"failed the health check: {unknown}", fix
    if step.problem == "died":
        return step.problem, f"{step.error} during the health check.", fix
    return step.problem, f"failed the health check: {step.error}", fix


def best_bandwidths(samples: Iterable[Measurement]) -> dict[str, float]:
    """A failed trial counts as 0. A host is as fast as its best result, since a slow partner can only pull one down."""
    best: dict[str, float] = {}
    for hosts, bandwidth in samples:
        for host in hosts:
            best[host] = max(bandwidth, best.get(host, 0))
    return best


def typical_bandwidth(best: dict[str, float]) -> float:
    return statistics.median_high(best.values())


def slow_hosts(best: dict[str, float], minimum: float | None) -> list[str]:
    if not best:
        return []
    usual = typical_bandwidth(best)
    share = _STEADY_SHARE if usual >= _STEADY_FROM_GB_S else 1 / FAR_BELOW
    bar = max(usual * share, minimum or 0)
    return [host for host, score in best.items() if score < bar]


def blame_slow_hosts(best: dict[str, float], minimum: float | None) -> tuple[list[Fault], list[Fault]]:
    """The faults, and the warnings."""
    faults, warnings = [], []
    slow = slow_hosts(best, minimum)
    if minimum and slow and len(slow) == len(best):
        doubt = " With two hosts there is no telling which is slow." if len(best) == 2 else ""
        summary = f"The all-reduce on {listed(slow)} reaches only {max(best.values()):.3g} GB/s, below {minimum:g}."
        return [
            Fault(FaultKind.SLOW, summary + doubt, "Check the network, or lower --min-bandwidth.", hosts=tuple(slow))
        ], []
    for host in slow:
        if minimum and best[host] < minimum:
            faults.append(
                _slow_host(host, best[host], typical_bandwidth(best), f" and --min-bandwidth is {minimum:g}.")
            )
        else:
            warnings.append(_slow_host(host, best[host], typical_bandwidth(best), "."))
    return faults, warnings


def _slow_host(host: str, score: float, usual: float, ending: str) -> Fault:
    if score:
        said = f"is slow: {score:.3g} GB/s with its best partner, where others reach {usual:.3g}{ending}"
    else:
        said = f"finished none of its bandwidth trials, where others reach {usual:.3g} GB/s{ending}"
    return host_fault(FaultKind.SLOW, host, said, _FIX)
