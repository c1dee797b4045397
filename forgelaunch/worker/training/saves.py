"""The files that the script gives to torch.save."""

import collections
import os
from collections.abc import Callable

from forgelaunch import files, linux
from forgelaunch.protocol.training import Save
from forgelaunch.worker.training import code, private
from forgelaunch.worker.training.readout import digest

_MOST_FROM_A_LINE = 4


class Saves:
    def __init__(self, tell: Callable[[Save], None]) -> None:
        self._tell = tell
        self._by_line = collections.Counter[tuple[str, bool]]()

    def take(self, target: object, step: int) -> None:
        """`target` is a path, a file or a buffer."""
        site = code.site()
        self._by_line[site, step > 0] += 1
        if self._by_line[site, step > 0] > _MOST_FROM_A_LINE:
            return
        name = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
        takes_turns = f" {os.getpid()} " in linux.read("/proc/locks")
        if takes_turns or not isinstance(name, str | os.PathLike) or not (file := _identity(path := os.fsdecode(name))):
            self._tell(Save(step))
        else:
            self._tell(Save(step, path[-300:], f"{digest(file):x}:{step}:{private.collectives_issued()}", site))


def _identity(path: str) -> str:
    """The same path on two hosts is one file only on a shared file system. Empty for a device or a bad path."""
    try:
        folder, name = os.path.split(real := os.path.realpath(path))
        about = os.stat(folder)
    except (OSError, ValueError):
        return ""
    if os.path.exists(real) and not os.path.isfile(real):
        return ""
    disk = files.network_disk(folder) or f"{linux.read('/proc/sys/kernel/random/boot_id')} {about.st_dev}"
    return f"{disk} {folder} {about.st_ino} {name}"
