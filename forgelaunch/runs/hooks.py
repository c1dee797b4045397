"""--on-event and --webhook. Each gets the events one at a time, in order, and neither can hold the job up."""

import asyncio
import collections
import contextlib
import html
import json
import os
import random
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import IO

from forgelaunch import linux
from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.protocol.report import Report
from forgelaunch.runs import events
from forgelaunch.runs.events import EventStream, Record, Warned
from forgelaunch.settings.schema import Settings
from forgelaunch.text import count, ending_text, last_lines, printable
from forgelaunch.waiting import Tasks, in_thread, wait_event, wait_for

Delivery = Callable[[bytes], Awaitable[None]]

_WINDOW_S = 600.0
_MOST_ALIKE = {events.Warned.name: 1, events.Restarted.name: 3}
_MOST_OF_A_KIND = 10
_LONGEST_TEXT = 2500

DELIVERY_S = 10.0
_MOST_OUTPUT_BYTES = 1 << 20
_LOOK_S = 0.05
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _LONGEST_RETRY_AFTER_S = 0.25, 1.0, 60


class Hook:
    def __init__(
        self, flag: str, deliver: Delivery, stream: EventStream, tasks: Tasks, *, for_slack: bool = False
    ) -> None:
        self._flag, self._deliver, self._stream, self._tasks = flag, deliver, stream, tasks
        self._for_slack = for_slack
        self._repeats = Repeats()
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
        self._waiting.append(payload(record, report, held_back, for_slack=self._for_slack))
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
        hooks.append(Hook("--on-event", partial(deliver_to_command, settings.on_event), stream, tasks))
    if settings.webhook:
        hooks.append(Hook("--webhook", partial(deliver_to_webhook, settings.webhook), stream, tasks, for_slack=True))
    return hooks


class Repeats:
    """A job that fails in a loop, or a warning for each of a thousand hosts, must not flood a channel."""

    def __init__(self) -> None:
        self._passed: dict[str, list[tuple[float, object]]] = collections.defaultdict(list)
        self.held_back = 0

    def lets_pass(self, record: Record) -> bool:
        event = record.event
        if not isinstance(event, events.Warned | events.Restarted):
            return isinstance(event, events.Started | events.Ended)
        fault = event.fault
        likeness = fault and (fault.kind, fault.hosts, re.sub(r"\d+", "", fault.headline))
        recent = [(at, like) for at, like in self._passed[event.name] if record.time - at < _WINDOW_S]
        repeats = sum(like == likeness for _, like in recent)
        if len(recent) >= _MOST_OF_A_KIND or repeats >= _MOST_ALIKE[event.name]:
            self.held_back += 1
            return False
        self._passed[event.name] = [*recent, (record.time, likeness)]
        return True


def payload(record: Record, report: Report, held_back: int, *, for_slack: bool) -> bytes:
    """The event's line, with a sentence for people. Slack would take `<!channel>` in a script's error for a mention."""
    sentence = printable(f"{report.name or shlex.join(report.command)[:80]} ({record.run_id}) {_said(record, report)}")
    sentence = sentence[:_LONGEST_TEXT]
    words = {"text": html.escape(sentence, quote=False), "mrkdwn": False} if for_slack else {"text": sentence}
    fields = json.loads(record.to_line()) | words | {"name": report.name, "held_back": held_back}
    return json.dumps(fields).encode() + b"\n"


def _said(record: Record, report: Report) -> str:
    match event := record.event:
        case events.Started():
            return f"has started on {event.launcher.host}."
        case events.Warned(fault):
            return f"has a warning: {fault.summary} {fault.fix}".rstrip()
        case events.Restarted(reason, restarts, most, fault):
            which = f" ({restarts} of {count(most, 'restart')})" if reason == "failure" else ""
            return f"is starting again{which}: {fault.summary if fault else 'a node has joined.'}"
    assert isinstance(event, events.Ended)
    cause = f": {event.fault.summary}" if event.fault else "."
    return (
        f"has ended as {replace(report, status=event.status).status_text()}, with exit status {event.exit_code}{cause}"
    )


