"""From the dumps of torch's flight recorder to a rank's unfinished operations and its history."""

import collections
import contextlib
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from forgelaunch.protocol.evidence import History, Operation, OperationState
from forgelaunch.worker import private
from forgelaunch.worker.private import Dump, Group

UNREADABLE = (KeyError, TypeError, ValueError, RuntimeError)  # a recorder of a form that we do not know
_Entry = dict[str, Any]
_FINISHED_KEPT = 3
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
# In the others, such as all_to_all and gather, the ranks' inputs may differ.
_EQUAL_SIZES = re.compile(r"_?(all_reduce|broadcast|reduce|all_gather(_base)?|reduce_scatter(_base)?)")


@dataclass(frozen=True)
class Transfer:
    """A call of send or recv that the script is inside. gloo records none before torch 2.15."""

    group: str
    operation: str
    peer: int
    """Its place in the group."""


@dataclass(frozen=True)
class Reader:
    """Reads for the rank `rank` of a job that has `world_size` ranks."""

    rank: int
    world_size: int

    def group_key(self, name: str, ranks: Collection[int]) -> str:
        """torch gives one name to the parts of a split group, and to a later, smaller world. The key is unique."""
        if len(ranks) in (0, self.world_size):
            return name
        return f"{name}/{next(iter(ranks))}+{len(ranks)}"

    def read(
        self, dumps: Sequence[Dump], live: Sequence[Group], destroyed: Iterable[Group], call: Transfer | None = None
    ) -> tuple[tuple[Operation, ...], History]:
        """The oldest unfinished operation of each group, and the history."""
        known = {group.name: group for group in (*_configured(dumps), *destroyed, *live)}
        alive = {group.name for group in live}
        issued = {key: count for group in known.values() for key, count in self._own_counts(group).items()}
        members = {name: self._members(group) for name, group in known.items()}
        pending: dict[str, Operation] = {}
        finished: collections.deque[Operation] = collections.deque(maxlen=_FINISHED_KEPT)
        transfers: collections.Counter[str] = collections.Counter()
        complete = all(dump["entries"][0]["record_id"] == 0 for dump in dumps if dump.get("entries"))

        for batch, launch in enumerate(_launches(dumps), 1):
            last = launch[-1]
            group = known.get(last["process_group"][0])
            if group is None:  # made behind torch.distributed's back, so its members are not known
                continue
            if group.name in alive and _predates(last, group):
                continue
            key = self._key_of(last, group)
            issued[key] = last["collective_seq_id"]
            for operation in self._operations(launch, members[group.name], key, batch):
                if operation.peer is not None and complete:
                    transfers[operation.group] += 1
                    operation = replace(operation, number=transfers[operation.group])
                if last["retired"] or last["state"] == "completed" or group.name not in alive:
                    finished.append(operation)
                else:
                    pending.setdefault(operation.group, operation)

        for operation in self._unrecorded(live, members, call):
            pending.setdefault(operation.group, operation)
        return tuple(pending.values()), History(
            issued | transfers, tuple(finished), bool(groups_with_transfers(dumps, live))
        )

    def _own_counts(self, group: Group) -> dict[str, int]:
        """For a group of which the recorder holds nothing."""
        key = self.group_key(group.name, group.ranks)
        return {key: 0, f"{key}/cpu": 0} if len(group.backends) > 1 else {key: group.count}

    def _members(self, group: Group) -> Sequence[int]:
        """In the group's order; none if the script numbers its ranks in a way of its own."""
        ranks = list(group.ranks) or range(self.world_size)
        return ranks if self.rank in ranks else ()

    def _key_of(self, entry: _Entry, group: Group) -> str:
        key = self.group_key(group.name, group.ranks)
        # In a group that has both backends, each numbers its own collectives.
        return f"{key}/cpu" if len(group.backends) > 1 and _is_on_host(entry) else key

    def _operations(self, launch: list[_Entry], members: Sequence[int], key: str, batch: int) -> Iterator[Operation]:
        last = launch[-1]
        state = _state(last)
        if not any(entry["is_p2p"] for entry in launch):
            name = last["profiling_name"].partition(":")[2]
            elements, dtype = _size(last) if _EQUAL_SIZES.fullmatch(name) else (None, "")
            yield Operation(key, last["collective_seq_id"], name, elements, dtype, state=state)
        for entry in launch:
            found = _TRANSFER.search(entry["profiling_name"])
            if found and (transfer := self._transfer(key, members, found[1], int(found[2]))):
                elements, dtype = _size(entry)
                yield replace(transfer, elements=elements, dtype=dtype, state=state, batch=batch)

    def _unrecorded(
        self, live: Sequence[Group], members: Mapping[str, Sequence[int]], call: Transfer | None
    ) -> Iterator[Operation]:
        for group in live:
            key = self.group_key(group.name, group.ranks)
            if group.connecting:
                yield Operation(key, 1, "a first collective", state="connecting")
            if call and call.group == group.name:
                yield from filter(None, [self._transfer(key, members[group.name], call.operation, call.peer)])

    def _transfer(self, key: str, members: Sequence[int], operation: str, place: int) -> Operation | None:
        if place >= len(members):
            return None
        peer = members[place]
        route = f"{self.rank}>{peer}" if operation == "send" else f"{peer}>{self.rank}"
        return Operation(f"{key.removesuffix('/cpu')}:{route}", 0, operation, peer=peer)


