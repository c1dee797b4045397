"""A node's private folder for sockets and the resolved host file."""

import contextlib
import fcntl
import os
import secrets
import shutil
import socket
import tempfile
from pathlib import Path

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_IN_USE = "in-use"


class Scratch:
    """`$TMPDIR/forgelaunch-UID/HOST-RANDOM`, locked for as long as this process lives."""

    def __init__(self) -> None:
        temp = Path(tempfile.gettempdir())
        own = temp / f"forgelaunch-{os.getuid()}"
        self.refused = "" if _claim(own) else str(own)
        # Anybody can take a known name in a shared folder, but that must not stop the job.
        parent, prefix = (temp, f"{own.name}-") if self.refused else (own, "")
        prefix += f"{socket.gethostname()}="  # locks may not reach across hosts that share the folder
        _sweep(parent, prefix)
        self.path = parent / f"{prefix}{secrets.token_hex(12)}"
        self.path.mkdir(mode=0o700)
        self._descriptor = os.open(self.path, _DIRECTORY)
        with contextlib.suppress(OSError):  # without locks the folder is just never swept
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (self.path / _IN_USE).touch()

    def socket_path(self, name: str) -> str:
        """A short path to `name`: a socket's address holds only 108 bytes, however long TMPDIR is."""
        return f"/proc/{os.getpid()}/fd/{self._descriptor}/{name}"

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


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
