"""Finding the culprit when the gate fails for every rank alike: alone, by node, then in pairs."""

from collections.abc import Sequence
from dataclasses import replace

from forgelaunch.coordinator.gates import Gates, Steps, passed
from forgelaunch.diagnosis import gate
from forgelaunch.diagnosis.culprits import rank_fault, who
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.network import pairs

Unit = tuple[int, ...]  # ranks that are tried together: one rank, or one node's
_REMEDIES = {
    "NCCL_P2P_DISABLE": "direct transfers between GPUs are at fault (look at ACS, the IOMMU and NVLink)",
    "NCCL_IB_DISABLE": "InfiniBand or RoCE is at fault (look at NCCL_IB_HCA, the GID index and the fabric)",
}


async def isolate(gates: Gates, failed: Steps) -> list[Fault]:
    hosts, view = gates.attempt.hosts, gates.attempt.cluster.view
    symptom, detail = gate.symptom(failed), gate.first_detail(failed)
    gates.hurry()
    view.progress(f"the all-reduce {symptom}; trying each rank alone")
    alone = [steps for steps in await gates.trials([[rank] for rank in sorted(failed)]) if not passed(steps)]
    if alone:
        ranks, said = [rank for steps in alone for rank in steps], f"{gate.symptom(alone[0])} even alone."
        return [
            rank_fault("gate", ranks, hosts, f"has an all-reduce that {said}", gate.CHECK_HOST, detail, avoidable=True)
        ]

    nodes = [tuple(ranks) for ranks in gates.ranks_by_host().values()]
    view.progress("trying each node alone")
    shared = [node for node in nodes if len(node) > 1]
    results = [failed] if len(nodes) == 1 else await gates.trials(shared) if shared else []
    bad_nodes = [node for node, steps in zip(shared, results, strict=False) if not passed(steps)]
    view.progress("trying pairs")
    found = [each for node in bad_nodes[:2] for each in await _in_pairs(gates, [(rank,) for rank in node])]
    found += [(node, "within the node") for node in bad_nodes[2:]]
    found = found or await _in_pairs(gates, nodes)

    fix = await _remedy(gates, bad_nodes[0] if bad_nodes else tuple(sorted(failed))) or gate.CHECK_HOST
    faults = []
    for unit, said in found:
        fault = rank_fault("gate", unit, hosts, "", fix, detail, avoidable=True)
        faults.append(
            replace(fault, summary=f"{who(unit, hosts)}: the all-reduce {symptom} {said}.", exclude=fault.exclude[-1:])
        )
    return faults


async def _in_pairs(gates: Gates, units: Sequence[Unit]) -> list[tuple[Unit, str]]:
    """The ranks at fault among `units`, which fail together and pass alone, each with what was seen."""
    everyone = tuple(rank for unit in units for rank in unit)
    if len(units) < 3:
        return [(everyone, "between the two, though each passes alone. There is no telling which one is at fault")]
    good: list[Unit] = []
    failures: list[tuple[Unit, Unit]] = []
    for matches in pairs.rounds(units):
        for pair, steps in zip(matches, await gates.trials([a + b for a, b in matches]), strict=True):
            if passed(steps):
                good += [unit for unit in pair if unit not in good]
            else:
                failures.append(pair)
        if failures and good:
            break
    if not good:
        return [(everyone, "in every pair, so the cause is something that they share")]
    if not failures:
        return [(everyone, "only when all take part, so no single one can be named")]

    suspects = list(dict.fromkeys(unit for pair in failures for unit in pair))
    cleared, guilty = set(good), []
    waiting = [unit for unit in suspects if unit not in cleared]
    while waiting:
        free, matches = list(good), []
        for suspect in waiting:
            # Not with a partner that it has already failed with: the link between them may be the fault.
            partner = next((g for g in free if (suspect, g) not in failures and (g, suspect) not in failures), None)
            if partner:
                free.remove(partner)
                matches.append((suspect, partner))
        if not matches:
            guilty += waiting
            break
        for (suspect, _), steps in zip(matches, await gates.trials([a + b for a, b in matches]), strict=True):
            waiting.remove(suspect)
            if not passed(steps):
                guilty.append(suspect)
    links = [a + b for a, b in failures if a not in guilty and b not in guilty]
    return [(unit, "with any partner, even one that passes with others") for unit in guilty] + [
        (ranks, "between the two, though each passes with others") for ranks in links
    ]


async def _remedy(gates: Gates, ranks: Unit) -> str:
    """A diagnosis only. These settings are never applied to the job."""
    for name, meaning in _REMEDIES.items():
        gates.attempt.cluster.view.progress(f"trying with {name}=1")
        if passed((await gates.trials([ranks], {name: "1"}))[0]):
            return f"It passes with {name}=1, so {meaning}. That is slower, and has not been applied."
    return ""
