"""Which nodes take part in an attempt, and in what order."""

from collections.abc import Callable, Sequence

from forgelaunch.coordinator.cluster import Member
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.errors import Faulted
from forgelaunch.text import count


def line_up(
    before: Sequence[Member], healthy: Sequence[Member], most: int, size_of: Callable[[Member], int]
) -> dict[Member, int]:
    """The nodes, each with its number of workers. `size_of` gives 0 where any number will do. Raises Faulted.

    A spare takes the place and the size of the host that it replaces, so that the others keep their ranks.
    """
    fit, placed = set(healthy), set(before)
    spares = [member for member in healthy if member not in placed]
    chosen = {}
    for member in before:
        size = size_of(member)
        if member in fit:
            chosen[member] = size
        elif large_enough := [spare for spare in spares if size_of(spare) >= size]:
            spares.remove(spare := min(large_enough, key=size_of))
            chosen[spare] = size or size_of(spare)
        elif spares:
            summary = f"No spare can run the {count(size, 'worker')} of {member.name}."
            raise Faulted(Fault("spare", summary, "Give each spare as many slots as the largest host."))
    return chosen | {spare: size_of(spare) for spare in spares[: most - len(chosen)]}
