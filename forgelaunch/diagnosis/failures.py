"""From how each rank ended to the first cause."""

import re
import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from forgelaunch.diagnosis import hangs, signatures
from forgelaunch.diagnosis.culprits import rank_fault
from forgelaunch.diagnosis.evidence import Fate, Snapshot
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.diagnosis.waits import Reason, Suspects, WaitGraph
from forgelaunch.linux import NOTICE_SIGNALS, STOP_SIGNALS
from forgelaunch.text import ending_text, last_lines, ranks_text

_TRACEBACK_LINES = 60
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)  # writing the core takes a while
_NOT_ROOTS = ("timeout", "secondary", "mismatch")
_OUR_FRAME = re.compile(r'^  File ".*/forgelaunch/worker/\w+\.py", line.*\n?', re.M)
_EARLY_FIX = "Every rank must take part in every collective. Look for a return or an exit that only some ranks reach."


@dataclass(frozen=True)
class Failure:
    fault: Fault
    exit_code: int
    unhealable: bool = False
    """A restart would only repeat it."""


def code_of(fate: Fate) -> int:
    """The status that the rank chose or was dealt, leaving out the effect of our own signals. 0 if it has none."""
    if fate.doomed:
        return 128 + signal.SIGABRT
    exited, chosen = fate.exited, fate.leaving.code if fate.leaving else 0
    if exited is None or (exited.stopped and -exited.code in (*STOP_SIGNALS, signal.SIGKILL)):
        return chosen
    return exited.code if exited.code >= 0 else 128 - exited.code


def role_of(fate: Fate) -> str:
    """`hardware`, `timeout`, `secondary`, `mismatch`, or `root` for everything else."""
    known = signatures.find(_words(fate))
    if known and known.role == "hardware":
        return known.role
    # Once its communicator is aborted a rank runs on with garbage, and may die of anything.
    if logged := _trusted_log(fate):
        known = signatures.find(logged) or known
    elif fate.watchdog == "aborting" and not known:
        return "timeout"
    return known.role if known and known.role != "wrapper" else "root"


def is_root(fate: Fate) -> bool:
    """Whether the rank failed by itself. What it did once told to stop is no cause, but news of a crash can be slow."""
    provoked = fate.late and (fate.exited is None or (fate.exited.stopped and -fate.exited.code not in _CRASHES))
    return bool(code_of(fate)) and not provoked and role_of(fate) not in _NOT_ROOTS


def is_bug(fault: Fault) -> bool:
    """Whether the script itself broke, rather than left or was told to."""
    return fault.kind in ("error", "crash", "nccl", "oom", "input") and bool(fault.hosts)


def blame(fates: Sequence[Fate], snapshots: Sequence[Snapshot], nccl_version: str) -> Failure:
    """`fates` holds every rank; `snapshots` show them just before they were stopped, where that was needed."""
    failed = sorted((fate for fate in fates if code_of(fate)), key=lambda fate: fate.order)
    roots = [fate for fate in failed if is_root(fate)]
    if roots:
        first = min(roots, key=lambda fate: (role_of(fate) != "hardware" and not _out_of_memory(fate), fate.order))
        return _root_failure(first, fates, nccl_version)

    first, hosts = failed[0], {fate.rank: fate.host for fate in fates}
    roles = {fate.rank: role_of(fate) for fate in failed}
    size_errors = [rank for rank, role in roles.items() if role == "mismatch"]
    graph = WaitGraph(snapshots, gave_up=[fate.rank for fate in failed if not fate.late])
    suspects = graph.suspects(size_errors)
    timed_out = roles[first.rank] == "timeout"
    if size_errors and not (suspects and suspects.reason is Reason.MISMATCH):
        return _root_failure(next(fate for fate in failed if fate.rank in size_errors), fates, nccl_version)

    early = {fate.rank for fate in fates if not code_of(fate) and not fate.late and (fate.leaving or fate.exited)}
    named = suspects.ranks if suspects else frozenset()
    if early and (named <= early or not (timed_out or size_errors)):
        return Failure(left_early(named & early or _furthest_behind(early, fates), fates), code_of(first))
    if suspects and (timed_out or size_errors or _explains_a_lost_peer(suspects)):
        fault = hangs.describe(suspects, snapshots, _what_followed(graph.waiters - named, roles[first.rank]))
        return Failure(_with_log(fault, first), code_of(first))

    # Ranks lost touch with each other, and the cause lies outside them.
    _, said, fix, detail = _describe(first, nccl_version)
    witnesses = [fate.rank for fate in failed if _trusted_log(fate) and roles[fate.rank] == "secondary"]
    if 0 < len(witnesses) < len(fates):
        doubt = "\nNo rank failed by itself, and the links pass now. The fault may lie at the connection's other end."
        return Failure(rank_fault("nccl", witnesses, hosts, said + doubt, fix, detail), code_of(first))
    summary = rank_fault("", [first.rank], hosts, said).summary + "\nNo rank failed by itself, so none is blamed."
    return Failure(Fault("error", summary, fix, detail), code_of(first))


