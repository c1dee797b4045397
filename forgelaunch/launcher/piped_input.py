"""A pipe or a file on the launcher's standard input, for a rank 0 on another host.

A piece is taken from the input only once the rank has read it. So a script that reads nothing leaves all of it to
the shell, as in `while read lr; do forgelaunch run ...; done <rates`.
"""

import asyncio
import contextlib
import ctypes
import math
import os
import select
import socket
import stat
from functools import partial

from forgelaunch.cluster.attempt import Attempt
from forgelaunch.cluster.roster import Node
from forgelaunch.control import orders, updates
from forgelaunch.coordinator.job import Job
from forgelaunch.waiting import in_thread

_LOOK_S = 0.2
_PIECE_BYTES = 1 << 16  # it fits an empty pipe


def is_given() -> bool:
    with contextlib.suppress(OSError):
        return stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFREG, stat.S_IFSOCK)
    return False


async def relay(job: Job) -> None:
    """Runs until it is cancelled. A restarted rank 0 goes on where the last one has stopped, as under torchrun."""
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
