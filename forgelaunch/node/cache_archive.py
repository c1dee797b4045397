"""A compile cache as one file, which a network disk serves quickly and which can be replaced in one step.

Entries are named by their content, so a file that is already there is never overwritten. All of this can block.
inductor builds for the very CPU that it runs on, which its names do not tell. So its machine code is kept in a folder
for each kind of CPU.
"""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import struct
import tarfile
from pathlib import Path

from forgelaunch import linux
from forgelaunch.files import replacing

NAME = "compile-cache-1.tar"
_ELF_HEADER = struct.Struct("<4s36xQ10xHH")
_MACHINE_CODE = re.compile(r"inductor/.*\.(so|o|load_ok)")
Damaged = tarfile.TarError


def unpack(archive: Path, local: Path) -> set[str]:
    """Returns the names that the archive has. Raises OSError or Damaged."""
    names = set()
    with contextlib.suppress(FileNotFoundError), tarfile.open(archive, "r|") as tar:
        for member in tar:
            target = local / (name := member.name.removeprefix(_folder_of_cpu()))
            if not member.isfile() or os.path.isabs(name) or ".." in target.parts:
                continue
            names.add(name)
            if not target.exists() and (source := tar.extractfile(member)):
                target.parent.mkdir(parents=True, exist_ok=True)
                with replacing(target) as partial, open(partial, "wb") as file:
                    shutil.copyfileobj(source, file)
    return names


def settled_files(local: Path, before: float) -> set[str]:
    """Those last written `before` that time. A compiler writes a library in place, so a newer one may be half done."""
    names = set()
    for path in local.rglob("*"):
        with contextlib.suppress(OSError):
            is_temporary = path.suffix in (".lock", ".tmp", ".partial") or path.parent.name.startswith("tmp.")
            if not is_temporary and path.is_file() and path.stat().st_mtime <= before and not _is_cut_short(path):
                names.add(str(path.relative_to(local)))
    return names


def pack(names: set[str], local: Path, archive: Path) -> None:
    """Raises OSError."""
    archive.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(archive) as partial, tarfile.open(partial, "w", dereference=True) as tar:
        for name in sorted(names):
            with contextlib.suppress(FileNotFoundError):
                tar.add(local / name, _folder_of_cpu() + name if _MACHINE_CODE.fullmatch(name) else name)


@functools.cache
def _folder_of_cpu() -> str:
    features = re.search(r"^(flags|Features)\s*:.*", linux.read("/proc/cpuinfo"), re.M)
    return f"cpu-{hashlib.sha256(features[0].encode() if features else b'').hexdigest()[:12]}/"


def _is_cut_short(path: Path) -> bool:
    """Whether it is a library whose linker was killed. A whole one ends with the table that its header points to."""
    if path.suffix != ".so":
        return False
    with open(path, "rb") as file:
        magic, table_at, entry_bytes, entries = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size))
    return bool(magic != b"\x7fELF" or table_at + entry_bytes * entries > path.stat().st_size)
