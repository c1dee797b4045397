"""Who is in the job, and which nodes get an attempt's ranks. Only the roster changes a node's state or its role."""

import enum
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from forgelaunch.host.choice import Endpoint
from forgelaunch.protocol.fault import Fault, Faulted, FaultKind, Scope
from forgelaunch.protocol.network import Target
from forgelaunch.protocol.updates import Inventory, Ready, WorkersWaiting
from forgelaunch.settings.hostfile import Host
from forgelaunch.text import count
from forgelaunch.waiting import Changes


class NodeState(enum.Enum):
    EXPECTED = enum.auto()
    JOINED = enum.auto()
    """Its inventory is known. It may be importing torch."""
    READY = enum.auto()
    FAILED = enum.auto()


class Role(enum.Enum):
    ACTIVE = enum.auto()
    """It has ranks, or is meant to."""
    SPARE = enum.auto()
    CANDIDATE = enum.auto()
    """It has come to an elastic job, which does not depend on it."""


@dataclass(frozen=True)
class Route:
    """How the job's traffic reaches a node."""

    endpoint: Endpoint
    rails: tuple[str, ...] = ()
    """Further interfaces that are proven, for NCCL to use beside the endpoint's."""


@dataclass(frozen=True, eq=False)
class Node:
    """Frozen for all but the roster."""

    host: Host
    name: str
    role: Role
    place: int | None
    """Its index among the hosts that the job was started with; None if it came by itself."""
    is_named: bool = True
    """False until a node that is started by hand has said which host it is on."""
    state: NodeState = NodeState.EXPECTED
    last_inventory: Inventory | None = None
    last_ready: Ready | None = None
    last_start: WorkersWaiting | None = None
    route: Route | None = None
    fault: Fault | None = None
    join_s: float = 0.0
    """How long after the launch it joined."""
    failed_at: float = 0.0
    stop_signal: int = 0

    @property
    def inventory(self) -> Inventory:
        """Of a node that has joined."""
        assert self.last_inventory
        return self.last_inventory

    @property
    def ready(self) -> Ready:
        """Of a node that has been ready."""
        assert self.last_ready
        return self.last_ready

    @property
    def is_usable(self) -> bool:
        return self.state in (NodeState.JOINED, NodeState.READY)

    def link_target(self, endpoint: Endpoint) -> Target:
        """Where a link check finds it on that network."""
        return Target(endpoint.address, self.inventory.link_port, self.inventory.link_key)


