"""A run's part in the history: it warns of what is known, and adds what it finds. A stalled disk costs only that."""

import time
from collections.abc import Mapping
from functools import partial

from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.history import outcomes, store
from forgelaunch.history.outcomes import Mark, Standing
from forgelaunch.runs import events
from forgelaunch.runs.disk import DiskWriter
from forgelaunch.runs.stream import EventStream
from forgelaunch.waiting import Tasks, in_thread


class HistoryRecorder:
    def __init__(self, chosen_folder: str | None, stream: EventStream, tasks: Tasks) -> None:
        self._root, self._stream = store.location(chosen_folder), stream
        # If the usual folder cannot be written, the warning about the logs says enough.
        self._writer = DiskWriter(self._complain if chosen_folder else lambda error: None)
        self._marked: Mapping[str, Standing] = {}
        self._warned_of: set[str] = set()
        self._saved: Mapping[str, Mark] = {}
        tasks.start(self._recall())
        stream.subscribe(self._take)

    async def close(self) -> None:
        self._writer.submit(partial(store.prune, self._root))
        await self._writer.drained()

    async def _recall(self) -> None:
        self._marked = await in_thread(partial(store.marked, self._root))
        self._warn_of_hosts()

    def _take(self, record: events.Record) -> None:
        """A fault is saved at once, since the job may go on for days."""
        event = record.event
        if isinstance(event, events.NodesChanged):
            self._warn_of_hosts()
        if not isinstance(event, events.Warned | events.Restarted | events.Ended):
            return
        run = outcomes.of_run(self._stream.report, time.time())
        if run and (isinstance(event, events.Ended) or run.faulty != self._saved):
            self._saved = run.faulty
            self._writer.submit(partial(store.save, self._root, run))

    def _warn_of_hosts(self) -> None:
        report = self._stream.report
        hosts = (node.host for node in report.nodes if node.role != "out" and node.host not in self._warned_of)
        is_a_job = bool(report.command) and not report.ended
        if is_a_job and self._marked and (warning := outcomes.warning(hosts, self._marked)):
            self._warned_of.update(warning.hosts)
            self._stream.warn(warning)

    def _complain(self, error: Exception) -> None:
        reason = getattr(error, "strerror", None) or error
        self._stream.warn(Fault(FaultKind.HISTORY, f"The hosts' history in {self._root} cannot be written: {reason}."))
