"""The first cause in a log of stock torchrun's. Its own "root cause" is only the first failure that it noticed."""

import collections
import re
import signal
from collections.abc import Collection, Mapping
from dataclasses import replace

from forgelaunch import linux
from forgelaunch.diagnosis import exits, failures, hangs, signatures
from forgelaunch.diagnosis.replicas import minority
from forgelaunch.diagnosis.stacks import fold_frames, library_of
from forgelaunch.diagnosis.torchrun_log import LoggedRank, PrintedTraceback, TorchrunLog
from forgelaunch.protocol.evidence import Exited, RankResult, ScriptEnded
from forgelaunch.protocol.fault import Fault, FaultKind, Scope, about_ranks, who
from forgelaunch.text import ending_text, listed, ranks_text

_UNNAMED = "an unnamed host"
_RUN_AGAIN = "To learn more, run it again with `forgelaunch run` in place of `torchrun`, or under `forgelaunch wrap`."
_FOR_A_HANG = "Run it again with `forgelaunch run --hang-timeout 10m`, which shows each rank's stack."
_KILLED_FIX = "The kernel does that when memory runs out. Look at `dmesg` on that host, or at the job's `sacct`."
_CRASH_FIX = "`forgelaunch run`, or PYTHONFAULTHANDLER=1, shows the line at which it crashed."
_MOST_LINES_TO_DIE = 100  # of other output, between a fatal traceback and torchrun's word of that worker's end
_FRAME = re.compile(r' +File "(.*)", line (\d+)')
_COLLECTIVE = re.compile(r'distributed_c10d\.py", line \d+, in (\w+)')
_SLURMS = {"oom": FaultKind.OOM, "NODE FAILURE": FaultKind.LOST, "TIME LIMIT": FaultKind.TIMEOUT}


def explain(log: TorchrunLog) -> Fault | None:
    """None if the log shows no failure."""
    _place_deaths(log)
    results = [_result(rank, each, log) for rank, each in sorted(log.ranks.items())]
    failed = [each for each in results if exits.code_of(each)]
    fault: Fault | None
    if any(exits.is_root(each) and _is_told(each, log) for each in failed):
        fault = _own_failure([each for each in results if not exits.is_root(each) or _is_told(each, log)], log)
    else:
        fault = _from_outside(log) or _among_waiters(failed, log) or _without_cause(failed, log)
    if fault is None:
        return None
    hosts, summary = tuple(each for each in fault.hosts if each != _UNNAMED), fault.summary
    summary = summary.replace(f" on {_UNNAMED}", "").replace(f" and {_UNNAMED}", "")
    if any(each.pid for each in log.deaths) and not (log.slurm or any(each.pid for each in log.ranks.values())):
        summary += "\ntorchrun's closing summary is missing, so it may have restarted the workers, and gone on."
    return replace(fault, summary=summary, hosts=hosts, exclude=fault.exclude if hosts else (), scope=Scope.ATTEMPT)


def _place_deaths(log: TorchrunLog) -> None:
    """One that is in no summary has only its local rank. That is its rank if the log has no rank of another node."""
    summarised = {each.pid for each in log.ranks.values()}
    for death in (each for each in log.deaths[:1] if not each.pid or each.pid not in summarised):
        is_one_node = max(log.ranks, default=0) <= death.others and (log.ranks or not death.pid)
        if is_one_node and (death.code < 0 or log.ranks[death.local_rank].code is None):
            known = log.ranks[death.local_rank]
            known.code, known.local_rank = death.code, death.local_rank
            if death.code in (-signal.SIGKILL, -signal.SIGSEGV):  # any error of its is a later attempt's
                known.error = None


