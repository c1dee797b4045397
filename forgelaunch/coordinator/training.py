"""Watching the scripts run, until they finish, fail or hang."""

import asyncio
import signal
from collections.abc import Callable, Collection
from dataclasses import replace

from forgelaunch.coordinator import outcome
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

_LOOK_S = 0.5
_SAMPLING_S = 2.0  # counters this old may just not have arrived yet
_OTHERS_S = 1.0  # for the other ranks to raise the same error, before they are stopped


class Training:
    def __init__(self, attempt: Attempt, networks: Networks, settings: Settings, hang_grace_s: float) -> None:
        self._attempt, self._networks, self._settings, self._hang_grace_s = attempt, networks, settings, hang_grace_s
        self._cluster = attempt.cluster
        self._stalls = Stalls(attempt)
        self._warned = False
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

    async def diagnose(self, among: Collection[int] = ()) -> tuple[list[Snapshot], Fault]:
        """Why the job stands still, or the ranks `among`, supposing that they do."""
        attempt = self._attempt
        all_wait = all(each.waiting for rank, each in attempt.progress.items() if rank in among or not among)
        snapshots, bad_links = await asyncio.gather(
            attempt.inspect(thorough=True), self._networks.recheck(attempt.members if all_wait else [])
        )
        self._stalls.look()
        outside = merged(self._silent(snapshots) or bad_links)
        still = {rank: seconds for rank in among if (seconds := self._stalls.of_rank(rank))}
        snapshots = hangs.stalled_part(snapshots, still) if among else snapshots
        hang = hangs.blame(snapshots, min(still.values(), default=self.stalled_s))
        return snapshots, hangs.with_stacks(outside, hang) if outside else hang

    async def _look(self, preempted: bool) -> Outcome | None:
        self._stalls.look()
        settings, attempt = self._settings, self._attempt
        for fault in self._cluster.faults:  # one of the attempt's own hosts would have ended the watch
            self._cluster.warn(replace(fault, fix="It had no ranks, so the job goes on."))
        if ranks := await self._deserters():
            await self._stop()
            return Outcome("failed", 1, (failures.left_early(ranks, list(attempt.fates.values())),))
        saving_s = settings.shutdown_timeout if preempted else 0
        if settings.hang_timeout and (hang := await self._stall(settings.hang_timeout + saving_s)):
            if attempt.failing or attempt.broken():
                return None
            for member in attempt.members:
                if hang.kind == "lost" and member.name in hang.hosts:
                    self._cluster.disconnect(member)
            await attempt.stop(signal.SIGTERM, self._hang_grace_s)
            return Outcome("hung", HUNG, (hang,))
        if not self._warned and (hang := await self._stall(settings.hang_warning)):
            self._warned = True
            fix = f"{hang.fix} Nothing was stopped, as this may be meant; --hang-timeout would end it."
            self._cluster.warn(replace(hang, fix=fix))
        return None

    async def _deserters(self) -> list[int]:
        stalls, gone = self._stalls, [fate for fate in self._attempt.fates.values() if fate.exited]
        if not gone or stalls.seconds < 1 or stalls.state == self._sought_in or not stalls.someone_waits():
            return []
        self._sought_in = stalls.state
        return hangs.deserters(await self._attempt.inspect(thorough=True), {f.rank for f in gone if f.leaving})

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