class NotDelivered(Exception):
    """Its message completes a sentence about the hook."""


class _Busy(NotDelivered):
    def __init__(self, said: str, retry_after: str) -> None:
        super().__init__(said)
        self.retry_after_s = int(retry_after[:9]) if retry_after.isdecimal() else 0


async def deliver_to_command(command: str, message: bytes) -> None:
    """Neither stream can block us. What it leaves running may go on, but its output then has no reader."""
    words = shlex.split(command)
    with open(linux.anonymous_file(), "w+b") as given:
        given.write(message)
        given.seek(0)
        try:
            process = subprocess.Popen(
                words,
                stdin=given,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise NotDelivered(f"cannot be run: {words[0]}: {error.strerror}") from None
    assert process.stdout
    try:
        code, output = await wait_for(_result_of(process, process.stdout), DELIVERY_S)
    except TimeoutError:
        raise NotDelivered(f"did not end in {DELIVERY_S:g} s") from None
    finally:
        process.stdout.close()
        if process.poll() is None:
            linux.send(-process.pid, signal.SIGKILL)
    if code:
        said = last_lines(output.decode(errors="replace"), 1)[:200]
        raise NotDelivered(ending_text(code) + (f" ({said})" if said else ""))


async def deliver_to_webhook(url: str, message: bytes) -> None:
    """A busy server is asked again for as long as one delivery may take, and once more when it has said to."""
    deadline, pause_s, has_waited_long = time.monotonic() + DELIVERY_S, _FIRST_PAUSE_S, False
    while True:
        try:
            return await in_thread(lambda: _post(url, message), deadline - time.monotonic())
        except TimeoutError:
            raise NotDelivered(f"gave no answer in {DELIVERY_S:g} s") from None
        except _Busy as refusal:
            # Jobs that end together, as an array's tasks do, must not all come back together.
            wait_s = max(refusal.retry_after_s, pause_s) + random.uniform(0, pause_s)
            if time.monotonic() + wait_s > deadline - _FIRST_PAUSE_S:
                if has_waited_long or not _LONGEST_PAUSE_S < refusal.retry_after_s <= _LONGEST_RETRY_AFTER_S:
                    raise
                deadline, has_waited_long = time.monotonic() + wait_s + DELIVERY_S, True
        await asyncio.sleep(wait_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


async def _result_of(process: "subprocess.Popen[bytes]", pipe: IO[bytes]) -> tuple[int, bytes]:
    os.set_blocking(pipe.fileno(), False)
    output = b""
    while len(output) <= _MOST_OUTPUT_BYTES:
        code = process.poll()
        output += pipe.read(_MOST_OUTPUT_BYTES) or b""
        if code is not None:
            return code, output
        await asyncio.sleep(_LOOK_S)
    raise NotDelivered("floods its output")


def _post(url: str, message: bytes) -> None:
    """No error's own text is passed on, since it may quote the URL. A redirect is an error too."""
    from urllib import error, request  # not on the way to a start

    opener = request.OpenerDirector()
    handlers = (request.ProxyHandler, request.HTTPHandler, request.HTTPSHandler, request.HTTPDefaultErrorHandler)
    for handler in (*handlers, request.HTTPErrorProcessor):
        opener.add_handler(handler())
    try:
        with contextlib.closing(
            opener.open(request.Request(url, message, {"Content-Type": "application/json"}), timeout=DELIVERY_S)
        ):
            return
    except error.HTTPError as refusal:
        said, is_busy = f"answered with status {refusal.code}", refusal.code == 429 or refusal.code >= 500
        raise (_Busy(said, refusal.headers.get("Retry-After", "")) if is_busy else NotDelivered(said)) from None
    except Exception as failure:
        raise NotDelivered(f"cannot be reached ({type(getattr(failure, 'reason', failure)).__name__})") from None