def _result(rank: int, known: LoggedRank, log: TorchrunLog) -> RankResult:
    was_stopped = known.code == -signal.SIGTERM and not _died_first(known, log)
    was_stopped |= (known.source, known.pid) in log.stopped
    # torchrun kills those that will not stop, and only its lines before the summary say which.
    was_stopped |= known.code == -signal.SIGKILL and not (known.is_first or log.deaths)
    error = known.error or (_unowned_error(known, log) if (known.code or 0) > 0 and not was_stopped else None)
    if error and not known.error and _is_long_before_its_end(error, known, log):
        error = None
    ended = ScriptEnded(rank, 1, (error.message,), "\n".join([*error.lines[:-1], error.message])) if error else None
    aborted = log.aborts.get(known.source, "") if (known.code or 0) < 0 else ""
    exited = None if known.code is None else Exited(rank, known.code, was_stopped, log.slurm == "oom", aborted)
    # A rank that dies of a signal prints nothing, and its peers' errors come before torchrun's word of it.
    is_sudden = (known.code or 0) < 0 and not (error or was_stopped or known.watchdog)
    return RankResult(
        rank,
        known.host or _only_host(log),
        0 if is_sudden else error.order if error else known.order,
        ended,
        exited,
        late=was_stopped and not (error or known.watchdog),
        logged=known.watchdog,
        watchdog="aborting" if known.watchdog and not error else "ok",
        abort_due=bool(known.watchdog) and not error,
    )


def _died_first(known: LoggedRank, log: TorchrunLog) -> bool:
    return (
        any(each.pid == known.pid and each.code == known.code for each in log.deaths[:64]) and not log.launchers_error
    )


def _only_host(log: TorchrunLog) -> str:
    """A rank that is in no summary shares the host of those in its torchrun's, if there is only one."""
    hosts = {each.host for each in log.ranks.values() if each.host} if len(log.ranks) < 256 else set()
    return hosts.pop() if len(hosts) == len(log.deaths) == 1 else _UNNAMED


def _unowned_error(known: LoggedRank, log: TorchrunLog) -> PrintedTraceback | None:
    """An error has no prefix until its rank has joined. It is then the last that the rank's torchrun has shown."""
    own = [each for each in log.unowned if each.local_rank in (None, known.local_rank)]
    own = [each for each in own if not known.source or each.source == known.source or each.local_rank is not None]
    return own[-1] if own and known.code == 1 else None


def _is_long_before_its_end(error: PrintedTraceback, known: LoggedRank, log: TorchrunLog) -> bool:
    """Then the script may have caught it, and on any rank."""
    deaths = (each for each in log.deaths[:64] if each.pid == known.pid)
    return any(each.line_number - error.line_number > _MOST_LINES_TO_DIE for each in deaths)


def _is_told(result: RankResult, log: TorchrunLog) -> bool:
    """With its output elsewhere, a rank that exits with 1 or aborts may as well have been waiting for another."""
    if result.script_ended or result.logged or not result.exited:
        return True
    if result.exited.code == -signal.SIGABRT:
        return bool(result.exited.stderr)
    return result.exited.code != 1 or any(each.error for each in log.ranks.values()) or _has_printed(result, log)


def _has_printed(result: RankResult, log: TorchrunLog) -> bool:
    """The output of its torchrun's workers is in the log, so it would have shown why it waited."""
    return _unowned_error(log.ranks[result.rank], log) is not None


def _own_failure(results: list[RankResult], log: TorchrunLog) -> Fault:
    fault = failures.blame(results, [], "").fault
    first = next((each for each in results if each.rank in fault.ranks), None)
    if first and exits.killed_by(first) == signal.SIGKILL and fault.kind == FaultKind.KILLED:
        return replace(fault, fix=_KILLED_FIX)
    if first and exits.killed_by(first) in linux.CRASH_SIGNALS:
        return replace(fault, kind=FaultKind.CRASH, fix=fault.fix or ("" if fault.detail else _CRASH_FIX))
    if first and not first.script_ended and (earlier := _unowned_error(log.ranks[first.rank], log)):
        printed = fold_frames("\n".join(earlier.lines))
        return replace(fault, detail=f"This came well before, has no rank, and may have been caught:\n{printed}")
    return fault


