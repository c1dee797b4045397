"""A thread beside the script that tells the node, once a second, where this rank stands."""

import _thread
import atexit
import contextlib
import faulthandler
import linecache
import os
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

from forgelaunch.diagnosis.evidence import Progress
from forgelaunch.worker import private
from forgelaunch.worker.protocol import BEAT_S, STACK_SIGNAL, Beat, ForkWorker, Remark, report

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_C10D = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")
_LIBRARY = PACKAGE + "dist/"
_DEEPEST = 60


class Watch:
    def __init__(self, order: ForkWorker) -> None:
        self._order = order
        self._pid = os.getpid()
        self._main = _thread.get_ident()
        self._lock = _thread.allocate_lock()
        self._begun = _thread.allocate_lock()
        self._begun.acquire()
        self._joined = False
        self._ticks = 0
        self._remarked: set[str] = set()

    def start(self) -> None:
        faulthandler.enable(2)
        # For a rank that holds the GIL, where the thread below cannot run.
        faulthandler.register(STACK_SIGNAL, 2)
        atexit.register(self._stop)
        # Not through `threading`, so that the script does not find it among its own threads.
        _thread.start_new_thread(self._beat, ())
        self._begun.acquire(timeout=1)  # the node needs its id before the script can take the GIL for good

    def last_progress(self) -> Progress:
        with self._lock:
            return self._progress("", detailed=False)

    def _stop(self) -> None:
        """A thread that is inside torch when the interpreter shuts down would abort the process."""
        if os.getpid() == self._pid:
            self._lock.acquire(timeout=5)

    def _beat(self) -> None:
        while True:
            with self._lock, contextlib.suppress(Exception):
                self._send_beat()
            if self._begun.locked():
                self._begun.release()
            time.sleep(BEAT_S)

    def _send_beat(self) -> None:
        frames = sys._current_frames()
        del frames[_thread.get_ident()]
        main = frames.pop(self._main, None)
        detailed = os.path.exists(self._order.detail_flag)
        others = [stack for frame in frames.values() if (stack := _stack(frame))] if detailed else []
        own = _stack(main) + (_being_handled(self._main) if detailed else "")
        stacks = "\n".join([own, *(f"Another thread:\n{stack}" for stack in sorted(set(others)))])
        waiting, on_work = _waiting_in(main), _waits_on_work(main)
        del frames, main  # they would keep the script's tensors alive
        progress = self._progress(waiting, detailed=detailed)
        if on_work and progress.groups and not progress.waiting:  # isend and irecv, which gloo does not record
            progress = replace(progress, waiting="wait")
        report(self._order.inbox, Beat(self._order.rank, progress, stacks[:24_000], detailed, _thread.get_native_id()))

    def _progress(self, waiting: str, *, detailed: bool) -> Progress:
        groups = private.group_counts()
        if groups is None:
            self._degrade("This version of torch does not count collectives, so hangs are not watched for.")
        try:
            recorded = private.recorded_counts()
            pending = private.pending_collectives() if detailed else ()
        except (KeyError, TypeError, ValueError, RuntimeError):
            recorded, pending = [], ()
        groups = groups or {}
        if any(groups.values()) and not recorded and detailed:
            self._degrade("torch's flight recorder is off or absent for these calls: hangs are told in less detail.")
        self._joined |= bool(groups or recorded)
        self._ticks = sum(groups.values()) + sum(map(sum, recorded)) or self._ticks
        unfinished = "a collective" if groups and any(issued > done for issued, done in recorded) else ""
        return Progress(self._ticks, waiting or unfinished, self._joined, groups, pending)

    def _degrade(self, summary: str) -> None:
        if summary not in self._remarked:
            self._remarked.add(summary)
            report(self._order.inbox, Remark("watch", summary))


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _stack(frame: FrameType | None) -> str:
    return _listing([(each, each.f_lineno) for each in _frames(frame)][::-1], _DEEPEST)


def _listing(calls: Iterable[tuple[FrameType, int]], most: int) -> str:
    """The innermost of `calls`, which come outermost first, without our own. The node adds the source lines."""
    theirs = [(frame.f_code, line) for frame, line in calls if not frame.f_code.co_filename.startswith(PACKAGE)]
    return "\n".join(f'  File "{code.co_filename}", line {line}, in {code.co_name}' for code, line in theirs[-most:])


def _being_handled(thread: int) -> str:
    """A rank that stalls in `except` or `finally` has not yet shown the error that led there."""
    found: Any = sys._current_exceptions().get(thread)
    error = found[1] if isinstance(found, tuple) else found
    if not isinstance(error, Exception):
        return ""
    message = traceback.format_exception_only(error)[-1].strip()[:300]
    return f"\nIt is handling {message}\n{_listing(traceback.walk_tb(error.__traceback__), 3)}".rstrip()


def _waiting_in(frame: FrameType | None) -> str:
    """The function of torch.distributed or forgelaunch.dist that the script called and is still inside."""
    codes = [each.f_code for each in _frames(frame)]
    bounded = any(code.co_filename == _LIBRARY + "bounded.py" for code in codes)
    names = [c.co_name for c in codes if c.co_filename.endswith(_C10D) or (bounded and _LIBRARY in c.co_filename)]
    name = names[-1] if names else ""
    return {"<module>": "", "destroy_process_group": "", "dist_init": "init_process_group"}.get(name, name)


def _waits_on_work(frame: FrameType | None) -> bool:
    """Work.wait has no frame of its own, unlike the waits of the standard library."""
    if frame is None or "wait" not in frame.f_code.co_names:
        return False
    return ".wait(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
