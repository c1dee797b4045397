"""From how all ranks have ended to the first cause. `exits.py` reads each rank's own end."""

import collections
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from forgelaunch.diagnosis import hangs, signatures
from forgelaunch.diagnosis.exits import (
    code_of,
    describe_exit,
    error_text,
    fingerprint_of,
    is_root,
    killed_by,
    module_is_missing,
    ran_out_of_memory,
    role_of,
    trusted_log,
)
from forgelaunch.diagnosis.waits import Reason, Suspects, WaitGraph
from forgelaunch.protocol.evidence import RankResult, Snapshot
from forgelaunch.protocol.fault import Fault, FaultKind, rank_fault, who
from forgelaunch.text import count, last_lines, ranks_text

_BUGS = (FaultKind.ERROR, FaultKind.CRASH, FaultKind.NCCL, FaultKind.OOM, FaultKind.INPUT)
_NVLINK_ERROR = re.compile("uncorrectable NVLink error|over nvlink or a hardware error", re.I)

_IN_BROADCAST = re.compile(r'distributed_c10d\.py", line \d+,? in broadcast$', re.M)
_SHAPE = re.compile(r"(params\[\d+\]) in this process with (.*?) appears not to match")
_COUNT = re.compile(r"Rank (\d+) has (\d+) params, while rank (\d+) has inconsistent (\d+) params")
_MOST_SIDES = 6
_SAME_MODEL_FIX = (
    "Every rank must build the same model. Look for a size or a layer that depends on the rank, or on its data."
)


@dataclass(frozen=True)
class Failure:
    fault: Fault
    exit_code: int
    lasting_error: str = ""
    """What tells the error from others, if it is of a kind that seldom passes."""


def is_bug(fault: Fault) -> bool:
    """Whether the script itself broke, rather than left or was told to."""
    return fault.kind in _BUGS and bool(fault.hosts)


def blame(results: Sequence[RankResult], snapshots: Sequence[Snapshot], nccl_version: str) -> Failure:
    """`results` holds every rank; `snapshots` show them just before they were stopped, where that was needed."""
    failed = sorted((result for result in results if code_of(result)), key=lambda result: result.order)
    roots = [result for result in failed if is_root(result)]
    roots = [result for result in roots if not _follows_a_peer(result, roots)]
    if other_model := _blame_models(results):
        usual = [result.rank for result in failed if result.rank not in other_model.ranks]
        shown = [*usual[:1], *other_model.ranks[: 1 if usual else 2]]
        return Failure(_with_last_stacks(other_model, results, shown), code_of(failed[0]))
    if roots:
        first = min(
            roots, key=lambda result: (role_of(result) != "hardware" and not ran_out_of_memory(result), result.order)
        )
        return _root_failure(first, results, nccl_version)

    first, hosts = failed[0], {result.rank: result.host for result in results}
    if _failed_to_join_again(first):
        _, said, _, detail = describe_exit(first, nccl_version)
        summary = f"{hangs.SECOND_INIT}\n{who([first.rank], hosts)} {said}"
        return Failure(Fault(FaultKind.ERROR, summary, hangs.SECOND_INIT_FIX, detail), code_of(first))
    roles = {result.rank: role_of(result) for result in failed}
    size_errors = [rank for rank, role in roles.items() if role == "mismatch"]
    graph = WaitGraph(snapshots, gave_up=[result.rank for result in failed if not result.late])
    last_words = (result.exited.stderr for result in failed if result.exited and result.rank in size_errors)
    suspects = graph.suspects(size_errors, in_broadcast=any(map(_IN_BROADCAST.search, last_words)))
    timed_out = roles[first.rank] == "timeout"
    if size_errors and not (suspects and suspects.reason is Reason.MISMATCH):
        return _root_failure(next(result for result in failed if result.rank in size_errors), results, nccl_version)

    early = {
        result.rank
        for result in results
        if not code_of(result) and not result.late and (result.script_ended or result.exited)
    }
    named = suspects.ranks if suspects else frozenset()
    if early and (named <= early or not (timed_out or size_errors)):
        return Failure(left_early(named & early or _furthest_behind(early, results), results), code_of(first))
    if suspects and (timed_out or size_errors or _explains_a_lost_peer(suspects)):
        fault = hangs.describe(suspects, snapshots, _what_followed(graph.waiters - named, roles[first.rank]))
        sides = [ranks for ranks, _ in suspects.parties] if suspects.reason is Reason.MISMATCH else []
        unseen = [
            min(ranks) for ranks in sides if not any(each.stacks.main for each in snapshots if each.rank in ranks)
        ]
        return Failure(_with_log(_with_last_stacks(fault, results, unseen), first), code_of(first))

    # Ranks lost touch with each other, and the cause lies outside them.
    _, said, fix, detail = describe_exit(first, nccl_version)
    witnesses = [result.rank for result in failed if trusted_log(result) and roles[result.rank] == "secondary"]
    if 0 < len(witnesses) < len(results):
        doubt = "\nNo rank failed by itself, and the links pass now. The fault may lie at the connection's other end."
        return Failure(rank_fault(FaultKind.NCCL, witnesses, hosts, said + doubt, fix, detail), code_of(first))
    summary = f"{who([first.rank], hosts)} {said}\nNo rank failed by itself, so none is blamed."
    return Failure(Fault(FaultKind.ERROR, summary, fix, detail), code_of(first))


