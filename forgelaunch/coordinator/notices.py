"""SIGUSR1 and SIGUSR2: each reaches the ranks once, by however many ways it reached the job."""

import time
from collections.abc import Callable

_WAVE_S = 2.0
_WARNING_S = 600.0


class Notices:
    def __init__(self, deliver: Callable[[int], None]) -> None:
        self._deliver = deliver
        self._waves: dict[int, tuple[float, set[object]]] = {}

    def receive(self, number: int, source: object) -> None:
        """`source` is a node, or None for the launcher. SLURM may signal all of them for one `scancel`."""
        began, sources = self._waves.get(number, (0.0, set()))
        if sources and source not in sources and time.monotonic() - began < _WAVE_S:
            sources.add(source)
        else:
            self._waves[number] = time.monotonic(), {source}
            self._deliver(number)

    def warned(self, *, forever: bool) -> bool:
        """Scripts also use these signals for other things, so unless `forever` a warning wears off."""
        return any(forever or time.monotonic() - began < _WARNING_S for began, _ in self._waves.values())
