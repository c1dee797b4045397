"""Passing on what the ranks see of their training. The long lists of parameters stay here until they are asked for."""

import asyncio
import collections
from collections.abc import Callable
from dataclasses import replace

from forgelaunch.protocol.orders import ListParameters
from forgelaunch.protocol.training import Observation, Observed

_GATHER_S = 0.03  # a node's ranks speak at the same steps
_MOST_LISTINGS = 256


class Observations:
    def __init__(self, send: Callable[[Observed], None]) -> None:
        self._send = send
        self._gathered: list[Observation] = []
        self._listings: dict[int, dict[tuple[str, int], bytes]] = collections.defaultdict(dict)

    def take(self, observed: Observed) -> None:
        if not self._gathered:
            asyncio.get_running_loop().call_later(_GATHER_S, self.flush)
        for each in observed.observations:
            if check := each.check:
                listings = self._listings[each.rank]
                listings[check.optimizer, check.steps] = check.parameters
                if len(listings) > _MOST_LISTINGS:
                    del listings[next(iter(listings))]
            self._gathered.append(replace(each, check=check and replace(check, parameters=b"")))

    def flush(self) -> None:
        if gathered := tuple(self._gathered):
            self._gathered = []
            self._send(Observed(gathered))

    def listing(self, request: ListParameters) -> bytes:
        return self._listings[request.rank].get((request.optimizer, request.steps), b"")
