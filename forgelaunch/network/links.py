"""The link check: who answers at an address, and whether large packets pass both ways."""

import asyncio
import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from forgelaunch import linux
from forgelaunch.network.outcomes import LinkOutcome
from forgelaunch.waiting import wait_for

PAYLOAD_BYTES = 32 * 1024  # several packets even of jumbo frames
MOST_IN_FLIGHT = 32
_KEY_BYTES = 16
_GONE = (OSError, asyncio.IncompleteReadError)


@dataclass(frozen=True)
class Target:
    """A node's responder. The caller says the first half of `key`, and only that node knows the second."""

    address: str
    port: int
    key: str


class Responder:
    """Answers other nodes' checks, on an ephemeral port."""

    def __init__(self, patience_s: float) -> None:
        self.key = secrets.token_hex(_KEY_BYTES)
        self._patience_s = patience_s
        self.port = 0

    async def start(self) -> None:
        listener = linux.listen()
        self.port = listener.getsockname()[1]
        self._server = await asyncio.start_server(self._answer, sock=listener, backlog=4096)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def converse() -> None:
            question, answer = _halves(self.key)
            if secrets.compare_digest(await reader.readexactly(_KEY_BYTES), question):
                writer.write(answer)
                writer.write(await reader.readexactly(PAYLOAD_BYTES))
                await reader.read(1)

        try:
            with contextlib.suppress(*_GONE, asyncio.CancelledError):
                await wait_for(converse(), self._patience_s)
        finally:
            writer.transport.abort()


async def check_all(targets: Sequence[Target], seconds: float) -> list[LinkOutcome]:
    slots = asyncio.Semaphore(MOST_IN_FLIGHT)

    async def bounded(target: Target) -> LinkOutcome:
        async with slots:
            return await check(target, seconds)

    return await asyncio.gather(*map(bounded, targets))


async def check(target: Target, seconds: float) -> LinkOutcome:
    """Each of the three stages has `seconds`, and the stage that fails gives the outcome."""
    try:
        reader, writer = await wait_for(asyncio.open_connection(target.address, target.port), seconds)
    except TimeoutError:
        return "dropped"
    except OSError as error:
        return "refused" if isinstance(error, ConnectionError) else "unreachable"
    question, answer = _halves(target.key)
    silence: LinkOutcome = "mute"
    try:
        writer.write(question)
        if await wait_for(reader.readexactly(_KEY_BYTES), seconds) != answer:
            return "impostor"
        silence = "small-only"
        payload = secrets.token_bytes(PAYLOAD_BYTES)
        writer.write(payload)
        return "ok" if await wait_for(reader.readexactly(PAYLOAD_BYTES), seconds) == payload else "impostor"
    except TimeoutError:
        return silence
    except _GONE:
        return "impostor" if silence == "mute" else "refused"
    finally:
        writer.transport.abort()


def _halves(key: str) -> tuple[bytes, bytes]:
    return key[:_KEY_BYTES].encode(), key[_KEY_BYTES:].encode()
