"""From how each rank ended to the first cause."""

import re
import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from forgelaunch.diagnosis import hangs, joining, models, printed, signatures
from forgelaunch.diagnosis.culprits import rank_fault, who
from forgelaunch.diagnosis.evidence import RankResult, Snapshot
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.diagnosis.folding import folded, library_of
from forgelaunch.diagnosis.waits import Reason, Suspects, WaitGraph
from forgelaunch.linux import NOTICE_SIGNALS, STOP_SIGNALS
from forgelaunch.text import ending_text, last_lines, ranks_text

_TRACEBACK_LINES, _HEADLINE = 60, 300
_OWN_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)  # writing the core takes a while
_NOT_ROOTS = ("timeout", "secondary", "mismatch")
_BUGS = (FaultKind.ERROR, FaultKind.CRASH, FaultKind.NCCL, FaultKind.OOM, FaultKind.INPUT)
_OUR_FRAME = re.compile(r'^  File ".*/forgelaunch/worker/\w+\.py", line.*\n?', re.M)
_NVLINK_ERROR = re.compile("uncorrectable NVLink error|over nvlink or a hardware error", re.I)
_LOADERS_ERROR = re.compile(r"Caught \w+ in (DataLoader worker process|pin memory thread)")
_LOADERS_DEATH = re.compile(r"DataLoader worker \(pid.*|Unexpected [\w -]+ encountered in worker.*")
_LOADER_HAS_DIED, _LOADERS_DEATH_S = "DataLoader worker (pid", 10.0
_BROKEN_PIPES = ("ConnectionResetError", "ConnectionRefusedError", "EOFError", "FileNotFoundError")


@dataclass(frozen=True)
class Failure:
    fault: Fault
    exit_code: int
    lasting_error: str = ""
    """What tells the error from others, if it is of a kind that seldom passes."""


def code_of(result: RankResult) -> int:
    """The status that the rank chose or was dealt, leaving out the effect of our own signals. 0 if it has none."""
    if result.abort_due:
        return 128 + signal.SIGABRT
    exited, chosen = result.exited, result.script_ended.code if result.script_ended else 0
    if exited is None or (exited.stopped and -exited.code in (*STOP_SIGNALS, signal.SIGKILL)):
        return chosen
    return exited.code if exited.code >= 0 else 128 - exited.code


def role_of(result: RankResult) -> str:
    """`hardware`, `timeout`, `secondary`, `mismatch`, or `root` for everything else."""
    known = signatures.find(_words(result))
    if known and known.role == "hardware":
        return known.role
    # Once its communicator is aborted a rank runs on with garbage, and may die of anything.
    if logged := _trusted_log(result):
        known = signatures.find(logged) or known
    elif result.watchdog == "aborting" and not known:
        return "timeout"
    return known.role if known and known.role != "wrapper" else "root"


def is_root(result: RankResult) -> bool:
    """Whether the rank failed by itself. What it did once told to stop is no cause, but news of a crash can be slow."""
    provoked = result.late and (
        result.exited is None or (result.exited.stopped and -result.exited.code not in _OWN_CRASHES)
    )
    return bool(code_of(result)) and not provoked and role_of(result) not in _NOT_ROOTS


def is_bug(fault: Fault) -> bool:
    """Whether the script itself broke, rather than left or was told to."""
    return fault.kind in _BUGS and bool(fault.hosts)


