"""From snapshots of a stalled job to the ranks that the others are waiting for."""

import collections
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from forgelaunch.diagnosis.culprits import rank_fault
from forgelaunch.diagnosis.evidence import Pending, Snapshot
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.text import last_lines, listed, ranks_text

_MOST_STACKS = 4
_STACK_LINES = 16
_FIX = "The stack shows where it is. Every rank of a group must issue the same collectives in the same order."


def is_waiting(each: Snapshot) -> bool:
    """What a stopped or silent rank last said is out of date."""
    return each.state in ("running", "exiting") and bool(each.progress.waiting)


def blame(snapshots: Sequence[Snapshot], seconds: float, gave_up: Collection[int] = (), how: str = "") -> Fault:
    """`gave_up` holds the ranks that wait no longer, and `how` says why. The fault names no rank if all wait alike."""
    hosts = {each.rank: each.host for each in snapshots}
    waiters = [each for each in snapshots if is_waiting(each) or each.rank in gave_up]
    waiting = {each.rank for each in waiters}
    idle = [each for each in snapshots if each.rank not in waiting]
    culprits, said = _awaited(idle, waiters) or _out_of_step(waiters) or _stuck(snapshots, waiters) or ([], "")
    detail = stacks(snapshots, first=[each.rank for each in culprits])
    others = waiting - {each.rank for each in culprits}
    if not culprits:
        how = f"every rank waits in {_calls(waiters)}" if waiters else "no rank is in a collective"
        summary = f"No collective has completed for {seconds:.0f} s, and {how}. No rank stands out."
        return Fault("hang", summary, "The stacks show where the ranks are.", detail)
    if gave_up:
        said += f"; {ranks_text(others)} {how}."
    elif others:
        calls = _calls(each for each in waiters if each.rank in others)
        said += f"; {ranks_text(others)} {'has' if len(others) == 1 else 'have'} waited in {calls} for {seconds:.0f} s."
    else:
        said += f", and the job has stood still for {seconds:.0f} s."
    return rank_fault("hang", (each.rank for each in culprits), hosts, said, _FIX, detail)


def deserters(snapshots: Sequence[Snapshot], counted: Collection[int]) -> list[int]:
    """The ranks that have exited while others wait for them. Only those `counted` have reported final counters."""
    waiters = [each for each in snapshots if each.state == "running" and each.progress.waiting]
    joining = any(each.progress.waiting == "init_process_group" for each in waiters)
    wanted = {(pending.group, pending.number) for each in waiters for pending in each.progress.pending}

    def is_awaited(each: Snapshot) -> bool:
        behind = each.rank in counted and any(each.progress.groups.get(group, n) < n for group, n in wanted)
        return behind or (joining and not each.progress.joined)

    return [each.rank for each in snapshots if each.state == "ended" and is_awaited(each)]


def stalled_part(snapshots: Sequence[Snapshot], still: Collection[int]) -> list[Snapshot]:
    """Of the ranks that stand `still`, those that do not wait for a working rank, even through others."""
    part = [each for each in snapshots if each.rank in still]
    while True:
        inside = {each.rank for each in part}
        working = {group for each in snapshots if each.rank not in inside for group in each.progress.groups}
        kept = [each for each in part if not is_waiting(each) or _waits_only_outside(each, working)]
        if len(kept) == len(part):
            return part if any(map(is_waiting, part)) else []
        part = kept


