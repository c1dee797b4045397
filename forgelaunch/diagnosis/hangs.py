"""The verdict on a stalled job: the wait-for graph's suspects in words, and ranks that cannot meet at their store."""

import collections
import ipaddress
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from forgelaunch.diagnosis import signatures, stacks
from forgelaunch.diagnosis.waits import Parties, Reason, Suspects, WaitGraph, is_waiting
from forgelaunch.protocol.evidence import Doing, Operation, Progress, Snapshot
from forgelaunch.protocol.fault import DEBUGGER_FIX, Fault, FaultKind, rank_fault
from forgelaunch.text import count, listed, ranks_text

_SAME_ORDER = "Every rank of a group must issue the same collectives, with the same sizes and in the same order."
EARLY_FIX = "Every rank must take part in every collective. Look for a return or an exit that only some ranks reach."
_EVERY_GROUP = "Every rank must make every call of new_group, in the same order, whether or not it is a member."
_SAME_MEMBERS = "Every rank must give a call of new_group the same ranks, whether or not it is a member."
_DESTRUCTOR = "If that call's work is done, DDP may have deadlocked with gloo: delete it before destroy_process_group."
_CHECK_GPU = "Look for a kernel that never ends, and for Xid errors in the host's kernel log."
_TIMING = (
    "To learn whose GPU is stuck, run with TORCH_NCCL_ENABLE_TIMING=1, which records when each GPU starts a collective."
)
_STATES = {
    "stopped": ("stopped (by SIGSTOP or a debugger)", "SIGCONT lets it go on, as does a debugger that detaches."),
    "silent": ("holding the GIL", "The stack shows the call that does not return."),
    "exiting": ("stuck while exiting", "Look for a thread or an exit handler that does not end."),
}
_DOINGS: dict[Doing, tuple[str, str]] = {
    "input": (
        "waiting for a DataLoader",
        "Look at the dataset's code, and at the disk that it reads. With num_workers=0 it runs in the rank itself.",
    ),
    "compiling": ("compiling", "Allow for that in the time-outs. --compile-cache saves later starts the work."),
    "debugger": ("at a breakpoint", DEBUGGER_FIX),
    "output": ("blocked on its output", "Whatever it writes to has stopped reading."),
}
EXPLAINED: tuple[Doing, ...] = ("compiling", "debugger", "output")
"""A job that waits for one of these is not hung."""

SECOND_INIT = (
    "The script calls init_process_group a second time, and so may read stale keys of the first from the store."
)
SECOND_INIT_FIX = (
    "Initialise once, and make further groups with new_group. Or give each call a store of its own: "
    "init_process_group(store=PrefixStore(NAME, store), ...)."
)
_OWN_ADDRESS_FIX = "Leave MASTER_ADDR and MASTER_PORT as the launcher sets them, and give no tcp:// address."


def blame(snapshots: Sequence[Snapshot], seconds: float) -> Fault:
    """Why the job has stood still for `seconds`. It names no rank if no operation was recorded, and all wait alike."""
    if stale := _stale_lock(snapshots, seconds):
        return stale
    graph = WaitGraph(snapshots)
    suspects = graph.suspects()
    if suspects is None and not graph.waiters and (doing := common_doing(snapshots)):
        words, fix = _DOINGS[doing]
        ranks = [each.rank for each in snapshots if each.progress.doing]
        summary = (
            f"No collective has completed for {seconds:.0f} s, and no rank is in a collective: every rank is {words}."
        )
        return Fault(FaultKind.HANG, summary, fix.format(rank=min(ranks)), stacks.in_brief(snapshots))
    if suspects is None:
        calls = _calls(each for each in snapshots if each.rank in graph.waiters)
        how = f"every rank waits in {calls}" if graph.waiters else "no rank is in a collective"
        summary = f"No collective has completed for {seconds:.0f} s, and {how}. No rank stands out."
        return Fault(FaultKind.HANG, summary, "The stacks show where the ranks are.", stacks.in_brief(snapshots))
    if others := graph.waiters - suspects.ranks:
        calls = _calls(each for each in snapshots if each.rank in others)
        ending = f"; {ranks_text(others)} {_verb(others, 'has', 'have')} waited in {calls} for {seconds:.0f} s."
    else:
        ending = f", and the job has stood still for {seconds:.0f} s."
    return describe(suspects, snapshots, ending, seconds)


def describe(suspects: Suspects, snapshots: Sequence[Snapshot], ending: str, stalled_s: float = math.inf) -> Fault:
    """`ending` closes the first sentence, and says what became of the other ranks."""
    said, fix = _wording(suspects, snapshots)
    doubt = "" if suspects.exact else "\nThere is no telling which of them is at fault."
    hosts = {each.rank: each.host for each in snapshots}
    detail = stacks.in_brief(snapshots, suspects.ranks)
    fault = rank_fault(FaultKind.HANG, suspects.ranks, hosts, said + ending + doubt, fix, detail)
    return signatures.with_printed_error(fault, {each.rank: each.printed for each in snapshots}, stalled_s)


