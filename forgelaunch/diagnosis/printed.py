"""An error that a culprit printed and did not die of. It is often why the rank left, or now waits for ever."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from forgelaunch.diagnosis import signatures
from forgelaunch.diagnosis.evidence import PrintedError
from forgelaunch.diagnosis.fault import Fault
from forgelaunch.diagnosis.folding import folded
from forgelaunch.text import duration_text

_RECENT_S = 120.0
_PLACE = re.compile(r'", line \d+, in .*')


def added_to(fault: Fault, printed: Mapping[int, Sequence[PrintedError]], stalled_s: float = 0) -> Fault:
    """`printed` is by rank, oldest first. The error changes no blame, since anybody can print one."""
    for rank in fault.ranks:
        # A thread that has died stays dead, however long ago that was.
        fresh = [each for each in printed.get(rank, ()) if each.thread or each.age_s < stalled_s + _RECENT_S]
        if errors := [each for each in fresh if _is_news(each, fault.detail) and not _is_consequence(each)]:
            return _with(fault, rank, next((each for each in reversed(errors) if each.thread), errors[-1]))
    return fault


def _with(fault: Fault, rank: int, error: PrintedError) -> Fault:
    what = f"lost its thread {error.thread} to this error" if error.thread else "printed this error and went on"
    evidence = f"Rank {rank} {what}, {duration_text(error.age_s)} earlier:\n{folded(error.text)}"
    advice = "That earlier error may be the cause."
    return replace(fault, detail=f"{fault.detail}\n{evidence}".lstrip("\n"), fix=f"{advice} {fault.fix}".rstrip())


def _is_consequence(error: PrintedError) -> bool:
    known = signatures.find(error.text)
    return known is not None and known.role == "secondary"


def _is_news(error: PrintedError, shown: str) -> bool:
    """The error that a rank died of was printed too. A mere line adds nothing to a traceback."""
    if places := _PLACE.findall(error.text):
        name = error.text.rpartition("\n")[2].partition(":")[0]
        return not (places[-1] in shown and name in shown)
    return "Traceback" not in shown and error.text not in shown
