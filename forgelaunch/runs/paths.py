"""Where each file of a run is. The layout is a stored format."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunPaths:
    folder: Path

    @property
    def report(self) -> Path:
        return self.folder / "report.json"

    @property
    def events(self) -> Path:
        return self.folder / "events.jsonl"

    @property
    def mailbox(self) -> Path:
        """The folder in which `status` and `stop` leave their requests to a live run."""
        return self.folder / "questions"

    @property
    def reserve(self) -> Path:
        """A live run holds room with this for its verdict, in case the disk fills up."""
        return self.mailbox / "reserve"

    @property
    def times(self) -> Path:
        """The folder that says when the logs' lines were written. The number is the version of the format."""
        return self.folder / "times-1"

    @property
    def printed_secrets(self) -> Path:
        """Those of the launch's secrets that the logs hold anyway, so that whatever quotes a log can mask them."""
        return self.folder / "printed-secrets-1"

    def earlier_run(self, run_id: str) -> Path:
        """Where the files of a run go when another is given the same --run-dir."""
        return self.folder / f"earlier-{run_id}"

    @staticmethod
    def attempt_name(attempt: int) -> str:
        return f"attempt-{attempt}"

    def attempt(self, attempt: int) -> Path:
        return self.folder / self.attempt_name(attempt)

    def attempts(self) -> list[int]:
        """Those that have a folder."""
        numbers = (path.name.removeprefix("attempt-") for path in self.folder.glob("attempt-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def rank_log(self, attempt: int, rank: int) -> Path:
        return self.attempt(attempt) / f"rank-{rank}.log"

    def logged_ranks(self, attempt: int) -> list[int]:
        numbers = (path.stem.removeprefix("rank-") for path in self.attempt(attempt).glob("rank-*.log"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    @staticmethod
    def older_half(log: Path) -> Path:
        return log.with_suffix(".log.1")

    def times_of(self, log: Path) -> Path:
        """For a rank's log, or its older half."""
        return self.times / f"{log.parent.name}-{log.name}"

    def stacks(self, attempt: int) -> Path:
        return self.attempt(attempt) / "stacks.txt"

    def unwatched_log(self, attempt: int, rank: int) -> Path:
        """What the rank has printed while its host had no node."""
        return self.attempt(attempt) / f"unwatched-rank-{rank}.log"

    def left_running_log(self, attempt: int, rank: int) -> Path:
        """What the programs that the rank has left running go on printing."""
        return self.attempt(attempt) / f"left-running-rank-{rank}.log"

    def flight_recorder_prefix(self, attempt: int) -> Path:
        """torch adds the rank."""
        return self.attempt(attempt) / "flight-recorder-rank-"

    def torchrun_logs(self, attempt: int) -> Path:
        """The folder of the streams that --redirects and --tee have sent to files."""
        return self.attempt(attempt) / "torchrun"