def undiagnosed(results: Sequence[RankResult]) -> Failure:
    """For when `blame` itself has failed."""
    first = min((result for result in results if code_of(result)), key=lambda result: result.order)
    said = f"was the first to fail, with status {code_of(first)}."
    return Failure(rank_fault(FaultKind.EXIT, [first.rank], {first.rank: first.host}, said), code_of(first))


def _root_failure(first: RankResult, results: Sequence[RankResult], nccl_version: str) -> Failure:
    hosts, fingerprint = {result.rank: result.host for result in results}, fingerprint_of(first)
    same = [result.rank for result in results if code_of(result) and fingerprint_of(result) == fingerprint]
    kind, said, fix, detail = describe_exit(first, nccl_version)
    fault = rank_fault(kind, same, hosts, said, fix, detail, avoidable=role_of(first) == "hardware")
    seldom_passes = bool(first.script_ended and first.script_ended.seldom_passes) or module_is_missing(first)
    # With its numbers, since another file may have failed to load each time.
    lasting_error = repr((fingerprint, first.script_ended.errors)) if seldom_passes and first.script_ended else ""
    return Failure(_with_bystanders(_with_printed(fault, results), results), code_of(first), lasting_error)


def _follows_a_peer(result: RankResult, roots: Sequence[RankResult]) -> bool:
    """A GPU that reads a dead peer's memory gets the error of a broken NVLink. News of a crash can be slow."""
    others = (each for each in roots if not _NVLINK_ERROR.search(error_text(each)))
    is_its = bool(_NVLINK_ERROR.search(error_text(result)))
    return is_its and any(each.order < result.order or killed_by(each) for each in others)


def _with_last_stacks(fault: Fault, results: Sequence[RankResult], ranks: Collection[int]) -> Fault:
    """Of ranks that had died before they could be looked at. The culprits' lead."""
    detail = fault.detail
    for result in (result for result in results if result.rank in ranks and code_of(result)):
        if words := describe_exit(result, "")[3]:
            stack = f"Rank {result.rank} ended with:\n{words}"
            detail = f"{stack}\n{detail}" if result.rank in fault.ranks else f"{detail}\n{stack}"
    return replace(fault, detail=detail.strip("\n"))


def _failed_to_join_again(result: RankResult) -> bool:
    """A stale key holds the address of a peer's earlier group, where nobody listens any more."""
    ended = result.script_ended
    if ended is None or not ended.progress.rejoining or "in init_process_group" not in ended.traceback:
        return False
    return role_of(result) == "secondary"


