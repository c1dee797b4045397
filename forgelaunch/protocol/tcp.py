"""Channels over TCP, on which each side first proves that it knows the job's token."""

import asyncio
import contextlib
import hmac
import math
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Sequence

from forgelaunch import linux
from forgelaunch.protocol.channel import Channel
from forgelaunch.waiting import Tasks, wait_for

HANDSHAKE_S = 10
MOST_STRANGERS = 512
_BANNER = b"forgelaunch\n"
_SIZE = 32
# These take the place of a proof.
_ANOTHER_JOB, _NOT_YET, _NEVER = (bytes([number]) * _SIZE for number in range(3))
_SEGMENT_BYTES = 1000  # so that a link that drops large packets can still carry the news of it
_PATIENCE_MS = 2**31 - 1  # the heartbeat decides when a peer is lost, and the kernel would after 15 minutes


class Tokens:
    """A secret, and for nodes that start themselves a public token too: the job's identity, which can be guessed.

    Hosts that share no home folder have different secrets, and must still be able to form a job. So the public token
    comes to count, but only once the nodes that know the secret have had time to take their places.
    """

    def __init__(
        self, secret: str, public: str = "", public_after_s: float = math.inf, if_shared_s: float = math.inf
    ) -> None:
        """`if_shared_s` takes the place of `public_after_s` once the home folder is known to be shared."""
        self.secret, self.public = secret, public
        self._began, self._public_after_s, self._if_shared_s = time.monotonic(), public_after_s, if_shared_s
        self.has_used_public = False

    @property
    def public_wait_s(self) -> float:
        """Until the public token counts. Infinite if it never will."""
        return max(0.0, self._began + self._public_after_s - time.monotonic())

    def note_other_host(self) -> None:
        """One has been let in. Unless that was by the public token, it shares the home folder."""
        if not self.has_used_public:
            self._public_after_s = max(self._public_after_s, self._if_shared_s)

    def end_join(self) -> None:
        """A job whose hosts share the secret takes in no stranger later."""
        if self._public_after_s >= self._if_shared_s and not self.has_used_public:
            self._public_after_s = math.inf


class WrongToken(OSError):
    """The other side is a forgelaunch of another job."""


class WrongSecret(OSError):
    """The other side is of a job with the same identity, and shares no secret with this one."""

    def __init__(self, *, is_final: bool) -> None:
        then = "give every node the same one" if is_final else "it is let in later, or at once with the same one"
        super().__init__(f"FORGELAUNCH_TOKEN differs, or is unset and this node shares no home folder with it: {then}")
        self.is_final = is_final


class Listener:
    """Hands each connection that proves a token to `admit`. Others get no further than a few bytes."""

    def __init__(
        self, address: str, port: int, tokens: Tokens, admit: Callable[[Channel], Awaitable[None]], tasks: Tasks
    ) -> None:
        """With no `address`, it listens on all."""
        self._socket = _tuned(linux.listen(address, port))
        self.port: int = self._socket.getsockname()[1]
        self._tokens = tokens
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
            await wait_for(_challenge(connection, self._tokens), HANDSHAKE_S)
        except (OSError, asyncio.CancelledError):
            connection.close()
            return
        finally:
            self._strangers.pop(connection, None)
        await self._admit(await Channel.over(connection))


async def dial(places: Sequence[tuple[str, int]], tokens: Tokens) -> Channel:
    """A channel to whichever of `places` first proves a token. Raises the most telling OSError."""
    attempts = [asyncio.create_task(wait_for(_call_with_either(*place, tokens), HANDSHAKE_S)) for place in places]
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
    errors.sort(key=lambda error: (isinstance(error, WrongSecret), isinstance(error, WrongToken)))
    raise errors[-1] if errors else OSError("the name does not resolve")


async def _challenge(connection: socket.socket, tokens: Tokens) -> None:
    loop, nonce = asyncio.get_running_loop(), secrets.token_bytes(_SIZE)
    await loop.sock_sendall(connection, _BANNER + nonce)
    proof, their_nonce = await _read(connection, _SIZE), await _read(connection, _SIZE)
    known = (each for each in (tokens.secret, tokens.public) if each)
    token = next((each for each in known if hmac.compare_digest(proof, _proof(each, b"node", nonce))), None)
    if token is None or (token == tokens.public and tokens.public_wait_s):
        refusal = _ANOTHER_JOB if token is None else _NEVER if tokens.public_wait_s == math.inf else _NOT_YET
        await loop.sock_sendall(connection, refusal)
        raise WrongToken
    await loop.sock_sendall(connection, _proof(token, b"coordinator", their_nonce))
    tokens.has_used_public |= token == tokens.public


async def _call_with_either(address: str, port: int, tokens: Tokens) -> socket.socket:
    try:
        return await _call(address, port, tokens.secret)
    except WrongToken:
        if not tokens.public:
            raise
    connection = await _call(address, port, tokens.public)
    if wait_s := tokens.public_wait_s:
        connection.close()
        raise WrongSecret(is_final=wait_s == math.inf)
    return connection


async def _call(address: str, port: int, token: str) -> socket.socket:
    loop, nonce = asyncio.get_running_loop(), secrets.token_bytes(_SIZE)
    connection = _tuned(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
    try:
        await loop.sock_connect(connection, (address, port))
        if await _read(connection, len(_BANNER)) != _BANNER:
            raise OSError("something other than forgelaunch answers there")
        await loop.sock_sendall(connection, _proof(token, b"node", await _read(connection, _SIZE)) + nonce)
        if (answer := await _read(connection, _SIZE)) in (_NOT_YET, _NEVER):
            raise WrongSecret(is_final=answer == _NEVER)
        if not hmac.compare_digest(answer, _proof(token, b"coordinator", nonce)):
            raise WrongToken("another job answers there: its --rdzv-id differs")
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
