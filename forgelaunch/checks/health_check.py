"""The health check: a timed all-reduce among all ranks.

A failure is repeated, and then narrowed down: alone, by node, and in pairs. Bandwidth is measured with several
partners for each host, so that a slow host's partners are not blamed.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from forgelaunch.checks import links, trials
from forgelaunch.checks.checkup import Checkup
from forgelaunch.checks.trials import HealthChecks, Patience, RankSteps, passed
from forgelaunch.diagnosis import all_reduce, signatures
from forgelaunch.diagnosis.all_reduce import Measurement
from forgelaunch.protocol.evidence import Speed
from forgelaunch.protocol.fault import Fault, FaultKind, folded, merged, rank_fault, unique, who
from forgelaunch.protocol.report import Health
from forgelaunch.runs.events import HealthCheckPassed
from forgelaunch.text import listed

Unit = tuple[int, ...]  # ranks that are tried together: one rank, or one node's
_MOST_ROUNDS = 3  # without a single pair that passes
_REMEDIES = {
    ("NCCL_NVLS_ENABLE", "0"): "NVLink SHARP is at fault (look at the fabric manager)",
    ("NCCL_MNNVL_ENABLE", "0"): "NVLink between hosts is at fault (look at IMEX)",
    ("NCCL_CUMEM_HOST_ENABLE", "0"): "NCCL's host memory is at fault (look at the container's NUMA support)",
    ("NCCL_P2P_DISABLE", "1"): "direct transfers between GPUs are at fault (look at ACS, the IOMMU and NVLink)",
    ("NCCL_IB_DISABLE", "1"): "InfiniBand or RoCE is at fault (look at NCCL_IB_HCA, the GID index and the fabric)",
    ("NCCL_NET", "Socket"): "the RDMA network or its plug-in is at fault (look at the fabric, or at EFA)",
}

_PARTNERS = 3  # so that each host meets a good one even if two are slow
_SECOND_LOOKS = 2


async def check_all_reduce(checkup: Checkup) -> list[Fault]:
    health_checks = checkup.health_checks
    if health_checks.first is None:
        return []
    suspected = checkup.measurements.suspicions_about(checkup.nodes)
    names, unproven = {node.name for node in checkup.nodes}, checkup.measurements.awaiting_proof
    steps = await health_checks.result(
        health_checks.first, Patience.SUSPICIOUS if suspected and names & unproven else Patience.FULL
    )
    if not passed(steps):
        if suspected and not all_reduce.shows_bad_hardware(steps):
            return [] if _script_may_differ(checkup, steps) else suspected
        _publish(health_checks, _suspicions(health_checks, steps))
        _publish(health_checks, await links.recheck(checkup.cluster, checkup.nodes))
        checkup.announce("repeating the health check")
        steps = await health_checks.repeat()
        if not passed(steps):
            return await _judge_failure(checkup, steps)
        _warn(
            health_checks, health_checks.findings, "The health check passed when it was repeated, so the job goes on."
        )
    health_checks.passed = steps
    unproven -= names
    _record(checkup, steps)
    return []


def overdue(checkup: Checkup, seconds: float) -> list[Fault]:
    health_checks, found = checkup.health_checks, checkup.health_checks.findings
    if not found and health_checks.first:
        steps = health_checks.so_far(health_checks.first)
        found = _suspicions(health_checks, steps) if all_reduce.best_evidence(steps) else health_checks.blame(steps)
    return [replace(each, fix=f"{each.fix} A longer --timeout may narrow it down.".strip()) for each in found]


def _script_may_differ(checkup: Checkup, steps: RankSteps) -> bool:
    """If so, the health check's failure is only a warning."""
    uncertain = sorted({name for node in checkup.nodes for name in node.ready.uncertain_variables})
    if not uncertain or all_reduce.shows_bad_hardware(steps):
        return False
    why = f"The script may set {listed(uncertain)} in a way that the health check cannot follow, so the job goes on."
    _warn(checkup.health_checks, _suspicions(checkup.health_checks, steps), why)
    return True


