"""A model of a job on a mesh of ranks, run until it stalls, which gives the flight recorder's dumps."""

import collections
import itertools
from dataclasses import dataclass, replace

from forgelaunch.protocol.evidence import Progress, Snapshot
from forgelaunch.worker.private import Group
from forgelaunch.worker.recorder import Reader


@dataclass(frozen=True)
class Call:
    group: str
    members: tuple[int, ...]
    """For a transfer, the sender and the receiver."""
    operation: str
    elements: int
    number: int = 0

    @property
    def channel(self):
        return (self.group, self.members)

    @property
    def is_transfer(self):
        return self.operation == "transfer"


@dataclass(frozen=True)
class Mesh:
    tensor: int
    data: int
    stages: int
    run_ahead: int = 0
    """How many calls the CPU can issue beyond the one that its GPU is in. With none, the backend is gloo."""
    timing: bool = False
    steps: int = 3

    @property
    def size(self):
        return self.tensor * self.data * self.stages

    def groups(self, rank):
        first = rank - rank % self.tensor
        stage = rank - rank % (self.tensor * self.data)
        across = range(stage + rank % self.tensor, stage + self.tensor * self.data, self.tensor)
        return {"0": range(self.size), "tensor": range(first, first + self.tensor), "data": across}

    def program(self, rank):
        groups, width = self.groups(rank), self.tensor * self.data
        before, after = rank - width, rank + width

        def transfer(sender, receiver):
            return [Call("0", (sender, receiver), "transfer", 32)] * (min(sender, receiver) >= 0)

        def collective(group, operation, elements):
            return [Call(group, groups[group], operation, elements)] * (len(groups[group]) > 1)

        onwards = transfer(rank, after) + transfer(after, rank) if after < self.size else []
        step = transfer(before, rank) + collective("tensor", "all_reduce", 64) + onwards
        step += collective("tensor", "all_gather", 16) + transfer(rank, before) + collective("data", "all_reduce", 128)
        return step * self.steps + collective("0", "all_reduce", 1)


class Stall:
    """`fault` strikes rank `guilty` at its call number `at`: sleep, leave, skip, resize or wedge."""

    def __init__(self, mesh, fault, guilty, at):
        self.mesh, self._fault, self._guilty = mesh, fault, guilty
        programs = [mesh.program(rank) for rank in range(mesh.size)]
        own = programs[guilty]
        self.struck = own[at]
        if fault in ("sleep", "leave"):
            del own[at:]
        elif fault == "skip":
            del own[at]
        elif fault == "resize":
            own[at] = replace(own[at], elements=7)
        self.programs = [_numbered(program) for program in programs]
        self._wedged = (guilty, at) if fault == "wedge" else None
        self.done = [0] * mesh.size
        self._run()

    def current(self, rank):
        return next(iter(self.programs[rank][self.done[rank] :]), None)

    def unfinished(self, rank):
        return self.programs[rank][self.done[rank] :][: 1 + self.mesh.run_ahead]

    def snapshots(self):
        return [self._snapshot(rank) for rank in range(self.mesh.size)]

    def _run(self):
        arrived, moved = collections.defaultdict(set), list(range(self.mesh.size))
        while moved:
            rank = moved.pop()
            if (call := self.current(rank)) and (rank, self.done[rank]) != self._wedged:
                arrived[call].add(rank)
                if len(arrived[call]) == len(call.members):
                    for member in call.members:
                        self.done[member] += 1
                    moved += call.members

    def _snapshot(self, rank):
        mesh, library = self.mesh, "nccl" if self.mesh.run_ahead else "gloo"
        issued = self.programs[rank][: self.done[rank] + 1 + mesh.run_ahead]
        collectives, transfers, entries = collections.Counter(), collections.Counter(), []
        for place, call in enumerate(issued):
            (transfers if call.is_transfer else collectives)[call.group] += 1
            name = call.operation
            if call.is_transfer:
                sender, receiver = call.members
                name = f"send {rank}->{receiver}" if rank == sender else f"recv {rank}<-{sender}"
            started = mesh.timing and place == self.done[rank] and (rank, place) != self._wedged
            state = "completed" if place < self.done[rank] else "started" if started else "scheduled"
            numbers = collectives[call.group], transfers[call.group]
            entries.append(entry(place, f"{library}:{name}", *numbers, state, call.group, [call.elements]))

        live = [
            Group(name, ranks, collectives[name], frozenset([library])) for name, ranks in mesh.groups(rank).items()
        ]
        reader = Reader(rank, mesh.size)
        pending, history = reader.read([{"entries": entries}], live, [])
        counts = {reader.group_key(group.name, group.ranks): group.count for group in live}
        progress = Progress(1, pending[0].operation if pending else "", True, counts, pending, history)
        asleep = (self._fault, self._guilty) == ("sleep", rank)
        return Snapshot(rank, f"n{rank // 8}", "running" if pending or asleep else "ended", progress)


def entry(record, name, collective, p2p=0, state="scheduled", group="0", shape=(4,), pg_id=None):
    """As torch's recorder dumps it."""
    sizes, dtypes = ([list(shape)], ["Float"]) if "coalesced" not in name else ([], [])
    return {
        "record_id": record,
        "time_created_ns": record,
        "pg_id": group if pg_id is None else pg_id,
        "process_group": [group, ""],
        "profiling_name": name,
        "collective_seq_id": collective,
        "p2p_seq_id": p2p,
        "is_p2p": "send" in name or "recv" in name,
        "state": state,
        "retired": state == "completed",
        "input_sizes": sizes,
        "output_sizes": sizes,
        "input_dtypes": dtypes,
        "output_dtypes": dtypes,
    }


def _numbered(program):
    counters = collections.defaultdict(lambda: itertools.count(1))
    return [replace(call, number=next(counters[call.channel])) for call in program]
