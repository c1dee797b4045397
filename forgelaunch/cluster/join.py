"""Waiting for the nodes to arrive."""

from collections.abc import Callable
from dataclasses import replace

from forgelaunch.cluster import absentees
from forgelaunch.cluster.cluster import Cluster
from forgelaunch.cluster.roster import Node, NodeState, Role
from forgelaunch.diagnosis.fault import Fault, FaultKind, Scope, host_fault, refusal
from forgelaunch.starters.protocol import Starter
from forgelaunch.text import count, listed

_FIRST_LOOK_S = 2.5
_LONGEST_PAUSE_S = 30.0
_STRAGGLERS_S = 7.0  # for the others to be checked too, in a job that cannot start anyway
_OTHER_REFUSALS_S = 1.0


class ListedJoin:
    """For a job whose nodes are known in advance."""

    def __init__(self, cluster: Cluster, starter: Starter, can_go_on: Callable[[], bool]) -> None:
        self._cluster, self._roster, self._starter, self._can_go_on = cluster, cluster.roster, starter, can_go_on
        self._examined: set[Node] = set()

    async def run(self, seconds: float, spares_s: float) -> None:
        """Return when each node has arrived or has failed. Spares that are not needed get only `spares_s` more."""
        await self._await(self._needed, seconds)
        while self._missing() and self._can_go_on():
            await self._await(self._unneeded, min(seconds, spares_s))
            await self._await(self._needed, seconds)  # giving up on a spare may have started the others again

    def _missing(self) -> list[Node]:
        return self._roster.in_state(NodeState.EXPECTED)

    def _needed(self) -> list[Node]:
        missing = self._missing()
        if len(self._roster.usable()) < len(self._roster.active):
            return missing
        return [node for node in missing if node.role is Role.ACTIVE]

    def _unneeded(self) -> list[Node]:
        return [] if self._needed() else self._missing()

    async def _await(self, awaited: Callable[[], list[Node]], seconds: float) -> None:
        cluster, waited, pause = self._cluster, 0.0, _FIRST_LOOK_S
        while True:
            pause = min(pause, seconds - waited)
            await cluster.until(lambda: not awaited() or _is_refused(cluster), pause)
            if _is_refused(cluster):
                await cluster.until(lambda: not awaited(), _OTHER_REFUSALS_S)
                return
            waited += pause
            await self._give_up(await self._find_unreachable(self._missing() if awaited() else []))
            if not awaited() or (not self._can_go_on() and waited > _STRAGGLERS_S):
                return
            if waited >= seconds:
                for node in (late := awaited()):
                    cluster.lose(node, _absent(node, seconds, self._starter.last_words()))
                self._examined.update(late)
                await self._give_up(late)
                waited = 0
            if not awaited():
                return
            waiting = f"waiting for {listed(node.name for node in awaited())} ({waited:.0f} s)"
            cluster.events.note(": ".join(filter(None, [waiting, self._starter.last_words()])))
            pause = min(2 * pause, _LONGEST_PAUSE_S) if self._can_go_on() else _FIRST_LOOK_S

    async def _find_unreachable(self, missing: list[Node]) -> list[Node]:
        failed = [node for node in self._roster.failed if not node.last_inventory and node not in self._examined]
        unreachable = await absentees.examine(self._cluster, self._starter, missing + failed)
        self._examined.update(failed, unreachable)
        return unreachable

    async def _give_up(self, nodes: list[Node]) -> None:
        if nodes and self._can_go_on():
            await self._starter.give_up([node.place for node in nodes if node.place is not None])


async def await_any(cluster: Cluster, least: int, most: int, seconds: float, last_call_s: float) -> None:
    """For nodes that arrive in any order: wait for `least` of them, then a little longer for up to `most`."""
    roster = cluster.roster
    waited, pause = 0.0, min(_FIRST_LOOK_S, seconds)
    while not await cluster.until(lambda: len(roster.usable()) >= least or _is_refused(cluster), pause):
        waited += pause
        here = [node.name for node in roster.usable()]
        state = f"{count(least - len(here), 'node')} of {least}; here: {listed(here) or 'none'}"
        if waited >= seconds:
            summary = f"After {seconds:g} s the job still misses {state}."
            fix = "Start the others with the same --rdzv-endpoint and --rdzv-id."
            roster.record([Fault(FaultKind.ABSENT, summary, fix, scope=Scope.JOB)])
            return
        cluster.events.note(f"waiting for {state} ({waited:.0f} s)")
        pause = min(2 * pause, _LONGEST_PAUSE_S, seconds - waited)
    if last_call_s and least <= len(roster.usable()) < most:
        cluster.events.note(f"enough nodes are here; waiting up to {last_call_s:g} s for more (last_call_timeout)")
        await cluster.until(lambda: len(roster.usable()) >= most, last_call_s)


def refuse_duplicate_hosts(cluster: Cluster) -> None:
    seen: dict[str, Node] = {}
    for node in cluster.roster.usable():
        if (first := seen.setdefault(node.inventory.machine_id, node)) is not node:
            cluster.roster.record([duplicate_hosts(first.name, node.name)])


def duplicate_hosts(one: str, other: str) -> Fault:
    return refusal(f"{one} and {other} are the same machine.", "List it once, with all its slots.", hosts=(one, other))


def _is_refused(cluster: Cluster) -> bool:
    return any(fault.scope is Scope.JOB for fault in cluster.roster.unresolved)


def _absent(node: Node, seconds: float, detail: str) -> Fault:
    fix = "Check that it was started and can reach this host. --join-timeout sets how long to wait."
    fault = host_fault(FaultKind.ABSENT, node.name, f"did not arrive within {seconds:g} s.", fix, detail)
    return fault if node.is_named else replace(fault, exclude=())
