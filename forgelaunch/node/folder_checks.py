"""Whether the job's folders answer and have room. A job only warns of a disk that stalls, and a probe fails."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from functools import partial

from forgelaunch.control.orders import NodeConfig
from forgelaunch.diagnosis.fault import Fault, Faulted, FaultKind, Finding, about_host
from forgelaunch.waiting import in_thread

Warn = Callable[[Fault], None]
_ANSWER_S = 10.0
LONGEST_S = 3 * _ANSWER_S
_LITTLE_BYTES = 64 << 20


async def check_working_folder(config: NodeConfig, warn: Warn) -> None:
    """Raises Faulted in a probe."""
    if "folder" in config.skipped_checks:
        return
    try:
        await in_thread(partial(_look_into, config.folder), _ANSWER_S)
    except TimeoutError:
        _tell_of_stall(config, "folder", "working folder", config.folder, warn)


async def check_room(config: NodeConfig, warn: Warn) -> None:
    """A lack of room is only a warning, since the job may write nothing there. Raises Faulted in a probe."""
    if "space" in config.skipped_checks:
        return
    temp = os.environ.get("TMPDIR") or tempfile.gettempdir()
    for what, path in (("working folder", config.folder), ("temp folder", temp)):
        try:
            lack = await in_thread(partial(_lack_of_room, path), _ANSWER_S)
        except TimeoutError:
            _tell_of_stall(config, "space", what, path, warn)
            continue
        if lack:
            warn(about_host(FaultKind.SPACE, config.host, f"has {lack} in the {what}, {path}.", "Clear some space."))


def _tell_of_stall(config: NodeConfig, check: str, what: str, path: str, warn: Warn) -> None:
    said = f"has a {what} that gives no answer in {_ANSWER_S:g} s: {path}."
    finding = Finding(check, FaultKind.HOST, config.host, said, "Check that file system there.")
    if config.entry is None:
        raise Faulted(finding.fault()) from None
    warn(finding.warning())


def _lack_of_room(path: str) -> str:
    try:
        disk = os.statvfs(path)
    except OSError:
        return ""
    if disk.f_flag & os.ST_RDONLY or not disk.f_blocks:  # some file systems give no size
        return ""
    if (free := disk.f_bavail * disk.f_frsize) < _LITTLE_BYTES:
        return f"only {free >> 20} MiB free"
    return "no room for more files" if disk.f_files and not disk.f_favail else ""


def _look_into(folder: str) -> None:
    """A folder that is missing is refused elsewhere."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        next(entries, None)
