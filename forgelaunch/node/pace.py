"""How fast this node's ranks go, and on request a closer look at where their time is spent."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace

from forgelaunch.diagnosis.evidence import Nvml
from forgelaunch.node import sockets
from forgelaunch.node.rank import Rank
from forgelaunch.pace.evidence import RankPace, RankProfile


class Profiler:
    def __init__(self, ask_gpus: Callable[[], Awaitable[Nvml]], flag: str) -> None:
        self._ask_gpus, self.flag = ask_gpus, flag

    async def profiles(self, ranks: Collection[Rank], seconds: float) -> tuple[RankProfile, ...]:
        """The workers look at their frames for `seconds`."""
        if seconds:
            with sockets.raising(self.flag):
                await asyncio.sleep(seconds)
        on_gpu = any(pace.on_gpu for pace in paces(ranks))
        gpus = dict(enumerate((await self._ask_gpus()).gpus)) if on_gpu else {}
        return tuple(
            replace(rank.window.profile(), throttled=gpu.throttled if (gpu := gpus.get(place)) else ())
            for place, rank in enumerate(sorted(ranks, key=lambda rank: rank.number))
        )


def paces(ranks: Collection[Rank]) -> tuple[RankPace, ...]:
    now = time.monotonic()
    return tuple(pace for rank in ranks if (pace := rank.window.pace(now)).steps)
