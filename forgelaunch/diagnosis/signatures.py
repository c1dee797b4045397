"""The errors that ranks print: those known from signatures.toml, and those that a culprit did not die of."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forgelaunch.diagnosis.stacks import fold_frames
from forgelaunch.protocol.evidence import PrintedError
from forgelaunch.protocol.fault import Fault
from forgelaunch.text import duration_text, parse_toml

_NCCL_ERROR = re.compile(r"\b[NR]CCL (?:communicator encountered )?error\b|\bnccl\w+Error\b", re.I)
_AFTER_ERROR = re.compile(r"\b[NR]CCL error\b(?: in: \S+,?)?:?(.*)", re.I | re.S)
_NOTHING = re.compile(r"[\s.:,]*(\(null\)|null|none|unknown [nr]ccl error)?[\s.:,]*", re.I)
_VERSION = re.compile(r"[NR]CCL version ([0-9.]*[0-9])")
_LOG_PREFIX = re.compile(r"^(\[[^]]*\]:? ?)+|^.*NCCL WARN ")
_OPERATION = re.compile(r'distributed_c10d\.py", line \d+,? in (\w+)|OpType=(\w+)')

_RECENT_S = 120.0
_PLACE = re.compile(r'", line \d+, in .*')


@dataclass(frozen=True)
class Signature:
    match: list[str]
    role: str
    cause: str = ""
    fix: str = ""


@functools.cache
def table() -> list[Signature]:
    return [Signature(**row) for row in parse_toml(Path(__file__).with_suffix(".toml").read_text())["signature"]]


def find(text: str) -> Signature | None:
    noise = [fragment.lower() for row in table() if row.role == "noise" for fragment in row.match]
    text = "\n".join(line for line in text.lower().splitlines() if not any(fragment in line for fragment in noise))
    return next((row for row in table() if any(fragment.lower() in text for fragment in row.match)), None)


def explain(text: str) -> str:
    """The cause and the fix of a known error; empty for any other."""
    row = find(text)
    return f"{row.cause} {row.fix}" if row else ""


def headline(logged: str) -> str:
    """The line of NCCL's or the watchdog's output that says most, without the prefix that loggers add."""
    lines = [line for line in logged.splitlines() if line.strip()]
    known = find(logged)
    telling = [line for line in lines if known and find(line) == known] or lines
    return _LOG_PREFIX.sub("", telling[-1])[:300] if telling else "torch's watchdog reports a failure."


def unknown_nccl_error(error: str, traceback: str, version: str) -> str:
    """Words for an NCCL or RCCL error that came with no detail; empty for any other error."""
    if "_M_construct null not valid" not in error:
        if not _NCCL_ERROR.search(error):
            return ""
        _, marked, detail = error.rpartition("Last error:")
        if not marked:
            known, after = find(error), _AFTER_ERROR.search(error)
            # NCCL's own class of error, such as "unhandled system error", is not a detail.
            generic = _VERSION.search(error) and (known is None or known.role == "wrapper")
            detail = "" if generic else after[1] if after else error
        if not _NOTHING.fullmatch(detail.partition("Exception raised from")[0]):
            return ""
    operation = _OPERATION.search(traceback + error)
    stated = _VERSION.search(error)
    library = f"{'RCCL' if 'RCCL' in error else 'NCCL'} version {(stated[1] if stated else version) or 'unknown'}"
    return f"Unknown NCCL error in {operation[1] or operation[2] if operation else 'an unknown operation'} ({library})"


def with_printed_error(fault: Fault, printed: Mapping[int, Sequence[PrintedError]], stalled_s: float = 0) -> Fault:
    """`printed` is by rank, oldest first. The error changes no blame, since anybody can print one."""
    for rank in fault.ranks:
        # A thread that has died stays dead, however long ago that was.
        fresh = [each for each in printed.get(rank, ()) if each.thread or each.age_s < stalled_s + _RECENT_S]
        if errors := [each for each in fresh if _is_news(each, fault.detail) and not _is_consequence(each)]:
            return _with_error(fault, rank, next((each for each in reversed(errors) if each.thread), errors[-1]))
    return fault


def _with_error(fault: Fault, rank: int, error: PrintedError) -> Fault:
    what = f"lost its thread {error.thread} to this error" if error.thread else "printed this error and went on"
    evidence = f"Rank {rank} {what}, {duration_text(error.age_s)} earlier:\n{fold_frames(error.text)}"
    advice = "That earlier error may be the cause."
    return replace(fault, detail=f"{fault.detail}\n{evidence}".lstrip("\n"), fix=f"{advice} {fault.fix}".rstrip())


def _is_consequence(error: PrintedError) -> bool:
    known = find(error.text)
    return known is not None and known.role == "secondary"


def _is_news(error: PrintedError, shown: str) -> bool:
    """The error that a rank died of was printed too. A mere line adds nothing to a traceback."""
    if places := _PLACE.findall(error.text):
        name = error.text.rpartition("\n")[2].partition(":")[0]
        return not (places[-1] in shown and name in shown)
    return "Traceback" not in shown and error.text not in shown