def _root_failure(first: Fate, fates: Sequence[Fate], nccl_version: str) -> Failure:
    hosts, fingerprint = {fate.rank: fate.host for fate in fates}, _fingerprint(first)
    same = [fate.rank for fate in fates if code_of(fate) and _fingerprint(fate) == fingerprint]
    kind, said, fix, detail = _describe(first, nccl_version)
    fault = rank_fault(kind, same, hosts, said, fix, detail, avoidable=role_of(first) == "hardware")
    unhealable = bool(first.leaving and first.leaving.unhealable) or _module_is_missing(first)
    return Failure(_with_bystanders(fault, fates), code_of(first), unhealable)


def _explains_a_lost_peer(suspects: Suspects) -> bool:
    """When connections break, ranks that are merely elsewhere are no explanation, unless one stands out."""
    return suspects.reason is not Reason.UNFINISHED and len(suspects.ranks) == 1


def _what_followed(others: Collection[int], first_role: str) -> str:
    if first_role == "mismatch":
        return ", and a rank received more data than it expected."
    if first_role == "timeout":
        return f"; {ranks_text(others)} timed out waiting." if others else ", and torch's time-out has passed."
    return f"; {ranks_text(others)} lost the connection to it." if others else ", and a connection broke."


def _with_log(fault: Fault, fate: Fate) -> Fault:
    if not (logged := _trusted_log(fate)):
        return fault
    return replace(fault, detail=f"{fault.detail}\nRank {fate.rank} logged:\n{last_lines(logged, 6)}")


def left_early(ranks: Collection[int], fates: Sequence[Fate]) -> Fault:
    hosts = {fate.rank: fate.host for fate in fates}
    said = "exited early, with status 0, while the others were still waiting in a collective."
    return rank_fault("early-exit", ranks, hosts, said, _EARLY_FIX)


def _furthest_behind(early: Collection[int], fates: Sequence[Fate]) -> list[int]:
    """Of several ranks that exited well, some may simply have finished."""
    ticks = {fate.rank: fate.leaving.progress.ticks if fate.leaving else 0 for fate in fates}
    least = min(ticks[rank] for rank in early)
    return [rank for rank in early if ticks[rank] == least]


def _killed_by(fate: Fate) -> int:
    """The signal that is the rank's own fault, if any."""
    code = code_of(fate)
    return code - 128 if fate.exited and fate.exited.code == 128 - code and not _has_traceback(fate) else 0


def _has_traceback(fate: Fate) -> bool:
    return bool(fate.leaving and fate.leaving.traceback)


def _out_of_memory(fate: Fate) -> bool:
    return bool(fate.exited and fate.exited.out_of_memory and _killed_by(fate) == signal.SIGKILL)


def _trusted_log(fate: Fate) -> str:
    """Anybody can print an error's text. It counts if torch confirms it, or if the rank then crashed."""
    confirmed = fate.doomed or fate.watchdog in ("failed", "aborting")
    return fate.logged if confirmed or _killed_by(fate) in (signal.SIGABRT, signal.SIGSEGV) else ""


def _was_aborted(fate: Fate) -> bool:
    """Whether torch gave up on the rank's communicator, so that the log says more than the rank's own end."""
    errors = "".join(fate.leaving.errors) if fate.leaving else ""
    return fate.doomed or (bool(_trusted_log(fate)) and "communicator was aborted" in errors)


def _words(fate: Fate) -> str:
    """What to match against the known errors. Old output says nothing about a kill or a segfault."""
    if _was_aborted(fate):
        return fate.logged
    if errors := fate.leaving.errors if fate.leaving else ():
        # Before a plain exit, the error, if any, was only printed.
        printed = fate.exited.stderr if fate.exited and errors[0].startswith("SystemExit") else ""
        return "".join(errors) + last_lines(printed, 5)
    stderr = fate.exited.stderr if fate.exited and _killed_by(fate) in (0, signal.SIGABRT) else ""
    return "\n".join(filter(None, [stderr, _trusted_log(fate)]))