def counters(dumps: Iterable[Dump]) -> list[tuple[int, int]]:
    """The last operation issued and the last completed, for each group.

    That they differ is only a hint of a wait: NCCL puts two series of numbers in these fields.
    """
    return [
        (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for dump in dumps
        for status in dump.get("pg_status", {}).values()
    ]


def read_counters(backends: Collection[str]) -> list[tuple[int, int]]:
    with contextlib.suppress(*UNREADABLE):
        return counters(private.recorder_dumps(backends, entries=False))
    return []


def groups_with_transfers(dumps: Iterable[Dump], live: Iterable[Group]) -> set[str]:
    """The names of those in which the rank has sent or received."""
    last = {entry["process_group"][0]: entry for dump in dumps for entry in dump.get("entries", [])}
    recorded = {name for name, entry in last.items() if entry["p2p_seq_id"]}
    # gloo's unrecorded sends and receives show only in the group's own count.
    on_host = (group for group in live if group.backends == {"gloo"})
    return recorded | {
        each.name for each in on_host if each.count > last.get(each.name, {}).get("collective_seq_id", 0)
    }


def _configured(dumps: Iterable[Dump]) -> Iterator[Group]:
    """The groups that the recorder remembers, even if they came and went between two beats."""
    for dump in dumps:
        for name, config in dump.get("pg_config", {}).items():
            if name:
                ranks: Mapping[int, int] = {rank: place for place, rank in enumerate(json.loads(config["ranks"]))}
                yield Group(name, ranks, 0, frozenset())


def _launches(dumps: Iterable[Dump]) -> list[list[_Entry]]:
    """The entries in order, with those of one coalesced launch together.

    Such entries share their sequence numbers. Only the last of them is ever retired, so it speaks for all.
    """
    launches: dict[tuple[int, ...], list[_Entry]] = {}
    for index, dump in enumerate(dumps):
        entries = dump.get("entries", [])
        # A name can be used again after its group was destroyed.
        newest = {entry["process_group"][0]: entry["pg_id"] for entry in entries}
        for entry in entries:
            if entry["pg_id"] == newest[entry["process_group"][0]]:
                place = (index, entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"])
                launches.setdefault(place, []).append(entry)
    return sorted(launches.values(), key=lambda launch: launch[0]["time_created_ns"])


def _predates(entry: _Entry, group: Group) -> bool:
    """Whether the entry is of an earlier group of that name, since this one has recorded no collective yet."""
    unused = len(group.backends) == 1 and (group.count == 0 or group.connecting)
    return unused and entry["collective_seq_id"] > 0


def _is_on_host(entry: _Entry) -> bool:
    return bool(entry["profiling_name"].startswith("gloo:"))


def _state(entry: _Entry) -> OperationState:
    if _is_on_host(entry):
        return "on-host"
    return "started" if entry["state"] == "started" else "scheduled"


def _size(entry: _Entry) -> tuple[int, str]:
    """Shapes may differ across ranks, as long as the number of elements does not."""
    side = "input" if entry["input_sizes"] else "output"
    return sum(map(math.prod, entry[f"{side}_sizes"])), next(iter(entry[f"{side}_dtypes"]), "")
