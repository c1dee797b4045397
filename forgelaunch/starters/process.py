"""A process that we start to get a node running: the node itself, ssh or srun."""

import asyncio
import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence

from forgelaunch import __version__, linux
from forgelaunch.control.messages import PROTOCOL
from forgelaunch.diagnosis.fault import Fault, host_fault
from forgelaunch.text import last_lines
from forgelaunch.waiting import patiently

_TAIL_BYTES = 8192


def version_fault(host: str, version: str, protocol: int = PROTOCOL) -> Fault | None:
    if (version, protocol) == (__version__, PROTOCOL):
        return None
    summary = f"{host} has forgelaunch {version[:40]}, and this host has {__version__}."
    return host_fault("version", host, summary, "Install the same version on every host.")


class Process:
    """It has a session of its own, so that Ctrl-C reaches it only through us."""

    def __init__(self, process: "subprocess.Popen[bytes]", on_errors: Callable[[], None] = lambda: None) -> None:
        assert process.stderr
        self._process, self._errors, self._on_errors = process, process.stderr, on_errors
        self._tail = b""
        self._ended = asyncio.Event()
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

    def errors(self, lines: int = 12) -> str:
        return last_lines(self._tail.decode(errors="replace"), lines)

    async def wait(self) -> int:
        await self._ended.wait()
        self._read()
        return self._process.returncode

    async def ends_within(self, seconds: float) -> int | None:
        with contextlib.suppress(TimeoutError):
            return await patiently(self.wait(), seconds)
        return None

    async def end(self, seconds: float) -> None:
        """Give it `seconds` to end by itself."""
        for number, wait in ((signal.SIGTERM, seconds), (signal.SIGKILL, 0.3)):
            if await self.ends_within(wait) is not None:
                return
            linux.send(-self._process.pid, number)
        await self.ends_within(1)

    def _reap(self, loop: asyncio.AbstractEventLoop) -> None:
        self._process.wait()
        loop.call_soon_threadsafe(self._ended.set)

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


async def output_of(*command: str, seconds: float) -> tuple[int, str]:
    """The status and the output of a short command. It is -1 if the command is missing or overdue."""
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
    except OSError as error:
        return -1, f"{command[0]}: {error.strerror}"
    try:
        output, _ = await patiently(process.communicate(), seconds)
    except TimeoutError:
        return -1, f"{command[0]} gave no answer in {seconds:g} s"
    finally:
        if process.returncode is None:
            linux.send(-process.pid, signal.SIGKILL)
    return process.returncode or 0, output.decode(errors="replace").strip()
