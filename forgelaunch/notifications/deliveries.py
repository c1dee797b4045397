"""The two ways in which one message leaves: a command's standard input, and a POST."""

import asyncio
import contextlib
import os
import shlex
import signal
import subprocess

from forgelaunch import linux
from forgelaunch.text import ending_text, last_lines
from forgelaunch.waiting import in_thread, wait_for

DELIVERY_S = 10.0
_MOST_OUTPUT_BYTES = 1 << 20
_LOOK_S = 0.05


class NotDelivered(Exception):
    """Its message completes a sentence about the hook."""


async def to_command(command: str, message: bytes) -> None:
    """Its streams are files in memory, so it cannot block us, and what it leaves running holds no pipe of ours."""
    with open(linux.anonymous_file(), "w+b") as given, open(linux.anonymous_file(), "w+b") as output:
        given.write(message)
        given.seek(0)
        try:
            process = subprocess.Popen(
                shlex.split(command), stdin=given, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            raise NotDelivered(f"cannot be run: {error.strerror}") from None
        try:
            code = await wait_for(_status_of(process, output.fileno()), DELIVERY_S)
        except TimeoutError:
            raise NotDelivered(f"did not end in {DELIVERY_S:g} s") from None
        finally:
            if process.poll() is None:
                linux.send(-process.pid, signal.SIGKILL)
        if code:
            said = last_lines(os.pread(output.fileno(), _MOST_OUTPUT_BYTES, 0).decode(errors="replace"), 1)[:200]
            raise NotDelivered(ending_text(code) + (f" ({said})" if said else ""))


async def to_webhook(url: str, message: bytes) -> None:
    try:
        await in_thread(lambda: _post(url, message), DELIVERY_S)
    except TimeoutError:
        raise NotDelivered(f"gave no answer in {DELIVERY_S:g} s") from None


async def _status_of(process: "subprocess.Popen[bytes]", output: int) -> int:
    while (code := process.poll()) is None:
        if os.fstat(output).st_size > _MOST_OUTPUT_BYTES:
            raise NotDelivered("floods its output")
        await asyncio.sleep(_LOOK_S)
    return code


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
