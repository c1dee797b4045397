"""The processes that are still there when an attempt's workers have ended."""

import asyncio
import contextlib
import os
import signal
import textwrap
from collections.abc import Collection

from forgelaunch import linux
from forgelaunch.diagnosis.fault import Fault, FaultKind, about_host
from forgelaunch.node.children import KILL_S, Children
from forgelaunch.text import count, listed, masked_arguments

_POLL_S = 0.01  # they are not our children, so nothing tells us when they end
_OWN_END_S = 3.0  # torch's shared-memory manager outlives its script by two seconds


async def await_own_end(children: Children, ignored: Collection[int]) -> None:
    """Helpers such as multiprocessing's resource tracker end by themselves, a moment after their script."""
    for _ in range(int(_OWN_END_S / _POLL_S)):
        if not children.descendants(ignored):
            return
        await asyncio.sleep(_POLL_S)


def outside_sessions(pids: Collection[int], leaders: Collection[int]) -> list[int]:
    detached = []
    for pid in pids:
        with contextlib.suppress(OSError):
            if os.getsid(pid) not in leaders:
                detached.append(pid)
    return detached


def warning(host: str, pids: Collection[int]) -> Fault:
    names = listed(f"{_command(pid)} (pid {pid})" for pid in pids)
    summary = f"The script left {count(len(pids), 'program')} running on {host}, which forgelaunch ended: {names}."
    fix = "It would have lived on if every rank had finished with 0, unless --no-leave-running is given."
    return Fault(FaultKind.LEFTOVER, summary, fix, hosts=(host,))


def _command(pid: int) -> str:
    program, *arguments = linux.read(f"/proc/{pid}/cmdline").rstrip("\0").split("\0")
    return textwrap.shorten(
        " ".join([os.path.basename(program), *masked_arguments(arguments)]), 160, placeholder=" ..."
    )


async def end_all(host: str, children: Children, ignored: Collection[int], polite_s: float) -> Fault | None:
    """SIGTERM, and SIGKILL after `polite_s`. Returns a warning of those that not even SIGKILL ends."""
    told: set[int] = set()
    for poll in range(int((polite_s + KILL_S) / _POLL_S)):
        if not (left := children.descendants(ignored)):
            return None
        for pid in left:
            if poll * _POLL_S >= polite_s:
                linux.send(pid, signal.SIGKILL)
            elif pid not in told:
                linux.send(pid, signal.SIGTERM)
        told.update(left)
        await asyncio.sleep(_POLL_S)
    said = f"has processes that not even SIGKILL ends: {', '.join(map(str, left))}."
    fix = "They are stuck in the kernel, usually in a GPU or file system driver. The host may need a reboot."
    return about_host(FaultKind.HOST, host, said, fix)
