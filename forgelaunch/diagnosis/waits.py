"""The wait-for graph of a stalled job, and the ranks that it ends in. docs/reference/failures.md gives the reasoning.

A waiting rank points to the group of its oldest unfinished operation, and that group points to the members that have
not arrived at it. With groups as nodes of their own, the graph grows with the number of memberships.
"""

import collections
import enum
import graphlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from forgelaunch.protocol.evidence import Operation, Snapshot

Parties = tuple[tuple[frozenset[int], Operation], ...]
"""Which ranks are in which operation."""
DEFAULT_GROUP = "0"
_ON_GPU = ("scheduled", "started")
# A rank can get through the others, such as a broadcast that it sends, before all its peers have arrived.
_NEEDS_EVERY_MEMBER = ("all_reduce", "all_gather", "reduce_scatter", "barrier")

Vertex = TypeVar("Vertex", bound=Hashable)


class Reason(enum.Enum):
    ABSENT = enum.auto()
    """Others wait for them, and they wait for nobody."""
    NOT_STARTED = enum.auto()
    """They have issued an operation, and their GPUs have not got as far as starting it."""
    MISMATCH = enum.auto()
    """They call something else than their peers do, or with another size."""
    SKIPPED_GROUP = enum.auto()
    OTHER_MEMBERS = enum.auto()
    DEADLOCK = enum.auto()
    """They wait for each other."""
    UNFINISHED = enum.auto()
    """All have arrived at an operation, and it does not finish."""
    STALLED = enum.auto()
    """Nobody waits, and they are stopped, hold the GIL or cannot exit."""


@dataclass(frozen=True)
class Suspects:
    """The fewest ranks that must include the guilty one."""

    reason: Reason
    ranks: frozenset[int]
    parties: Parties = ()
    exact: bool = True
    """False if only some of `ranks` are at fault, and there is no telling which."""


class _Arrival(enum.Enum):
    ABSENT = enum.auto()
    QUEUED = enum.auto()
    """Issued, but behind an earlier operation that has not finished."""
    THERE = enum.auto()
    PAST = enum.auto()


def is_waiting(each: Snapshot) -> bool:
    """What a stopped or silent rank last said is out of date, unless it came from a full read of its recorder."""
    if each.state == "silent":
        return bool(each.progress.pending)
    return each.state in ("running", "exiting") and bool(each.progress.waiting)


