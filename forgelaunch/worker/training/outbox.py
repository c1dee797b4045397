"""Observations on their way to the node. Its inbox holds few datagrams, and the script must not wait for room."""

import _thread
import collections
from time import monotonic

from forgelaunch.protocol.local import tell_node
from forgelaunch.protocol.training import Observation, Observed

_PAUSE_S = 0.02
_MOST_WAITING, _MOST_TOGETHER, _MOST_BYTES = 256, 16, 40_000


class Outbox:
    def __init__(self, inbox: str) -> None:
        self._inbox = inbox
        self._waiting: collections.deque[Observation] = collections.deque()
        self._sending = _thread.allocate_lock()
        self._sent_at = 0.0

    def add(self, observation: Observation) -> None:
        """While no node takes them, the regular checks are dropped. What happens only once is kept."""
        if len(self._waiting) < _MOST_WAITING or not observation.check:
            self._waiting.append(observation)

    def send_if_due(self) -> None:
        if self._waiting and monotonic() - self._sent_at > _PAUSE_S:
            self.send(0)

    def send(self, seconds: float) -> None:
        """From any thread. It waits for `seconds` at most for each datagram."""
        if not self._sending.acquire(timeout=seconds):
            return
        try:
            self._sent_at = monotonic()
            while (chosen := self._next()) and tell_node(self._inbox, Observed(chosen), seconds):
                for _ in chosen:
                    self._waiting.popleft()
        finally:
            self._sending.release()

    def _next(self) -> tuple[Observation, ...]:
        chosen: list[Observation] = []
        size = 0
        for each in (self._waiting[place] for place in range(min(len(self._waiting), _MOST_TOGETHER))):
            size += len(each.check.parameters) + 300 * len(each.check.parts) if each.check else 0
            if chosen and size > _MOST_BYTES:
                break
            chosen.append(each)
        return tuple(chosen)
