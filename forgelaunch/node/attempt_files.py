"""The files and folders that an attempt needs on its node, on disks that may be full, read-only or stalled."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from forgelaunch.control.orders import Start
from forgelaunch.hosts import hostfile
from forgelaunch.node.scratch import Scratch
from forgelaunch.runs.logs import attempt_folder
from forgelaunch.waiting import in_thread

_RUN_FOLDER_S = 2.0
_TEMP_FOLDER_S = 60.0  # torchrun cannot start without one


@dataclass(frozen=True)
class AttemptFiles:
    hostfile: Path
    temporary: Path
    lasting: Path
    """For dumps and redirected streams. It is the temporary folder too, if the run's folder cannot be written."""


async def create(scratch: Scratch, start: Start, number: int) -> AttemptFiles:
    """Raises OSError if there is no temp folder to write in."""
    text = hostfile.render(hostfile.parse(start.hostfile, "the job").hosts)
    hosts = await in_thread(lambda: scratch.write("hostfile", text), _TEMP_FOLDER_S)
    lasting = hosts.parent
    if not start.run_folder:  # a probe keeps nothing
        return AttemptFiles(hosts, hosts.parent, lasting)
    with contextlib.suppress(OSError):
        lasting = await in_thread(lambda: _made(attempt_folder(Path(start.run_folder), number)), _RUN_FOLDER_S)
    return AttemptFiles(hosts, hosts.parent, lasting)


def _made(folder: Path) -> Path:
    for each in (folder.parent, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
