"""Watching a job for a wait that will not end, and examining its ranks for a verdict or for `status`."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import TypeVar

from forgelaunch.checks import links
from forgelaunch.cluster.attempt import Attempt
from forgelaunch.cluster.roster import Node
from forgelaunch.coordinator.ending import Cause, Incident
from forgelaunch.coordinator.policy import Preemption
from forgelaunch.coordinator.stalls import Stalls
from forgelaunch.diagnosis import failures, hangs, stacks
from forgelaunch.protocol.evidence import Snapshot
from forgelaunch.protocol.fault import Fault, FaultKind, merged
from forgelaunch.protocol.report import HUNG, Report
from forgelaunch.runs.events import StacksTaken
from forgelaunch.settings.schema import Settings
from forgelaunch.text import ranks_text
from forgelaunch.waiting import in_thread

_LOOK_S, _RAREST_LOOK_S = 0.5, 2.5
_LOOKED_AT_A_SECOND = 12_000  # ranks, while the job moves
_SAMPLING_S = 2.0  # counters this old may just not have arrived yet
_ALARM_PAUSE_S = 60.0  # a script that keeps printing the watchdog's words is looked into only so often
_AFTER_ERROR_S = 10.0
_EXAMINED_A_SECOND = 3000  # ranks
_LONGER = 2
_COMPILING_FACTOR = 10  # a compiler can hang too
_JOINING_S = 8.0  # longer than it takes a node to open a store that the script waits for, and torch to call again

_MARGIN = 5

_STALL_S = 2.0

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


@dataclass(frozen=True)
class Discovery:
    incident: Incident | None
    """None where ranks count as aborted, so that their failure is the incident."""
    examination: Examination = field(default_factory=Examination)


class HangLimit:
    def __init__(self, settings: Settings) -> None:
        self._given, self._floor_s = settings.hang_timeout, settings.hang_timeout_floor
        self._longest_pause_s = self._pause_s = 0.0

    def seconds(self, *, has_stepped: bool) -> float | None:
        """None if there is no limit. A start is unlike any later pause, so `auto` sets none before the first step."""
        if not isinstance(self._given, str):
            return self._given
        return max(self._floor_s, _MARGIN * self._longest_pause_s) if has_stepped else None

    def note_pause(self, seconds: float) -> None:
        """For how long the job has now stood still. A pause counts once it is over, even if a restart ended it."""
        if seconds < self._pause_s:
            self._longest_pause_s = max(self._longest_pause_s, self._pause_s)
        self._pause_s = seconds


class HangWatch:
    def __init__(self, attempt: Attempt, preemption: Callable[[], Preemption], limit: HangLimit) -> None:
        self._attempt, self._preemption, self._limit = attempt, preemption, limit
        self._cluster, self._settings = attempt.cluster, attempt.cluster.settings
        self.stalls = Stalls(attempt)
        self._rank_sampling_s = _SAMPLING_S * attempt.counters_every
        """Some node's counters arrive at every beat, but those of one rank only in its node's turn."""
        self._warn_after_s = self._settings.hang_warning
        self._warned_of_abort = self._warned_of_join = False
        self._stepped = False
        self._next_alarm_at = 0.0
        self._state_checked_for_exits: object = None
        self._warned_state: object = None
        self._warned_of_hang = False
        self._examined: dict[str, dict[int, int]] = {}

    async def run(self) -> Discovery:
        """Returns only with a reason to end the attempt."""
        calm_s = min(max(_LOOK_S, len(self._attempt.owners) / _LOOKED_AT_A_SECOND), _RAREST_LOOK_S)
        while True:
            await self._cluster.until(self._has_new_alarm, _LOOK_S if self.stalls.seconds else calm_s)
            try:
                if discovery := await self._look():
                    return discovery
            except Exception as error:
                self._cluster.events.warn_of_error(error)
                await self._cluster.until(lambda: False, _AFTER_ERROR_S)

    async def diagnose(self) -> tuple[Examination, Fault | None]:
        """Why the job stands still. There is no fault if fresh counters say that it does not."""
        return await self._blame(await self._examine())

    async def _examine(self) -> Examination:
        found = await examine(self._attempt)
        self.stalls.look()
        return found

    async def _blame(self, found: Examination, among: Collection[int] = ()) -> tuple[Examination, Fault | None]:
        """For the stall of the whole job, or for that of the ranks `among`."""
        if len(found.unheard) == len(self._attempt.nodes):  # the silence may be the launcher's own
            return found, None
        if self.stalls.has_own_explanation():  # a node that is silent is then a bystander
            found = replace(found, unheard=[], silence=[])
        snapshots, seconds = found.snapshots, self.stalls.seconds
        if among:
            still = {rank: since for rank in among if (since := self.stalls.of_rank(rank))}
            snapshots = await diagnose_in_thread(lambda: hangs.stalled_part(found.snapshots, still))
            seconds = min(still.values(), default=0) if snapshots else 0
        if not seconds:
            return found, None
        hang, outside = (
            await diagnose_in_thread(lambda: hangs.blame(snapshots, seconds)),
            merged(found.outside_faults()),
        )
        return found, hangs.with_stacks(outside, hang) if outside else hang

    async def _look(self) -> Discovery | None:
        self.stalls.look()
        if (self._has_new_alarm() or self._aborts_are_due()) and (discovery := await self._forestall_aborts()):
            return discovery
        if ranks := await self._early_exits():
            fault = failures.left_early(ranks, list(self._attempt.results.values()))
            return Discovery(Incident(time.monotonic(), Cause.FAILED, 1, (fault,)))
        if hopeless := self._check_joining():
            return Discovery(Incident(time.monotonic(), Cause.HUNG, HUNG, (hopeless,), unhealable=True))
        if self._is_being_debugged():
            return None
        if discovery := await self._enforce_limit():
            return discovery
        if self.stalls.state != self._warned_state:
            await self._warn_of_stall()
        elif self._warned_of_hang:  # should it end by itself, as an evaluation does, only a far longer one is news
            self._warn_after_s = max(self._warn_after_s, _LONGER * self.stalls.seconds)
        return None

    async def _enforce_limit(self) -> Discovery | None:
        if not (limit_s := self._limit_s()):
            return None
        found, hang = await self._stall(limit_s, "limit")
        if hang is None:
            return None
        # The examination may have found a compiler or a debugger, and a notice may have come meanwhile.
        if self._limit_s() != limit_s or self._is_being_debugged():
            self._examined.pop("limit", None)
            return None
        return Discovery(Incident(time.monotonic(), Cause.HUNG, HUNG, (hang,)), found)

    def _is_being_debugged(self) -> bool:
        """Whether a person may be at a rank's prompt."""
        progress, rank = self._attempt.progress, self._settings.debug_rank
        if rank is not None:
            return rank in progress and progress[rank].doing == "debugger"
        return os.isatty(0) and any(each.doing == "debugger" for each in progress.values())

    def _has_stepped(self) -> bool:
        self._stepped = self._stepped or any(each.has_steps for each in self._attempt.progress.values())
        return self._stepped

    def _limit_s(self) -> float | None:
        self._limit.note_pause(self.stalls.quiet_s if self._has_stepped() else 0)
        if not (limit_s := self._limit.seconds(has_stepped=self._has_stepped())):
            return None
        saving_s = 0 if self._preemption() is Preemption.NONE else self._settings.shutdown_timeout
        return limit_s * (_COMPILING_FACTOR if self.stalls.is_compiling() else 1) + saving_s

    def _check_joining(self) -> Fault | None:
        """With a fault if the ranks cannot meet at the address that the script has set. A mere suspicion is told."""
        attempt = self._attempt
        if self.stalls.quiet_s < _JOINING_S:
            return None
        machines = {rank: node.inventory.machine_id for rank, node in attempt.owners.items()}
        if fault := hangs.hopeless_join(attempt.progress, machines):
            return fault
        if not self._warned_of_join and (warning := hangs.suspicious_join(attempt.progress)):
            self._warned_of_join = True
            self._cluster.events.warn(warning)
        return None

    async def _warn_of_stall(self) -> None:
        settings = self._settings
        is_spared = self.stalls.is_compiling() and self._limit.seconds(has_stepped=self._has_stepped())
        found, hang = await self._stall(min(self._warn_after_s, is_spared or math.inf), "warning")
        if hang is None:
            return
        # A job that was only compiling may still come to hang.
        is_explained = hangs.common_doing(found.snapshots) in hangs.EXPLAINED
        self._warned_of_hang, self._warned_state = not is_explained, self.stalls.state
        self._warn_after_s *= 1 if is_explained else _LONGER
        if is_explained:
            outcome = "Nothing was stopped."
        elif hang.kind == FaultKind.HANG and not settings.hang_timeout:
            outcome = "Nothing was stopped, as a long evaluation looks the same; --hang-timeout would end it."
        else:
            outcome = "Nothing has been stopped yet."
        self._cluster.events.warn(replace(hang, fix=f"{hang.fix} {outcome}".lstrip()))

    def _has_new_alarm(self) -> bool:
        return self._attempt.alarm and time.monotonic() >= self._next_alarm_at

    def _aborts_are_due(self) -> bool:
        """The ranks' heartbeats tell of the watchdog too, for when its lines go to a file."""
        due = [each for each in self._attempt.progress.values() if each.watchdog == "aborting"]
        return any(each.blocked or not self._warned_of_abort for each in due)

    async def _forestall_aborts(self) -> Discovery | None:
        """torch's watchdog sleeps for a minute before it aborts a rank. A rank that is stuck gains nothing by that."""
        attempt = self._attempt
        attempt.alarm, self._next_alarm_at = False, time.monotonic() + _ALARM_PAUSE_S
        found = await examine(attempt)
        due = [each for each in found.snapshots if each.progress.watchdog == "aborting" and each.state != "ended"]
        stuck = [each.rank for each in due if each.progress.blocked]
        if due and not stuck and not self._warned_of_abort:
            self._warned_of_abort = True
            summary = f"NCCL has failed or timed out on {ranks_text(each.rank for each in due)}."
            fix = "The script still runs, so nothing was stopped. torch will abort it in about a minute."
            self._cluster.events.warn(Fault(FaultKind.NCCL, summary, fix, attempt.results[due[0].rank].logged))
        for rank in stuck:
            attempt.count_as_aborted(rank)
        return Discovery(None, found) if stuck else None

    async def _early_exits(self) -> list[int]:
        """Only those for which a wait provably cannot end."""
        stalls, gone = self.stalls, [result for result in self._attempt.results.values() if result.exited]
        if not gone or stalls.seconds < _SAMPLING_S or not stalls.someone_waits():
            return []
        if stalls.state == self._state_checked_for_exits:
            return []
        self._state_checked_for_exits = stalls.state
        snapshots = (await self._attempt.inspect(thorough=True)).snapshots
        counted = {result.rank for result in gone if result.script_ended}
        ranks = await diagnose_in_thread(lambda: hangs.early_exits(snapshots, counted))
        if not ranks and (warning := await diagnose_in_thread(lambda: hangs.suspected_early_exit(snapshots))):
            self._cluster.events.warn(warning)
        return ranks

    async def _stall(self, seconds: float, purpose: str) -> tuple[Examination, Fault | None]:
        """With a fault if the job has stood still for `seconds`, or a group has."""
        # Examining a very large job takes seconds, so that is begun ahead of time.
        lead_s = min(len(self._attempt.owners) // _EXAMINED_A_SECOND, seconds / 2)
        if self.stalls.seconds >= max(seconds - lead_s, _SAMPLING_S):
            return await self._stall_of_job(seconds)
        return await self._stall_of_group(max(seconds, self._rank_sampling_s), purpose)

    async def _stall_of_job(self, seconds: float) -> tuple[Examination, Fault | None]:
        so_far_s = self.stalls.seconds
        found = await self._examine()
        if so_far_s <= self.stalls.seconds < seconds:
            await self._wait_out_stall(seconds)
        if self.stalls.seconds < seconds:
            return found, None
        return await self._blame(found)

    async def _wait_out_stall(self, seconds: float) -> None:
        """Until it has lasted for `seconds`, or is over."""
        so_far_s = self.stalls.seconds
        while so_far_s <= self.stalls.seconds < seconds:
            so_far_s = self.stalls.seconds
            await asyncio.sleep(_LOOK_S)
            self.stalls.look()
        if self.stalls.seconds >= seconds:  # a rank may have woken since its node's last turn
            await self._attempt.refresh_progress()
            self.stalls.look()

    async def _stall_of_group(self, seconds: float, purpose: str) -> tuple[Examination, Fault | None]:
        """A group is examined once for each purpose."""
        if self.stalls.seconds > seconds - self._rank_sampling_s:  # the rest only sent their last counters later
            return Examination(), None
        still = self.stalls.still_ranks(seconds)
        if not still or still == self._examined.get(purpose):
            return Examination(), None
        self._examined[purpose] = still
        return await self._blame(await self._examine(), still)


async def report_now(so_far: Report, attempt: Attempt | None, watch: HangWatch | None, *, with_stacks: bool) -> Report:
    """A stalled job's `fault` says whom it waits for."""
    snapshots, fault = [], None
    if watch and watch.stalls.seconds > _STALL_S:
        examination, fault = await watch.diagnose()
        snapshots = examination.snapshots
    elif attempt:
        snapshots = (await attempt.inspect(thorough=with_stacks)).snapshots
    if with_stacks:
        snapshots = [replace(each, stack=stacks.text(each.stacks)) for each in snapshots]
    return replace(so_far, ranks=tuple(snapshots), stalled_seconds=watch.stalls.seconds if watch else 0, fault=fault)


async def examine(attempt: Attempt) -> Examination:
    found, bad_links = await asyncio.gather(
        attempt.inspect(thorough=True), links.recheck(attempt.cluster, attempt.nodes)
    )
    # A rank that waits for nobody explains the stall already, so a bad link must fail twice to overrule that.
    if bad_links and any(each.state == "running" and not each.progress.waiting for each in found.snapshots):
        bad_links = await links.recheck(attempt.cluster, attempt.nodes)
    if text := await diagnose_in_thread(lambda: stacks.whole(found.snapshots)):
        attempt.cluster.events.emit(StacksTaken(attempt.number, text))
    silence = attempt.cluster.silence.blame(found.unheard, "it has stopped answering")
    return Examination(found.snapshots, bad_links, found.unheard, silence)


async def diagnose_in_thread(diagnosis: Callable[[], T]) -> T:
    """Over many ranks that takes seconds, for which the heartbeat must not stop. Raises TimeoutError."""
    return await in_thread(diagnosis, _REASONING_S)