def stacks(snapshots: Iterable[Snapshot], first: Collection[int] = (), most: int | None = _MOST_STACKS) -> str:
    """Each distinct stack once, under the ranks that have it. Culprits lead, then the rarer stacks."""
    alike: dict[str, list[int]] = {}
    stopped = set()
    for each in snapshots:
        if each.stack:
            alike.setdefault(each.stack, []).append(each.rank)
        if each.state == "stopped":
            stopped.add(each.rank)
    leading = set(first)
    ordered = sorted(alike.items(), key=lambda item: (leading.isdisjoint(item[1]), len(item[1])))
    parts = []
    for stack, ranks in ordered[:most]:
        main, *threads = stack.split("Another thread:\n")
        exiting = "in _shutdown" in main or not main.strip()
        shown = stack if most is None else last_lines(main, _STACK_LINES)
        if most is not None and exiting and threads:  # the main thread only waits for the others
            shown = "\n".join(last_lines(thread, _STACK_LINES // 2) for thread in threads[:3])
        parts.append(f"Stack of {ranks_text(ranks)}{', as last seen' if stopped >= set(ranks) else ''}:\n{shown}")
    if most is not None and len(ordered) > most:
        parts.append(f"... and {len(ordered) - most} more; `forgelaunch status --stacks` shows all of a live run's.")
    return "\n".join(parts)


def _waits_only_outside(each: Snapshot, groups: set[str]) -> bool:
    return bool(each.progress.pending) and groups.isdisjoint(pending.group for pending in each.progress.pending)


def _awaited(idle: list[Snapshot], waiters: list[Snapshot]) -> tuple[list[Snapshot], str] | None:
    """Ranks that wait for nothing, while a group of theirs waits for them."""
    wanted: dict[str, int] = {}
    for each in waiters:
        for pending in each.progress.pending:
            wanted[pending.group] = max(pending.number, wanted.get(pending.group, 0))
    behind = [each for each in idle if any(each.progress.groups.get(g, n) < n for g, n in wanted.items())]
    # Without a recorder, and in send or recv, only the plain counts say who is behind.
    found = behind or _lagging(idle, [*idle, *waiters]) or (idle if waiters else [])
    frozen = [each for each in found if each.state == "stopped"]
    found = frozen if frozen and not behind else [each for each in found if each.state != "ended"] or found
    if not found:
        return None
    joining = any(each.progress.waiting == "init_process_group" for each in waiters)
    return found, _state_text(
        found, "has not reached init_process_group" if joining else "has not reached the collective"
    )


def _lagging(some: list[Snapshot], everyone: list[Snapshot]) -> list[Snapshot]:
    furthest: dict[str, int] = {}
    for each in everyone:
        for group, number in each.progress.groups.items():
            furthest[group] = max(number, furthest.get(group, 0))
    return [each for each in some if any(n < furthest[group] for group, n in each.progress.groups.items())]


def _out_of_step(waiters: list[Snapshot]) -> tuple[list[Snapshot], str] | None:
    """All wait, but not in the same collective. The largest party is taken to be right; on a tie all are named."""

    def place(each: Snapshot) -> Pending:
        return each.progress.pending[0] if each.progress.pending else Pending("", 0, each.progress.waiting)

    known = [each for each in waiters if place(each).operation]
    recorded = [each for each in known if each.progress.pending]
    parties = collections.Counter(map(place, known))
    # Separate groups may each be stuck for an outside reason; they disagree only if they share ranks.
    groups = {pending.group for pending in parties}
    overlap = len(parties) > len(groups) or len(recorded) < len(known)
    if len(parties) < 2 or not (overlap or any(len(groups & each.progress.groups.keys()) > 1 for each in recorded)):
        return None
    (largest, size), (_, runner_up) = parties.most_common(2)
    odd = [each for each in known if place(each) != largest or size == runner_up]
    words = [
        f"{ranks_text(each.rank for each in known if place(each) == party)} in {_name(party)}" for party in parties
    ]
    tie = ", and there is no telling which is right" if size == runner_up else ""
    return odd, f"{'is' if len(odd) == 1 else 'are'} in different collectives from the rest ({listed(words, 4)}){tie}"


def _stuck(snapshots: Sequence[Snapshot], waiters: list[Snapshot]) -> tuple[list[Snapshot], str] | None:
    found = [] if waiters else [each for each in snapshots if each.state in ("stopped", "silent", "exiting")]
    return (found, _state_text(found, "has stalled")) if found else None


def _state_text(culprits: list[Snapshot], otherwise: str) -> str:
    states = {each.state for each in culprits}
    text = {
        "stopped": "is stopped (by SIGSTOP or a debugger)",
        "silent": "is holding the GIL",
        "exiting": "is stuck while exiting",
        "ended": "has already exited",
    }.get(states.pop() if len(states) == 1 else "", otherwise)
    return text if len(culprits) == 1 else text.replace("is ", "are ", 1).replace("has ", "have ", 1)


def _name(pending: Pending) -> str:
    return f"{pending.operation} #{pending.number} of group {pending.group}" if pending.group else pending.operation


def _calls(waiters: Iterable[Snapshot]) -> str:
    names = (each.progress.pending[0].operation if each.progress.pending else each.progress.waiting for each in waiters)
    return listed(dict.fromkeys(filter(None, names)), 3) or "a collective"


def with_stacks(fault: Fault, hang: Fault) -> Fault:
    """A fault of the network that explains `hang`."""
    return replace(fault, summary=f"{fault.summary} The job hangs on it.", detail=hang.detail)
