"""The nodes that lie on every cycle of a directed graph."""

import collections
import graphlib
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def on_every_cycle(edges: Mapping[Node, Sequence[Node]]) -> set[Node]:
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


def _cycle(edges: Mapping[Node, Sequence[Node]]) -> list[Node]:
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        return list(error.args[1])
    return []


def _on_every_cycle_through(pivot: Node, leaving: Sequence[Node], others: Mapping[Node, Sequence[Node]]) -> set[Node]:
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
