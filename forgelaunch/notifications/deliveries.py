"""The two ways in which one message leaves: a command's standard input, and a POST."""

import asyncio
import contextlib
import os
import shlex
import signal
import subprocess
from typing import IO

from forgelaunch import linux
from forgelaunch.text import ending_text, last_lines
from forgelaunch.waiting import in_thread, wait_for

DELIVERY_S = 10.0
_MOST_OUTPUT_BYTES = 1 << 20
_LOOK_S = 0.05


class NotDelivered(Exception):
    """Its message completes a sentence about the hook."""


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
    try:
        await in_thread(lambda: _post(url, message), DELIVERY_S)
    except TimeoutError:
        raise NotDelivered(f"gave no answer in {DELIVERY_S:g} s") from None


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
        raise NotDelivered(f"answered with status {refusal.code}") from None
    except Exception as failure:
        raise NotDelivered(f"cannot be reached ({type(getattr(failure, 'reason', failure)).__name__})") from None