def _explains_a_lost_peer(suspects: Suspects) -> bool:
    """When connections break, ranks that are merely elsewhere are no explanation, unless one stands out."""
    return suspects.reason is not Reason.UNFINISHED and len(suspects.ranks) == 1


def _what_followed(others: Collection[int], first_role: str) -> str:
    if first_role == "mismatch":
        return ", and a rank received more data than it expected."
    if first_role == "timeout":
        return f"; {ranks_text(others)} timed out waiting." if others else ", and torch's time-out has passed."
    return f"; {ranks_text(others)} lost the connection to it." if others else ", and a connection broke."


def _with_log(fault: Fault, result: RankResult) -> Fault:
    if not (logged := trusted_log(result)):
        return fault
    return replace(fault, detail=f"{fault.detail}\nRank {result.rank} logged:\n{last_lines(logged, 6)}")


def left_early(ranks: Collection[int], results: Sequence[RankResult]) -> Fault:
    hosts = {result.rank: result.host for result in results}
    said = "exited early, with status 0, while the others were still waiting in a collective."
    return _with_printed(rank_fault(FaultKind.EARLY_EXIT, ranks, hosts, said, hangs.EARLY_FIX), results)


def _with_printed(fault: Fault, results: Sequence[RankResult]) -> Fault:
    return signatures.with_printed_error(fault, {result.rank: result.printed for result in results})


def _furthest_behind(early: Collection[int], results: Sequence[RankResult]) -> list[int]:
    """Of several ranks that exited well, some may simply have finished."""
    ticks = {result.rank: result.script_ended.progress.ticks if result.script_ended else 0 for result in results}
    least = min(ticks[rank] for rank in early)
    return [rank for rank in early if ticks[rank] == least]


def _with_bystanders(fault: Fault, results: Sequence[RankResult]) -> Fault:
    culprits = set(fault.ranks)
    others = [result for result in results if result.rank not in culprits]
    followed = [result.rank for result in others if code_of(result)]
    stopped = [result.rank for result in others if not code_of(result) and result.late]
    parts = [f"{ranks_text(followed)} failed after it"] if followed else []
    parts += [f"{ranks_text(stopped)} {'was' if len(stopped) == 1 else 'were'} stopped"] if stopped else []
    return replace(fault, summary=f"{fault.summary}\nBystanders: {'; '.join(parts)}.") if parts else fault


def _blame_models(results: Sequence[RankResult]) -> Fault | None:
    """None unless DDP has refused the models of a job in which it spans all ranks."""
    errors = {result.rank: "".join(result.script_ended.errors) for result in results if result.script_ended}
    models: dict[int, str] = {}
    for rank, error in errors.items():
        if shape := _SHAPE.search(error):
            models[rank] = f"{shape[1]} with {shape[2]}"
        elif (counts := _COUNT.search(error)) and int(counts[1]) == rank:  # else they are those of a smaller group
            models |= {rank: count(int(counts[2]), "parameter"), int(counts[3]): count(int(counts[4]), "parameter")}
    if len(results) == len(models) + 1 and models and 0 not in models:
        models[0] = "other sizes"
    sides = collections.defaultdict(list)
    for rank, model in sorted(models.items()):
        sides[model].append(rank)
    if len(models) < len(results) or len(sides) < 2:
        return None
    largest, runner_up, *_ = sorted(sides.values(), key=len, reverse=True)
    is_tie = len(largest) == len(runner_up)
    odd = models.keys() - (() if is_tie else largest)
    which = "; ".join([f"{ranks_text(ranks)}: {model}" for model, ranks in sides.items()][:_MOST_SIDES])
    said = "gave DDP different models" if is_tie else "gave DDP another model than the rest"
    return rank_fault(
        FaultKind.ERROR, odd, {each.rank: each.host for each in results}, f"{said} ({which}).", _SAME_MODEL_FIX
    )
