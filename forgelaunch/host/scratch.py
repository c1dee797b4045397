"""A node's private folder for the resolved host file and torchrun's own files."""

import contextlib
import fcntl
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_IN_USE = "in-use"
_RANDOM_DIGITS = 24
_FALLBACKS = ("/tmp", "/var/tmp", "/dev/shm")


class Scratch:
    """`$TMPDIR/forgelaunch-UID/HOST-RANDOM`, locked for as long as this process lives. Its methods can block."""

    def __init__(self) -> None:
        self.refused = ""
        """The usual folder, if it is a link or another user's."""
        self._paths: list[Path] = []
        self.locks: dict[str, int] = {}
        """By folder, the descriptor that keeps it from being swept."""

    def create(self) -> None:
        self._create_in(Path(tempfile.gettempdir()))

    def take_over(self, locks: Mapping[str, int]) -> None:
        """The folders of an earlier node, whose workers still run."""
        self.locks |= locks
        self._paths[:0] = map(Path, locks)

    def write(self, name: str, text: str) -> Path:
        """If the folder has been removed or can no longer be written, another takes its place. Raises OSError."""
        candidates = iter((tempfile.gettempdir(), *_FALLBACKS))
        while True:
            try:
                (self._paths[-1] / name).write_text(text)
                return self._paths[-1] / name
            except OSError:
                if (temp := next(candidates, None)) is None:
                    raise
            with contextlib.suppress(OSError):
                self._create_in(Path(temp))

    def remove(self) -> None:
        """Also the folder of a node that was killed during this launch, and whose children still held it earlier."""
        for path in self._paths:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                _sweep(path.parent, path.name[:-_RANDOM_DIGITS])

    def _create_in(self, temp: Path) -> None:
        own = _usual(temp)
        self.refused = "" if _claim(own) else str(own)
        # Anybody can take a known name in a shared folder, but that must not stop the job.
        parent, prefix = (temp, f"{own.name}-") if self.refused else (own, "")
        prefix += f"{socket.gethostname()}="  # locks may not reach across hosts that share the folder
        _sweep(parent, prefix)
        path = parent / f"{prefix}{secrets.token_hex(_RANDOM_DIGITS // 2)}"
        path.mkdir(mode=0o700)
        self._paths.append(path)
        with contextlib.suppress(OSError):  # without locks the folder is just never swept
            self.locks[str(path)] = os.open(path, _DIRECTORY)
            fcntl.flock(self.locks[str(path)], fcntl.LOCK_EX | fcntl.LOCK_NB)
            (path / _IN_USE).touch()


def lasting_folder() -> Path | None:
    """The user's own, for what is to outlast a run on this host. None if that name has been taken. It can block."""
    own = _usual(Path(tempfile.gettempdir()))
    return own if _claim(own) else None


def _usual(temp: Path) -> Path:
    return temp / f"forgelaunch-{os.getuid()}"


def _claim(path: Path) -> bool:
    with contextlib.suppress(FileExistsError):
        path.mkdir(mode=0o700)
    try:
        descriptor = os.open(path, _DIRECTORY)
    except OSError:
        return False
    try:
        if os.fstat(descriptor).st_uid != os.getuid():
            return False
        os.fchmod(descriptor, 0o700)
        return True
    finally:
        os.close(descriptor)


def _sweep(parent: Path, prefix: str) -> None:
    """Remove the folders of runs that were killed."""
    for path in (parent / name for name in os.listdir(parent) if name.startswith(prefix)):
        with contextlib.suppress(OSError):
            descriptor = os.open(path, _DIRECTORY)
            try:
                if os.fstat(descriptor).st_uid == os.getuid() and (path / _IN_USE).exists():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path)
            finally:
                os.close(descriptor)
