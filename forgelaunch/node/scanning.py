"""What the node keeps of its processes' output as it streams past: the tail, errors, and NCCL's transports."""

import collections
import re
import time
from dataclasses import dataclass, field

from forgelaunch.protocol.evidence import PrintedError
from forgelaunch.text import last_lines

TAIL_BYTES = 16 * 1024
_LONGEST_LINE = 4096
_FATAL = b"Fatal Python error"
_MOST_ERRORS = 6
_RECENT_S = 150.0  # torch aborts a rank about a minute after its watchdog's line
_WATCHDOG = (
    rb"Watchdog caught collective operation timeout|raised the following async exception|watchdog got stuck"
    rb"|watchdog thread terminated with exception|\[TC\].*(?:timed out|Aborting process|NCCL (?:async )?error)"
)
# An error's line, and those that continue it, up to the next logger's prefix or the C++ stack.
_ERROR = re.compile(rb"^.*(?:NCCL WARN |" + _WATCHDOG + rb").*(?:\n(?:nccl\w+: .*|Last error:\n[^\[\n].*)){0,2}", re.M)
_ROUTE = re.compile(r" via (P2P|SHM|NET/[^/]+|COLLNET/[^/]+)/")
_NETWORK = re.compile(r"NCCL INFO Using network (.+)")
_MOST_HEALTH_CHECK_LINES = 20

_MOST_TRACEBACKS, _MOST_TRACEBACK_LINES, _LONGEST_PRINTED_LINE = 3, 200, 300
_MOST_BYTES_AT_ONCE = 16 * 1024  # of a flood, only the end of each piece is looked at
_TRACEBACK = "Traceback (most recent call last):"
_THREAD = re.compile(r"Exception in thread (.*):$")
_NAMED = re.compile(r"\b[A-Z]\w*(Error|Exception)(: |\()|\[Errno \d+\]|\bERROR\b")
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")  # torch puts it before an uncaught error's lines


class Lines:
    """Cuts a stream into runs of whole lines."""

    def __init__(self, longest: int = _LONGEST_LINE) -> None:
        self._partial, self._longest = b"", longest

    def complete(self, data: bytes) -> bytes:
        whole, newline, rest = (self._partial + data).rpartition(b"\n")
        self._partial = rest[-self._longest :]
        return whole + newline


class Tail:
    """The end of a stream. faulthandler's dump of many threads does not push out what came before it."""

    def __init__(self) -> None:
        self._data = b""
        self._before_dump = b""

    def feed(self, data: bytes) -> None:
        recent = self._data + data
        start = recent.rfind(_FATAL, max(0, len(self._data) - _LONGEST_LINE))
        if start >= 0:
            headline = recent[start:].partition(b"\n")[0]
            self._before_dump = recent[max(0, start - TAIL_BYTES) : start] + headline
        self._data = recent[-TAIL_BYTES:]

    def text(self) -> str:
        return self._data.decode(errors="replace")

    def last_words(self, most_lines: int) -> str:
        last = last_lines(self.text(), most_lines)
        if not self._before_dump or _FATAL.decode() in last:
            return last
        return f"{last_lines(self._before_dump.decode(errors='replace'), most_lines)}\n\n{last}"


class NcclErrors:
    """The errors that NCCL and torch's watchdog have printed. NCCL uses standard output, and torch standard error."""

    def __init__(self) -> None:
        self._lines: dict[int, Lines] = collections.defaultdict(Lines)
        self._found: list[tuple[float, str]] = []

    def feed(self, descriptor: int, data: bytes) -> bool:
        """Whether there is a new one."""
        lines = self._lines[descriptor].complete(data)
        if b"NCCL" not in lines and b"atchdog" not in lines:  # much quicker than the pattern, and output can be a flood
            return False
        before = self._found = self._recent()
        for match in _ERROR.finditer(lines):
            by_watchdog = b"NCCL WARN " not in match[0]
            # The first errors tell most, but NCCL's warnings must leave room for the watchdog's.
            if len(self._found) < _MOST_ERRORS * (2 if by_watchdog else 1):
                self._found = [*self._found, (time.monotonic(), match[0][:_LONGEST_LINE].decode(errors="replace"))]
        return self._found is not before

    def text(self) -> str:
        return "\n".join(text for _, text in self._recent())

    @property
    def from_watchdog(self) -> bool:
        return any("NCCL WARN " not in text for _, text in self._recent())

    def _recent(self) -> list[tuple[float, str]]:
        return [(when, text) for when, text in self._found if time.monotonic() - when < _RECENT_S]


class HealthCheckLog:
    """The output of a health check's process, in which NCCL logs at the level INFO."""

    def __init__(self) -> None:
        self._lines = Lines()
        self._routes: set[str] = set()
        self._network = ""
        self._remarks: list[str] = []

    def feed(self, data: bytes) -> bool:
        """Whether there is more to tell of a failure."""
        known = len(self._remarks)
        for line in self._lines.complete(data).decode(errors="replace").splitlines():
            if " NCCL INFO " in line and "retrying" not in line:
                self._note_transport(line)
            elif line.strip() and not line.startswith(("frame #", "[Gloo]", "NCCL version")):
                self._remarks.append(line[:500])
        del self._remarks[_MOST_HEALTH_CHECK_LINES:]
        return len(self._remarks) > known

    def text(self) -> str:
        return "\n".join(self._remarks)

    def transports(self) -> tuple[str, ...]:
        if not self._routes and self._network:
            return (f"NET/{self._network}",)
        return tuple(sorted(self._routes))

    def _note_transport(self, line: str) -> None:
        if route := _ROUTE.search(line):
            self._routes.add(route[1] + ("/GDRDMA" if "/GDRDMA" in line else ""))
        elif network := _NETWORK.search(line):
            self._network = network[1].strip()
        elif "NCCL INFO NVLS comm " in line:
            self._routes.add("NVLS")


@dataclass
class _Error:
    at: float = field(default_factory=time.monotonic)
    lines: list[str] = field(default_factory=list)
    thread: str = ""


class PrintedErrors:
    def __init__(self) -> None:
        self._lines: dict[int, Lines] = collections.defaultdict(Lines)
        self._open: dict[int, _Error] = {}
        self._tracebacks: collections.deque[_Error] = collections.deque(maxlen=_MOST_TRACEBACKS)
        self._thread_death: _Error | None = None
        self._single_line: _Error | None = None

    def feed(self, descriptor: int, data: bytes) -> None:
        lines = self._lines[descriptor].complete(data)[-_MOST_BYTES_AT_ONCE:]
        if descriptor in self._open or any(word in lines for word in (b"Err", b"ERR", b"Exception", b"Traceback")):
            for line in lines.decode(errors="replace").splitlines():
                self._take(descriptor, _RANK_PREFIX.sub("", line[:_LONGEST_PRINTED_LINE]))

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
            del error.lines[_MOST_TRACEBACK_LINES // 2 : -_MOST_TRACEBACK_LINES // 2]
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
