"""What is typed at the launcher, for a breakpoint on another host. A local rank reads the terminal itself."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from forgelaunch.control import orders
from forgelaunch.coordinator.job import Job

_LOOK_S = 0.2


async def relay(job: Job, rank: Callable[[], int]) -> None:
    """Runs until it is cancelled. `rank` tells who is being typed to."""
    while True:
        await _typed()
        attempt, data = job.attempt, b""
        node = attempt.owners.get(rank()) if attempt and attempt.script_started else None
        if attempt and node and not node.inventory.reads_stdin and not _in_background():
            with contextlib.suppress(OSError):
                data = os.read(0, 4096)
                attempt.send([node], orders.Input(data))
        await asyncio.sleep(0 if data else _LOOK_S)


async def _typed() -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    try:
        loop.add_reader(0, readable.set)
    except PermissionError:  # a plain file is always ready
        return
    try:
        await readable.wait()
    finally:
        loop.remove_reader(0)


def _in_background() -> bool:
    """Reading the terminal from there would stop this process."""
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:  # it is not our controlling terminal
        return False
