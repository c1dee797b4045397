"""How one rank has ended: its status, whether it failed by itself, and the words for that."""

import re
import signal

from forgelaunch.diagnosis import signatures
from forgelaunch.diagnosis.stacks import fold_frames, library_of
from forgelaunch.linux import NOTICE_SIGNALS, STOP_SIGNALS
from forgelaunch.protocol import fault
from forgelaunch.protocol.evidence import RankResult
from forgelaunch.protocol.fault import FaultKind
from forgelaunch.text import ending_text, last_lines

_TRACEBACK_LINES, _HEADLINE = 60, 300
_OWN_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)  # writing the core takes a while
_NOT_ROOTS = ("timeout", "secondary", "mismatch")
_OUR_FRAME = re.compile(r'^  File ".*/forgelaunch/(?:worker|template)/[\w/]+\.py", line.*\n?', re.M)
_LOADERS_ERROR = re.compile(r"Caught \w+ in (DataLoader worker process|pin memory thread)")
_LOADERS_DEATH = re.compile(r"DataLoader worker \(pid.*|Unexpected [\w -]+ encountered in worker.*")
_LOADER_HAS_DIED, _LOADERS_DEATH_S = "DataLoader worker (pid", 10.0
_BROKEN_PIPES = ("ConnectionResetError", "ConnectionRefusedError", "EOFError", "FileNotFoundError")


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
    known = signatures.find(error_text(result))
    if known and known.role == "hardware":
        return known.role
    # Once its communicator is aborted a rank runs on with garbage, and may die of anything.
    if logged := trusted_log(result):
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


def killed_by(result: RankResult) -> int:
    """The signal that is the rank's own fault, if any."""
    code = code_of(result)
    return code - 128 if result.exited and result.exited.code == 128 - code and not _has_traceback(result) else 0


def _has_traceback(result: RankResult) -> bool:
    return bool(result.script_ended and result.script_ended.traceback)


def ran_out_of_memory(result: RankResult) -> bool:
    return bool(result.exited and result.exited.out_of_memory and killed_by(result) == signal.SIGKILL)


def trusted_log(result: RankResult) -> str:
    """Anybody can print an error's text. It counts if torch confirms it, or if the rank then crashed."""
    confirmed = result.abort_due or result.watchdog in ("failed", "aborting")
    return result.logged if confirmed or killed_by(result) in (signal.SIGABRT, signal.SIGSEGV) else ""


def _was_aborted(result: RankResult) -> bool:
    """Whether torch gave up on the rank's communicator, so that the log says more than the rank's own end."""
    errors = "".join(result.script_ended.errors) if result.script_ended else ""
    return result.abort_due or (bool(trusted_log(result)) and "communicator was aborted" in errors)


def _loaders_death(result: RankResult) -> str:
    """A rank that is fetching a batch as its loader's process dies may meet the broken pipe before the news."""
    errors = result.script_ended.errors if result.script_ended else ()
    if killed_by(result) or (errors and not errors[-1].startswith(_BROKEN_PIPES)):
        return ""
    recent = [each.text for each in result.printed if each.age_s < _LOADERS_DEATH_S]
    found = _LOADERS_DEATH.search("\n".join(reversed(recent)))
    return found[0].rstrip("\0 ") if found else ""


def error_text(result: RankResult) -> str:
    """What to match against the known errors. Old output says nothing about a kill or a segfault."""
    if _was_aborted(result):
        return result.logged
    if death := _loaders_death(result):
        return f"{_LOADER_HAS_DIED}\n{death}"
    if errors := result.script_ended.errors if result.script_ended else ():
        # Before a plain exit, the error, if any, was only printed.
        shown = result.exited.stderr if result.exited and errors[0].startswith("SystemExit") else ""
        return "".join(errors) + last_lines(shown, 5)
    stderr = result.exited.stderr if result.exited and killed_by(result) in (0, signal.SIGABRT) else ""
    return "\n".join(filter(None, [stderr, trusted_log(result)]))


def module_is_missing(result: RankResult) -> bool:
    return bool(
        result.script_ended
        and "_run_module_as_main" in result.script_ended.traceback
        and "No module" in error_text(result)
    )


def fingerprint_of(result: RankResult) -> tuple[object, ...]:
    """Equal for the same error, even if its message holds the rank or an address."""
    if result.script_ended and result.script_ended.traceback:
        place, message = re.findall(r"File .*", result.script_ended.traceback)[-1:], "".join(result.script_ended.errors)
        return result.script_ended.code, *place, re.sub(r"\d+", "", message), role_of(result)
    return code_of(result), is_root(result), role_of(result)


def describe_exit(result: RankResult, nccl_version: str) -> tuple[FaultKind, str, str, str]:
    """The kind, what the rank did, the fix and the detail."""
    words, stderr = error_text(result), result.exited.stderr if result.exited else ""
    fix, number = signatures.explain(words), killed_by(result)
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
    memory = result.exited.memory if result.exited else ""
    if ran_out_of_memory(result):
        fix = "Use less host memory, or raise the job's limit (--mem under SLURM)."
        return FaultKind.OOM, "was killed by the kernel (SIGKILL): out of memory.", fix, memory
    if number == signal.SIGKILL:
        return FaultKind.KILLED, "was killed by SIGKILL.", "It did not come from forgelaunch. Find who sent it.", memory
    if number in NOTICE_SIGNALS:
        return FaultKind.KILLED, f"{ending_text(-number)}.", "The script has no handler for this signal.", ""
    if number:
        kind = FaultKind.CRASH if "Fatal Python error" in stderr else FaultKind.KILLED
        return kind, f"{ending_text(-number)}.", fix, detail
    if death := _loaders_death(result):
        return FaultKind.ERROR, f"lost a DataLoader worker: {death}", fix, f"{detail}\n{memory}".strip()
    errors = result.script_ended.errors if result.script_ended else ()
    if errors and not errors[-1].startswith("SystemExit"):
        if errors[-1].startswith("bdb.BdbQuit"):
            fix = fault.DEBUGGER_FIX.format(rank=result.rank)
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
    lines = fold_frames(traceback).rstrip().splitlines()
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
