"""--compile-cache: this node compiles on its own disk, seeded from a shared folder. The node with rank 0 saves back.

A folder that is missing, full or stalled costs the compiler's time, and never the job.

The shared cache is one archive, which a network disk serves quickly and which can be replaced in one step. Entries are
named by their content, so a file that is already there is never overwritten. inductor builds for the very CPU that it
runs on, which its names do not tell, so its machine code is kept in a folder for each kind of CPU.
"""

import asyncio
import contextlib
import functools
import hashlib
import os
import re
import shutil
import struct
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from forgelaunch import files, linux
from forgelaunch.files import replacing
from forgelaunch.host import scratch
from forgelaunch.host.environment import Environment
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.protocol.orders import NodeConfig
from forgelaunch.waiting import Tasks, in_thread

_VARIABLES = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
# inductor keeps its precompiled header elsewhere, and would spend 10 s on it even when it has no kernel to compile.
_DEFAULTS = {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}
_SEED_S, _SAVE_S = 60.0, 15.0
_SAVE_EVERY_S = 60.0
_SETTLED_S = 10.0

_ARCHIVE = "compile-cache-1.tar"
_ELF_HEADER = struct.Struct("<4s36xQ10xHH")
_MACHINE_CODE = re.compile(r"inductor/.*\.(so|o|load_ok)")


class CompileCache:
    def __init__(self, config: NodeConfig, tasks: Tasks, warn: Callable[[Fault], None]) -> None:
        self._shared, self._has_script, self._tasks, self._warn = config.compile_cache, bool(config.entry), tasks, warn
        self._local: Path | None = None
        self._archived: set[str] = set()
        self._seeding: asyncio.Task[None] | None = None
        self._saving: asyncio.Task[None] | None = None

    def placed_in(self, environment: Environment) -> Environment:
        """With the variables that name the local folder. It can block. Triton stores paths, so the name is stable."""
        if self._shared is None:
            return environment
        if (own := scratch.lasting_folder()) is None:
            return replace(environment, warnings=(*environment.warnings, self._unused("the temp folder is not ours")))
        digest = hashlib.sha256(repr((self._shared,)).encode(errors="backslashreplace")).hexdigest()
        self._local = own / f"compiled-{digest[:12]}"
        summaries = (f"--compile-cache overrides {name}." for name in _VARIABLES if name in environment.variables)
        folders = {name: str(self._local / part) for name, part in _VARIABLES.items()}
        return replace(
            environment,
            variables=_DEFAULTS | environment.variables | folders,
            warnings=(*environment.warnings, *(Fault(FaultKind.ENVIRONMENT, each) for each in summaries)),
        )

    def start(self, variables: Mapping[str, str]) -> None:
        """It is seeded while the template imports."""
        if self._local:
            self._seeding = self._tasks.start(self._seed_within_bound())
        elif self._has_script and self._shared is None:
            self._tasks.start(self._warn_of_network_disk(variables))

    async def await_seed(self) -> None:
        if self._seeding:
            await asyncio.wait([self._seeding])

    def start_saving(self) -> None:
        """From time to time, since a job may lose its node."""
        if self._local:
            self._saving = self._tasks.start(self._keep_saving())

    async def finish_saving(self, *, is_whole: bool) -> None:
        """Unless the workers have finished, a compiler may have been killed in the middle of a file."""
        if saving := self._saving:
            saving.cancel()
            self._saving = None
            await self._do(lambda: self._save(0 if is_whole else _SETTLED_S), _SAVE_S, "written")

    async def _seed_within_bound(self) -> None:
        await self._do(self._seed, _SEED_S, "read")

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_EVERY_S)
            if not await self._do(lambda: self._save(_SETTLED_S), 10 * _SAVE_EVERY_S, "written"):
                return

    async def _do(self, work: Callable[[], None], seconds: float, verb: str) -> bool:
        try:
            await in_thread(work, seconds)
        except Exception as error:
            self._warn(self._unused(f"it cannot be {verb}: {str(error) or 'its disk is too slow'}"))
            return False
        return True

    def _seed(self) -> None:
        assert self._shared and self._local
        self._archived = unpack(Path(self._shared, _ARCHIVE), self._local)

    def _save(self, settled_s: float) -> None:
        import tarfile  # it is not on the way to any other start

        assert self._shared and self._local
        names = settled_files(self._local, time.time() - settled_s)
        if names <= self._archived:
            return
        with contextlib.suppress(tarfile.TarError):  # a damaged archive is replaced
            self._seed()  # another job may have added to it
        pack(names | self._archived, self._local, Path(self._shared, _ARCHIVE))
        self._archived |= names

    def _unused(self, why: str) -> Fault:
        return Fault(FaultKind.START, f"The compile cache {self._shared} is passed over: {why}.")

    async def _warn_of_network_disk(self, variables: Mapping[str, str]) -> None:
        folder, kind = await in_thread(lambda: _tritons_cache(variables))
        if kind:
            summary = (
                f"Triton's cache, {folder}, is on a network disk ({kind}), where many ranks can stall or spoil it."
            )
            self._warn(Fault(FaultKind.START, summary, "Use --compile-cache DIR, or a local TRITON_CACHE_DIR."))


def _tritons_cache(variables: Mapping[str, str]) -> tuple[str, str]:
    """With the kind of its network disk. The default folder counts only if Triton has been used, and so has made it."""
    default = os.path.join(variables.get("TRITON_HOME") or variables.get("HOME", ""), ".triton")
    folder = variables.get("TRITON_CACHE_DIR") or (default if os.path.isdir(default) else "")
    return folder, files.network_disk(folder) if folder else ""


def unpack(archive: Path, local: Path) -> set[str]:
    """Returns the names that the archive has. Raises OSError or Damaged."""
    names = set()
    import tarfile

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
    import tarfile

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
