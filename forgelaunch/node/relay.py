"""Carrying the workers' output to the launcher, no faster than it can be shown there."""

import collections
from collections.abc import Callable

from forgelaunch.control.updates import NodeWarning, Output
from forgelaunch.diagnosis.fault import FaultKind, about_host

WINDOW_BYTES = 192 * 1024
BACKLOG_BYTES = 32 << 20
_OVERHEAD_BYTES = 200  # of each piece in the backlog


class Relay:
    """While the launcher answers but its reader is slow, the workers wait, as they would under torchrun.

    While the launcher is silent they must not, so their output is kept here, and the oldest is dropped.
    """

    def __init__(self, send: Callable[[Output | NodeWarning], None], host: str) -> None:
        self._send, self._host = send, host
        self._backlog: collections.deque[Output] = collections.deque()
        self._unanswered: collections.deque[Output] = collections.deque()
        self._answered_count = self._spare_credit = 0
        self._backlog_bytes = self._unanswered_bytes = self._dropped_bytes = 0
        self._launcher_silent = self._stopping = self._discarding = False
        self._credited = False
        self.is_open = True
        """Whether the workers' output is being read."""
        self.switches: set[Callable[[bool], None]] = set()
        """Each is called when `is_open` changes."""

    def forward(self, output: Output) -> None:
        if self._discarding:
            return
        self._backlog.append(output)
        self._backlog_bytes += _weight(output)
        while self._launcher_silent and self._backlog_bytes > BACKLOG_BYTES:
            self._dropped_bytes += len(self._pop().data)
        self._update()

    def credit(self, size: int) -> None:
        self._unanswered_bytes = max(0, self._unanswered_bytes - size)  # it may be for an earlier node's output
        self._spare_credit += size
        while self._unanswered and self._spare_credit >= max(1, len(self._unanswered[0].data)):
            self._spare_credit -= len(self._unanswered.popleft().data)
            self._answered_count += 1
        self._spare_credit *= bool(self._unanswered)
        self._credited = True
        self._update()

    def reader_has_paused(self) -> bool:
        """Whether the workers have been held back since the last call."""
        credited, self._credited = self._credited, False
        return not (self.is_open or credited)

    def launcher_is_silent(self, silent: bool) -> None:
        if silent != self._launcher_silent:
            self._launcher_silent = silent
            self._update()

    def workers_are_stopping(self) -> None:
        """Until the next flush, so that they do not spend their time to save in print."""
        self._stopping = True
        self._update()

    def flush(self) -> None:
        """At an attempt's end, all goes to the launcher, whose reader may take its time."""
        self._stopping = False
        self._tell_of_drops()
        while self._backlog:
            self._send_oldest()
        self._update()

    def unconfirmed(self) -> tuple[int, list[Output]]:
        """What the launcher may not have, after the number of pieces that came before it."""
        return self._answered_count, [*self._unanswered, *self._backlog]

    def discard_from_now(self) -> None:
        """The launcher has gone."""
        self._discarding = True
        self._backlog.clear()
        self._backlog_bytes = 0
        self._update()

    def _update(self) -> None:
        if not self._launcher_silent:
            self._tell_of_drops()
        while self._backlog and self._unanswered_bytes < WINDOW_BYTES:
            self._send_oldest()
        if self.is_open != (is_open := self._should_read()):
            self.is_open = is_open
            for switch in self.switches:
                switch(is_open)

    def _should_read(self) -> bool:
        if self._discarding or self._launcher_silent:
            return True
        if self._stopping:
            return self._backlog_bytes < BACKLOG_BYTES
        return self._unanswered_bytes < WINDOW_BYTES

    def _send_oldest(self) -> None:
        output = self._pop()
        self._unanswered_bytes += len(output.data)
        self._unanswered.append(output)
        self._send(output)

    def _pop(self) -> Output:
        output = self._backlog.popleft()
        self._backlog_bytes -= _weight(output)
        return output

    def _tell_of_drops(self) -> None:
        if self._dropped_bytes:
            said = f"dropped {self._dropped_bytes:,} bytes of output while the launcher was silent."
            fix = f"A node keeps only the last {BACKLOG_BYTES >> 20} MiB."
            self._dropped_bytes = 0
            self._send(NodeWarning(about_host(FaultKind.OUTPUT, self._host, said, fix)))


def _weight(output: Output) -> int:
    return len(output.data) + _OVERHEAD_BYTES