def common_doing(snapshots: Iterable[Snapshot]) -> Doing:
    """What all the ranks that wait for no other are doing, if that is known and the same."""
    idle = [each.progress for each in snapshots if each.state != "ended" and not is_waiting(each)]
    doings = set() if all(each.build_lock for each in idle) else {each.doing for each in idle}
    return doings.pop() if len(doings) == 1 else ""


def early_exits(snapshots: Sequence[Snapshot], counted: Collection[int]) -> list[int]:
    """The ranks that have exited while others wait for them. Only those `counted` have reported final counters."""
    found = WaitGraph(snapshots).left_behind(counted)
    if any(each.state == "running" and each.progress.awaits_every_rank for each in snapshots):
        found |= {each.rank for each in snapshots if each.state == "ended" and not each.progress.joined}
    return sorted(found)


def suspected_early_exit(snapshots: Sequence[Snapshot]) -> Fault | None:
    """A warning, for a wait that probably cannot end."""
    if not (ranks := WaitGraph(snapshots).exited_senders()):
        return None
    hosts = {each.rank: each.host for each in snapshots}
    fix = "Nothing was stopped, as the data may be on its way; --hang-timeout would end it."
    return rank_fault(FaultKind.EARLY_EXIT, ranks, hosts, "exited while another rank waits to receive from it.", fix)


def stalled_part(snapshots: Sequence[Snapshot], still: Collection[int]) -> list[Snapshot]:
    """Of the ranks that stand `still`, those that do not wait for a working rank, even through others."""
    graph = WaitGraph(snapshots)
    working = [each.rank for each in snapshots if each.rank not in still]
    # An unrecorded wait may be for anybody.
    unknown = [each.rank for each in snapshots if each.rank in graph.waiters and not each.progress.pending]
    excused = {*working, *unknown, *graph.dependents([*working, *unknown], among=still)}
    part = [each for each in snapshots if each.rank not in excused]
    return part if any(each.rank in graph.waiters for each in part) else []


def stranded(snapshots: Sequence[Snapshot], dead: Collection[int]) -> set[int]:
    """The ranks that are blocked in a collective which, because of the `dead`, can never finish."""
    blocked = {each.rank: each for each in snapshots if each.progress.blocked}
    found = WaitGraph(snapshots).dependents(dead, among=blocked)
    # An unrecorded wait is hopeless if all of the rank's groups have lost a member.
    broken = {group for each in snapshots if each.rank in dead or each.rank in found for group in each.progress.groups}
    unrecorded = (each for each in blocked.values() if dead and not each.progress.pending)
    return found | {each.rank for each in unrecorded if broken.issuperset(each.progress.groups)}


def _wording(suspects: Suspects, snapshots: Sequence[Snapshot]) -> tuple[str, str]:
    """What the suspects do, and what to do about it."""
    ranks, parties = suspects.ranks, suspects.parties
    is_are, has_have = _verb(ranks, "is", "are"), _verb(ranks, "has", "have")
    where = listed((f"{ranks_text(party)} in {_call(op)}" for party, op in parties), 4)
    names = listed(dict.fromkeys(_name(op) for _, op in parties), 3)
    untimed = any(op.state == "scheduled" for _, op in parties)
    match suspects.reason:
        case Reason.NOT_STARTED:
            return f"{has_have} a GPU that is stuck before {names}: it was issued, and never started", _CHECK_GPU
        case Reason.MISMATCH:
            rest = " from the rest" if any(party - ranks for party, _ in parties) else ""
            return f"{is_are} in different collectives{rest} ({where})", f"{_SAME_ORDER} {_cure(parties)}"
        case Reason.SKIPPED_GROUP:
            made = collections.defaultdict(list)
            for each in snapshots:
                made[each.progress.groups_made - 1].append(each.rank)
            calls = listed(f"{ranks_text(party)}: {count(times, 'call')}" for times, party in sorted(made.items()))
            return f"{has_have} not called new_group as often as the others ({calls})", _EVERY_GROUP
        case Reason.OTHER_MEMBERS:
            sides = listed(f"{ranks_text(party)}: {op.operation}" for party, op in parties)
            return f"{has_have} given new_group other members than the rest ({sides})", _SAME_MEMBERS
        case Reason.DEADLOCK:
            # A stuck GPU that has yet to take a small message looks like a circle of sends and receives.
            doubtful = untimed and any(op.peer is not None for _, op in parties)
            fix = f"{_SAME_ORDER} A stuck GPU can look the same. {_TIMING}" if doubtful else _SAME_ORDER
            return f"{is_are} in a circle of ranks that wait for each other ({where})", fix
        case Reason.UNFINISHED:
            fix = f"A GPU may be stuck. {_TIMING}" if untimed else "Look at their GPUs, and at the path between them."
            return f"{is_are} in {names}, which does not finish though no rank is missing from it", fix
    states = {each.state for each in snapshots if each.rank in ranks}
    fix = f"The stack shows where it is. {_SAME_ORDER}"
    if states == {"ended"}:
        return f"{has_have} already exited", EARLY_FIX
    if states == {"silent"} and any(each.state == "ended" for each in snapshots):
        return f"{is_are} {_STATES['silent'][0]}", f"{_STATES['silent'][1]} {_DESTRUCTOR}"
    doing = common_doing(each for each in snapshots if each.rank in ranks)
    if known := (_STATES.get(states.pop()) if len(states) == 1 else None) or _DOINGS.get(doing):
        return f"{is_are} {known[0]}", known[1].format(rank=min(ranks))
    if suspects.reason is Reason.STALLED:
        return f"{has_have} stalled", fix
    joining = any(each.progress.waiting == "init_process_group" for each in snapshots)
    if joining:
        return f"{has_have} not reached init_process_group", "The stack shows where it is. Every rank must call that."
    return f"{has_have} not reached the collective", fix