async def _judge_failure(checkup: Checkup, steps: RankSteps) -> list[Fault]:
    health_checks = checkup.health_checks
    if _script_may_differ(checkup, steps):
        return []
    if faults := health_checks.blame(steps):
        health_checks.findings = faults
        by_nccl = any(step.problem and "NCCL" in step.detail for step in steps.values())
        return await with_remedy(health_checks, faults) if by_nccl else faults
    bad_links = await links.recheck(checkup.cluster, checkup.nodes)
    return bad_links or await Isolation(health_checks, steps, lambda found: _publish(health_checks, found)).run()


def _suspicions(health_checks: HealthChecks, steps: RankSteps) -> list[Fault]:
    return health_checks.blame(steps) or [all_reduce.unexplained(steps, health_checks.attempt.hosts)]


def _publish(health_checks: HealthChecks, findings: list[Fault]) -> None:
    """Say what is known, since finding out more can take minutes."""
    health_checks.findings = findings or health_checks.findings
    for fault in folded(findings)[:3]:
        known = signatures.find(fault.detail) or "NCCL WARN" in fault.detail
        line = f" NCCL says: {signatures.headline(fault.detail)}" if known and "NCCL" in fault.detail else ""
        health_checks.attempt.cluster.events.note(f"so far: {fault.summary}{line}")


def _warn(health_checks: HealthChecks, faults: list[Fault], fix: str) -> None:
    if found := merged(folded(faults)):
        health_checks.attempt.cluster.events.warn(replace(found, kind=FaultKind.HEALTH_CHECK, fix=fix, exclude=()))


def _record(checkup: Checkup, steps: RankSteps) -> None:
    hosts, measurements, events = checkup.health_checks.attempt.hosts, checkup.measurements, checkup.cluster.events
    used: dict[str, set[str]] = {host: set() for host in hosts.values()}
    for rank, step in steps.items():
        measurements.libraries[hosts[rank]] = step.libraries
        if len(steps) > 1:  # a single rank moves no data
            used[hosts[rank]].update(step.transports)
    transports = {host: tuple(sorted(each)) for host, each in used.items()}
    measurements.transports |= transports

    speeds = tuple(map(_mean, zip(*(step.speeds for step in steps.values()), strict=False)))
    health = Health(checkup.health_checks.backend, max(step.seconds for step in steps.values()), speeds)
    interfaces = unique(node.route.endpoint.interface for node in checkup.nodes if node.route)
    events.emit(
        HealthCheckPassed(health, len(steps), len(used), interfaces, tuple(sorted(set().union(*used.values()))))
    )

    machines = {node.name: node.inventory.machine for node in checkup.nodes}
    if len(machines) > 1 and "transport" not in checkup.cluster.settings.skip_check:
        for warning in folded(all_reduce.socket_fallbacks(transports, machines)):
            events.warn(warning)


def _mean(speeds: tuple[Speed, ...]) -> Speed:
    """As nccl-tests does it: the time is averaged over the ranks, and the bandwidths follow from that."""
    first, seconds = speeds[0], sum(each.seconds for each in speeds) / len(speeds)
    scale = first.seconds / seconds
    best = min(each.best_busbw for each in speeds)
    return replace(first, seconds=seconds, algbw=first.algbw * scale, busbw=first.busbw * scale, best_busbw=best)