class WaitGraph:
    def __init__(self, snapshots: Iterable[Snapshot], gave_up: Collection[int] = ()) -> None:
        """`gave_up` holds the ranks that were waiting until they timed out, lost a peer or were aborted."""
        self._ranks = {each.rank: each for each in snapshots}
        self._gave_up = self._ranks.keys() & set(gave_up)
        self.waiters = {rank for rank, each in self._ranks.items() if is_waiting(each)} | self._gave_up
        self._pending = {rank: {op.group: op for op in self._ranks[rank].progress.pending} for rank in self.waiters}
        self._heads = {rank: _head(self._ranks[rank].progress.pending) for rank in sorted(self.waiters)}
        self._members: dict[str, set[int]] = collections.defaultdict(set)
        for rank, each in self._ranks.items():
            for group in _counts(each) or [DEFAULT_GROUP]:
                self._members[group].add(rank)
            for op in self._pending.get(rank, {}).values():
                self._members[op.group].update(member for member in (rank, op.peer) if member in self._ranks)
        # Whoever holds up a group's earliest operation holds up its later ones too.
        self._earliest: dict[str, Operation] = {}
        for op in (op for head in self._heads.values() for op in head):
            if op.number <= self._earliest.setdefault(op.group, op).number:
                self._earliest[op.group] = op
        self._arrivals = {group: self._arrivals_at(op) for group, op in self._earliest.items()}

    def suspects(self, size_errors: Collection[int] = (), *, in_broadcast: bool = False) -> Suspects | None:
        """`size_errors` holds ranks that died of receiving more data than they expected, perhaps `in_broadcast`."""
        absent = self._awaited_and_idle(self._arrivals.values())
        # A rank that holds the GIL may itself be waiting, in a CUDA call, for a GPU that is stuck.
        if absent and all(self._ranks[rank].state == "silent" for rank in absent.ranks):
            return self._not_started() or absent
        return (
            absent
            or self._not_started()
            or self._mismatch(size_errors, in_broadcast=in_broadcast)
            or self._awaited_behind_a_transfer()
            or self._deadlock()
            or self._met_the_wrong_group()
            or self._unfinished()
            or self._awaited_in_unrecorded_calls()
            or self._skipped_a_group()
            or self._in_another_call()
            or self._stalled()
        )

    def left_behind(self, counted: Collection[int]) -> set[int]:
        """The ranks that have exited, and without which an operation can provably never finish.

        `counted` holds those whose counters are final. The others' may be a second old.
        """
        found = set()
        for group, arrivals in self._arrivals.items():
            op = self._earliest[group]
            on_nccl = op.state != "on-host"
            needs_all = op.state == "connecting" or any(name in op.operation for name in _NEEDS_EVERY_MEMBER)
            needs_all |= op.operation == "send"  # a peer cannot have received what is still to be sent
            for rank in arrivals:
                if self._ranks[rank].state != "ended" or not self._is_member(rank, group):
                    continue
                count = _counts(self._ranks[rank]).get(group, 0)
                knows_count = rank in counted and (group in _counts(self._ranks[rank]) or self._has_history(rank))
                if (knows_count and count < op.number) or (on_nccl and needs_all):
                    found.add(rank)
        return found

    def exited_senders(self) -> set[int]:
        """The ranks that have exited while a GPU is to receive from them. Their data may be there already."""
        receives = (op for op in self._earliest.values() if op.operation == "recv" and op.state in _ON_GPU)
        members = (rank for op in receives for rank in self._members[op.group])
        return {rank for rank in members if self._ranks[rank].state == "ended"}

    def dependents(self, ranks: Collection[int], among: Collection[int]) -> set[int]:
        """Those of `among` whose oldest operation involves one of `ranks`, or involves another such dependent."""
        waiting_in = collections.defaultdict(list)
        for rank in self.waiters.intersection(among):
            for op in self._heads[rank]:
                waiting_in[op.group].append(rank)
        groups_of = collections.defaultdict(list)
        for group in waiting_in:
            for rank in self._members[group]:
                groups_of[rank].append(group)
        found, queue = set[int](), list(ranks)
        while queue:
            for group in groups_of.pop(queue.pop(), ()):
                newly = set(waiting_in.pop(group, ())) - found
                found |= newly
                queue += newly
        return found

    def _arrivals_at(self, op: Operation) -> dict[int, _Arrival]:
        return {rank: self._arrival(rank, op) for rank in self._members[op.group]}

    def _arrival(self, rank: int, op: Operation) -> _Arrival:
        each = self._ranks[rank]
        if own := self._pending.get(rank, {}).get(op.group):
            comparable = bool(own.number and op.number)
            if comparable and own.number != op.number:
                return _Arrival.PAST if own.number > op.number else _Arrival.QUEUED
            # On a GPU, operations run in order. On the host they run side by side.
            return _Arrival.QUEUED if own.state in _ON_GPU and own not in self._heads[rank] else _Arrival.THERE
        issued = op.number > 0 and _counts(each).get(op.group, 0) >= op.number
        if each.state == "silent" and each.progress.waiting and issued and op.state in _ON_GPU:
            return _Arrival.THERE  # a GPU goes on without the GIL
        frozen = each.state in ("stopped", "silent") and rank not in self.waiters
        if frozen or not issued:
            return _Arrival.ABSENT
        still_inside = rank in self._gave_up or (rank in self.waiters and not self._has_history(rank))
        if still_inside and not self._heads[rank]:
            return _Arrival.THERE
        return _Arrival.PAST

    def _is_member(self, rank: int, group: str) -> bool:
        """A smaller world numbers its ranks anew, so the peer of a transfer there may not be the job's rank."""
        process_group = group.partition(":")[0]
        spans_the_job = "/" not in process_group.removesuffix("/cpu")
        return spans_the_job or process_group in _counts(self._ranks[rank])

    def _has_history(self, rank: int) -> bool:
        return self._ranks[rank].progress.history is not None

    def _awaited_and_idle(self, arrivals: Iterable[Mapping[int, _Arrival]]) -> Suspects | None:
        absent = {rank for each in arrivals for rank, arrival in each.items() if arrival is _Arrival.ABSENT}
        return self._likeliest_absent(absent - self.waiters)

    def _likeliest_absent(self, idle: set[int]) -> Suspects | None:
        """A rank can hold the GIL because its GPU's queue is full, or have ended because its work is done."""
        for states in (("running", "exiting", "stopped", "starting"), ("silent",), ("ended",)):
            if ranks := frozenset(rank for rank in idle if self._ranks[rank].state in states):
                return Suspects(Reason.ABSENT, ranks)
        return None

    def _not_started(self) -> Suspects | None:
        """Only with timing on does an operation ever show as started."""
        first = {rank: head[0] for rank, head in self._heads.items() if head}
        if not any(op.state == "started" for op in first.values()):
            return None
        behind = {rank: op for rank, op in first.items() if op.state == "scheduled"}
        return Suspects(Reason.NOT_STARTED, frozenset(behind), _parties(behind)) if behind else None

    def _mismatch(self, size_errors: Collection[int], *, in_broadcast: bool) -> Suspects | None:
        calls: dict[tuple[str, int], dict[int, Operation]] = collections.defaultdict(dict)
        stuck_at = {(op.group, op.number) for op in self._earliest.values()}
        for rank, each in self._ranks.items():
            finished = each.progress.history.finished if each.progress.history else ()
            for op in (*filter(_is_numbered, finished), *self._pending.get(rank, {}).values()):
                calls[op.group, op.number][rank] = op
            if rank in self._gave_up and finished and not self._heads[rank]:  # gloo retires an operation that failed
                stuck_at.add((finished[-1].group, finished[-1].number))
        broadcasts = [place for place, ops in calls.items() if any(op.operation == "broadcast" for op in ops.values())]
        if in_broadcast and stuck_at.isdisjoint(broadcasts):  # its sender has gone on
            stuck_at = set(sorted(broadcasts)[-1:])

        mismatches = []
        for place in sorted(stuck_at & calls.keys()):
            parties = self._with_size_errors(_parties(calls[place]), size_errors)
            if len(parties) > 1:
                mismatches.append(_minority(parties))
        if not mismatches:
            return None
        # One guilty rank accounts for every mismatch, and for every cycle.
        narrowest = min(mismatches, key=lambda each: len(each.ranks))
        ranks = narrowest.ranks
        for others in (*(each.ranks for each in mismatches), self._on_every_cycle()):
            ranks = ranks & others or ranks
        return Suspects(Reason.MISMATCH, ranks, narrowest.parties, narrowest.exact or len(ranks) == 1)

    def _with_size_errors(self, parties: Parties, size_errors: Collection[int]) -> Parties:
        """A rank that received too much has left no record, but it must have asked for the smallest size."""
        op = parties[0][1]
        unrecorded = self._members[op.group].intersection(size_errors).difference(*(ranks for ranks, _ in parties))
        if not unrecorded:
            return parties
        if len(parties) == 1:
            return (*parties, (frozenset(unrecorded), Operation(op.group, op.number, f"a smaller {op.operation}")))
        (ranks, smallest), *larger = sorted(parties, key=lambda party: party[1].elements or 0)
        return ((ranks | unrecorded, smallest), *larger)

    def _awaited_behind_a_transfer(self) -> Suspects | None:
        """A receive that was posted early need not hold up what was issued after it."""
        later = {
            op.group: op
            for rank, head in self._heads.items()
            if head and head[0].peer is not None
            for op in self._pending[rank].values()
        }
        return self._awaited_and_idle(map(self._arrivals_at, later.values()))

    def _on_every_cycle(self) -> frozenset[int]:
        edges: dict[Hashable, list[Hashable]] = {rank: [op.group for op in head] for rank, head in self._heads.items()}
        for group, arrivals in self._arrivals.items():
            edges[group] = list(_having(arrivals, _Arrival.ABSENT, _Arrival.QUEUED))
        return frozenset(node for node in on_every_cycle(edges) if isinstance(node, int))

    def _deadlock(self) -> Suspects | None:
        """Ranks that follow one program cannot wait in a circle, so the guilty one is on every cycle."""
        if not (ranks := self._on_every_cycle()):
            return None
        first = {rank: head[0] for rank, head in self._heads.items() if head}
        for rank in ranks if len(ranks) == 2 else ():
            (other,) = ranks - {rank}
            if first[rank].peer == other and self._is_in_step(other):
                return Suspects(Reason.MISMATCH, frozenset([rank]), _parties(first))
        return Suspects(Reason.DEADLOCK, ranks, _parties({rank: first[rank] for rank in ranks}), len(ranks) == 1)

    def _is_in_step(self, rank: int) -> bool:
        """Whether it is in a collective with others, and has never sent or received, so that it has skipped neither."""
        history, op = self._ranks[rank].progress.history, self._heads[rank][0]
        company = len(list(_having(self._arrivals[op.group], _Arrival.THERE)))
        return history is not None and not history.uses_p2p and company > 1

    def _unfinished(self) -> Suspects | None:
        there: dict[int, Operation] = {}
        gone: set[int] = set()
        for group, arrivals in self._arrivals.items():
            if {_Arrival.ABSENT, _Arrival.QUEUED}.isdisjoint(arrivals.values()):
                there |= dict.fromkeys(_having(arrivals, _Arrival.THERE), self._earliest[group])
                gone |= {rank for rank in _having(arrivals, _Arrival.PAST) if self._ranks[rank].state == "ended"}
        if gone:  # having issued an operation is not having finished it
            return Suspects(Reason.ABSENT, frozenset(gone))
        return Suspects(Reason.UNFINISHED, frozenset(there), _parties(there), len(there) == 1) if there else None

    def _awaited_in_unrecorded_calls(self) -> Suspects | None:
        """Waits on the store, in gloo's irecv, or with the recorder off, show no group. Only plain counts are left."""
        idle = self._ranks.keys() - self.waiters
        if not self.waiters:
            return self._awaited_by_silent_ranks()
        furthest: collections.Counter[str] = collections.Counter()
        for each in self._ranks.values():
            for group, count in each.progress.groups.items():
                furthest[group] = max(count, furthest[group])
        stopped = {rank for rank in idle if self._ranks[rank].state == "stopped"}
        lagging = {r for r in idle if any(n < furthest[group] for group, n in self._ranks[r].progress.groups.items())}
        return self._likeliest_absent(stopped & lagging or lagging or stopped or idle)

    def _awaited_by_silent_ranks(self) -> Suspects | None:
        """Ranks that were last seen waiting can fall silent in a kernel launch, while the guilty one runs on."""
        silent = [each for each in self._ranks.values() if each.state == "silent"]
        running = {rank for rank, each in self._ranks.items() if each.state == "running"}
        if len(silent) > len(running) and any(each.progress.waiting for each in silent):
            return self._likeliest_absent(running)
        return None

    def _met_the_wrong_group(self) -> Suspects | None:
        """On gloo a rank that skips new_group can get through its next call, by meeting the group that it skipped.

        It then waits in a group whose name its peers have given to other members, so no rank seems to be missing.
        """
        keys = {group.removesuffix("/cpu") for group in self._members}
        namesakes = collections.Counter(key.partition("/")[0] for key in keys)
        is_misled = any(namesakes[group.partition("/")[0]] > 1 for group in self._earliest)
        return (self._skipped_a_group() or self._gave_other_members()) if is_misled else None

    def _gave_other_members(self) -> Suspects | None:
        """One call of new_group has made groups of several sizes, and one lacks members, unlike those of a split."""
        for name in sorted({group.partition("/")[0] for group in self._earliest} - {DEFAULT_GROUP}):
            keys = {r: key for r, each in self._ranks.items() for key in _counts(each) if key.partition("/")[0] == name}
            sizes = {r: int(key.removesuffix("/cpu").partition("+")[2] or len(self._ranks)) for r, key in keys.items()}
            making = (each for each in self._ranks.values() if str(each.progress.groups_made - 1) == name)
            sizes |= {each.rank: each.progress.new_group_size for each in making if each.progress.new_group_size}
            parties = _parties({rank: Operation("", 0, f"{size} members") for rank, size in sizes.items()})
            if len(parties) > 1 and any(len(ranks) % sizes[min(ranks)] for ranks, _ in parties):
                return replace(_minority(parties), reason=Reason.OTHER_MEMBERS)
        return None

    def _skipped_a_group(self) -> Suspects | None:
        """A group is named by the number of the call that makes it, so ranks whose counts differ cannot meet."""
        calls = {each.progress.waiting for each in self._ranks.values()}
        if "new_group" not in calls or "" in calls:  # on gloo, a call may return before the rank has met the others
            return None
        parties = _parties({rank: Operation("", each.progress.groups_made, "") for rank, each in self._ranks.items()})
        return replace(_minority(parties), reason=Reason.SKIPPED_GROUP) if len(parties) > 1 else None

    def _in_another_call(self) -> Suspects | None:
        """Every rank waits, and some of them in calls that are not recorded."""
        calls = {}
        for rank, head in self._heads.items():
            if head:
                calls[rank] = head[0]
            elif rank not in self._gave_up:  # where those were is not known
                calls[rank] = Operation("", 0, self._ranks[rank].progress.waiting)
        parties = _parties(calls)
        unrecorded = any(not op.group for _, op in parties)
        return _minority(parties) if unrecorded and len(parties) > 1 else None

    def _stalled(self) -> Suspects | None:
        found = frozenset(rank for rank, each in self._ranks.items() if each.state in ("stopped", "silent", "exiting"))
        return Suspects(Reason.STALLED, found) if found and not self.waiters else None


