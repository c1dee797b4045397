"""--on-event and --webhook: each gets the events one at a time, in order."""

import asyncio
import collections
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.notifications import deliveries, messages
from forgelaunch.notifications.deliveries import DELIVERY_S, NotDelivered
from forgelaunch.runs.events import Record, Warned
from forgelaunch.runs.stream import EventStream
from forgelaunch.settings.schema import Settings
from forgelaunch.waiting import Tasks, wait_event

Delivery = Callable[[bytes], Awaitable[None]]


class Hook:
    def __init__(
        self, flag: str, deliver: Delivery, stream: EventStream, tasks: Tasks, *, for_slack: bool = False
    ) -> None:
        self._flag, self._deliver, self._stream, self._tasks = flag, deliver, stream, tasks
        self._for_slack = for_slack
        self._repeats = messages.Repeats()
        self._waiting: collections.deque[bytes] = collections.deque()
        self._delivering: asyncio.Task[None] | None = None
        self._is_idle = asyncio.Event()
        self._is_idle.set()
        self._failure: Fault | None = None
        stream.subscribe(self._take)

    async def close(self) -> None:
        """If it is too slow for all that is left, it still gets the last event, which tells how the run ended."""
        if await wait_event(self._is_idle, DELIVERY_S):
            return
        self._fail("is too slow for the events that were left at the end")
        if self._waiting:
            last = self._waiting[-1]
            await self._cancel()
            with contextlib.suppress(NotDelivered):
                await self._deliver(last)
        else:  # the last one is on its way, and has a time limit of its own
            await self._is_idle.wait()

    def _take(self, record: Record) -> None:
        is_about_itself = isinstance(record.event, Warned) and record.event.fault == self._failure
        if is_about_itself or not self._repeats.lets_pass(record):
            return
        report, held_back = self._stream.report, self._repeats.held_back
        if report.ended and isinstance(record.event, Warned):  # `ended` is the last word
            return
        self._waiting.append(messages.payload(record, report, held_back, for_slack=self._for_slack))
        if self._is_idle.is_set():
            self._is_idle.clear()
            self._delivering = self._tasks.start(self._deliver_all())

    async def _deliver_all(self) -> None:
        try:
            while self._waiting:
                try:
                    await self._deliver(self._waiting.popleft())
                except NotDelivered as error:
                    self._fail(str(error))
        finally:
            self._is_idle.set()

    async def _cancel(self) -> None:
        self._waiting.clear()
        if self._delivering:
            self._delivering.cancel()
            await asyncio.wait([self._delivering])

    def _fail(self, how: str) -> None:
        if self._failure is None:
            fix = "The job is not affected. Later events are still tried, with no further warning."
            self._failure = self._stream.secrets.masked(Fault(FaultKind.HOOK, f"The {self._flag} hook {how}.", fix))
            self._stream.warn(self._failure)


def subscribe(settings: Settings, stream: EventStream, tasks: Tasks) -> list[Hook]:
    hooks = []
    if settings.on_event:
        hooks.append(Hook("--on-event", partial(deliveries.to_command, settings.on_event), stream, tasks))
    if settings.webhook:
        hooks.append(Hook("--webhook", partial(deliveries.to_webhook, settings.webhook), stream, tasks, for_slack=True))
    return hooks