class Isolation:
    def __init__(self, health_checks: HealthChecks, failed: RankSteps, publish: Callable[[list[Fault]], None]) -> None:
        """`publish` gets the best findings so far, whenever they improve."""
        self._health_checks, self._failed, self._publish = health_checks, failed, publish
        self._hosts, self._events = health_checks.attempt.hosts, health_checks.attempt.cluster.events
        self._symptom, self._evidence = all_reduce.symptom(failed), all_reduce.best_evidence(failed)
        self._found: list[Fault] = []

    async def run(self) -> list[Fault]:
        health_checks = self._health_checks
        self._events.phase(f"the all-reduce {self._symptom}; trying each rank alone")
        if alone := [
            steps for steps in await health_checks.trials([[rank] for rank in self._failed]) if not passed(steps)
        ]:
            ranks = [rank for steps in alone for rank in steps]
            said = f"has an all-reduce that {all_reduce.symptom(alone[0])} even alone."
            evidence = all_reduce.best_evidence(alone[0]) or self._evidence
            return [
                rank_fault(
                    FaultKind.HEALTH_CHECK, ranks, self._hosts, said, all_reduce.CHECK_HOST, evidence, avoidable=True
                )
            ]

        nodes = [tuple(ranks) for ranks in health_checks.ranks_by_host().values()]
        bad_nodes = await self._failing_alone(nodes)
        self._events.phase("trying pairs")
        for node in bad_nodes[:2]:
            self._found += await self._in_pairs([(rank,) for rank in node])
        self._found += [self._fault(node, "within the node") for node in bad_nodes[2:]]
        if not bad_nodes:
            self._found = await self._in_pairs(nodes)
        self._publish(self._found)
        return await with_remedy(health_checks, self._found)

    async def _failing_alone(self, nodes: list[Unit]) -> list[Unit]:
        shared = [node for node in nodes if len(node) > 1]
        if len(nodes) == 1 or not shared:
            return shared
        self._events.phase("trying each node alone")
        results = await self._health_checks.trials(shared)
        bad = [node for node, steps in zip(shared, results, strict=True) if not passed(steps)]
        if bad:
            self._publish([self._fault(node, "within the node") for node in bad])
        return bad

    async def _in_pairs(self, units: Sequence[Unit]) -> list[Fault]:
        """The faults among `units`, which fail together and pass alone."""
        everyone = tuple(rank for unit in units for rank in unit)
        if len(units) < 3:
            said = "between the two, though each passes alone. There is no telling which one is at fault"
            return [self._fault(everyone, said)]
        good: list[Unit] = []
        failures: list[tuple[Unit, Unit]] = []
        for number, matches in enumerate(trials.rounds(units), 1):
            for pair, steps in zip(matches, await self._health_checks.trials([a + b for a, b in matches]), strict=True):
                if passed(steps):
                    good += [unit for unit in pair if unit not in good]
                else:
                    failures.append(pair)
            if (failures and good) or (not good and number == _MOST_ROUNDS):
                break
        if not good:
            return [self._fault(everyone, "in every pair that was tried, so the cause is something that they share")]
        if not failures:
            return [self._fault(everyone, "only when all take part, so no single one can be named")]

        self._publish([*self._found, *(self._fault(a + b, "between the two, while others pass") for a, b in failures)])
        guilty = await self._failing_with_good_partners(failures, good)
        links = [a + b for a, b in failures if a not in guilty and b not in guilty]
        return [
            *(self._fault(unit, "with any partner, even one that passes with others") for unit in guilty),
            *(self._fault(ranks, "between the two, though each passes with others") for ranks in links),
        ]

    async def _failing_with_good_partners(self, failures: list[tuple[Unit, Unit]], good: list[Unit]) -> list[Unit]:
        guilty: list[Unit] = []
        waiting = list(dict.fromkeys(unit for pair in failures for unit in pair if unit not in good))
        while waiting:
            free, matches = list(good), []
            for suspect in waiting:
                # Not with a partner that it has already failed with: the link between them may be the fault.
                partner = next((g for g in free if (suspect, g) not in failures and (g, suspect) not in failures), None)
                if partner:
                    free.remove(partner)
                    matches.append((suspect, partner))
            if not matches:
                return guilty + waiting
            results = await self._health_checks.trials([a + b for a, b in matches])
            for (suspect, _), steps in zip(matches, results, strict=True):
                waiting.remove(suspect)
                if not passed(steps):
                    guilty.append(suspect)
        return guilty

    def _fault(self, ranks: Unit, said: str) -> Fault:
        fix = signatures.explain(self._evidence) or all_reduce.CHECK_HOST
        fault = rank_fault(FaultKind.HEALTH_CHECK, ranks, self._hosts, "", fix, self._evidence, avoidable=True)
        summary = f"{who(ranks, self._hosts)}: the all-reduce {self._symptom} {said}."
        return replace(fault, summary=summary, exclude=fault.exclude[-1:])


