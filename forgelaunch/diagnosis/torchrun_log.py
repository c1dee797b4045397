"""Reading what a job under stock torchrun has printed: each rank's error, and what torchrun and SLURM say of its end.

A log may be huge, so only the lines from a sign of trouble onwards are looked at one by one.
"""

import collections
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from forgelaunch.diagnosis import signatures

_TRACEBACK = "Traceback (most recent call last):"
_DECISIVE = ("failed (exitcode", "Fatal Python error", "ChildFailedError", "]: Traceback", "Watchdog caught")
_SIGNS = (  # each is searched for in every byte, which is quicker the longer it is
    *(_TRACEBACK, '.py", line ', "Fatal Python error", "terminate called after throwing", "ProcessGroupNCCL.cpp"),
    *("elastic/multiprocessing/api.py", "elastic.multiprocessing.", "first observed failure", "Failures:"),
    *("connected peer ranks", " CANCELLED AT ", "kill event", "srun: error: "),
)
_QUIET_LINES, _OPEN_LINES = 40, 2000  # after a sign, and after the last line of an unfinished traceback
_MOST_LINES, _KEPT_BLOCKS, _MOST_DECISIVE_BLOCKS = 600_000, 4, 48
_LONGEST_LINE, _TRACEBACK_LINES, _MOST_RANKS, _MOST_KEPT_BYTES = 1500, 120, 1 << 17, 20 << 20

_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# What Kubernetes, srun, mpirun, pdsh and Compose put before a line, and then torchrun's --tee, and then torch.
_PREFIX = re.compile(
    r"(?P<source>\[pod/\S+\] |\[\d+,\d+\]<std\w+>: ?| *\d+: |[\w.-]{1,80} +\| |[a-z][a-z0-9.-]{0,60}\d: )?"
    r"(?:\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+) (?:std(?:out|err) [FP] )?)?"
    r"(?:\[(?!rank\d+\]:(?: |\[[EWIF]\d))[A-Za-z_-]+(?P<local>\d+)\]:)?"
    r"(?:\[rank(?P<rank>\d{1,7})\]: ?)?"
)
_LATE_RANK = re.compile(r"\[rank\d+\]:(?= |\[[EWIF]\d)")  # behind any other prefix, or an unfinished line
_ERROR = re.compile(r"[\w.<>]+(: |:?$)")
_FIELD = re.compile(r" +(host|rank|exitcode) +: (\S+)(?: \((?:pid|local_rank): (\d+)\))?")
_FAILED = re.compile(r"failed \(exitcode: (-?\d{1,4})\) local_rank: (\d{1,7}) \(pid: (\d+)\)")
_STOPPED = re.compile(r"(?:Sending|Unable to shutdown) process (\d+) ")
_WORK = re.compile(r"(?:GUID (\S+) Rank \d+\] )?Watchdog caught.*?SeqNum=(\d+), OpType=(\w+)(?:, NumelIn=(\d+))?")
_STARTED = re.compile(r"work sequence id: (\d{1,18}) .* last started work: (\d{1,18})")
_PEERS = re.compile(r"\[Gloo\] Rank \d+ is connected to (\d{1,7}) peer")
_SLURM = re.compile(r"CANCELLED AT \S+ DUE TO ([A-Z ]+[A-Z])|Detected \d+ (oom)[_-]kill")
_SRUN = re.compile(r"(?:^|srun: )error: (\S+: tasks? [\d,-]+: .*|Node failure on \S+)")
_AGENT = re.compile(r'torch/distributed/(run|launcher/api)\.py|bin/torchrun"|\.ChildFailedError')


@dataclass
class PrintedTraceback:
    lines: list[str] = field(default_factory=list)
    """The last one is the error."""
    message: str = ""
    local_rank: int | None = None
    source: str = ""
    order: int = 0
    line_number: int = 0
    """Unlike `order`, it counts the lines that were skipped."""


@dataclass
class LoggedRank:
    """All that the log says of one rank."""

    error: PrintedTraceback | None = None
    watchdog: str = ""
    """The first time-out or error that torch's NCCL watchdog has printed."""
    work: tuple[str, ...] = ()
    """The group, number, operation and size of the collective that timed out."""
    has_started: bool | None = None
    """Whether its GPU had begun any collective that timed out. Only NCCL's timing tells."""
    is_alive: bool = False
    """It has heard of another rank's time-out."""
    host: str = ""
    local_rank: int | None = None
    source: str = ""
    code: int | None = None
    is_first: bool = False
    """Its torchrun calls it the root cause."""
    pid: str = ""
    order: int = 0


@dataclass(frozen=True)
class Death:
    """The first worker whose failure one torchrun has noticed."""

    code: int
    local_rank: int
    pid: str
    others: int
    """How many others it then told to stop."""
    line_number: int = 0


