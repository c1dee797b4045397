"""A process that we start to get a node running: the node itself, ssh or srun."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from forgelaunch import linux
from forgelaunch.control.channel import Channel
from forgelaunch.text import last_lines
from forgelaunch.waiting import call_from_thread, wait_for

_TAIL_BYTES = 8192
_LOOK_S = 0.5


class Process:
    """It has a session of its own, so that Ctrl-C reaches it only through us."""

    def __init__(self, process: "subprocess.Popen[bytes]", on_errors: Callable[[], None] = lambda: None) -> None:
        assert process.stderr
        self._process, self._errors, self._on_errors = process, process.stderr, on_errors
        self._tail = b""
        self._ended = asyncio.Event()
        self._waker = linux.Waker()
        self._on_woken: Callable[[], None] | None = None
        loop = asyncio.get_running_loop()
        os.set_blocking(self._errors.fileno(), False)
        loop.add_reader(self._errors, self._read)
        threading.Thread(target=self._reap, args=[loop], daemon=True).start()

    @classmethod
    def start(
        cls,
        command: Sequence[str],
        *,
        stdin: int,
        stdout: int = subprocess.DEVNULL,
        variables: Mapping[str, str] | None = None,
        on_errors: Callable[[], None] = lambda: None,
    ) -> "Process":
        process = subprocess.Popen(
            command, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE, env=variables, start_new_session=True
        )
        return cls(process, on_errors)

    @classmethod
    async def start_with_channel(cls, command: Sequence[str]) -> "tuple[Process, Channel]":
        """Its standard input and output are the channel."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = cls.start(command, stdin=theirs.fileno(), stdout=theirs.fileno())
        return process, await Channel.over(ours)

    def wake_when_stopped(self, on_woken: Callable[[], None]) -> None:
        self._on_woken = on_woken

    def errors(self, lines: int = 12) -> str:
        return last_lines(self._tail.decode(errors="replace"), lines)

    async def wait(self) -> int:
        await self._ended.wait()
        self._read()
        return self._process.returncode

    async def ends_within(self, seconds: float) -> int | None:
        with contextlib.suppress(TimeoutError):
            return await wait_for(self.wait(), seconds)
        return None

    async def end(self, seconds: float) -> None:
        """Give it `seconds` to end by itself."""
        for number, wait in ((signal.SIGTERM, seconds), (signal.SIGKILL, 0.3)):
            if await self.ends_within(wait) is not None:
                return
            linux.send(-self._process.pid, number)
        await self.ends_within(1)

    def _reap(self, loop: asyncio.AbstractEventLoop) -> None:
        flags = os.WEXITED | os.WSTOPPED | os.WNOWAIT
        with contextlib.suppress(ChildProcessError):
            while (news := os.waitid(os.P_PID, self._process.pid, flags)) and news.si_code == os.CLD_STOPPED:
                if self._on_woken and self._waker.wake_if_left_stopped(self._process.pid):
                    call_from_thread(loop, self._on_woken)
                time.sleep(_LOOK_S)
        self._process.wait()
        call_from_thread(loop, self._ended.set)

    def _read(self) -> None:
        if self._errors.closed:
            return
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._errors.fileno(), 1 << 16):
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
                self._on_errors()
            else:
                asyncio.get_running_loop().remove_reader(self._errors)
                self._errors.close()
