"""Watching the scripts run, until they finish, fail or hang."""

import asyncio
import signal
import time
from collections.abc import Callable
from dataclasses import replace

from forgelaunch.coordinator import outcome
from forgelaunch.coordinator.attempt import Attempt
from forgelaunch.coordinator.cluster import lost
from forgelaunch.coordinator.network import Networks
from forgelaunch.coordinator.outcome import Outcome
from forgelaunch.diagnosis import failures, hangs
from forgelaunch.diagnosis.evidence import Snapshot
from forgelaunch.diagnosis.fault import Fault, merged
from forgelaunch.runs.report import HUNG
from forgelaunch.settings.schema import Settings

_LOOK_S = 0.5
_SAMPLING_S = 2.0  # counters this old may just not have arrived yet
_OTHERS_S = 1.0  # for the other ranks to raise the same error, before they are stopped


class Training:
    def __init__(self, attempt: Attempt, networks: Networks, settings: Settings, hang_grace_s: float) -> None:
        self._attempt, self._networks, self._settings, self._hang_grace_s = attempt, networks, settings, hang_grace_s
        self._cluster = attempt.cluster
        self._seen: object = None
        self._looked_at = time.monotonic()
        self._warned = self._deserters_sought = False
        self.stalled_s = 0.0

    async def watch(
        self, *, will_restart: bool, preempted: Callable[[], bool], newcomer: Callable[[], bool]
    ) -> Outcome:
        """Returns with the workers stopped."""
        attempt = self._attempt

        def eventful() -> bool:
            return attempt.failing or attempt.broken() or attempt.all_exited() or newcomer()

        while not await self._cluster.until(eventful, _LOOK_S):
            if ended := await self._look(preempted()):
                return ended
        if attempt.all_exited() and not attempt.failing:
            return outcome.OK
        if attempt.failing and not attempt.broken():
            return await self._failure(will_restart, preempted())
        regroup = not attempt.broken()
        await self._stop()
        return outcome.REGROUP if regroup else outcome.unhealthy(attempt.troubles)

    async def diagnose(self) -> tuple[list[Snapshot], Fault]:
        """Why the job stands still, supposing that it does."""
        attempt = self._attempt
        all_wait = all(each.waiting for each in attempt.progress.values())
        snapshots, bad_links = await asyncio.gather(
            attempt.inspect(thorough=True), self._networks.recheck(attempt.members if all_wait else [])
        )
        self._note_progress()
        hang = hangs.blame(snapshots, self.stalled_s)
        outside = merged(self._silent(snapshots) or bad_links)
        return snapshots, hangs.with_stacks(outside, hang) if outside else hang

    async def _look(self, preempted: bool) -> Outcome | None:
        self._note_progress()
        settings, attempt = self._settings, self._attempt
        gone = {fate.rank for fate in attempt.fates.values() if fate.exited and fate.leaving}
        if gone and self.stalled_s >= 1 and not self._deserters_sought and self._someone_waits():
            self._deserters_sought = True
            if ranks := hangs.deserters(await attempt.inspect(thorough=True), gone):
                await self._stop()
                return Outcome("failed", 1, (failures.left_early(ranks, list(attempt.fates.values())),))
        if settings.hang_timeout and self.stalled_s >= max(settings.hang_timeout, _SAMPLING_S) and not preempted:
            _, fault = await self.diagnose()
            if self.stalled_s and not attempt.failing and not attempt.broken():  # the fresh counters agree
                for member in attempt.members:
                    if fault.kind == "lost" and member.name in fault.hosts:
                        self._cluster.disconnect(member)
                await attempt.stop(signal.SIGTERM, self._hang_grace_s)
                return Outcome("hung", HUNG, (fault,))
        elif self.stalled_s >= max(settings.hang_warning, _SAMPLING_S) and not self._warned:
            _, fault = await self.diagnose()
            if self.stalled_s:
                self._warned = True
                fix = f"{fault.fix} Nothing was stopped, as this may be meant; --hang-timeout would end it."
                self._cluster.warn(replace(fault, fix=fix))
        return None

    def _note_progress(self) -> None:
        attempt, now = self._attempt, time.monotonic()
        progress, fates = attempt.progress.values(), attempt.fates.values()
        seen = (
            sum(each.ticks for each in progress),
            sum(each.joined for each in progress),
            sum(bool(each.waiting) for each in progress if not each.ticks),
            sum(bool(fate.leaving) + bool(fate.exited) for fate in fates),
        )
        # Ranks that finish their own work after the last collective are not stalled.
        together = any(each.groups for each in progress) and not any(fate.exited for fate in fates)
        exiting = any(fate.leaving and not fate.exited for fate in fates)
        if seen != self._seen or not (self._someone_waits() or (seen[0] and (together or exiting))):
            self._seen, self.stalled_s, self._deserters_sought = seen, 0, False
        else:
            self.stalled_s += min(now - self._looked_at, 3)  # a longer gap was a pause of our own
        self._looked_at = now

    def _someone_waits(self) -> bool:
        fates = self._attempt.fates
        return any(
            each.waiting and rank in fates and not fates[rank].exited for rank, each in self._attempt.progress.items()
        )

    def _silent(self, snapshots: list[Snapshot]) -> list[Fault]:
        answered = {each.host for each in snapshots}
        return [
            lost(member, "it has stopped answering") for member in self._attempt.members if member.name not in answered
        ]

    async def _failure(self, will_restart: bool, preempted: bool) -> Outcome:
        attempt = self._attempt

        def own_failure() -> bool:
            return any(map(failures.is_root, attempt.fates.values()))

        def all_left() -> bool:
            return all(fate.leaving or fate.exited for fate in attempt.fates.values())

        if preempted and not failures.is_bug(self._blame([]).fault):
            # A rank that has saved its part may exit before the others have saved theirs.
            await self._cluster.until(attempt.all_exited, self._settings.shutdown_timeout)
        elif not will_restart or not own_failure():
            await self._cluster.until(lambda: all_left() or (will_restart and own_failure()), _OTHERS_S)
        snapshots, outside = [], []
        if not own_failure() and not attempt.broken():
            snapshots = await attempt.inspect(thorough=True)
            if not own_failure() and not self._blame(snapshots).fault.ranks:
                outside = self._silent(snapshots) or await self._networks.recheck(attempt.members)
        troubles = list(attempt.troubles)
        await self._stop()
        if not own_failure() and (attempt.broken() or outside):
            return outcome.unhealthy(troubles if attempt.broken() else outside)
        failure = self._blame(snapshots)
        return Outcome("failed", failure.exit_code, (failure.fault,), failure.unhealable)

    def _blame(self, snapshots: list[Snapshot]) -> failures.Failure:
        return failures.blame(list(self._attempt.fates.values()), snapshots, self._attempt.nccl_version)

    async def _stop(self) -> None:
        await self._attempt.stop(signal.SIGTERM, self._settings.shutdown_timeout)