async def with_remedy(health_checks: HealthChecks, faults: list[Fault]) -> list[Fault]:
    """`faults`, with the setting of NCCL's that avoids them, if one does. It is never applied to the job."""
    by_host, events = health_checks.ranks_by_host(), health_checks.attempt.cluster.events
    hosts = list(dict.fromkeys([*faults[0].hosts, *by_host]))[:2]
    ranks = [rank for host in hosts for rank in by_host[host]]

    async def passes(variables: dict[str, str]) -> bool:
        return passed((await health_checks.trials([ranks], Patience.SHORT, variables))[0])

    events.phase("trying NCCL's other ways to move data")
    # Two hosts of many may pass as they are, and then no setting is the reason.
    if not await passes(dict(_REMEDIES.keys())) or (len(by_host) > 2 and await passes({})):
        return faults
    for (name, value), meaning in _REMEDIES.items():
        events.phase(f"trying with {name}={value}")
        if await passes({name: value}):
            fix = f"It passes with {name}={value}, so {meaning}. That may be slower, and has not been applied."
            return [replace(fault, fix=fix) for fault in faults]
    return faults


async def check_bandwidth(checkup: Checkup) -> list[Fault]:
    health_checks, minimum = checkup.health_checks, checkup.cluster.settings.min_bandwidth
    if not (health_checks.measure and health_checks.passed):
        return []
    checkup.announce("measuring bandwidth")
    bandwidths = await _measure_bandwidths(health_checks, health_checks.passed, minimum)
    checkup.measurements.bandwidths |= bandwidths
    faults, warnings = all_reduce.blame_slow_hosts(bandwidths, minimum)
    for warning in warnings:
        checkup.cluster.events.warn(warning)
    return faults


async def _measure_bandwidths(health_checks: HealthChecks, whole: RankSteps, minimum: float | None) -> dict[str, float]:
    """Each host's best bus bandwidth in GB/s. `whole` is the health check that all ranks have just passed."""
    ranks = health_checks.ranks_by_host()
    hosts = list(ranks)

    async def sample(groups: Sequence[tuple[str, ...]]) -> list[Measurement]:
        ranks_of_groups = [[rank for host in group for rank in ranks[host]] for group in groups]
        results = await health_checks.trials(ranks_of_groups, Patience.FULL, measure=True)
        return [
            (group, _best_bandwidth(steps) if passed(steps) else 0)
            for group, steps in zip(groups, results, strict=True)
        ]

    if len(whole) == 1:  # a single rank moves no data
        return {}
    samples: list[Measurement] = []
    if len(hosts) < 3:
        samples.append((tuple(hosts), _best_bandwidth(whole)))
    else:
        for matches in trials.rounds(hosts)[:_PARTNERS]:
            samples += await sample(matches)
    for _ in range(_SECOND_LOOKS):
        best = all_reduce.best_bandwidths(samples)
        if not (slow := all_reduce.slow_hosts(best, minimum)):
            break
        # With the fastest partners, and with the others quiet.
        fastest = sorted(best.keys() - set(slow), key=best.__getitem__, reverse=True)
        again: Sequence[tuple[str, ...]] = list(zip(slow, fastest, strict=False)) or [tuple(slow[:2])]
        fresh = all_reduce.best_bandwidths(await sample(again))
        samples += [((host,), score) for host, score in fresh.items()]
        if all(fresh.get(host, 0) < all_reduce.typical_bandwidth(best) / all_reduce.FAR_BELOW**2 for host in slow):
            break  # no busy moment is that slow
    return all_reduce.best_bandwidths(samples)


def _best_bandwidth(steps: RankSteps) -> float:
    """The slowest rank sets the pace: the quickest may finish while its last bytes are still on the way."""
    return min(max((each.best_busbw for each in step.speeds), default=0) for step in steps.values())
