"""--metrics-file: the run's state as Prometheus text, for node_exporter's textfile collector."""

import collections
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric

from forgelaunch import files
from forgelaunch.protocol.fault import MISTAKES, Fault, FaultKind
from forgelaunch.protocol.report import Status
from forgelaunch.runs import events
from forgelaunch.runs.disk import DiskWriter
from forgelaunch.runs.events import EventStream

_STARTING, _RESTARTING = "starting", "restarting"
_STATES = (_STARTING, _RESTARTING, *(each for each in Status if each is not Status.PLANNED))


class MetricsFile:
    def __init__(self, path: str, stream: EventStream) -> None:
        self._path, self._stream = Path(path), stream
        self._writer = DiskWriter(self._complain)
        self._state: str = _STARTING
        self._restarts = 0
        self._progress = events.Progressed()
        self._text = ""
        self._has_complained = False
        stream.subscribe(self._take)

    async def close(self) -> None:
        if not await self._writer.drained():
            self._complain(TimeoutError("its disk does not answer"))

    def collect(self) -> Iterator[Metric]:
        """For prometheus_client. The label keeps the series of several runs apart."""
        now, progress, run = self._stream.report, self._progress, [self._stream.run_id]
        facts = {"run_id": run[0], "name": now.name or "", "slurm_job_id": now.slurm_job_id or ""}
        yield InfoMetricFamily("forgelaunch_run", "Which run this is.", facts)
        state = GaugeMetricFamily("forgelaunch_run_state", "1 for the run's state.", labels=["run_id", "state"])
        for each in _STATES:
            state.add_metric([*run, str(each)], each == self._state)
        yield state
        warnings = CounterMetricFamily("forgelaunch_warnings", "Warnings, by kind.", labels=["run_id", "kind"])
        counts = dict.fromkeys(MISTAKES, 0) | collections.Counter(each.kind for each in now.warnings)
        for warning_kind, number in counts.items():
            warnings.add_metric([*run, str(warning_kind)], number)
        yield warnings
        spares = sum(node.role == "spare" for node in now.nodes)
        for kind, name, meaning, value in (
            (CounterMetricFamily, "steps", "Steps, in all attempts.", progress.steps),
            (CounterMetricFamily, "restarts", "Attempts after the first.", self._restarts),
            (GaugeMetricFamily, "step_duration_seconds", "The time of a recent step.", progress.step_seconds),
            (GaugeMetricFamily, "last_progress_timestamp_seconds", "The last step or collective.", progress.at),
            (GaugeMetricFamily, "goodput_ratio", "The share of the run that was spent on steps.", progress.goodput),
            (GaugeMetricFamily, "spare_hosts", "Spares that are left.", spares),
        ):
            if value is not None:
                family = kind(f"forgelaunch_{name}", meaning, labels=["run_id"])
                family.add_metric(run, value)
                yield family

    def _take(self, record: events.Record) -> None:
        match event := record.event:
            case events.ScriptStarted():
                self._state = Status.RUNNING
            case events.Restarted():
                self._state, self._restarts = _RESTARTING, self._restarts + 1
            case events.Progressed():
                self._progress = event
            case events.Ended(status):
                self._state = status
        text = generate_latest(self).decode()
        if text != self._text and (self._state != Status.RUNNING or not self._writer.busy_s):
            self._text = text
            self._writer.submit(lambda: files.write_text(self._path, self._text, 0o644))

    def _complain(self, error: Exception) -> None:
        if not self._has_complained:
            self._has_complained = True
            summary = f"The metrics file {self._path} cannot be written: {getattr(error, 'strerror', None) or error}."
            self._stream.warn(Fault(FaultKind.HOOK, summary, "The job is not affected."))
