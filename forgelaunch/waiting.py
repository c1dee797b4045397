"""Bounded waits."""

import asyncio
import math
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")
TICK_S = 0.25


async def patiently(work: Awaitable[T], seconds: float) -> T:
    """Await `work`, or cancel it and raise TimeoutError.

    Time is counted in ticks that this process was there for, so that being paused or starved
    ourselves is never held against a peer.
    """
    task = asyncio.ensure_future(work)
    ticks = max(1, math.ceil(seconds / TICK_S))
    try:
        for _ in range(ticks):
            await asyncio.wait([task], timeout=max(0, seconds) / ticks)
            if task.done():
                return task.result()
        raise TimeoutError
    finally:
        if task.cancel():
            await asyncio.wait([task])  # let it release its sockets before the caller closes them


async def happens(event: asyncio.Event, seconds: float) -> bool:
    """Whether `event` is set within `seconds`."""
    if not event.is_set():
        try:
            await patiently(event.wait(), seconds)
        except TimeoutError:
            return False
    return True
