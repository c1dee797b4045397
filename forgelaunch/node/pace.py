"""How fast this node's ranks go, and on request a closer look at where their time is spent."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace

from forgelaunch import linux
from forgelaunch.diagnosis.evidence import Nvml
from forgelaunch.node.rank import Rank
from forgelaunch.pace.evidence import RankPace, RankProfile


class Profiler:
    def __init__(self, ask_gpus: Callable[[], Awaitable[Nvml]]) -> None:
        self._ask_gpus = ask_gpus
        self._flag = linux.anonymous_file()
        self.flag_path = f"/proc/{os.getpid()}/fd/{self._flag}"

    async def profiles(self, ranks: Collection[Rank], seconds: float) -> tuple[RankProfile, ...]:
        """The workers look at their frames for `seconds`."""
        if seconds:
            os.ftruncate(self._flag, 1)
            try:
                await asyncio.sleep(seconds)
            finally:
                os.ftruncate(self._flag, 0)
        on_gpu = any(pace.on_gpu for pace in paces(ranks))
        gpus = dict(enumerate((await self._ask_gpus()).gpus)) if on_gpu else {}
        return tuple(
            replace(rank.window.profile(), throttled=gpu.throttled if (gpu := gpus.get(rank.local_rank)) else ())
            for rank in ranks
        )


def paces(ranks: Collection[Rank]) -> tuple[RankPace, ...]:
    now = time.monotonic()
    return tuple(pace for rank in ranks if (pace := rank.window.pace(now)).steps)