class Roster:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._nodes: list[Node] = []
        self._active: list[Node] = []
        self._failed: list[Node] = []
        self._unresolved: list[Fault] = []
        self._vacancies = 0
        self._began = time.monotonic()

    @property
    def nodes(self) -> Sequence[Node]:
        return self._nodes

    @property
    def active(self) -> Sequence[Node]:
        """In the order of their ranks."""
        return self._active

    @property
    def failed(self) -> Sequence[Node]:
        return self._failed

    @property
    def unresolved(self) -> Sequence[Fault]:
        """The faults that the job has neither gone on from nor ended with."""
        return self._unresolved

    def usable(self) -> list[Node]:
        return [node for node in self._nodes if node.is_usable]

    def in_state(self, state: NodeState) -> list[Node]:
        return [node for node in self._nodes if node.state is state]

    def expect(self, host: Host | None, role: Role) -> None:
        """With no `host`, a node that is started by hand will say which it is."""
        place = len(self._nodes)
        known = host or Host(f"node rank {place}")
        self._add(Node(known, known.name, role, place, is_named=host is not None))

    def reserve(self, places: int) -> None:
        """The job depends on the next nodes that come by themselves, until it has `places` active ones."""
        self._vacancies = places - len(self._active)

    def admit(self, host_name: str) -> Node:
        """A node that came by itself. If it failed earlier, it gets its name back."""
        gone = {node for node in self._failed if node.host.name == host_name and node.place is None}
        self._nodes = [node for node in self._nodes if node not in gone]
        role = Role.ACTIVE if self._vacancies > 0 else Role.CANDIDATE
        self._vacancies -= 1
        return self._add(Node(Host(host_name), self._unique(host_name), role, None))

    def vacate(self, node: Node) -> None:
        """It has left, with no fault of its own, and its place is open again."""
        if node.place is not None:
            self.mark_expected(node)
            return
        self._nodes.remove(node)
        self._vacancies += 1
        if node in self._active:
            self._active.remove(node)
        self._changes.notify()

    def identify(self, node: Node, host_name: str, *, numbered: bool) -> None:
        """If `numbered`, a second node of one host gets a number after its name."""
        if not (node.is_named and node.host.name == host_name):
            name = self._unique(host_name) if numbered else host_name
            self._update(node, host=Host(host_name), name=name, is_named=True)

    def mark_joined(self, node: Node, inventory: Inventory) -> None:
        self._move(node, NodeState.JOINED, last_inventory=inventory, join_s=time.monotonic() - self._began)

    def mark_preparing(self, node: Node) -> None:
        self._move(node, NodeState.JOINED)

    def mark_ready(self, node: Node, ready: Ready) -> None:
        self._move(node, NodeState.READY, last_ready=ready)

    def mark_started(self, node: Node, workers: WorkersWaiting) -> None:
        self._update(node, last_start=workers)

    def mark_resumed(self, node: Node, inventory: Inventory) -> None:
        """Another process has taken its place on its host."""
        self._update(node, last_inventory=inventory)

    def mark_expected(self, node: Node) -> None:
        self._move(node, NodeState.EXPECTED, last_inventory=None, last_ready=None)

    def mark_signalled(self, node: Node, number: int) -> None:
        self._update(node, stop_signal=node.stop_signal or number)

    def mark_failed(self, node: Node, fault: Fault, at: float | None = None) -> None:
        """Its first fault stands. `at` is when it began, if that was earlier."""
        if node.state is NodeState.FAILED:
            return
        if node.role is not Role.ACTIVE or fault.scope is Scope.ATTEMPT:  # only an active node can rule out the job
            fault = replace(fault, scope=Scope.NODE)
        self._unresolved.append(fault)
        self._fail(node, fault, at)

    def revise_fault(self, node: Node, fault: Fault) -> None:
        """More is known of why a node failed."""
        if node.fault in self._unresolved:
            self._unresolved.remove(node.fault)
        self._unresolved.append(fault)
        self._update(node, fault=fault)

    def record(self, faults: Iterable[Fault]) -> None:
        """Also marks as failed the hosts whose absence would avoid them."""
        by_host: dict[str, Fault] = {}
        for fault in faults:
            if fault not in self._unresolved:  # else a host that has come back would get its predecessor's fault
                self._unresolved.append(fault)
                by_host = dict.fromkeys(fault.exclude, fault) | by_host
        for node in self._nodes:
            if node.name in by_host and node.state is not NodeState.FAILED:
                self._fail(node, by_host[node.name], None)
        self._changes.notify()

    def resolve(self, faults: Iterable[Fault]) -> None:
        """The job goes on despite these."""
        resolved = set(faults)
        self._unresolved = [fault for fault in self._unresolved if fault not in resolved]

    def set_routes(self, routes: Mapping[Node, Route]) -> None:
        for node, route in routes.items():
            self._update(node, route=route)

    def assign(self, active: Sequence[Node]) -> None:
        """These nodes have the next attempt's ranks."""
        chosen = set(active)
        for node in self._active:
            if node not in chosen and node.is_usable:
                self._update(node, role=Role.SPARE)
        for node in active:
            self._update(node, role=Role.ACTIVE)
        self._active = list(active)

    def _add(self, node: Node) -> Node:
        self._nodes.append(node)
        if node.role is Role.ACTIVE:
            self._active.append(node)
        self._changes.notify()
        return node

    def _unique(self, name: str) -> str:
        taken = {node.name for node in self._nodes}
        numbered = (f"{name}#{number}" for number in range(2, len(taken) + 3))
        return next(each for each in numbered if each not in taken) if name in taken else name

    def _fail(self, node: Node, fault: Fault, at: float | None) -> None:
        self._failed.append(node)
        self._move(node, NodeState.FAILED, fault=fault, failed_at=at or time.monotonic())

    def _move(self, node: Node, state: NodeState, **facts: object) -> None:
        """A node that has failed stays so."""
        if node.state is not NodeState.FAILED:
            self._update(node, state=state, **facts)

    def _update(self, node: Node, **changes: object) -> None:
        vars(node).update(changes)
        self._changes.notify()


def place_nodes(
    before: Sequence[Node], usable: Sequence[Node], most: int, size_of: Callable[[Node], int]
) -> dict[Node, int]:
    """The nodes, each with its number of workers. `size_of` gives 0 where any number will do. Raises Faulted.

    A spare takes the place and the size of the host that it replaces, so that the others keep their ranks. Of spares
    that are alike, those that come first in `usable` are taken first.
    """
    fit, placed = set(usable), set(before)
    spares = [node for node in usable if node not in placed]
    chosen = {}
    for node in before:
        size = size_of(node)
        if node in fit:
            chosen[node] = size
        elif large_enough := [spare for spare in spares if size_of(spare) >= size]:
            spare = min(large_enough, key=size_of)
            spares.remove(spare)
            chosen[spare] = size or size_of(spare)
        elif spares:
            summary = f"No spare can run the {count(size, 'worker')} of {node.name}."
            raise Faulted(Fault(FaultKind.SPARE, summary, "Give each spare as many slots as the largest host."))
    return chosen | {spare: size_of(spare) for spare in spares[: most - len(chosen)]}