def blame(results: Sequence[RankResult], snapshots: Sequence[Snapshot], nccl_version: str) -> Failure:
    """`results` holds every rank; `snapshots` show them just before they were stopped, where that was needed."""
    failed = sorted((result for result in results if code_of(result)), key=lambda result: result.order)
    roots = [result for result in failed if is_root(result)]
    roots = [result for result in roots if not _follows_a_peer(result, roots)]
    if other_model := models.blame(results):
        return Failure(_with_last_stacks(other_model, results, [failed[0].rank]), code_of(failed[0]))
    if roots:
        first = min(
            roots, key=lambda result: (role_of(result) != "hardware" and not _out_of_memory(result), result.order)
        )
        return _root_failure(first, results, nccl_version)

    first, hosts = failed[0], {result.rank: result.host for result in results}
    if _failed_to_join_again(first):
        _, said, _, detail = _describe(first, nccl_version)
        summary = f"{joining.SECOND_INIT}\n{who([first.rank], hosts)} {said}"
        return Failure(Fault(FaultKind.ERROR, summary, joining.SECOND_INIT_FIX, detail), code_of(first))
    roles = {result.rank: role_of(result) for result in failed}
    size_errors = [rank for rank, role in roles.items() if role == "mismatch"]
    graph = WaitGraph(snapshots, gave_up=[result.rank for result in failed if not result.late])
    suspects = graph.suspects(size_errors)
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
    _, said, fix, detail = _describe(first, nccl_version)
    witnesses = [result.rank for result in failed if _trusted_log(result) and roles[result.rank] == "secondary"]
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
    hosts, fingerprint = {result.rank: result.host for result in results}, _fingerprint(first)
    same = [result.rank for result in results if code_of(result) and _fingerprint(result) == fingerprint]
    kind, said, fix, detail = _describe(first, nccl_version)
    fault = rank_fault(kind, same, hosts, said, fix, detail, avoidable=role_of(first) == "hardware")
    seldom_passes = bool(first.script_ended and first.script_ended.seldom_passes) or _module_is_missing(first)
    lasting_error = repr(_fingerprint(first)) if seldom_passes else ""
    return Failure(_with_bystanders(_with_printed(fault, results), results), code_of(first), lasting_error)


def _follows_a_peer(result: RankResult, roots: Sequence[RankResult]) -> bool:
    """A GPU that reads a dead peer's memory gets the error of a broken NVLink. News of a crash can be slow."""
    others = (each for each in roots if not _NVLINK_ERROR.search(_words(each)))
    is_its = bool(_NVLINK_ERROR.search(_words(result)))
    return is_its and any(each.order < result.order or _killed_by(each) for each in others)


def _with_last_stacks(fault: Fault, results: Sequence[RankResult], ranks: Collection[int]) -> Fault:
    """Of ranks that had died before they could be looked at. The culprits' lead."""
    detail = fault.detail
    for result in (result for result in results if result.rank in ranks and code_of(result)):
        if words := _describe(result, "")[3]:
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
    if not (logged := _trusted_log(result)):
        return fault
    return replace(fault, detail=f"{fault.detail}\nRank {result.rank} logged:\n{last_lines(logged, 6)}")


def left_early(ranks: Collection[int], results: Sequence[RankResult]) -> Fault:
    hosts = {result.rank: result.host for result in results}
    said = "exited early, with status 0, while the others were still waiting in a collective."
    return _with_printed(rank_fault(FaultKind.EARLY_EXIT, ranks, hosts, said, hangs.EARLY_FIX), results)


def _with_printed(fault: Fault, results: Sequence[RankResult]) -> Fault:
    return printed.added_to(fault, {result.rank: result.printed for result in results})


def _furthest_behind(early: Collection[int], results: Sequence[RankResult]) -> list[int]:
    """Of several ranks that exited well, some may simply have finished."""
    ticks = {result.rank: result.script_ended.progress.ticks if result.script_ended else 0 for result in results}
    least = min(ticks[rank] for rank in early)
    return [rank for rank in early if ticks[rank] == least]


def _killed_by(result: RankResult) -> int:
    """The signal that is the rank's own fault, if any."""
    code = code_of(result)
    return code - 128 if result.exited and result.exited.code == 128 - code and not _has_traceback(result) else 0


def _has_traceback(result: RankResult) -> bool:
    return bool(result.script_ended and result.script_ended.traceback)


