"""The files that the script gives to torch.save."""

import collections
import functools
import os
from collections.abc import Callable

from forgelaunch import linux
from forgelaunch.protocol.training import Save
from forgelaunch.worker.training import code, private
from forgelaunch.worker.training.readout import digest

_MOST_FROM_A_LINE = 4
_SHARED = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb3", "panfs", "wekafs", "fuse.glusterfs")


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
        if not isinstance(name, str | os.PathLike) or not (file := _identity(path := os.fsdecode(name))):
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
    return f"{_file_system(about.st_dev)} {about.st_ino} {name}"


@functools.cache
def _file_system(device: int) -> str:
    for line in linux.read("/proc/self/mountinfo").splitlines():
        kind, source = [*line.partition(" - ")[2].split(), "", ""][:2]
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}" and kind in _SHARED:
            return source
    return f"{linux.read('/proc/sys/kernel/random/boot_id')} {device}"
