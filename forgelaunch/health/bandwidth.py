"""Measuring each host with several partners, so that a slow host's partners are not blamed."""

from collections.abc import Sequence

from forgelaunch.diagnosis import speed
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.diagnosis.speed import Sample
from forgelaunch.health.checkup import Checkup
from forgelaunch.health.gates import Gates, Patience, Steps, passed
from forgelaunch.network import pairs

_PARTNERS = 3  # so that each host meets a good one even if two are slow
_SECOND_LOOKS = 2


async def check(checkup: Checkup) -> list[Fault]:
    gates, minimum = checkup.gates, checkup.cluster.settings.min_bandwidth
    if not (gates.measure and gates.passed):
        return []
    checkup.announce("measuring bandwidth")
    bandwidths = await _measure(gates, gates.passed, minimum)
    checkup.measurements.bandwidths |= bandwidths
    faults, warnings = speed.blame(bandwidths, minimum)
    for warning in warnings:
        checkup.cluster.events.warn(warning)
    return faults


async def _measure(gates: Gates, whole: Steps, minimum: float | None) -> dict[str, float]:
    """Each host's best bus bandwidth in GB/s. `whole` is the gate that all ranks have just passed."""
    ranks = gates.ranks_by_host()
    hosts = list(ranks)

    async def sample(groups: Sequence[tuple[str, ...]]) -> list[Sample]:
        ranks_of_groups = [[rank for host in group for rank in ranks[host]] for group in groups]
        results = await gates.trials(ranks_of_groups, Patience.FULL, measure=True)
        return [(group, _best(steps) if passed(steps) else 0) for group, steps in zip(groups, results, strict=True)]

    if len(whole) == 1:  # a single rank moves no data
        return {}
    samples: list[Sample] = []
    if len(hosts) < 3:
        samples.append((tuple(hosts), _best(whole)))
    else:
        for matches in pairs.rounds(hosts)[:_PARTNERS]:
            samples += await sample(matches)
    for _ in range(_SECOND_LOOKS):
        best = speed.scores(samples)
        if not (slow := speed.suspects(best, minimum)):
            break
        # With the fastest partners, and with the others quiet.
        fastest = sorted(best.keys() - set(slow), key=best.__getitem__, reverse=True)
        again: Sequence[tuple[str, ...]] = list(zip(slow, fastest, strict=False)) or [tuple(slow[:2])]
        fresh = speed.scores(await sample(again))
        samples += [((host,), score) for host, score in fresh.items()]
        if all(fresh.get(host, 0) < speed.typical(best) / speed.FAR_BELOW**2 for host in slow):
            break  # no busy moment is that slow
    return speed.scores(samples)


def _best(steps: Steps) -> float:
    """The slowest rank sets the pace: the quickest may finish while its last bytes are still on the way."""
    return min(max((each.best_busbw for each in step.speeds), default=0) for step in steps.values())
