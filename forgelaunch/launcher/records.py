"""A run's folder and its reports, as the launcher keeps them. A full disk costs the records, never the job."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from forgelaunch.diagnosis.fault import Fault
from forgelaunch.errors import BadInput
from forgelaunch.runs import asking, folder, report
from forgelaunch.runs.logs import RankLogs
from forgelaunch.runs.report import Report
from forgelaunch.settings.schema import Settings
from forgelaunch.text import MASK, is_secret

_SHORTEST_SECRET = 6


class Records:
    def __init__(self, settings: Settings, warn: Callable[[Fault], None]) -> None:
        self._settings, self._warn = settings, warn
        self.folder: Path | None = None
        self._complained = False
        values = (value for name, value in {**os.environ, **settings.env}.items() if is_secret(name))
        self._secrets = [value for value in values if len(value) >= _SHORTEST_SECRET and not value.startswith("/")]

    def open(self, run_id: str) -> RankLogs | None:
        try:
            self.folder = folder.create(run_id, self._settings.run_dir)
            (self.folder / asking.MAILBOX).mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            if self._settings.run_dir and not self.folder:
                raise BadInput(f"cannot make the run folder {self._settings.run_dir}: {error.strerror}") from None
            self.complain(error)
        return RankLogs(self.folder, self._settings.log_limit_mb << 20) if self.folder else None

    def complain(self, error: OSError) -> None:
        if not self._complained:
            self._complained = True
            summary = f"Logs or reports cannot be written: {error}. The job goes on without them."
            self._warn(Fault("logs", summary, "Free some space, or choose another --run-dir."))

    def write(self, now: Report, *, in_folder: bool = True) -> None:
        paths = [self.folder / folder.REPORT] if self.folder and in_folder else []
        if self._settings.report and (now.status != "running" or not report.is_stream(Path(self._settings.report))):
            paths.append(Path(self._settings.report))
        for path in paths:
            try:
                report.write_text(path, report.to_json(now))
            except OSError as error:
                self.complain(error)

    def close(self) -> None:
        if self.folder:
            with contextlib.suppress(OSError):
                (self.folder / asking.MAILBOX).rmdir()
        folder.prune(self._settings.keep_runs)

    def without_secrets(self, now: Report) -> Report:
        """A script's error may quote a token. The rank's own log keeps it, and the report does not."""

        def cleaned(fault: Fault) -> Fault:
            for secret in self._secrets:
                fault = replace(
                    fault, summary=fault.summary.replace(secret, MASK), detail=fault.detail.replace(secret, MASK)
                )
            return fault

        return replace(
            now,
            fault=now.fault and cleaned(now.fault),
            faults=tuple(map(cleaned, now.faults)),
            warnings=tuple(map(cleaned, now.warnings)),
            attempts=tuple(replace(each, fault=each.fault and cleaned(each.fault)) for each in now.attempts),
            command=tuple(MASK if any(secret in word for secret in self._secrets) else word for word in now.command),
        )


def check_writable(path: str | None, flag: str) -> None:
    """Refuse now what could not be written at the end."""
    if path is None or report.is_stream(Path(path)):
        return
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"{flag}: cannot make the folder of {path}: {error.strerror}") from None
    if os.path.isdir(path) or not os.access(Path(path).parent, os.W_OK):
        raise BadInput(f"{flag}: cannot write {path}: it is a folder, or its folder is not writable")
