"""A follower's calls to the leader, until one gets through."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from forgelaunch.control.channel import Channel
from forgelaunch.control.tcp import WrongSecret, WrongToken
from forgelaunch.diagnosis.fault import Fault, Faulted, FaultKind, refusal
from forgelaunch.network import interfaces
from forgelaunch.rendezvous.meeting import Meeting

_REDIAL_S = 0.2
_LOOK_S = 1.0
_FIRST_NOTE_S = 3.0
TakeLead = Callable[[Meeting], Awaitable[bool]]


class NowLeading(Exception):
    """The meeting's address has turned out to be this host's, as it does when DNS comes late."""


class Caller:
    """Each address is called by itself, so that one which swallows packets does not hold up the right one."""

    def __init__(self, meeting: Meeting, take_lead: TakeLead, note: Callable[[str], None]) -> None:
        self._meeting, self._take_lead, self._note = meeting, take_lead, note
        self._answer: asyncio.Future[Channel] = asyncio.get_running_loop().create_future()
        self._calls: dict[str, asyncio.Task[None]] = {}
        self._errors: dict[str, OSError] = {}

    async def call(self, seconds: float) -> Channel:
        """Returns with our place claimed. Raises Faulted or NowLeading."""
        try:
            channel = await self._await_answer(seconds)
        finally:
            for task in self._calls.values():
                task.cancel()
        channel.send(self._meeting.claim())
        return channel

    async def _await_answer(self, seconds: float) -> Channel:
        began, note_at = time.monotonic(), _FIRST_NOTE_S
        place = f"{self._meeting.address}:{self._meeting.ports[0]}"
        if self._meeting.look_up and not await interfaces.resolve_within(self._meeting.address):
            self._meeting = await self._meeting.with_schedulers_address()
        while True:
            for address in set(self._meeting.addresses) - self._calls.keys():
                self._calls[address] = asyncio.create_task(self._keep_calling(address))
            await asyncio.wait([self._answer], timeout=min(_LOOK_S, max(0, began + seconds - time.monotonic())))
            if self._answer.done():
                return self._answer.result()
            if self._meeting.leads is None and await self._take_lead(self._meeting):
                raise NowLeading
            waited = time.monotonic() - began
            if waited >= seconds:
                summary = (
                    f"The first node (node rank 0), at {place}, did not answer within {seconds:g} s: {self._why()}."
                )
                fix = "Check that it was started, and can be reached from here. --master-addr gives its address."
                raise Faulted(Fault(FaultKind.ABSENT, summary, fix, hosts=(self._meeting.address,)))
            if waited > note_at:
                note_at = 2 * waited
                self._note(f"waiting for the first node at {place} ({waited:.0f} s): {self._why()}")
                self._meeting = await self._meeting.with_schedulers_address()

    async def _keep_calling(self, address: str) -> None:
        while not self._answer.done():
            try:
                channel = await self._meeting.dial(address)
            except OSError as error:
                self._errors[address] = error
                is_taken = isinstance(error, WrongToken) and len(self._meeting.ports) == 1
                if is_taken or (isinstance(error, WrongSecret) and error.is_final):
                    with contextlib.suppress(asyncio.InvalidStateError):
                        self._answer.set_exception(Faulted(refusal(f"At {address}:{self._meeting.ports[0]}, {error}.")))
                await asyncio.sleep(_REDIAL_S)
                continue
            if self._answer.done():
                channel.abort()
            else:
                self._answer.set_result(channel)

    def _why(self) -> str:
        error = self._errors.get(self._meeting.address)
        return (error.strerror or str(error) if error else "") or "no answer"
