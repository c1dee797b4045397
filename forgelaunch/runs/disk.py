"""Writing to a disk that may be full or may stall, without ever holding up the caller."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from forgelaunch.waiting import call_from_thread, wait_event

STALLED_S = 5.0


class DiskWriter:
    """Carries out writes in order, in a thread."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error, self._loop = on_error, asyncio.get_running_loop()
        self._writes: queue.SimpleQueue[tuple[Callable[[], object], int]] = queue.SimpleQueue()
        # Each of these is changed by one thread only.
        self._queued_bytes = self._written_bytes = self._finished = 0
        self._busy_since: float | None = None
        threading.Thread(target=self._work, daemon=True).start()

    @property
    def backlog_bytes(self) -> int:
        return self._queued_bytes - self._written_bytes

    @property
    def busy_s(self) -> float:
        """How long the current write has taken so far."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def submit(self, write: Callable[[], object], size: int = 0) -> None:
        self._queued_bytes += size
        self._writes.put((write, size))

    async def drained(self) -> bool:
        """Wait for all writes so far, for as long as they keep finishing. False if the disk has stalled."""
        done = asyncio.Event()
        self.submit(lambda: call_from_thread(self._loop, done.set))
        while True:
            before = self._finished
            if await wait_event(done, max(STALLED_S - self.busy_s, 0.5)):
                return True
            if self._finished == before:
                return False

    def _work(self) -> None:
        while True:
            write, size = self._writes.get()
            self._busy_since = time.monotonic()
            try:
                write()
            except Exception as error:
                call_from_thread(self._loop, partial(self._on_error, error))
            self._busy_since = None
            self._written_bytes += size
            self._finished += 1
