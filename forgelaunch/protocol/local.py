"""What a node and the processes below it say to each other.

The template, torchrun and a worker that has yet to start each have a connection to the node. A message on one is an
anonymous file, since it can be large and hold secrets. The health checks and the running workers send datagrams to the
node's inbox, so that a script finds no descriptor of ours. The inbox is an abstract socket, which no cleaning of the
temp folder can remove.
"""

import _socket
import array
import contextlib
import os
import socket
import typing
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from forgelaunch import linux
from forgelaunch.protocol.codec import Codec
from forgelaunch.protocol.evidence import HealthCheckStep, Progress, ScriptEnded, Stacks
from forgelaunch.protocol.fault import Fault
from forgelaunch.protocol.pace import Timings
from forgelaunch.protocol.training import Observed

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
BOOT = os.path.join(PACKAGE, "template", "boot.py")
FUNCTION_SCRIPT = os.path.join(PACKAGE, "worker", "called", "main.py")
STACK_SIGNAL = 57  # SIGRTMAX - 7, which neither scripts nor libc use
WATCH_INTERVAL_S = 1.0
ASYNC_ERRORS = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
ABORTING_MODES = ("1", "3")  # its values with which torch's watchdog ends the process
MAX_REPORT_BYTES = 200_000
_MOST_DESCRIPTORS = 16

TITLE_ROOM = " " * 1024
"""The template's last argument. A title for `ps` can be only as long as the arguments that it is written over."""


@dataclass(frozen=True)
class Entry:
    """The user's program."""

    kind: Literal["script", "module", "program"]
    target: str
    arguments: tuple[str, ...] = ()

    def for_worker(self, local_rank: int) -> "Entry":
        """With torchrun's one macro replaced. torchrun would also turn `$$` into `$`, which nobody asks for."""
        arguments = tuple(each.replace("${local_rank}", str(local_rank)) for each in self.arguments)
        return Entry(self.kind, self.target, arguments)

    def search_path(self, folder: str) -> str:
        """What Python puts first in sys.path for it."""
        return folder if self.kind == "module" else os.path.dirname(os.path.realpath(os.path.join(folder, self.target)))


@dataclass(frozen=True)
class HealthCheck:
    """One timed all-reduce. `name` is its prefix in the store."""

    name: str
    backend: str
    timeout_s: float
    measure: bool = False
    check_arithmetic: bool = False


@dataclass(frozen=True, kw_only=True)
class Load:
    """A template's first order. One that is kept gets it from each launch, and answers with Started or Outdated."""

    entry: Entry | None
    """The script to import ahead for. With none, the template has only torch."""
    preload: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    keep_s: float = 0.0
    address: str = ""
    """Where later launches are to find it."""


@dataclass(frozen=True)
class AskAboutTorch:
    """The template answers with TorchFacts."""

    torchrun_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class AskIfOutdated:
    """The template answers with Outdated."""


@dataclass(frozen=True)
class ResumeImports:
    """The health check's processes have been forked. Until then the template waits, with only torch imported."""


@dataclass(frozen=True)
class Describe:
    """A kept template answers with its Description."""

    stop: bool = False


@dataclass(frozen=True, kw_only=True)
class ForkHealthCheck:
    """Descriptors: its output, and a pipe on which it gets its store's port, and whose end it then waits for."""

    check: HealthCheck
    rank: int
    """In the job."""
    position: int
    """In this health check, which has `size` of them."""
    size: int
    inbox: str
    variables: dict[str, str]


@dataclass(frozen=True)
class ForkStore:
    """The store at which an attempt's health checks meet. Descriptor: its log."""

    inbox: str
    address: str


@dataclass(frozen=True)
class Sponsor:
    """The process that starts another node if this one dies. Where it is on another host, it listens on a port."""

    pid: int = 0
    start_ticks: str = ""
    address: str = ""
    port: int = 0

    @classmethod
    def of_process(cls, pid: int) -> "Sponsor":
        status = linux.process_status(pid)
        return cls(pid, status.start_ticks if status else "")


