"""The link check: who answers at an address, and whether large packets pass both ways."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Sequence

from forgelaunch import linux
from forgelaunch.protocol.evidence import LinkOutcome
from forgelaunch.protocol.network import Target
from forgelaunch.waiting import wait_for

PAYLOAD_BYTES = 32 * 1024  # several packets even of jumbo frames
MOST_IN_FLIGHT = 32
_KEY_BYTES = 16
_GONE = (OSError, asyncio.IncompleteReadError)

_CLOSED_PORT = 33434  # traceroute's
_WAIT_S = 0.6
_IP_MTU, _IPV6_MTU = 14, 24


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


async def reach(address: str, tcp_port: int) -> LinkOutcome:
    """Check the path to one of the job's hosts on which no node of ours is running to answer.

    `tcp_port` is where the host's sshd or slurmd listens, for firewalls that drop all datagrams.
    """
    if await _echo(address, large=True):
        return "ok"
    small, connects = await asyncio.gather(_echo(address, large=False), _connects(address, tcp_port))
    if not small:
        return "ok" if connects else "dropped"
    # Twice, since kernels limit the rate of these errors.
    if await _echo(address, large=True) or not await _echo(address, large=False):
        return "ok"
    return "small-only"


async def _echo(address: str, *, large: bool) -> bool:
    """A ping of any size that needs no privilege: a kernel answers a datagram for a closed port with an ICMP error."""
    v6 = ":" in address
    try:
        with socket.socket(socket.AF_INET6 if v6 else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.setblocking(False)
            probe.connect((address, _CLOSED_PORT))
            mtu = probe.getsockopt(*((socket.IPPROTO_IPV6, _IPV6_MTU) if v6 else (socket.IPPROTO_IP, _IP_MTU)))
            probe.send(bytes(min(mtu, 65_000) - (48 if v6 else 28) if large else 8))
            await wait_for(asyncio.get_running_loop().sock_recv(probe, 1), _WAIT_S)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True


async def _connects(address: str, port: int) -> bool:
    try:
        _, writer = await wait_for(asyncio.open_connection(address, port), _WAIT_S)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return True
