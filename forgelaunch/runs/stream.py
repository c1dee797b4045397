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
_MOST_WARNINGS_ALIKE = 3


class EventStream:
    def __init__(self, run_id: str, secrets: Secrets) -> None:
        self.run_id, self.secrets = run_id, secrets
        self.report = Report(status=Status.RUNNING)
        """As of the last event."""
        self._consumers: list[Consumer] = []
        self._warnings: dict[tuple[FaultKind, str], list[Fault]] = collections.defaultdict(list)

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
        """Each warning is given once, and the same advice for only a few hosts."""
        alike = self._warnings[warning.kind, warning.fix]
        limited = bool(warning.hosts) or warning.kind == FaultKind.INTERNAL
        if warning not in alike and not (limited and len(alike) >= _MOST_WARNINGS_ALIKE):
            alike.append(warning)
            self.emit(Warned(warning))

    def warn_of_error(self, error: BaseException) -> None:
        """An error of our own costs a diagnosis, and never the job."""
        self.warn(internal_error("in the launcher", error))
