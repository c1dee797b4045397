"""The files and folders that an attempt needs on its node, on disks that may be full, read-only or stalled."""

import contextlib
import shutil
from pathlib import Path

from forgelaunch.control.orders import Start
from forgelaunch.diagnosis.fault import Fault, FaultKind, about_host, invariant
from forgelaunch.hosts import hostfile
from forgelaunch.node.scratch import Scratch
from forgelaunch.runs.logs import attempt_folder
from forgelaunch.values import frozen
from forgelaunch.waiting import in_thread

_RUN_FOLDER_S = 2.0
_MOVE_S = 20.0
_TEMP_FOLDER_S = 60.0  # torchrun cannot start without one


@frozen()
class AttemptFiles:
    hostfile: str
    torchrun_logs: str
    """In the temp folder, as under torchrun. In a home folder that is full, the script's print would fail."""
    lasting: str
    """For dumps. It is the temp folder too, if the run's folder cannot be written."""


async def create(scratch: Scratch, start: Start, number: int) -> AttemptFiles:
    """Raises OSError if there is no temp folder to write in."""
    text = hostfile.render(hostfile.parse(start.hostfile, "the job").hosts)
    hosts = await in_thread(lambda: scratch.write("hostfile", text), _TEMP_FOLDER_S)
    lasting = hosts.parent
    if start.run_folder:  # a probe has none
        with contextlib.suppress(OSError):
            lasting = await in_thread(lambda: _made(attempt_folder(Path(start.run_folder), number)), _RUN_FOLDER_S)
    return AttemptFiles(str(hosts), str(hosts.parent / f"torchrun-{number}"), str(lasting))


async def keep_torchrun_logs(files: AttemptFiles, host: str) -> Fault | None:
    """Move the redirected streams to the run's folder. Returns a warning if that fails."""

    def move() -> None:
        if Path(files.torchrun_logs).exists():  # with --log-dir they are elsewhere
            shutil.copytree(files.torchrun_logs, Path(files.lasting, "torchrun"), dirs_exist_ok=True)
            shutil.rmtree(files.torchrun_logs)

    try:
        await in_thread(move, _MOVE_S)
    except OSError as error:
        said = invariant(
            f" could not move the redirected streams to the run's folder: {error.strerror or 'it is too slow'}"
        )
        return about_host(FaultKind.LOGS, host, said, "With --log-dir they are written where they are to stay.")
    return None


def _made(folder: Path) -> Path:
    for each in (folder.parent, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
