"""The one stream through which a run's events reach their consumers."""

import collections
import time
from collections.abc import Callable

from forgelaunch.diagnosis.fault import Fault, FaultKind, internal_error
from forgelaunch.runs.events import Event, Note, Phase, Record, Warned, report_after
from forgelaunch.runs.report import Report, Status
from forgelaunch.runs.secrets import Secrets

Consumer = Callable[[Record], None]
"""It is called on the event loop, so it must hand anything slow to a thread."""
_MOST_WARNINGS_ALIKE, _ALIKE_S = 3, 3600.0


class EventStream:
    def __init__(self, run_id: str, secrets: Secrets) -> None:
        self.run_id, self.secrets = run_id, secrets
        self.report = Report(status=Status.RUNNING)
        """As of the last event."""
        self._consumers: list[Consumer] = []
        self._warned: set[Fault] = set()
        self._advised_at: dict[tuple[FaultKind, str], list[float]] = collections.defaultdict(list)

    def subscribe(self, consumer: Consumer) -> None:
        self._consumers.append(consumer)

    def emit(self, event: Event) -> None:
        record = Record(time.time(), self.run_id, self.secrets.masked(event))
        self.report = report_after(self.report, record)
        for consumer in self._consumers:
            try:
                consumer(record)
            except Exception as error:
                if not isinstance(event, Warned):
                    self.warn_of_error(error)

    def phase(self, text: str) -> None:
        self.emit(Phase(text))

    def note(self, text: str) -> None:
        self.emit(Note(text))

    def warn(self, warning: Fault) -> None:
        """Each warning is given once, and the same advice for only a few hosts an hour. Each stall is a new one."""
        if warning in self._warned and warning.kind != FaultKind.HANG:
            return
        now, advised_at = time.monotonic(), self._advised_at[warning.kind, warning.fix]
        is_limited = bool(warning.hosts) or warning.kind == FaultKind.INTERNAL
        if is_limited and sum(now - each < _ALIKE_S for each in advised_at) >= _MOST_WARNINGS_ALIKE:
            return
        self._warned.add(warning)
        advised_at.append(now)
        self.emit(Warned(warning))

    def warn_of_error(self, error: BaseException) -> None:
        """An error of our own costs a diagnosis, and never the job."""
        self.warn(internal_error("in the launcher", error))
