"""Finding the ranks behind a wrapper that the watch has not reached."""

import asyncio
import contextlib
import enum
import os
import re
from collections.abc import Callable, Collection
from functools import partial

from forgelaunch import linux
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.node.rank import Rank
from forgelaunch.waiting import in_thread

_LOOK_S = 1.0
PATIENCE_S, SHORT_PATIENCE_S = 5.0, 2.0  # for the wrapper to start Python; the second where the user counts on a watch
_CONSEQUENCE = "A hang there goes unnoticed, and --hang-timeout does not hold."


class _Sight(enum.IntEnum):
    NO_PYTHON = 0
    PYTHON = 1
    TORCH = 2


async def look_out(ranks: Collection[Rank], program: str, warn: Callable[[Fault], None], patience_s: float) -> None:
    """Runs until the ranks have ended, or until the user has been told."""
    waited, seen, torch_looks = 0.0, _Sight.NO_PYTHON, 0
    while living := [rank for rank in ranks if rank.alive]:
        unheard = [rank.pid for rank in living if not rank.watched]
        sight = await in_thread(partial(_look, unheard))
        seen = max(seen, sight if unheard else _Sight.TORCH)
        torch_looks = torch_looks + 1 if sight is _Sight.TORCH else 0
        if torch_looks > 2:  # the watch reports before torch is loaded, so that report is not merely on its way
            summary = f"The ranks behind {program} cannot be watched. {_CONSEQUENCE}"
            fix = "Have it only add to PYTHONPATH, and start Python 3.10 or later without -I or -E."
            warn(Fault(FaultKind.WATCH, summary, fix))
            return
        if seen is _Sight.NO_PYTHON and waited >= patience_s:
            summary = f"The ranks behind {program} are not watched, until it starts Python and imports torch."
            warn(Fault(FaultKind.WATCH, f"{summary} {_CONSEQUENCE}"))
            return
        pause = _LOOK_S if torch_looks else min(max(_LOOK_S, waited / 10), 30)
        await asyncio.sleep(pause)
        waited += pause


def _look(workers: list[int]) -> _Sight:
    family = [pid for worker in filter(None, workers) for pid in (worker, *linux.descendants(worker))]
    return max(map(_sight_of, family), default=_Sight.NO_PYTHON)


def _sight_of(pid: int) -> _Sight:
    # Just after its release, a worker is still a fork of the template.
    if re.search(r"/worker/boot\.py\0|\(forgelaunch rank", linux.read(f"/proc/{pid}/cmdline")):
        return _Sight.NO_PYTHON
    if "/libtorch_python.so" in linux.read(f"/proc/{pid}/maps"):
        return _Sight.TORCH
    with contextlib.suppress(OSError):
        if "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe")):
            return _Sight.PYTHON
    return _Sight.NO_PYTHON
