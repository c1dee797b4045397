"""The last few tracebacks in a rank's output, kept as it streams past."""

import collections
import re
import time
from dataclasses import dataclass, field

from forgelaunch.diagnosis.evidence import PrintedError
from forgelaunch.node.logs import Lines

_MOST_ERRORS, _MOST_LINES, _LONGEST_LINE = 3, 200, 300
_MOST_BYTES_AT_ONCE = 16 * 1024  # of a flood, only the end of each piece is looked at
_TRACEBACK = "Traceback (most recent call last):"
_THREAD = re.compile(r"Exception in thread (.*):$")
_NAMED = re.compile(r"\b[A-Z]\w*(Error|Exception)(: |\()|\[Errno \d+\]|\bERROR\b")
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")  # torch puts it before an uncaught error's lines


@dataclass
class _Error:
    at: float = field(default_factory=time.monotonic)
    lines: list[str] = field(default_factory=list)
    thread: str = ""


class PrintedErrors:
    def __init__(self) -> None:
        self._lines: dict[int, Lines] = collections.defaultdict(Lines)
        self._open: dict[int, _Error] = {}
        self._tracebacks: collections.deque[_Error] = collections.deque(maxlen=_MOST_ERRORS)
        self._thread_death: _Error | None = None
        self._single_line: _Error | None = None

    def feed(self, descriptor: int, data: bytes) -> None:
        lines = self._lines[descriptor].complete(data)[-_MOST_BYTES_AT_ONCE:]
        if descriptor in self._open or any(word in lines for word in (b"Err", b"ERR", b"Exception", b"Traceback")):
            for line in lines.decode(errors="replace").splitlines():
                self._take(descriptor, _RANK_PREFIX.sub("", line[:_LONGEST_LINE]))

    def recent(self) -> tuple[PrintedError, ...]:
        """The oldest first. A mere line comes before them all, since it tells least."""
        errors = [self._single_line, self._thread_death, *self._tracebacks]
        return tuple(PrintedError("\n".join(e.lines), time.monotonic() - e.at, e.thread) for e in errors if e)

    def _take(self, descriptor: int, line: str) -> None:
        error = self._open.get(descriptor)
        if thread := _THREAD.search(line):
            self._open[descriptor] = _Error(thread=thread[1])
        elif line.endswith(_TRACEBACK):
            self._open[descriptor] = _Error(lines=[_TRACEBACK], thread=error.thread if error else "")
        elif error and line.startswith(" "):
            error.lines.append(line)
            del error.lines[_MOST_LINES // 2 : -_MOST_LINES // 2]
        elif error and line:
            self._close(self._open.pop(descriptor), line)
        elif _NAMED.search(line):
            self._single_line = _Error(lines=[line])

    def _close(self, error: _Error, message: str) -> None:
        error.lines.append(message)
        if error.thread:
            self._thread_death = error
        else:
            self._tracebacks.append(error)