def _head(pending: Sequence[Operation]) -> list[Operation]:
    """The oldest unfinished operation, and any that were launched as one with it."""
    return [op for op in pending if op is pending[0] or (op.batch and op.batch == pending[0].batch)]


def _counts(each: Snapshot) -> dict[str, int]:
    return each.progress.history.issued if each.progress.history else each.progress.groups


def _having(arrivals: Mapping[int, _Arrival], *wanted: _Arrival) -> Iterator[int]:
    return (rank for rank, arrival in arrivals.items() if arrival in wanted)


def _is_numbered(op: Operation) -> bool:
    return op.number > 0


def _parties(calls: Mapping[int, Operation]) -> Parties:
    """The ranks, grouped by what they call. A send and the receive that matches it are one call."""
    alike: dict[tuple[object, ...], list[int]] = {}
    for rank, op in sorted(calls.items()):
        name = op.operation if op.peer is None else "transfer"
        alike.setdefault((op.group, op.number, name, op.elements, op.dtype), []).append(rank)
    return tuple((frozenset(ranks), calls[ranks[0]]) for ranks in alike.values())


def _minority(parties: Parties) -> Suspects:
    """The largest party is taken to be right. On a tie, all are suspects."""
    largest, runner_up, *_ = sorted((ranks for ranks, _ in parties), key=len, reverse=True)
    everyone = frozenset(rank for ranks, _ in parties for rank in ranks)
    if len(largest) == len(runner_up):
        return Suspects(Reason.MISMATCH, everyone, parties, exact=False)
    return Suspects(Reason.MISMATCH, everyone - largest, parties)


