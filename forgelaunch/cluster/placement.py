"""Which nodes take part in an attempt, and in what order."""

from collections.abc import Callable, Sequence

from forgelaunch.cluster.roster import Node
from forgelaunch.diagnosis.fault import Fault, Faulted, FaultKind
from forgelaunch.text import count


def place(before: Sequence[Node], usable: Sequence[Node], most: int, size_of: Callable[[Node], int]) -> dict[Node, int]:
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