@dataclass(frozen=True, kw_only=True)
class ForkTorchrun:
    """Descriptors: its console output, its console errors, its own log, and the socket on which nodes call it."""

    flags: tuple[str, ...]
    address: str
    port: int
    serves_store: bool
    workers: int
    workers_socket: str
    """Where its workers call the node."""
    variables: dict[str, str]
    sponsor: Sponsor
    shutdown_timeout: float
    orphan_timeout: float


Fork = ForkHealthCheck | ForkStore | ForkTorchrun
"""The template answers with Started."""


@dataclass(frozen=True)
class TorchFacts:
    torch: str = ""
    nccl: str = ""
    devices: dict[str, int] = field(default_factory=dict)
    unknown_flags: tuple[str, ...] = ()
    error: str = ""


@dataclass(frozen=True)
class Loaded:
    """The template has imported all that it will. It says so unasked."""

    is_warm: bool = False
    imported: tuple[str, ...] = ()
    end: str = ""
    """What has ended the importing ahead, or has made the start cold."""
    variables_read: tuple[str, ...] = ()
    seconds: float = 0.0
    preload_error: str = ""
    spoils_torch: bool = False
    """An import has ended halfway through something that torchrun needs, so this template is of no use."""
    warning: Fault | None = None


@dataclass(frozen=True)
class Outdated:
    reason: str
    """Empty if it is not."""


@dataclass(frozen=True)
class Description:
    pid: int
    script: str
    folder: str
    python: str
    launches: int
    seconds_left: float


@dataclass(frozen=True)
class ProcessStarted:
    pid: int


@dataclass(frozen=True)
class ProcessEnded:
    """From whichever process has reaped it."""

    pid: int
    code: int


@dataclass(frozen=True)
class Serving:
    port: int
    error: str = ""


@dataclass(frozen=True)
class Calling:
    """A worker that torchrun has started asks the node for its Assignment. Descriptors: its output and its errors."""

    variables: dict[str, str]
    is_fork: bool


@dataclass(frozen=True)
class WatchOrder:
    rank: int
    world_size: int
    store_host: str
    store_port: int
    inbox: str
    detail_flag: str
    """While this flag is raised, the watch also reports the stacks and the pending collectives."""
    profile_flag: str = ""
    """The same for the lines at which its samples find the script. With no flag, nothing is sampled."""
    checks_training: bool = False
    holds_not_finite: bool = False
    """The attempt is to end once the weights are not finite, so the script is held there."""
    tells_imports: bool = False


@dataclass(frozen=True)
class Assignment:
    """Descriptors: the worker's three streams. A further byte on the connection releases it."""

    entry: Entry
    variables: dict[str, str]
    warm: bool
    watch: WatchOrder


@dataclass(frozen=True)
class Hold:
    """Has torchrun keep this, with its descriptors, for a node that may take this one's place."""

    name: str
    """It replaces what is held under the same name."""
    record: str = ""
    worker: int = 0
    """The process that it is about."""
    spill_paths: dict[str, str] = field(default_factory=dict)
    """By the index of each descriptor that is a pipe to read: where its output goes while there is no node."""


@dataclass(frozen=True)
class Held:
    """torchrun has given a new node all that it holds."""

    torchrun: int
    spilled: tuple[str, ...] = ()


@dataclass(frozen=True)
class Relieved:
    """Another node is waiting to take this one's place."""


@dataclass(frozen=True)
class Woken:
    """torchrun has found the node stopped, and has continued it."""


@dataclass(frozen=True)
class TorchrunSignalled:
    signal: int


@dataclass(frozen=True)
class TorchrunFailed:
    """With an error of its own, after which it ends the workers."""


@dataclass(frozen=True)
class ServeStore:
    """A further one, for a script that looks for it where torchrun has none."""

    port: int
    address: str
    """Empty for all."""


