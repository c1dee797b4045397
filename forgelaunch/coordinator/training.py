"""Watching the scripts run, until they finish, fail or hang."""

import asyncio
import signal
import time
from collections.abc import Callable, Collection
from dataclasses import replace

from forgelaunch.coordinator import outcome, shutdown
from forgelaunch.coordinator.attempt import Attempt
from forgelaunch.coordinator.cluster import lost
from forgelaunch.coordinator.network import Networks
from forgelaunch.coordinator.outcome import Outcome
from forgelaunch.coordinator.stalls import Stalls
from forgelaunch.diagnosis import failures, hangs
from forgelaunch.diagnosis.evidence import Snapshot
from forgelaunch.diagnosis.fault import Fault, merged
from forgelaunch.runs.report import HUNG
from forgelaunch.settings.schema import Settings
from forgelaunch.text import ranks_text

_LOOK_S = 0.5
_SAMPLING_S = 2.0  # counters this old may just not have arrived yet
_OTHERS_S = 1.0  # for the other ranks to raise the same error, before they are stopped
_ALARM_PAUSE_S = 60.0  # a script that keeps printing the watchdog's words is looked into only so often
_SLOW_STOP_S = 2.5


class Training:
    def __init__(self, attempt: Attempt, networks: Networks, settings: Settings, hang_grace_s: float) -> None:
        self._attempt, self._networks, self._settings, self._hang_grace_s = attempt, networks, settings, hang_grace_s
        self._cluster = attempt.cluster
        self._stalls = Stalls(attempt)
        self._warned = False
        self._warned_of_abort = False
        self._next_alarm_at = 0.0
        self._sought_in: object = None
        self._examined: dict[float, dict[int, int]] = {}

    @property
    def stalled_s(self) -> float:
        return self._stalls.seconds

    async def watch(
        self, *, will_restart: bool, preempted: Callable[[], bool], newcomer: Callable[[], bool]
    ) -> Outcome:
        """Returns with the workers stopped."""
        attempt = self._attempt

        def eventful() -> bool:
            return attempt.failing or attempt.broken() or attempt.all_exited() or newcomer()

        while not eventful():
            await self._cluster.until(lambda: eventful() or self._new_alarm(), _LOOK_S)
            if not eventful() and (ended := await self._look(preempted())):
                return ended
        if attempt.all_exited() and not attempt.failing:
            return outcome.OK
        if attempt.failing and not attempt.broken():
            return await self._failure(will_restart, preempted())
        regroup = not attempt.broken()
        await self._stop()
        return outcome.REGROUP if regroup else outcome.unhealthy(attempt.troubles)

    async def diagnose(self, among: Collection[int] = ()) -> tuple[list[Snapshot], Fault]:
        """Why the job stands still, or the ranks `among`, supposing that they do."""
        snapshots, outside_faults = await self._examine()
        self._stalls.look()
        outside = merged(outside_faults)
        still = {rank: seconds for rank in among if (seconds := self._stalls.of_rank(rank))}
        snapshots = hangs.stalled_part(snapshots, still) if among else snapshots
        hang = hangs.blame(snapshots, min(still.values(), default=self.stalled_s))
        return snapshots, hangs.with_stacks(outside, hang) if outside else hang

    async def _examine(self) -> tuple[list[Snapshot], list[Fault]]:
        """Each rank in detail, and the faults that lie outside the ranks: silent nodes, or else bad links."""
        attempt = self._attempt
        snapshots, bad_links = await asyncio.gather(
            attempt.inspect(thorough=True), self._networks.recheck(attempt.members)
        )
        # A rank that waits for nobody explains the stall already, so a bad link must fail twice to overrule that.
        if bad_links and any(each.state == "running" and not each.progress.waiting for each in snapshots):
            bad_links = await self._networks.recheck(attempt.members)
        return snapshots, self._silent(snapshots) or bad_links

    async def _look(self, preempted: bool) -> Outcome | None:
        self._stalls.look()
        settings, attempt = self._settings, self._attempt
        for fault in self._cluster.faults:  # one of the attempt's own hosts would have ended the watch
            self._cluster.warn(replace(fault, fix="It had no ranks, so the job goes on."))
        if (self._new_alarm() or self._aborts_are_due()) and (ended := await self._forestall_aborts()):
            return ended
        if ranks := await self._early_exits():
            await self._stop()
            return Outcome("failed", 1, (failures.left_early(ranks, list(attempt.fates.values())),))
        saving_s = settings.shutdown_timeout if preempted else 0
        if settings.hang_timeout and (hang := await self._stall(settings.hang_timeout + saving_s)):
            if attempt.failing or attempt.broken():
                return None
            for member in attempt.members:
                if hang.kind == "lost" and member.name in hang.hosts:
                    self._cluster.disconnect(member)
            await shutdown.stop(attempt, signal.SIGTERM, self._hang_grace_s)
            return Outcome("hung", HUNG, (hang,))
        if not self._warned and (hang := await self._stall(settings.hang_warning)):
            self._warned = True
            fix = f"{hang.fix} Nothing was stopped, as this may be meant; --hang-timeout would end it."
            self._cluster.warn(replace(hang, fix=fix))
        return None

    def _new_alarm(self) -> bool:
        return self._attempt.alarm and time.monotonic() >= self._next_alarm_at

    def _aborts_are_due(self) -> bool:
        """The ranks' heartbeats tell of the watchdog too, for when its lines go to a file."""
        due = [each for each in self._attempt.progress.values() if each.watchdog == "aborting"]
        return any(each.blocked or not self._warned_of_abort for each in due)

    async def _forestall_aborts(self) -> Outcome | None:
        """torch's watchdog sleeps for a minute before it aborts a rank. A rank that is stuck gains nothing by that."""
        attempt = self._attempt
        attempt.alarm, self._next_alarm_at = False, time.monotonic() + _ALARM_PAUSE_S
        snapshots, outside = await self._examine()
        due = [each for each in snapshots if each.progress.watchdog == "aborting" and each.state != "ended"]
        doomed = [each.rank for each in due if each.progress.blocked]
        if due and not doomed and not self._warned_of_abort:
            self._warned_of_abort = True
            summary = f"NCCL has failed or timed out on {ranks_text(each.rank for each in due)}."
            fix = "The script still runs, so nothing was stopped. torch will abort it in about a minute."
            self._cluster.warn(Fault("nccl", summary, fix, attempt.fates[due[0].rank].logged))
        for rank in doomed:
            attempt.doom(rank)
        return await self._conclude(snapshots, outside) if doomed else None

    async def _early_exits(self) -> list[int]:
        stalls, gone = self._stalls, [fate for fate in self._attempt.fates.values() if fate.exited]
        if not gone or stalls.seconds < _SAMPLING_S or stalls.state == self._sought_in or not stalls.someone_waits():
            return []
        self._sought_in = stalls.state
        snapshots = await self._attempt.inspect(thorough=True)
        ranks = hangs.early_exits(snapshots, {fate.rank for fate in gone if fate.leaving})
        if not ranks and (warning := hangs.suspected_early_exit(snapshots)):
            self._cluster.warn(warning)
        return ranks

    async def _stall(self, seconds: float) -> Fault | None:
        """Why the job, or a group of its ranks, has stood still for `seconds`, if it has and fresh counters agree."""
        seconds = max(seconds, _SAMPLING_S)
        if self.stalled_s >= seconds:
            _, fault = await self.diagnose()
            return fault if self.stalled_s else None
        still = self._stalls.still_ranks(seconds)
        if not still or still == self._examined.get(seconds):
            return None
        self._examined[seconds] = still
        part, fault = await self.diagnose(still)
        return fault if part else None

    def _silent(self, snapshots: list[Snapshot]) -> list[Fault]:
        answered = {each.host for each in snapshots}
        return [
            lost(member, "it has stopped answering") for member in self._attempt.members if member.name not in answered
        ]

    async def _failure(self, will_restart: bool, preempted: bool) -> Outcome:
        attempt = self._attempt

        def all_left() -> bool:
            return all(fate.leaving or fate.exited for fate in attempt.fates.values())

        if preempted and not failures.is_bug(self._blame([]).fault):
            # A rank that has saved its part may exit before the others have saved theirs.
            watching = asyncio.create_task(shutdown.end_stuck_ranks(attempt, {}))
            try:
                await self._cluster.until(attempt.all_exited, self._settings.shutdown_timeout)
            finally:
                watching.cancel()
        elif not will_restart or not self._own_failure():
            await self._cluster.until(lambda: all_left() or (will_restart and self._own_failure()), _OTHERS_S)
        if self._own_failure() or attempt.broken():
            return await self._conclude([], [])
        return await self._conclude(*await self._examine())

    async def _conclude(self, snapshots: list[Snapshot], outside: list[Fault]) -> Outcome:
        """Stop a job in which a rank has failed, and give the verdict."""
        attempt, troubles = self._attempt, list(self._attempt.troubles)
        early = merged(outside) or self._blame(snapshots).fault
        hung = {each.rank: hangs.main_stack(each) for each in snapshots if each.rank in early.ranks}
        # Ranks that can save may take long over it, and the cause of a hang is known already.
        note = asyncio.get_running_loop().call_later(_SLOW_STOP_S, self._cluster.view.say, f"stopping: {early.summary}")
        if not (outside or early.kind == "hang"):
            note.cancel()
        try:
            await shutdown.stop(
                attempt, signal.SIGTERM, self._settings.shutdown_timeout, hung if early.kind == "hang" else None
            )
        finally:
            note.cancel()
        if not self._own_failure() and (attempt.broken() or outside):
            return outcome.unhealthy(troubles if attempt.broken() else outside)
        failure = self._blame(snapshots)
        return Outcome("failed", failure.exit_code, (failure.fault,), failure.unhealable)

    def _own_failure(self) -> bool:
        return any(map(failures.is_root, self._attempt.fates.values()))

    def _blame(self, snapshots: list[Snapshot]) -> failures.Failure:
        return failures.blame(list(self._attempt.fates.values()), snapshots, self._attempt.nccl_version)

    async def _stop(self) -> None:
        await shutdown.stop(self._attempt, signal.SIGTERM, self._settings.shutdown_timeout)