class TorchrunLog:
    def __init__(self) -> None:
        self.ranks: dict[int, LoggedRank] = collections.defaultdict(LoggedRank)
        self.unowned: collections.deque[PrintedTraceback] = collections.deque(maxlen=256)
        """Those without a rank before their lines: from before init_process_group, or caught and only printed."""
        self.deaths: list[Death] = []
        self.stopped: set[tuple[str, str]] = set()
        """The source and the process id of each worker that torchrun has told to stop."""
        self.aborts: dict[str, str] = {}
        """By source: the last words of a C++ exception or of faulthandler."""
        self.launchers_error = self.slurm = self.srun = ""
        self.least_size = 0
        self._open: dict[object, PrintedTraceback] = {}
        self._closed: dict[object, PrintedTraceback] = {}
        self._entry: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self._closings = collections.Counter[str]()
        self._file, self._local_rank = "", -1
        self._lines = self._skipped_lines = self._kept_bytes = self._lines_left = 0

    def read(self, blocks: Iterable[str], name: str, local_rank: int | None = None) -> None:
        """`blocks` end at the ends of lines. `local_rank` is known for a file of a --log-dir."""
        self._file, self._local_rank = name, -1 if local_rank is None else local_rank
        skipped, budget, decisive = collections.deque[str](maxlen=_KEPT_BLOCKS), self._lines + _MOST_LINES, 0
        for block in blocks:
            block = _COLOUR.sub("", block) if "\x1b" in block else block
            block = block if "\n" in block else block.replace("\r", "\n")
            if self._lines < budget:
                self._read_block(block)
                continue
            # In a flood of errors, only what stands around a rank's end is still read.
            skipped.append(block)
            if decisive < _MOST_DECISIVE_BLOCKS and any(sign in block for sign in _DECISIVE):
                decisive += len(skipped)
                while skipped:
                    self._read_block(skipped.popleft())
        for block in skipped:
            self._read_block(block)
        if local_rank is not None and self.unowned and self.unowned[-1].source == name:
            self.deaths += [Death(1, local_rank, "", 0)] * (self._lines - self.unowned[-1].order < 10)
        self._open.clear()

    def _read_block(self, block: str) -> None:
        signs = {block.rfind("\n", 0, at) + 1 for sign in _SIGNS for at in _places(block, sign)}
        position, upcoming = 0, iter(sorted(signs))
        while position < len(block):
            if self._lines_left <= 0:
                position, left = next((at for at in upcoming if at >= position), len(block)), position
                self._skipped_lines += block.count("\n", left, position) if self.unowned else 0
                self._open.clear()
                self._closed.clear()
            if position in signs:
                self._lines_left = max(self._lines_left, _QUIET_LINES)
            end = block.find("\n", position) + 1 or len(block)
            # A progress bar may have left the line unfinished.
            line = block[position:end].rstrip().rpartition("\r")[2]
            self._lines, self._lines_left, position = self._lines + 1, self._lines_left - 1, end
            self._take(line[:_LONGEST_LINE] if len(line) < 10 * _LONGEST_LINE else line[-_LONGEST_LINE:])

    def _take(self, line: str) -> None:
        prefix = _PREFIX.match(line)
        assert prefix
        if not prefix["rank"] and (late := _LATE_RANK.search(line)):
            prefix = _PREFIX.match(line := (prefix["source"] or "") + line[late.start() :]) or prefix
        source, text = self._file + (prefix["source"] or "").strip(), line[prefix.end() :]
        local = int(prefix["local"][:7]) if prefix["local"] else None if self._local_rank < 0 else self._local_rank
        rank = int(prefix["rank"]) if prefix["rank"] and len(self.ranks) < _MOST_RANKS else None
        if not self._take_traceback(text, source, local, rank):
            self._take_statement(text, source, rank)

    def _take_traceback(self, text: str, source: str, local: int | None, rank: int | None) -> bool:
        """Whether the line belongs to one. Those of ranks that have no prefix may be mixed."""
        key = (source, local) if rank is None else rank
        begins = text.endswith(_TRACEBACK) or (
            key not in self._open and text.startswith('  File "') and ", in " not in text
        )
        if begins and key not in self._open:
            chained = self._closed.pop(key, None) if rank is not None else None
            self._open[key] = chained or PrintedTraceback(local_rank=local, source=source)
        if not (found := self._open.get(key)):
            if rank is not None and (last := self._closed.get(key)) and len(last.message) < 2000 and text[:1] != "[":
                last.message += "" if text.startswith(("During handling", "The above exception")) else f"\n{text}"
                return True
            return False
        if not (begins or text.startswith(" ") or _ERROR.match(text)) or _FIELD.match(text):
            return False
        self._lines_left = _OPEN_LINES
        found.lines.append(text[-len(_TRACEBACK) :] if text.endswith(_TRACEBACK) else text)
        del found.lines[_TRACEBACK_LINES // 2 : -_TRACEBACK_LINES // 2]
        if not (begins or text.startswith(" ")):
            found.message, found.order, found.line_number = text, self._lines, self._lines + self._skipped_lines
            self._close(self._open.pop(key), rank)
            self._closed[key], self._lines_left = found, _OPEN_LINES if self._open else _QUIET_LINES
        return True

    def _close(self, found: PrintedTraceback, rank: int | None) -> None:
        if rank is None and any(map(_AGENT.search, found.lines)):
            self.launchers_error = self.launchers_error or (
                "" if "ChildFailedError" in found.message else found.message
            )
        elif rank is None:
            self.unowned.append(found)
        elif (known := self.ranks[rank]).error is None or (
            _follows(known.error.message) and not _follows(found.message)
        ):
            known.error, known.order = found, found.order
            self._kept_bytes += sum(map(len, found.lines))
            if self._kept_bytes > _MOST_KEPT_BYTES and _follows(found.message):
                del found.lines[:-1]

    def _take_statement(self, text: str, source: str, rank: int | None) -> None:
        if rank is not None:
            self._take_from_rank(text, self.ranks[rank])
        elif entry := _FIELD.match(text):
            self._take_field(entry, source)
        elif text.startswith("Root Cause"):
            self._entry[source]["is first"] = "yes"
        elif "exitcode" in text and (failed := _FAILED.search(text)):
            others, line_number = self._closings.pop(source, 0), self._lines + self._skipped_lines
            self.deaths += [Death(int(failed[1]), int(failed[2]), failed[3], others, line_number)]
            del self.deaths[_MOST_RANKS:]
        elif " process " in text and (stopped := _STOPPED.search(text)) and len(self.stopped) < _MOST_RANKS:
            self._closings[source] += (source, stopped[1]) not in self.stopped
            self.stopped.add((source, stopped[1]))
        elif text.lstrip().startswith(("what():", "Fatal Python error")):
            self.aborts[source] = f"{self.aborts.get(source, '')}\n{text.strip()}"[:_LONGEST_LINE].strip()
        elif text.startswith("  File ") and source in self.aborts and len(self.aborts[source]) < _LONGEST_LINE:
            self.aborts[source] += f"\n{text}"
        elif "[Gloo]" in text and (peers := _PEERS.search(text)):
            self.least_size = max(self.least_size, min(_MOST_RANKS, int(peers[1]) + 1))
        elif ("DUE TO" in text or "oom" in text) and (said := _SLURM.search(text)):
            self.slurm = self.slurm or said[1] or said[2]
        elif not self.srun and (ended := _SRUN.search(text)):
            self.srun = ended[1]

    def _take_from_rank(self, text: str, known: LoggedRank) -> None:
        known.is_alive |= "dump signal" in text
        if started := _STARTED.search(text):
            known.has_started = known.has_started or int(started[2]) >= int(started[1])
        is_watchdogs = any(
            words in text for words in ("Watchdog caught", "async exception", "watchdog thread terminated")
        )
        if is_watchdogs and not known.watchdog:
            known.watchdog, known.order = text, known.order or self._lines
            known.work = tuple(each or "" for each in work.groups()) if (work := _WORK.search(text)) else ()

    def _take_field(self, entry: re.Match[str], source: str) -> None:
        """Of torchrun's summary, which has a few lines for each worker that failed."""
        self._lines_left, fields = _QUIET_LINES, self._entry[source]
        fields[entry[1]], fields[f"after {entry[1]}"] = entry[2], entry[3] or ""
        is_whole = entry[1] == "exitcode" and re.fullmatch(r"\d{1,7} -?\d{1,4}", f"{fields.get('rank')} {entry[2]}")
        if is_whole and len(self.ranks) < _MOST_RANKS:
            known = self.ranks[int(fields["rank"])]
            known.host, known.code, known.pid, known.source = (
                fields.get("host", ""),
                int(entry[2]),
                entry[3] or "",
                source,
            )
            known.local_rank, known.order = int(fields["after rank"][:7] or 0), known.order or self._lines
            known.is_first = "is first" in fields
            fields.clear()


def _follows(message: str) -> bool:
    known = signatures.find(message)
    return known is not None and known.role in ("timeout", "secondary")


def _places(text: str, sign: str) -> Iterator[int]:
    at = text.find(sign)
    while at >= 0:
        yield at
        at = text.find(sign, text.find("\n", at) + 1 or len(text))