def _from_outside(log: TorchrunLog) -> Fault | None:
    """A time limit that ends a job whose ranks have timed out is no cause."""
    if log.slurm and not (log.slurm == "TIME LIMIT" and any(each.watchdog for each in log.ranks.values())):
        reason = "it ran out of memory" if log.slurm == "oom" else log.slurm.lower()
        fixes = {
            "oom": "Use less host memory, or raise --mem.",
            "TIME LIMIT": f"Raise --time, unless it hung. {_FOR_A_HANG}",
        }
        kind = _SLURMS.get(log.slurm, FaultKind.KILLED)
        fix, detail = fixes.get(log.slurm, "Look at the job's `sacct`."), log.srun and f"srun says: {log.srun}"
        return Fault(kind, f"SLURM has ended the job: {reason}.", fix, detail)
    if log.launchers_error and not log.deaths and not any(each.watchdog for each in log.ranks.values()):
        is_signal = "SignalException" in log.launchers_error
        summary = "torchrun was told to stop" if is_signal else "torchrun itself has failed"
        fix = (
            signatures.explain(log.launchers_error) or "Give the logs of all the nodes, since another may be the cause."
        )
        return Fault(FaultKind.KILLED if is_signal else FaultKind.TORCHRUN, f"{summary}: {log.launchers_error}", fix)
    return None


def _among_waiters(failed: list[RankResult], log: TorchrunLog) -> Fault | None:
    """No rank has failed by itself. The culprit is one that is somewhere else, or the only one that did not wait."""
    roles = {each.rank: exits.role_of(each) for each in failed if not exits.is_root(each)}
    if not roles:
        return None
    size = _least_size(log)
    hosts = dict.fromkeys(range(size), _UNNAMED) | {rank: each.host or _UNNAMED for rank, each in log.ranks.items()}
    silent, first = (
        sorted(hosts.keys() - roles.keys()),
        min((each for each in failed if each.rank in roles), key=lambda each: each.order),
    )
    detail = f"Rank {first.rank} ended with:\n{exits.describe_exit(first, '')[3] or exits.error_text(first)}"
    if not silent and (odd := _elsewhere(roles, log, hosts) or _not_started(log, hosts)):
        return replace(odd, detail=detail)
    timed_out = "timeout" in roles.values()
    is_certain = len(silent) == 1 and len(roles) == len(failed) and "mismatch" not in roles.values()
    if is_certain and (found := _the_silent_one(silent[0], roles, log, hosts, timed_out=timed_out)):
        return replace(found, detail=detail)
    if "mismatch" in roles.values():
        summary = "The ranks differ in a collective, and the log does not show which is the odd one."
        return Fault(
            FaultKind.ERROR, summary, f"{signatures.explain(exits.error_text(first))} {_RUN_AGAIN}".strip(), detail
        )
    what = "timed out waiting for another rank" if timed_out else "lost the connection to another rank"
    unheard = (
        f"\nIt has no error from {ranks_text(silent)}. Give every node's log, if there are more." if silent else ""
    )
    summary = f"The log lacks the cause: {ranks_text(roles)} only {what}.{unheard}"
    return Fault(
        FaultKind.HANG if timed_out else FaultKind.ERROR, summary, _FOR_A_HANG if timed_out else _RUN_AGAIN, detail
    )


def _least_size(log: TorchrunLog) -> int:
    """Older versions give only the process ids of the workers that they stop. A restart would count those twice."""
    summarised = {(each.source, each.pid) for each in log.ranks.values() if each.pid}
    has_restarted = not {each.pid for each in log.deaths} <= {pid for _, pid in summarised}
    counted = log.deaths[0].others + 1 if has_restarted else len(summarised | log.stopped)
    return max(log.least_size, max(log.ranks) + 1, counted)


def _the_silent_one(
    rank: int, waiters: Collection[int], log: TorchrunLog, hosts: Mapping[int, str], *, timed_out: bool
) -> Fault | None:
    known, subject = log.ranks.get(rank, LoggedRank()), who([rank], hosts)
    # torchrun names every worker that still ran when it stopped them. Older versions only count them.
    uncounted = len(log.stopped) + len(log.deaths) > len(waiters)
    has_summary = any(each.code is not None for each in log.ranks.values())
    has_left = has_summary and known.code is None and not known.is_alive and not uncounted
    if has_left:
        summary = f"{subject} has left early, or its node's log is missing; {ranks_text(waiters)} still needed it."
        return about_ranks(FaultKind.EARLY_EXIT, summary, hangs.EARLY_FIX, [rank], hosts)
    if timed_out:
        summary = f"{subject} has not reached the collective; {ranks_text(waiters)} timed out waiting."
        return about_ranks(
            FaultKind.HANG, f"{summary}\nThe log does not show where it was.", _FOR_A_HANG, [rank], hosts
        )
    if not has_summary and not log.deaths:
        summary = f"{subject} has ended with no word, and {ranks_text(waiters)} lost the connection to it."
        return about_ranks(
            FaultKind.EXIT,
            summary,
            f"Give torchrun's own output too, which has its status. {_RUN_AGAIN}",
            [rank],
            hosts,
        )
    return None


