"""Where files are, and how one is written so that no reader sees half of it. Standard library only."""

import contextlib
import functools
import os
import secrets
import site
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_NETWORK_DISKS = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb3", "wekafs", "panfs", "fuse.sshfs")
_XDG_DEFAULTS = {"CONFIG": "~/.config", "CACHE": "~/.cache", "STATE": "~/.local/state"}


def user_folder(kind: Literal["CONFIG", "CACHE", "STATE"], environ: Mapping[str, str] = os.environ) -> Path:
    """forgelaunch's own, within the XDG folder of that kind. The standard says to ignore a relative path."""
    chosen = environ.get(f"XDG_{kind}_HOME", "")
    return Path(chosen if os.path.isabs(chosen) else os.path.expanduser(_XDG_DEFAULTS[kind])) / "forgelaunch"


@functools.cache
def site_folders() -> tuple[str, ...]:
    """Where this interpreter's packages are installed. Each ends in a separator."""
    schemes = [sysconfig.get_path(name) for name in ("purelib", "platlib")]
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return tuple(dict.fromkeys(os.path.join(each, "") for each in (*site.getsitepackages(), *schemes, *own)))


def is_installed(path: str) -> bool:
    """An editable install is not: its files are the user's own."""
    return f"{path}/".startswith(site_folders())


def package_of(path: str) -> str:
    """The top-level package that is installed at `path`. Empty if there is none."""
    for folder in site_folders():
        if path.startswith(folder):
            return path.removeprefix(folder).partition(os.sep)[0].partition(".")[0]
    return ""


def is_standard(path: str) -> bool:
    """Whether it is in the standard library, whose folder may hold the packages of another environment too."""
    return path.startswith(_STANDARD_LIBRARY) and not path.startswith(f"{_STANDARD_LIBRARY}site-packages/")


def network_disk(path: str) -> str:
    """The type of the network file system that holds `path`. Empty on any other. It can block."""
    kind = disk_kind(os.path.realpath(path), os.fsdecode(Path("/proc/self/mounts").read_bytes()))
    return kind if kind in _NETWORK_DISKS else ""


def disk_kind(path: str, mounts: str) -> str:
    """The type of the file system that holds `path`, given the text of /proc/mounts."""
    rows = [line.replace("\\040", "\0").split() for line in mounts.splitlines()]
    kinds = {Path(row[1].replace("\0", " ")): row[2] for row in rows if len(row) > 2}
    return next((kinds[folder] for folder in (Path(path), *Path(path).parents) if folder in kinds), "")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` in one step, so that no reader sees half of it."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a pipe, which can be written to but must not be replaced."""
    return path.is_fifo() or path.is_char_device() or path.parent in (Path("/dev"), Path("/dev/fd"))


def write_text(path: Path, text: str, mode: int = 0o600) -> None:
    """Replace `path` in one step, so that a reader never sees half of it."""
    if is_stream(path):
        with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), "w") as stream:
            os.set_blocking(stream.fileno(), True)
            stream.write(text)
        return
    with replacing(path) as partial, open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
        file.write(text)
