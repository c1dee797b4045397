"""Bounded waits, and work that runs beside an event loop."""

import asyncio
import concurrent.futures
import contextlib
import math
import signal
import subprocess
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from forgelaunch import linux

T = TypeVar("T")
_STEP_S = 0.25


def _never() -> bool:
    return False


async def wait_for(work: Awaitable[T], seconds: float, paused: Callable[[], bool] = _never) -> T:
    """Await `work`, or cancel it and raise TimeoutError.

    The time-out excludes time for which this process was itself stopped or starved, so that this is never held against
    a peer. It also excludes time for which `paused` is true.
    """
    task = asyncio.ensure_future(work)
    left = max(seconds, 0)
    try:
        while True:
            step = min(left, _STEP_S)
            await asyncio.wait([task], timeout=step)
            if task.done():
                return task.result()
            if not paused():
                left -= step
                if left <= 0:
                    raise TimeoutError
    finally:
        if task.cancel():
            await asyncio.wait([task])  # let it release its sockets before the caller closes them


async def wait_event(event: asyncio.Event, seconds: float) -> bool:
    """Whether `event` is set within `seconds`."""
    if not event.is_set():
        with contextlib.suppress(TimeoutError):
            await wait_for(event.wait(), seconds)
    return event.is_set()


async def in_thread(call: Callable[[], T], seconds: float = math.inf) -> T:
    """For a call that may block on a disk or on DNS, or compute for long. Raises TimeoutError."""
    return await wait_for(asyncio.wrap_future(_start_thread(call)), seconds)


def call_within(call: Callable[[], T], seconds: float) -> T:
    """As `in_thread`, for a caller that cannot await."""
    result = _start_thread(call)
    if not concurrent.futures.wait([result], seconds).done:
        raise TimeoutError
    return result.result()


def _start_thread(call: Callable[[], T]) -> "concurrent.futures.Future[T]":
    """Each call has a thread of its own, since a pool would fill up with those that never return."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return result


def call_from_thread(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(callback)


class Tasks:
    """Background tasks. An error in one goes to `on_error`, and unlike in a task group it does not end the others."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._collect)
        return task

    def report(self, error: BaseException) -> None:
        """An error that a task has survived."""
        self._on_error(error)

    def catch_callback_errors(self) -> None:
        """Have errors in the loop's plain callbacks go the same way."""

        def handle(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
            if "handle" in context and "exception" in context:
                self._on_error(context["exception"])

        asyncio.get_running_loop().set_exception_handler(handle)

    def _collect(self, task: "asyncio.Task[None]") -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)


class Changes:
    """Lets tasks wait for a condition on shared state. Whoever changes that state calls `notify`."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Event] = set()

    def notify(self) -> None:
        for waiter in self._waiters:
            waiter.set()

    async def until(self, condition: Callable[[], object], seconds: float, paused: Callable[[], bool] = _never) -> bool:
        """Whether `condition` came true within `seconds`."""
        if not condition():
            with contextlib.suppress(TimeoutError):
                await wait_for(self._watch(condition), seconds, paused)
        return bool(condition())

    async def _watch(self, condition: Callable[[], object]) -> None:
        self._waiters.add(news := asyncio.Event())
        try:
            while True:
                news.clear()
                began = time.thread_time()
                if condition():
                    return
                # A condition may look at every node. Pausing in proportion keeps the cost of a large join linear.
                if (cost := time.thread_time() - began) > 2e-4:
                    await asyncio.sleep(min(5 * cost, 0.05))
                await news.wait()
        finally:
            self._waiters.discard(news)


async def output_of(*command: str, seconds: float) -> tuple[int, str]:
    """The status and the output of a short command. It is -1 if the command is missing or overdue."""
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
    except OSError as error:
        return -1, f"{command[0]}: {error.strerror}"
    try:
        output, _ = await wait_for(process.communicate(), seconds)
    except TimeoutError:
        return -1, f"{command[0]} gave no answer in {seconds:g} s"
    finally:
        if process.returncode is None:
            linux.send(-process.pid, signal.SIGKILL)
    return process.returncode or 0, output.decode(errors="replace").strip()