def _elsewhere(waiters: Collection[int], log: TorchrunLog, hosts: Mapping[int, str]) -> Fault | None:
    """Where all ranks wait in one group, and most of them in the same collective."""
    known = {rank: log.ranks[rank] for rank in waiters}
    if all(each.work for each in known.values()):
        is_comparable = len({each.work[:2] for each in known.values()}) == 1
        places = {rank: f"{each.work[2]} of {each.work[3] or 'some'} elements" for rank, each in known.items()}
        is_comparable &= not any(re.match("SEND|RECV|COALESCED|ALLTOALL", each) for each in places.values())
    else:
        places = {rank: _place(each.error) for rank, each in known.items()}
        is_comparable = all(places.values()) and not any(re.match("i?(send|recv) ", each) for each in places.values())
        # A rank that has got through its part of a collective may wait in the next one, while the culprit's differs.
        is_comparable &= len({each.partition(" ")[0] for each in places.values()}) > 1
    sides = collections.defaultdict(list)
    for rank, place in places.items():
        sides[place].append(rank)
    odd = minority(sides.values())
    if not is_comparable or len(sides) != 2 or len(odd) == len(places):
        return None
    told = listed(f"{ranks_text(ranks)} in {place}" for place, ranks in sorted(sides.items(), key=lambda s: len(s[1])))
    summary = f"{who(odd, hosts)} waited in another collective than the rest: {told}."
    return about_ranks(
        FaultKind.HANG, summary, "Every rank must call the same collectives, with the same sizes.", odd, hosts
    )


def _not_started(log: TorchrunLog, hosts: Mapping[int, str]) -> Fault | None:
    """Every other rank's GPU is inside a collective. Sends and receives are numbered apart, so they do not tell."""
    late = [rank for rank, each in log.ranks.items() if not each.has_started]
    has_transfers = any(not each.work or re.match("SEND|RECV|COALESCED", each.work[2]) for each in log.ranks.values())
    if len(late) != 1 or len(hosts) < 2 or log.ranks[late[0]].has_started is None or has_transfers:
        return None
    summary = f"{who(late, hosts)} has issued the collective, but its GPU never began it, so the others timed out."
    return about_ranks(FaultKind.HANG, summary, "An earlier kernel is stuck there. Look for Xids on it.", late, hosts)


def _place(error: PrintedTraceback | None) -> str:
    """The collective, and the user's line that called it."""
    lines = error.lines if error else []
    own = [frame for frame in map(_FRAME.match, lines) if frame and not library_of(frame[1])]
    call = _COLLECTIVE.search("\n".join(lines))
    return f"{call[1]} at {own[-1][1].rpartition('/')[2]}:{own[-1][2]}" if call and own else ""


def _without_cause(failed: list[RankResult], log: TorchrunLog) -> Fault | None:
    printed = fold_frames("\n".join(log.unowned[-1].lines)) if log.unowned else ""
    if failed:
        first = min(failed, key=lambda each: not _died_first(log.ranks[each.rank], log))
        noticed = f"rank {first.rank} {ending_text(first.exited.code if first.exited else 1)}"
    elif log.deaths:
        noticed = f"a worker with the local rank {log.deaths[0].local_rank} {ending_text(log.deaths[0].code)}"
    elif log.srun:
        summary = f"The log has no word of a failure from torchrun, but srun says: {log.srun}"
        return Fault(FaultKind.EXIT, summary, "Read the lines just before that, and the job's `sacct`.", printed)
    else:
        return None
    if printed and not failed:
        summary = f"A worker raised {log.unowned[-1].message}\nThe log does not show its rank: {noticed}."
        return Fault(FaultKind.ERROR, summary, signatures.explain(log.unowned[-1].message), printed)
    summary = f"The log lacks the cause. torchrun first noticed that {noticed}, which may only have followed another."
    return Fault(FaultKind.EXIT, summary, f"Give the workers' own output too, or the --log-dir. {_RUN_AGAIN}")
