"""The two ways in which one message leaves: a command's standard input, and a POST."""

import asyncio
import contextlib
import os
import random
import shlex
import signal
import subprocess
import time
from typing import IO

from forgelaunch import linux
from forgelaunch.text import ending_text, last_lines
from forgelaunch.waiting import in_thread, wait_for

DELIVERY_S = 10.0
_MOST_OUTPUT_BYTES = 1 << 20
_LOOK_S = 0.05
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 1.0


class NotDelivered(Exception):
    """Its message completes a sentence about the hook."""


class _Busy(NotDelivered):
    def __init__(self, said: str, retry_after: str) -> None:
        super().__init__(said)
        self.retry_after_s = int(retry_after[:9]) if retry_after.isdecimal() else 0


async def to_command(command: str, message: bytes) -> None:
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


async def to_webhook(url: str, message: bytes) -> None:
    """A server that is busy is asked again, for as long as the time for one delivery allows."""
    deadline, pause_s = time.monotonic() + DELIVERY_S, _FIRST_PAUSE_S
    while True:
        try:
            return await in_thread(lambda: _post(url, message), deadline - time.monotonic())
        except TimeoutError:
            raise NotDelivered(f"gave no answer in {DELIVERY_S:g} s") from None
        except _Busy as refusal:
            # Jobs that end together, as an array's tasks do, must not all come back together.
            wait_s = max(refusal.retry_after_s, pause_s) + random.uniform(0, pause_s)
            if time.monotonic() + wait_s > deadline - _FIRST_PAUSE_S:
                raise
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