@dataclass(frozen=True)
class Dismiss:
    """Let torchrun see how its workers have ended."""


@dataclass(frozen=True)
class WatchReport:
    rank: int
    progress: Progress
    stacks: Stacks
    detailed: bool
    thread: int
    """The watch's own, as the kernel numbers it."""
    timings: Timings | None = None
    loader_process: int = 0
    """The DataLoader's process that the script waits for."""
    pid: int = 0
    """Filled in by the node, since a container may number its processes differently."""


@dataclass(frozen=True)
class LastTimings:
    rank: int
    timings: Timings


@dataclass(frozen=True)
class WatchEnded:
    """This process's interpreter is shutting down, so its watch will say no more."""

    rank: int
    progress: Progress
    peak_memory_bytes: int = 0
    pid: int = 0
    """Filled in by the node."""


@dataclass(frozen=True)
class Imports:
    """What the script has imported by its first step. One rank of each node tells."""

    files: tuple[str, ...]
    """The user's own."""
    packages: dict[str, str]
    """The versions of installed ones."""
    python: str


@dataclass(frozen=True)
class WorkerWarning:
    warning: Fault


LocalMessage = (
    (Load | AskAboutTorch | AskIfOutdated | ResumeImports | Describe | Fork)
    | (TorchFacts | Loaded | Outdated | Description)
    | (ProcessStarted | ProcessEnded | Serving | Calling | Assignment)
    | (Hold | Held | Relieved | Woken | TorchrunSignalled | TorchrunFailed | ServeStore | Dismiss)
)
MESSAGES = Codec(*typing.get_args(LocalMessage))
WorkerReport = (
    Serving
    | HealthCheckStep
    | WatchReport
    | LastTimings
    | WatchEnded
    | ScriptEnded
    | WorkerWarning
    | Observed
    | Imports
)
REPORTS = Codec(*typing.get_args(WorkerReport))


def message_file(message: LocalMessage) -> int:
    descriptor = linux.anonymous_file()
    with open(descriptor, "wb", closefd=False) as file:
        file.write(MESSAGES.encode(message))
        file.seek(0)
    return descriptor


def read_message(descriptor: int) -> LocalMessage:
    with open(descriptor, "rb") as file:
        return typing.cast(LocalMessage, MESSAGES.decode(file.read()))


def send(connection: socket.socket, message: LocalMessage, descriptors: Sequence[int] = ()) -> bool:
    """False if the other side has gone, or has taken nothing in for hundreds of messages."""
    with contextlib.suppress(OSError), open(message_file(message), "rb") as file:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file.fileno(), *descriptors]))
        return bool(connection.sendmsg([b"\0"], [rights], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL))
    return False


def receive(connection: socket.socket) -> tuple[LocalMessage | None, list[int]]:
    """With its descriptors. It is None if the other side has gone."""
    try:
        _, descriptors, _, _ = socket.recv_fds(connection, 1, _MOST_DESCRIPTORS)
    except OSError:
        return None, []
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return (read_message(descriptors[0]), descriptors[1:]) if descriptors else (None, [])


def is_raised(flag: str) -> bool:
    """A flag is an abstract socket that a node binds for a while. So it works whichever node that is."""
    with contextlib.closing(_socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)) as caller:
        return not caller.connect_ex("\0" + flag)


def tell_node(inbox: str, message: WorkerReport, seconds: float | None = None) -> bool:
    """A node that is frozen takes nothing in, so code that runs inside the script must limit the wait to `seconds`.

    False if it has not taken the message, or has gone.
    """
    try:
        with contextlib.closing(_socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)) as sender:
            sender.settimeout(seconds)
            sender.connect("\0" + inbox)
            return bool(sender.send(REPORTS.encode(message)))
    except OSError as error:
        if error.errno is None and not seconds:  # a signal handler of the script's has raised it, as a time-out
            raise
        return False
