"""Waiting for the nodes to arrive, and finding out why one does not."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from forgelaunch import linux
from forgelaunch.control import messages as m
from forgelaunch.coordinator.cluster import Cluster, Member
from forgelaunch.diagnosis.fault import Fault, host_fault
from forgelaunch.diagnosis.links import MEANINGS
from forgelaunch.network.knock import knock
from forgelaunch.network.outcomes import LinkOutcome
from forgelaunch.text import count, listed

_FIRST_LOOK_S = 2.5
_STRAGGLERS_S = 7.0
_MOST_KNOCKS = 64
Place = tuple[str, int]


class Starter(Protocol):
    """Gets a node running for each member of a cluster, or lets in those that start themselves."""

    async def start(self) -> None: ...

    async def locate(self, member: Member) -> Place | None:
        """The address and port at which a member's host has been called, if it has."""

    async def give_up(self, members: Sequence[Member]) -> None:
        """Carry on without these, which never arrived."""

    def joined(self) -> None: ...

    async def close(self, seconds: float) -> None: ...


async def gather(cluster: Cluster, starter: Starter, seconds: float, can_go_on: Callable[[], bool]) -> None:
    """Return when each member has arrived or been put out."""

    def missing() -> list[Member]:
        return [member for member in cluster.members if not member.inventory and not member.fault]

    def refused() -> bool:
        return any(fault.kind == "input" for fault in cluster.faults)

    began, pause, examined = time.monotonic(), _FIRST_LOOK_S, set[Member]()
    while True:
        left = seconds - (time.monotonic() - began)
        await cluster.until(lambda: not missing() or refused(), min(pause, left))
        if refused():
            await cluster.until(lambda: not missing(), 1)  # the other hosts may be about to say the same
            return
        waited = time.monotonic() - began
        failed = [each for each in cluster.members if each.fault and not each.inventory and each not in examined]
        examined.update(failed)
        if unreachable := await _examine(cluster, starter, missing() + failed):
            examined.update(unreachable)
            if can_go_on():
                await starter.give_up(unreachable)
        if not missing() or (not can_go_on() and waited > _STRAGGLERS_S):
            return
        if waited >= seconds:
            late = missing()
            for member in late:
                cluster.lose(member, _absent(member, seconds))
            if can_go_on():
                await starter.give_up(late)
            if not missing():
                return
            began = time.monotonic()  # the others were started again
        cluster.view.say(f"waiting for {listed(member.name for member in missing())} ({waited:.0f} s)")
        pause = min(2 * pause, 30) if can_go_on() else _FIRST_LOOK_S


async def gather_unnamed(cluster: Cluster, least: int, most: int, seconds: float, last_call_s: float) -> None:
    """For nodes that arrive in any order: wait for `least` of them, then a little longer for up to `most`."""

    def enough() -> bool:
        return len(cluster.healthy()) >= least or any(fault.kind == "input" for fault in cluster.faults)

    waited, pause = 0.0, _FIRST_LOOK_S
    while not await cluster.until(enough, min(pause, seconds - waited)):
        waited, pause = waited + min(pause, seconds - waited), min(2 * pause, 30)
        here = [member.name for member in cluster.healthy()]
        state = f"{count(least - len(here), 'node')} of {least}; here: {listed(here) or 'none'}"
        if waited >= seconds:
            summary = f"After {seconds:g} s the job still misses {state}."
            cluster.condemn([Fault("absent", summary, "Start the others with the same --rdzv-endpoint and --rdzv-id.")])
            return
        cluster.view.say(f"waiting for {state} ({waited:.0f} s)")
    if last_call_s and least <= len(cluster.healthy()) < most:
        cluster.view.say(f"enough nodes are here; waiting up to {last_call_s:g} s for more (last_call_timeout)")
        await cluster.until(lambda: len(cluster.healthy()) >= most, last_call_s)


def refuse_twins(cluster: Cluster) -> None:
    seen: dict[str, Member] = {}
    for member in cluster.healthy():
        assert member.inventory
        if (first := seen.setdefault(member.inventory.machine_id, member)) is not member:
            cluster.condemn([twins(first.name, member.name)])


def twins(one: str, other: str) -> Fault:
    fix = "List it once, with all its slots."
    return Fault("input", f"{one} and {other} are the same machine.", fix, hosts=(one, other))


def _absent(member: Member, seconds: float) -> Fault:
    fix = "Check that it was started and can reach this host. --join-timeout sets how long to wait."
    return host_fault("absent", member.name, f"{member.name} did not arrive within {seconds:g} s.", fix)


async def _examine(cluster: Cluster, starter: Starter, absent: list[Member]) -> list[Member]:
    """Put out the absent members whose path is seen to be broken, or say more of those that are already out."""
    if not absent:
        return []
    own_id, present = linux.namespace_id("net"), cluster.healthy()
    here = next((each for each in present if each.inventory and each.inventory.machine_id == own_id), None)
    witnesses = [each for each in present if each is not here][:2]
    called = [*absent[:_MOST_KNOCKS], *witnesses]
    located = zip(called, await asyncio.gather(*map(starter.locate, called)), strict=True)
    places = {member: place for member, place in located if place}
    heard = dict(zip(places, await asyncio.gather(*(knock(*place) for place in places.values())), strict=True))
    # Silence means something only where a host that is known to be up does answer.
    audible = any(heard.get(each) == "ok" for each in witnesses)
    broken = [
        each
        for each in absent
        if not each.inventory
        and heard.get(each, "ok") != "ok"
        and (heard[each] == "small-only" or audible or each.fault)
    ]
    if not broken:
        return []
    question = m.Knock(*map(tuple, zip(*(places[each] for each in broken), strict=True)))
    answers = await cluster.ask(dict.fromkeys(witnesses, question), m.Outcomes, 5)
    everyone = len(broken) >= min(_MOST_KNOCKS, len(cluster.members) - 1)
    for index, member in enumerate(broken):
        reached = [each.name for each, answer in answers.items() if answer.outcomes[index : index + 1] == ("ok",)]
        all_alike = not witnesses and len(broken) > 1 and (heard[member] == "small-only" or everyone)
        fault = _unreachable(member, heard[member], reached, here, ours=all_alike, alone=not witnesses)
        if member.fault:
            cluster.faults.remove(member.fault)
            if member.name in fault.hosts:
                fault = replace(fault, summary=f"{fault.summary}\n{member.fault.summary}")
            member.fault = None
        cluster.lose(member, fault)
    return broken


def _unreachable(
    member: Member, outcome: LinkOutcome, reached_by: list[str], here: Member | None, *, ours: bool, alone: bool
) -> Fault:
    (what, fix), name = MEANINGS[outcome], member.name
    if here and ours:
        summary = f"{here.name} fails with every other host: {what}. The launcher is on it, so they were not checked."
        return Fault("host", summary, f"{fix} Or launch from another host, without this one.", hosts=(here.name,))
    if here and (reached_by or (alone and outcome == "small-only")):
        others = f"{listed(reached_by)} can reach both" if reached_by else "Either of them may be at fault"
        summary = f"{here.name} and {name} cannot reach each other: {what}."
        return Fault("link", summary, f"{others}. {fix}", hosts=(here.name, name), exclude=(name,))
    though = f", though {listed(reached_by)} can reach it" if reached_by else ""
    return host_fault("host", name, f"{name} cannot be reached from the launcher's host{though}: {what}.", fix)