def _out_of_memory(result: RankResult) -> bool:
    return bool(result.exited and result.exited.out_of_memory and _killed_by(result) == signal.SIGKILL)


def _trusted_log(result: RankResult) -> str:
    """Anybody can print an error's text. It counts if torch confirms it, or if the rank then crashed."""
    confirmed = result.abort_due or result.watchdog in ("failed", "aborting")
    return result.logged if confirmed or _killed_by(result) in (signal.SIGABRT, signal.SIGSEGV) else ""


def _was_aborted(result: RankResult) -> bool:
    """Whether torch gave up on the rank's communicator, so that the log says more than the rank's own end."""
    errors = "".join(result.script_ended.errors) if result.script_ended else ""
    return result.abort_due or (bool(_trusted_log(result)) and "communicator was aborted" in errors)


def _loaders_death(result: RankResult) -> str:
    """A rank that is fetching a batch as its loader's process dies may meet the broken pipe before the news."""
    errors = result.script_ended.errors if result.script_ended else ()
    if _killed_by(result) or (errors and not errors[-1].startswith(_BROKEN_PIPES)):
        return ""
    recent = [each.text for each in result.printed if each.age_s < _LOADERS_DEATH_S]
    found = _LOADERS_DEATH.search("\n".join(reversed(recent)))
    return found[0].rstrip("\0 ") if found else ""


def _words(result: RankResult) -> str:
    """What to match against the known errors. Old output says nothing about a kill or a segfault."""
    if _was_aborted(result):
        return result.logged
    if death := _loaders_death(result):
        return f"{_LOADER_HAS_DIED}\n{death}"
    if errors := result.script_ended.errors if result.script_ended else ():
        # Before a plain exit, the error, if any, was only printed.
        shown = result.exited.stderr if result.exited and errors[0].startswith("SystemExit") else ""
        return "".join(errors) + last_lines(shown, 5)
    stderr = result.exited.stderr if result.exited and _killed_by(result) in (0, signal.SIGABRT) else ""
    return "\n".join(filter(None, [stderr, _trusted_log(result)]))


def _module_is_missing(result: RankResult) -> bool:
    return bool(
        result.script_ended and "_run_module_as_main" in result.script_ended.traceback and "No module" in _words(result)
    )


def _fingerprint(result: RankResult) -> tuple[object, ...]:
    """Equal for the same error, even if its message holds the rank or an address."""
    if result.script_ended and result.script_ended.traceback:
        place, message = re.findall(r"File .*", result.script_ended.traceback)[-1:], "".join(result.script_ended.errors)
        return result.script_ended.code, *place, re.sub(r"\d+", "", message), role_of(result)
    return code_of(result), is_root(result), role_of(result)


def _describe(result: RankResult, nccl_version: str) -> tuple[FaultKind, str, str, str]:
    """The kind, what the rank did, the fix and the detail."""
    words, stderr = _words(result), result.exited.stderr if result.exited else ""
    fix, number = signatures.explain(words), _killed_by(result)
    traceback = result.script_ended.traceback if result.script_ended else ""
    detail = result.logged if _was_aborted(result) else _clipped(traceback) or _last_words(stderr)
    if unknown := signatures.unknown_nccl_error(words, detail, nccl_version):
        return (
            FaultKind.NCCL,
            f"failed: {unknown}.",
            fix or "Run again with NCCL_DEBUG=WARN to see NCCL's own words.",
            detail,
        )
    if _was_aborted(result):
        return FaultKind.NCCL, f"got an error from NCCL: {signatures.headline(words)}", fix, detail
    if _out_of_memory(result):
        fix = "Use less host memory, or raise the job's limit (--mem under SLURM)."
        return FaultKind.OOM, "was killed by the kernel (SIGKILL): out of memory.", fix, ""
    if number == signal.SIGKILL:
        return FaultKind.KILLED, "was killed by SIGKILL.", "It did not come from forgelaunch. Find who sent it.", ""
    if number in NOTICE_SIGNALS:
        return FaultKind.KILLED, f"{ending_text(-number)}.", "The script has no handler for this signal.", ""
    if number:
        kind = FaultKind.CRASH if "Fatal Python error" in stderr else FaultKind.KILLED
        return kind, f"{ending_text(-number)}.", fix, detail
    if death := _loaders_death(result):
        return FaultKind.ERROR, f"lost a DataLoader worker: {death}", fix, detail
    errors = result.script_ended.errors if result.script_ended else ()
    if errors and not errors[-1].startswith("SystemExit"):
        if errors[-1].startswith("bdb.BdbQuit"):
            fix = hangs.DEBUGGER_FIX.format(rank=result.rank)
            return FaultKind.ERROR, "left a breakpoint, by `quit` or for lack of input.", fix, detail
        return FaultKind.ERROR, _raised(errors[-1]), fix, detail
    if len(errors) < 2:  # a plain exit: the reason, if any, was printed
        detail = "\n".join(filter(None, [last_lines(stderr, 15), detail if traceback else ""]))
    return FaultKind.EXIT, f"exited with status {code_of(result)}.", fix, detail


