"""The files and folders that an attempt needs on its node, on disks that may be full, read-only or stalled."""

import contextlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from forgelaunch.control.orders import Start
from forgelaunch.diagnosis.fault import Fault, FaultKind, about_host
from forgelaunch.hosts import hostfile
from forgelaunch.node.scratch import Scratch
from forgelaunch.runs.paths import RunPaths
from forgelaunch.waiting import in_thread

_RUN_FOLDER_S = 2.0
_MOVE_S = 20.0
_TEMP_FOLDER_S = 60.0  # torchrun cannot start without one


@dataclass(frozen=True)
class AttemptFiles:
    hostfile: str
    torchrun_logs: str
    """In the temp folder, as under torchrun. In a home folder that is full, the script's print would fail."""
    run_folder: str
    """If the run's own cannot be written, the temp folder stands in for it."""

    @property
    def paths(self) -> RunPaths:
        return RunPaths(Path(self.run_folder))


async def create(scratch: Scratch, start: Start, number: int) -> AttemptFiles:
    """Raises OSError if there is no temp folder to write in."""
    text = hostfile.render(hostfile.parse(start.hostfile, "the job").hosts)
    hosts = await in_thread(lambda: scratch.write("hostfile", text), _TEMP_FOLDER_S)
    torchrun_logs = str(hosts.parent / f"torchrun-{number}")
    if start.run_folder:  # a probe has none
        with contextlib.suppress(OSError):
            await in_thread(lambda: _make_folder(Path(start.run_folder), number), _RUN_FOLDER_S)
            return AttemptFiles(str(hosts), torchrun_logs, start.run_folder)
    await in_thread(lambda: _make_folder(hosts.parent, number), _TEMP_FOLDER_S)
    return AttemptFiles(str(hosts), torchrun_logs, str(hosts.parent))


async def keep_torchrun_logs(files: AttemptFiles, attempt: int, host: str) -> Fault | None:
    """Move the redirected streams to the run's folder. Returns a warning if that fails."""

    def move() -> None:
        if Path(files.torchrun_logs).exists():  # with --log-dir they are elsewhere
            shutil.copytree(files.torchrun_logs, files.paths.torchrun_logs(attempt), dirs_exist_ok=True)
            shutil.rmtree(files.torchrun_logs)

    try:
        await in_thread(move, _MOVE_S)
    except OSError as error:
        said = f"could not move the redirected streams to the run's folder: {error.strerror or 'it is too slow'}"
        return about_host(FaultKind.LOGS, host, said, "With --log-dir they are written where they are to stay.")
    return None


def _make_folder(run_folder: Path, attempt: int) -> None:
    for each in (run_folder, RunPaths(run_folder).attempt(attempt)):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