def _module_is_missing(fate: Fate) -> bool:
    return bool(fate.leaving and "_run_module_as_main" in fate.leaving.traceback and "No module" in _words(fate))


def _fingerprint(fate: Fate) -> tuple[object, ...]:
    """Equal for the same error, even if its message holds the rank or an address."""
    if fate.leaving and fate.leaving.traceback:
        place, message = re.findall(r"File .*", fate.leaving.traceback)[-1:], "".join(fate.leaving.errors)
        return fate.leaving.code, *place, re.sub(r"\d+", "", message), role_of(fate)
    return code_of(fate), is_root(fate), role_of(fate)


def _describe(fate: Fate, nccl_version: str) -> tuple[str, str, str, str]:
    """The kind, what the rank did, the fix and the detail."""
    words, stderr = _words(fate), fate.exited.stderr if fate.exited else ""
    fix, number = signatures.explain(words), _killed_by(fate)
    traceback = fate.leaving.traceback if fate.leaving else ""
    detail = fate.logged if _was_aborted(fate) else _clipped(traceback) or _last_words(stderr)
    if unknown := signatures.unknown_nccl_error(words, detail, nccl_version):
        return "nccl", f"failed: {unknown}.", fix or "Run again with NCCL_DEBUG=WARN to see NCCL's own words.", detail
    if _was_aborted(fate):
        return "nccl", f"got an error from NCCL: {signatures.headline(words)}", fix, detail
    if _out_of_memory(fate):
        fix = "Use less host memory, or raise the job's limit (--mem under SLURM)."
        return "oom", "was killed by the kernel (SIGKILL): out of memory.", fix, ""
    if number == signal.SIGKILL:
        return "killed", "was killed by SIGKILL.", "It did not come from forgelaunch. Find who sent it.", ""
    if number in NOTICE_SIGNALS:
        return "killed", f"{ending_text(-number)}.", "The script has no handler for this signal.", ""
    if number:
        return "crash" if "Fatal Python error" in stderr else "killed", f"{ending_text(-number)}.", fix, detail
    errors = fate.leaving.errors if fate.leaving else ()
    if errors and not errors[-1].startswith("SystemExit"):
        headline = next((line for line in errors[-1].splitlines() if line[:1] != " "), "")  # a SyntaxError is indented
        return "error", f"raised {headline[:300]}", fix, detail
    if len(errors) < 2:  # a plain exit: the reason, if any, was printed
        detail = "\n".join(filter(None, [last_lines(stderr, 15), detail if traceback else ""]))
    return "exit", f"exited with status {code_of(fate)}.", fix, detail


def _clipped(traceback: str) -> str:
    lines = traceback.rstrip().splitlines()
    if len(lines) > _TRACEBACK_LINES:
        lines[10 : 10 - _TRACEBACK_LINES] = [f"  [{len(lines) - _TRACEBACK_LINES} more lines are in the rank's log]"]
    return "\n".join(lines)


def _last_words(stderr: str) -> str:
    """The end of the output. Of faulthandler's dump, only the thread that crashed."""
    before, marker, dump = stderr.rpartition("Fatal Python error")
    if not marker:
        return last_lines(stderr, 30)
    threads = _OUR_FRAME.sub("", dump.partition("\nExtension modules")[0]).split("\n\n")
    shown = [part for part in threads[1:] if part.startswith("Current thread")] or threads[-1:]
    return "\n".join(filter(None, [last_lines(before, 8), marker + threads[0], _clipped(shown[0])]))


def _with_bystanders(fault: Fault, fates: Sequence[Fate]) -> Fault:
    culprits = set(fault.ranks)
    others = [fate for fate in fates if fate.rank not in culprits]
    followed = [fate.rank for fate in others if code_of(fate)]
    stopped = [fate.rank for fate in others if not code_of(fate) and fate.late]
    parts = [f"{ranks_text(followed)} failed after it"] if followed else []
    parts += [f"{ranks_text(stopped)} {'was' if len(stopped) == 1 else 'were'} stopped"] if stopped else []
    return replace(fault, summary=f"{fault.summary}\nBystanders: {'; '.join(parts)}.") if parts else fault