def _raised(error: str) -> str:
    """torch raises a loader's error again in the rank, with the loader's whole traceback as the message."""
    lines = [line for line in error.splitlines() if line[:1].strip()]  # a SyntaxError is indented, as are frames
    if (caught := _LOADERS_ERROR.search(lines[0] if lines else "")) is None:
        return f"raised {_shortened(lines[0] if lines else '')}"
    own = next((line for line in reversed(lines) if re.match(r"[\w.]+(: |$)", line)), lines[0])
    return f"had a {caught[1].removesuffix(' process')} raise {_shortened(own)}"


def _shortened(line: str) -> str:
    """After its first sentence, or between words. The traceback has the whole of it."""
    if len(line) <= _HEADLINE:
        return line
    sentence, stop, _ = line[:_HEADLINE].partition(". ")
    return f"{sentence}. ..." if stop else f"{sentence.rpartition(' ')[0]} ..."


def _clipped(traceback: str) -> str:
    """What is still too long once it is folded loses its middle, but for the user's own frames."""
    lines = folded(traceback).rstrip().splitlines()
    if len(lines) > _TRACEBACK_LINES:
        middle = lines[10 : 10 - _TRACEBACK_LINES]
        kept = [
            line for line in dict.fromkeys(middle) if line.startswith("  File ") and not library_of(line.split('"')[1])
        ]
        lines[10 : 10 - _TRACEBACK_LINES] = [*kept, f"  [{len(middle) - len(kept)} more lines are in the rank's log]"]
    return "\n".join(lines)


def _last_words(stderr: str) -> str:
    """The end of the output. Of faulthandler's dump, only the thread that crashed."""
    before, marker, dump = stderr.rpartition("Fatal Python error")
    if not marker:
        return last_lines(stderr, 30)
    threads = _OUR_FRAME.sub("", dump.partition("\nExtension modules")[0]).split("\n\n")
    shown = [part for part in threads[1:] if part.startswith("Current thread")] or threads[-1:]
    return "\n".join(filter(None, [last_lines(before, 8), marker + threads[0], _clipped(shown[0])]))


def _with_bystanders(fault: Fault, results: Sequence[RankResult]) -> Fault:
    culprits = set(fault.ranks)
    others = [result for result in results if result.rank not in culprits]
    followed = [result.rank for result in others if code_of(result)]
    stopped = [result.rank for result in others if not code_of(result) and result.late]
    parts = [f"{ranks_text(followed)} failed after it"] if followed else []
    parts += [f"{ranks_text(stopped)} {'was' if len(stopped) == 1 else 'were'} stopped"] if stopped else []
    return replace(fault, summary=f"{fault.summary}\nBystanders: {'; '.join(parts)}.") if parts else fault