def on_every_cycle(edges: Mapping[Vertex, Sequence[Vertex]]) -> set[Vertex]:
    """The nodes whose removal leaves no cycle. If there are cycles but no such node, the nodes of one cycle."""
    first = _cycle(edges)
    candidates = set(first)
    while candidates:
        pivot = next(node for node in first if node in candidates)
        others = {node: targets for node, targets in edges.items() if node != pivot}
        if not (avoiding := _cycle(others)):
            return _on_every_cycle_through(pivot, edges[pivot], others)
        candidates.intersection_update(avoiding)
    return set(first)


def _cycle(edges: Mapping[Vertex, Sequence[Vertex]]) -> list[Vertex]:
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        return list(error.args[1])
    return []


def _on_every_cycle_through(
    pivot: Vertex, leaving: Sequence[Vertex], others: Mapping[Vertex, Sequence[Vertex]]
) -> set[Vertex]:
    """`others` has no cycle, so paths in it can be counted. A node is on every cycle if all of them pass through it."""
    order = list(graphlib.TopologicalSorter(others).static_order())  # each node comes after those that it points to
    paths_to_pivot = collections.Counter({pivot: 1})
    for node in order:
        paths_to_pivot[node] += sum(paths_to_pivot[target] for target in others.get(node, ()))
    paths_from_pivot = collections.Counter(leaving)
    for node in reversed(order):
        for target in others.get(node, ()):
            paths_from_pivot[target] += paths_from_pivot[node]
    cycles = paths_from_pivot[pivot]
    return {pivot, *(node for node in order if paths_from_pivot[node] * paths_to_pivot[node] == cycles)}
