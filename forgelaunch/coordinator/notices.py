"""SIGUSR1 and SIGUSR2: each reaches the ranks once, by however many ways it reached the job."""

import time
from collections.abc import Callable

_WAVE_S = 1.0  # a copy that comes by another way within this time is the same signal
_WARNING_S = 600.0


class Notices:
    def __init__(self, deliver: Callable[[int], None]) -> None:
        self._deliver = deliver
        self._waves: dict[int, tuple[float, set[object]]] = {}

    def receive(self, number: int, source: object) -> None:
        """`source` is a node, or None for the launcher. SLURM may signal all of them for one `scancel`."""
        last, sources = self._waves.get(number, (0.0, set()))
        if not sources or source in sources or time.monotonic() - last > _WAVE_S:
            sources = set()
            self._deliver(number)
        sources.add(source)
        self._waves[number] = time.monotonic(), sources

    def warned(self, *, forever: bool) -> bool:
        """Scripts also use these signals for other things, so unless `forever` a warning wears off."""
        return any(forever or time.monotonic() - last < _WARNING_S for last, _ in self._waves.values())
