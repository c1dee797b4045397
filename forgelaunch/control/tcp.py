"""Channels over TCP, on which each side first proves that it knows the job's token."""

import asyncio
import contextlib
import hmac
import secrets
import socket
from collections.abc import Awaitable, Callable, Sequence

from forgelaunch.control.channel import Channel
from forgelaunch.network.interfaces import listen_everywhere
from forgelaunch.waiting import Tasks, wait_for

HANDSHAKE_S = 10
MOST_STRANGERS = 512
_BANNER = b"forgelaunch\n"
_SIZE = 32
_SEGMENT_BYTES = 1000  # so that a link that drops large packets can still carry the news of it
_PATIENCE_MS = 2**31 - 1  # the heartbeat decides when a peer is lost, and the kernel would after 15 minutes


class WrongToken(OSError):
    """The other side is a forgelaunch of another job."""


class Listener:
    """Hands each connection that proves `token` to `admit`. Others get no further than a few bytes."""

    def __init__(self, port: int, token: str, admit: Callable[[Channel], Awaitable[None]], tasks: Tasks) -> None:
        self._socket = _tuned(listen_everywhere(port))
        self.port: int = self._socket.getsockname()[1]
        self._token = token
        self._admit = admit
        self._tasks = tasks
        self._strangers: dict[socket.socket, asyncio.Task[None]] = {}
        asyncio.get_running_loop().add_reader(self._socket, self._accept)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
        for task in self._strangers.values():
            task.cancel()

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError:
            return
        if len(self._strangers) >= MOST_STRANGERS:  # the oldest makes room; a real node dials again
            self._strangers.pop(next(iter(self._strangers))).cancel()
        self._strangers[connection] = self._tasks.start(self._greet(_tuned(connection)))

    async def _greet(self, connection: socket.socket) -> None:
        try:
            await wait_for(_challenge(connection, self._token), HANDSHAKE_S)
        except (OSError, asyncio.CancelledError):
            connection.close()
            return
        finally:
            self._strangers.pop(connection, None)
        await self._admit(await Channel.over(connection))


async def dial(places: Sequence[tuple[str, int]], token: str) -> Channel:
    """A channel to whichever of `places` first proves `token`. Raises the most telling OSError."""
    attempts = [asyncio.create_task(wait_for(_call(*place, token), HANDSHAKE_S)) for place in places]
    errors: list[OSError] = []
    winner = None
    try:
        for attempt in asyncio.as_completed(attempts):
            try:
                winner = await attempt
                return await Channel.over(winner)
            except OSError as error:
                errors.append(error)
    finally:
        for task in attempts:
            if not task.cancel() and not task.cancelled() and not task.exception() and task.result() is not winner:
                task.result().close()
    raise max(errors, key=lambda error: isinstance(error, WrongToken), default=OSError("the name does not resolve"))


async def _challenge(connection: socket.socket, token: str) -> None:
    loop, nonce = asyncio.get_running_loop(), secrets.token_bytes(_SIZE)
    await loop.sock_sendall(connection, _BANNER + nonce)
    proof, their_nonce = await _read(connection, _SIZE), await _read(connection, _SIZE)
    known = hmac.compare_digest(proof, _proof(token, b"node", nonce))
    await loop.sock_sendall(connection, _proof(token, b"coordinator", their_nonce) if known else bytes(_SIZE))
    if not known:
        raise WrongToken


async def _call(address: str, port: int, token: str) -> socket.socket:
    loop, nonce = asyncio.get_running_loop(), secrets.token_bytes(_SIZE)
    connection = _tuned(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
    try:
        await loop.sock_connect(connection, (address, port))
        if await _read(connection, len(_BANNER)) != _BANNER:
            raise OSError("something other than forgelaunch answers there")
        await loop.sock_sendall(connection, _proof(token, b"node", await _read(connection, _SIZE)) + nonce)
        if not hmac.compare_digest(await _read(connection, _SIZE), _proof(token, b"coordinator", nonce)):
            raise WrongToken("another job answers there: its --rdzv-id or FORGELAUNCH_TOKEN differs")
    except BaseException:
        connection.close()
        raise
    return connection


async def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(connection, size - len(data))):
            raise ConnectionResetError("the connection closed")
        data += more
    return data


def _proof(token: str, role: bytes, nonce: bytes) -> bytes:
    return hmac.digest(token.encode(errors="surrogateescape"), role + nonce, "sha256")


def _tuned(connection: socket.socket) -> socket.socket:
    connection.setblocking(False)
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SEGMENT_BYTES)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _PATIENCE_MS)
    return connection
