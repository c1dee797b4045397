"""Finding the culprit when the gate fails for every rank alike: alone, by node, then in pairs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from forgelaunch.diagnosis import gate, signatures
from forgelaunch.diagnosis.culprits import rank_fault, who
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.health.gates import Gates, Patience, Steps, passed
from forgelaunch.network import pairs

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


class Isolation:
    def __init__(self, gates: Gates, failed: Steps, publish: Callable[[list[Fault]], None]) -> None:
        """`publish` gets the best findings so far, whenever they improve."""
        self._gates, self._failed, self._publish = gates, failed, publish
        self._hosts, self._events = gates.attempt.hosts, gates.attempt.cluster.events
        self._symptom, self._evidence = gate.symptom(failed), gate.best_evidence(failed)
        self._found: list[Fault] = []

    async def run(self) -> list[Fault]:
        gates = self._gates
        self._events.phase(f"the all-reduce {self._symptom}; trying each rank alone")
        if alone := [steps for steps in await gates.trials([[rank] for rank in self._failed]) if not passed(steps)]:
            ranks = [rank for steps in alone for rank in steps]
            said = f"has an all-reduce that {gate.symptom(alone[0])} even alone."
            evidence = gate.best_evidence(alone[0]) or self._evidence
            return [rank_fault(FaultKind.GATE, ranks, self._hosts, said, gate.CHECK_HOST, evidence, avoidable=True)]

        nodes = [tuple(ranks) for ranks in gates.ranks_by_host().values()]
        bad_nodes = await self._failing_alone(nodes)
        self._events.phase("trying pairs")
        for node in bad_nodes[:2]:
            self._found += await self._in_pairs([(rank,) for rank in node])
        self._found += [self._fault(node, "within the node") for node in bad_nodes[2:]]
        if not bad_nodes:
            self._found = await self._in_pairs(nodes)
        self._publish(self._found)
        return await with_remedy(gates, self._found)

    async def _failing_alone(self, nodes: list[Unit]) -> list[Unit]:
        shared = [node for node in nodes if len(node) > 1]
        if len(nodes) == 1 or not shared:
            return shared
        self._events.phase("trying each node alone")
        results = await self._gates.trials(shared)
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
        for number, matches in enumerate(pairs.rounds(units), 1):
            for pair, steps in zip(matches, await self._gates.trials([a + b for a, b in matches]), strict=True):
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
            results = await self._gates.trials([a + b for a, b in matches])
            for (suspect, _), steps in zip(matches, results, strict=True):
                waiting.remove(suspect)
                if not passed(steps):
                    guilty.append(suspect)
        return guilty

    def _fault(self, ranks: Unit, said: str) -> Fault:
        fix = signatures.explain(self._evidence) or gate.CHECK_HOST
        fault = rank_fault(FaultKind.GATE, ranks, self._hosts, "", fix, self._evidence, avoidable=True)
        summary = f"{who(ranks, self._hosts)}: the all-reduce {self._symptom} {said}."
        return replace(fault, summary=summary, exclude=fault.exclude[-1:])


async def with_remedy(gates: Gates, faults: list[Fault]) -> list[Fault]:
    """`faults`, with the setting of NCCL's that avoids them, if one does. It is never applied to the job."""
    by_host, events = gates.ranks_by_host(), gates.attempt.cluster.events
    hosts = list(dict.fromkeys([*faults[0].hosts, *by_host]))[:2]
    ranks = [rank for host in hosts for rank in by_host[host]]

    async def passes(variables: dict[str, str]) -> bool:
        return passed((await gates.trials([ranks], Patience.SHORT, variables))[0])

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