def _cure(parties: Parties) -> str:
    """The usual one."""
    names = {op.operation.removeprefix("a smaller ") for _, op in parties}
    if len(names) == 1 and "gather" in min(names):
        return "Pad the tensors to one length, or use all_gather_object."
    if names == {"broadcast"}:
        return "Give all the sender's size, or use broadcast_object_list. The sender's stack may show a later line."
    unused = " With DDP, a parameter that some ranks leave unused does this too: set find_unused_parameters=True."
    return "Look for one that only some ranks reach, as under `if rank == 0`." + unused * (names == {"all_reduce"})


def _stale_lock(snapshots: Sequence[Snapshot], seconds: float) -> Fault | None:
    """If all ranks that wait for no other wait for a build, which none of them is making."""
    locks = [each.progress.build_lock for each in snapshots if each.state != "ended" and not is_waiting(each)]
    if not (locks and all(locks)):
        return None
    summary = f"The job has waited for {seconds:.0f} s for a build lock that none of its ranks holds: {min(locks)}"
    fix = "A build that was stopped leaves its lock behind. Unless another job is building there, delete that file."
    return Fault(FaultKind.HANG, summary, fix, stacks.in_brief(snapshots))


def _verb(ranks: Collection[int], singular: str, plural: str) -> str:
    return singular if len(ranks) == 1 else plural


def _name(op: Operation) -> str:
    if op.peer is not None:
        return f"{op.operation} {'to' if op.operation == 'send' else 'from'} rank {op.peer}"
    if not op.group or op.state == "connecting":
        return op.operation
    return f"{op.operation} #{op.number} of group {op.group.partition('/')[0]}"


def _call(op: Operation) -> str:
    return _name(op) if op.elements is None else f"{_name(op)} with {count(op.elements, f'{op.dtype} element')}"


def _calls(waiters: Iterable[Snapshot]) -> str:
    names = (each.progress.pending[0].operation if each.progress.pending else each.progress.waiting for each in waiters)
    return listed(dict.fromkeys(map(call_text, filter(None, names))), 3) or "a collective"


def call_text(call: str) -> str:
    """Of an isend or an irecv on gloo, all that is seen is the call of wait()."""
    return "an asynchronous call" if call == "wait" else call


def with_stacks(fault: Fault, hang: Fault) -> Fault:
    """A fault of the network that explains `hang`."""
    return replace(fault, summary=f"{fault.summary} The job hangs on it.", detail=hang.detail)


def hopeless_join(progress: Mapping[int, Progress], machines: Mapping[int, str]) -> Fault | None:
    """Whether a rank looks for rank 0's store on a machine that is not rank 0's. `machines` has every rank."""
    if progress.get(0, Progress()).waiting != "init_process_group":
        return None
    for rank, each in progress.items():
        call = each.store_call
        is_of_whole_job = call is not None and (call.rank, call.size) == (rank, len(machines))
        if call and is_of_whole_job and _is_loopback(call.host) and machines[rank] != machines[0]:
            summary = f"The script has set its own address for the store, {call.address}. On each host that means "
            return Fault(FaultKind.HANG, summary + "the host itself, so the ranks cannot meet.", _OWN_ADDRESS_FIX)
    return None


def suspicious_join(progress: Mapping[int, Progress]) -> Fault | None:
    """A warning, for ranks that have waited for some time."""
    calling = {rank: each.store_call for rank, each in progress.items() if each.store_call}
    if calling:
        addresses = listed(dict.fromkeys(call.address for call in calling.values()), 3)
        summary = (
            f"The script has set its own address for the store, and {ranks_text(calling)} found none at {addresses}."
        )
        return Fault(FaultKind.HANG, summary, _OWN_ADDRESS_FIX)
    rejoining = any(each.rejoining and each.waiting == "init_process_group" for each in progress.values())
    if rejoining and all(each.waiting for each in progress.values()):
        return Fault(FaultKind.HANG, f"Every rank waits. {SECOND_INIT}", SECOND_INIT_FIX)
    return None


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
