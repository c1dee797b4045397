"""A close look at a job in trouble: each rank in detail, and the links between them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from forgelaunch.cluster.attempt import Attempt
from forgelaunch.cluster.roster import Node
from forgelaunch.diagnosis import stacks
from forgelaunch.diagnosis.evidence import Snapshot
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.health import links
from forgelaunch.runs.events import StacksTaken
from forgelaunch.waiting import in_thread

T = TypeVar("T")
_REASONING_S = 60.0


@dataclass(frozen=True)
class Examination:
    snapshots: list[Snapshot] = field(default_factory=list)
    bad_links: list[Fault] = field(default_factory=list)
    unheard: list[Node] = field(default_factory=list)
    silence: list[Fault] = field(default_factory=list)
    """What it means that those are unheard."""

    def outside_faults(self) -> list[Fault]:
        """Those that lie outside the ranks."""
        return self.silence or self.bad_links


async def examine(attempt: Attempt) -> Examination:
    found, bad_links = await asyncio.gather(
        attempt.inspect(thorough=True), links.recheck(attempt.cluster, attempt.nodes)
    )
    # A rank that waits for nobody explains the stall already, so a bad link must fail twice to overrule that.
    if bad_links and any(each.state == "running" and not each.progress.waiting for each in found.snapshots):
        bad_links = await links.recheck(attempt.cluster, attempt.nodes)
    if text := await reason(lambda: stacks.whole(found.snapshots)):
        attempt.cluster.events.emit(StacksTaken(attempt.number, text))
    silence = attempt.cluster.silence.blame(found.unheard, "it has stopped answering")
    return Examination(found.snapshots, bad_links, found.unheard, silence)


async def reason(diagnosis: Callable[[], T]) -> T:
    """Over many ranks that takes seconds, for which the heartbeat must not stop. Raises TimeoutError."""
    return await in_thread(diagnosis, _REASONING_S)
