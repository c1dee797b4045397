"""The nodes that have no ranks while the job trains. A newcomer is checked before the job is stopped for it."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace

from forgelaunch.cluster.attempt import Attempt
from forgelaunch.cluster.roster import Node, NodeState, Role
from forgelaunch.coordinator.phases import Phases, Shape
from forgelaunch.coordinator.policy import Preemption
from forgelaunch.diagnosis.fault import Fault, merged
from forgelaunch.health.checks import Health

_RETRY_S = 60.0


class Newcomers:
    def __init__(
        self, attempt: Attempt, phases: Phases, health: Health, shape: Shape, preemption: Callable[[], Preemption]
    ) -> None:
        self._attempt, self._phases, self._health, self._preemption = attempt, phases, health, preemption
        self._cluster, self._roster = attempt.cluster, attempt.cluster.roster
        self._has_room = shape.ranks_on_arrival and len(attempt.nodes) < shape.most
        self.one_is_fit = False

    async def watch(self) -> None:
        """Runs until it is cancelled, or one is fit."""
        while True:
            await self._cluster.until(lambda: self._bystanders_faults() or self._waiting(), math.inf)
            self._phases.go_on_despite(self._bystanders_faults(), "It had no ranks, so the job goes on.")
            if (node := self._waiting()) and await self._is_fit(node):
                self.one_is_fit = True
                self._cluster.changes.notify()
                return

    def _waiting(self) -> Node | None:
        if not self._has_room or self._preemption() is Preemption.WARNED:
            return None
        return next((node for node in self._roster.in_state(NodeState.READY) if node.role is not Role.ACTIVE), None)

    def _bystanders_faults(self) -> list[Fault]:
        if not self._roster.unresolved:
            return []
        own = [node.fault for node in self._attempt.nodes if node.fault]
        return [fault for fault in self._roster.unresolved if fault not in own]

    async def _is_fit(self, node: Node) -> bool:
        faults = await self._health.dry_run([*self._attempt.nodes, node])
        if own := merged([fault for fault in faults if node.name in fault.hosts]):
            self._roster.mark_failed(node, replace(own, exclude=(node.name,)))
        elif faults:  # they are the running nodes', and would keep the job from starting again
            for fault in faults:
                self._cluster.events.warn(replace(fault, fix=f"The job goes on, and {node.name} has to wait."))
            await asyncio.sleep(_RETRY_S)
        return not faults and node.is_usable
