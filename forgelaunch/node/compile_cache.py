"""--compile-cache: this node compiles on its own disk, seeded from a shared folder. The node with rank 0 saves back.

A folder that is missing, full or stalled costs the compiler's time, and never the job.
"""

import asyncio
import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from forgelaunch import files
from forgelaunch.control.orders import NodeConfig
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.node import scratch
from forgelaunch.node.environment import Environment
from forgelaunch.waiting import Tasks, in_thread

_VARIABLES = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
# inductor keeps its precompiled header elsewhere, and would spend 10 s on it even when it has no kernel to compile.
_DEFAULTS = {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}
_SEED_S, _SAVE_S = 60.0, 15.0
_SAVE_EVERY_S = 60.0
_SETTLED_S = 10.0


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
        from forgelaunch.node import cache_archive  # tarfile is not on the way to any other start

        assert self._shared and self._local
        self._archived = cache_archive.unpack(Path(self._shared, cache_archive.NAME), self._local)

    def _save(self, settled_s: float) -> None:
        from forgelaunch.node import cache_archive

        assert self._shared and self._local
        names = cache_archive.settled_files(self._local, time.time() - settled_s)
        if names <= self._archived:
            return
        with contextlib.suppress(cache_archive.Damaged):  # a damaged archive is replaced
            self._seed()  # another job may have added to it
        cache_archive.pack(names | self._archived, self._local, Path(self._shared, cache_archive.NAME))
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
