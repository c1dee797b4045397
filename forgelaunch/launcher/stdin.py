"""The launcher's standard input, for a rank on another host: a pipe or a file for rank 0, or typing for a debugger."""

import asyncio
import contextlib
import ctypes
import math
import os
import select
import socket
import stat
from collections.abc import Callable
from functools import partial

from forgelaunch.cluster.attempt import Attempt
from forgelaunch.cluster.roster import Node
from forgelaunch.coordinator.job import Job
from forgelaunch.protocol import orders, updates
from forgelaunch.waiting import in_thread

_LOOK_S = 0.2
_PIECE_BYTES = 1 << 16  # it fits an empty pipe


def is_piped() -> bool:
    with contextlib.suppress(OSError):
        return stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFREG, stat.S_IFSOCK)
    return False


def is_still_being_written() -> bool:
    """Whether a pipe holds input, and its writer may have more."""
    poll = select.poll()
    poll.register(0, select.POLLIN)
    return is_piped() and not stat.S_ISREG(os.fstat(0).st_mode) and poll.poll(0) == [(0, select.POLLIN)]


async def relay_piped(job: Job) -> None:
    """Runs until it is cancelled. A restarted rank 0 goes on where the last one has stopped, as under torchrun.

    A piece is taken from the input only once the rank has read it. So a script that reads nothing leaves all of it to
    the shell, as in `while read lr; do forgelaunch run ...; done <rates`.
    """
    served = None
    while True:
        attempt = job.attempt
        if attempt and attempt.script_started and attempt is not served:
            served = attempt
            if not (node := attempt.owners[0]).inventory.reads_stdin:
                await _serve(attempt, node, job)
        await asyncio.sleep(_LOOK_S)


async def _serve(attempt: Attempt, node: Node, job: Job) -> None:
    while True:
        data = await in_thread(_peek)
        if job.attempt is not attempt:
            return
        asking = attempt.cluster.connections.ask({node: orders.PipeIn(data)}, math.inf, wait_for_silent=False)
        if (await asking).get(node) != updates.Piped(was_read=True) or not data:
            return
        await in_thread(partial(os.read, 0, len(data)))


def _peek() -> bytes:
    """What a read would give. It waits as that would."""
    kind = stat.S_IFMT(os.fstat(0).st_mode)
    if kind == stat.S_IFREG:
        return os.pread(0, _PIECE_BYTES, os.lseek(0, 0, os.SEEK_CUR))
    select.select([0], [], [])
    if kind == stat.S_IFSOCK:
        with socket.socket(fileno=os.dup(0)) as connection:
            return connection.recv(_PIECE_BYTES, socket.MSG_PEEK)
    reading, writing = os.pipe()
    with open(reading, "rb") as copy:
        ctypes.CDLL(None).tee(0, writing, ctypes.c_size_t(_PIECE_BYTES), 0)
        os.close(writing)
        return copy.read()


async def relay_typing(job: Job, rank: Callable[[], int]) -> None:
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
