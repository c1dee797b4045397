"""Known errors, from the table in signatures.toml."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from forgelaunch.text import parse_toml

_NCCL_ERROR = re.compile(r"\b[NR]CCL (?:communicator encountered )?error\b|\bnccl\w+Error\b", re.I)
_AFTER_ERROR = re.compile(r"\b[NR]CCL error\b(?: in: \S+,?)?:?(.*)", re.I | re.S)
_NOTHING = re.compile(r"[\s.:,]*(\(null\)|null|none|unknown [nr]ccl error)?[\s.:,]*", re.I)
_VERSION = re.compile(r"[NR]CCL version ([0-9.]*[0-9])")
_LOG_PREFIX = re.compile(r"^(\[[^]]*\]:? ?)+|^.*NCCL WARN ")
_OPERATION = re.compile(r'distributed_c10d\.py", line \d+,? in (\w+)|OpType=(\w+)')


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
