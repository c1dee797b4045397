"""The process that gets a node running, be it the node itself, ssh or srun, and the command for it inside an image."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from forgelaunch import linux
from forgelaunch.protocol.channel import Channel
from forgelaunch.settings.schema import Settings
from forgelaunch.starters import headstart
from forgelaunch.starters.headstart import NODE_MODULE, node_folder
from forgelaunch.text import last_lines
from forgelaunch.waiting import call_from_thread, wait_for

_TAIL_BYTES = 8192
_LOOK_S = 0.5

NOT_FOUND = 127
IMAGE_FIX = "Check --node-prefix and --srun-arg, and that the image has forgelaunch. --python names its interpreter."
# The shell gets everything as arguments: a folder, the modules that are needed, the launcher's PATH and interpreter,
# --python, and then the interpreter's own. An image brings a PATH of its own, and then its interpreter is preferred.
# A prefix such as numactl does not.
_FIND_INTERPRETER = (
    'cd "$1" 2>/dev/null || cd /; modules=$2 ours=$4 named=$5 first=; [ "$PATH" = "$3" ] && first=$ours; shift 5; '
    'for python in "$first" "$named" python3 python "$ours"; do '
    '"$python" -c "import $modules" </dev/null >/dev/null 2>&1 && exec "$python" "$@"; '
    "done; "
    f'echo "none of these can import $modules there:" $named python3 python $ours >&2; exit {NOT_FOUND}'
)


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


def node_command(settings: Settings, *arguments: str) -> list[str]:
    modules = "forgelaunch, netifaces, psutil"
    return _inside(settings, node_folder(), modules, sys.executable, ["-m", NODE_MODULE, *arguments])


def python_with(module: str, settings: Settings, *arguments: str) -> list[str]:
    """The workers' interpreter, as far as this host can tell."""
    if not settings.node_prefix:
        return [settings.interpreter(), *arguments]
    return _inside(settings, os.getcwd(), module, settings.interpreter(), list(arguments))


def _inside(settings: Settings, folder: str, modules: str, ours: str, arguments: list[str]) -> list[str]:
    choices = [os.environ.get("PATH", ""), ours, settings.interpreter() if settings.python else ""]
    return [*settings.prefix_words(), "sh", "-c", _FIND_INTERPRETER, "sh", folder, modules, *choices, *arguments]


async def start_local_node(settings: Settings) -> tuple[Process, Channel]:
    """It is a process of its own so that it can clean up even after the launcher is killed. Raises OSError."""
    if settings.node_prefix:  # which may pass on no descriptor but the standard ones
        return await Process.start_with_channel(node_command(settings))
    process, connection = headstart.take()
    return Process(process), await Channel.over(connection)
