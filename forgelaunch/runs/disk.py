"""Writing to a disk that may be full or may stall, without ever holding up the caller."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from forgelaunch.waiting import call_from_thread, wait_event

STALLED_S = 5.0
_DRAIN_S = 10


class DiskWriter:
    """Carries out writes in order, in a thread."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error, self._loop = on_error, asyncio.get_running_loop()
        self._writes: queue.SimpleQueue[tuple[Callable[[], object], int]] = queue.SimpleQueue()
        # Each of these is changed by one thread only.
        self._queued_bytes = self._written_bytes = 0
        self._skips_bulk = False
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
        """A write with a `size` is bulk, such as a piece of a log."""
        self._queued_bytes += size
        self._writes.put((write, size))

    async def drained(self) -> bool:
        """Wait for all writes so far. False if the disk is too slow for that, and the bulk writes are then given up."""
        done = asyncio.Event()
        self.submit(lambda: call_from_thread(self._loop, done.set))
        for _ in range(_DRAIN_S):
            if await wait_event(done, 1):
                return True
            if self.busy_s > STALLED_S:
                return False
        self._skips_bulk = True
        await wait_event(done, STALLED_S)
        return False

    def _work(self) -> None:
        while True:
            write, size = self._writes.get()
            self._busy_since = time.monotonic()
            try:
                if not (size and self._skips_bulk):
                    write()
            except Exception as error:
                call_from_thread(self._loop, partial(self._on_error, error))
            self._busy_since = None
            self._written_bytes += size
