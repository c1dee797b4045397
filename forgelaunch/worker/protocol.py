"""What a node and the processes below it say to each other.

Orders reach the template in anonymous files, since they can be large and hold secrets. It answers questions on the same
connection. All else comes back as datagrams to the node's inbox, so a worker holds no descriptor of ours. The inbox is
an abstract socket, which no cleaning of the temp folder can remove.
"""

import _socket  # inside a script, which may patch `socket` as gevent does
import contextlib
import os
import socket
import typing
from collections.abc import Sequence
from dataclasses import field
from typing import Literal

from forgelaunch import linux
from forgelaunch.diagnosis.evidence import GateStep, Progress, ScriptEnded, Stacks
from forgelaunch.diagnosis.fault import FaultKind
from forgelaunch.pace.evidence import Timings
from forgelaunch.values import frozen
from forgelaunch.warm.lessons import Lessons
from forgelaunch.wire import Codec

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
BOOT = os.path.join(os.path.dirname(__file__), "boot.py")
STAND_IN = os.path.join(os.path.dirname(__file__), "standin.py")
STACK_SIGNAL = 57  # SIGRTMAX - 7, which neither scripts nor libc use
WATCH_INTERVAL_S = 1.0
LONGEST_IMPORTS_S = 120.0  # a worker that dies in an import after this long has been at work, and is not started again
ASYNC_ERRORS = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
ABORTING_MODES = ("1", "3")  # its values with which torch's watchdog ends the process


@frozen()
class Entry:
    """The user's program."""

    kind: Literal["script", "module", "program"]
    target: str
    arguments: tuple[str, ...] = ()

    def search_path(self, folder: str) -> str:
        """What Python puts first in sys.path for it."""
        return folder if self.kind == "module" else os.path.dirname(os.path.realpath(os.path.join(folder, self.target)))


@frozen()
class Gate:
    """One timed all-reduce. `name` is its prefix in the store."""

    name: str
    timeout_s: float
    measure: bool = False
    check_arithmetic: bool = False


@frozen()
class GatePlace:
    """A rank's place in a gate."""

    gate: Gate
    backend: str
    rank: int
    size: int
    variables: dict[str, str | None] = field(default_factory=dict)
    """Set, or unset if None, in the gate's process alone."""


@frozen()
class Keep:
    """A launch's terms for a kept template."""

    address: str
    name: str
    """Of the copy that is forked for this launch."""
    seconds: float
    """0 uses a template that is there, and keeps no new one."""
    variables: dict[str, str]


@frozen()
class Load:
    """The first order. Descriptors: the base's connection if it is to be forked, or a kept template's two streams."""

    inbox: str
    entry: Entry | None
    """The script to import ahead for. None for a base."""
    preload: tuple[str, ...] = ()
    lessons: Lessons = field(default_factory=Lessons)
    insists: bool = False
    """The user wants torch imported ahead, whatever the script does before it."""
    keep: Keep | None = None
    base_name: str = field(default_factory=lambda: f"base-{os.urandom(4).hex()}")


@frozen()
class Survey:
    """The base answers with Surveyed."""


@frozen()
class Check:
    """The template answers with Loaded."""

    reads_again: bool = False
    """The script may have been edited since the template read it."""


@frozen()
class Describe:
    """A kept template answers with its Description."""

    stop: bool = False


@frozen()
class ForkTorchrun:
    """Descriptors: its console output, its console errors, its own log."""

    name: str
    flags: tuple[str, ...]
    address: str
    port: int
    serves_store: bool
    stand_in_socket: str


@frozen()
class ForkStore:
    """Descriptor: its log."""

    name: str
    port: int


@frozen()
class WatchOrder:
    rank: int
    world_size: int
    store_host: str
    store_port: int
    inbox: str
    detail_flag: str
    tells_imports: bool = False
    profile_flag: str = ""


@frozen()
class ForkWorker:
    """Descriptors: standard input, output and error, the pipe on which it is released, and the gate's output."""

    name: str
    rank: int
    inbox: str
    environment: dict[str, str]
    cpus: tuple[int, ...]
    place: GatePlace | None
    entry: Entry | None
    warm: bool = False
    detail_flag: str = ""
    """While the file at this path is not empty, the watch also reports the stacks and the pending collectives."""
    profile_flag: str = ""
    """The same for the lines at which its samples find the script. With no path, nothing is sampled."""

    def for_watch(self) -> WatchOrder:
        size, port = (int(self.environment[name]) for name in ("WORLD_SIZE", "MASTER_PORT"))
        tells_imports = self.warm and self.environment.get("LOCAL_RANK") == "0"
        host = self.environment["MASTER_ADDR"]
        return WatchOrder(self.rank, size, host, port, self.inbox, self.detail_flag, tells_imports, self.profile_flag)


Fork = ForkTorchrun | ForkWorker | ForkStore


@frozen()
class Surveyed:
    torch: str = ""
    nccl: str = ""
    devices: dict[str, int] = field(default_factory=dict)
    torchrun_flags: tuple[str, ...] = ()
    error: str = ""


@frozen()
class Loaded:
    lessons: Lessons = field(default_factory=Lessons)
    """Those that it was given and that still hold, and those that it has learnt."""
    unforkable: str = ""
    stale: bool = False
    """It has imported what it should not have, or the user's code has changed. Another template is needed."""
    error: str = ""
    """Of a --preload module."""
    not_reused: str = ""
    not_kept: str = ""


@frozen()
class Description:
    pid: int
    script: str
    folder: str
    python: str
    launches: int
    seconds_left: float


@frozen()
class Started:
    name: str
    pid: int


@frozen()
class Ended:
    name: str
    code: int


@frozen()
class Serving:
    port: int
    error: str = ""


@frozen()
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


@frozen()
class LastTimings:
    rank: int
    timings: Timings


@frozen()
class WatchEnded:
    """This process's interpreter is shutting down, so its watch will say no more."""

    rank: int
    progress: Progress
    pid: int = 0
    """Filled in by the node."""


@frozen()
class Importing:
    """A warm worker is in one of its script's first imports. With no `module`, it has come out of that."""

    rank: int
    module: str


@frozen()
class ImportedTooEarly:
    """The script has done something that the template's import `step` should have come after."""

    step: str
    reason: str


@frozen()
class OwnImports:
    """The installed modules that a warm worker imported before it had a process group, and the variables it changed."""

    modules: tuple[str, ...]
    variables: tuple[str, ...]


@frozen()
class WorkerWarning:
    kind: FaultKind
    summary: str
    fix: str = ""


ORDERS = Codec(Load, Survey, Check, Describe, *typing.get_args(Fork))
ANSWERS = Codec(Surveyed, Loaded, Description)
WorkerReport = (
    Started
    | Ended
    | Serving
    | GateStep
    | WatchReport
    | LastTimings
    | WatchEnded
    | ScriptEnded
    | WorkerWarning
    | Importing
    | ImportedTooEarly
    | OwnImports
)
REPORTS = Codec(*typing.get_args(WorkerReport))
MAX_REPORT_BYTES = 200_000


def order_file(order: object) -> int:
    descriptor = linux.anonymous_file()
    with open(descriptor, "wb", closefd=False) as file:
        file.write(ORDERS.encode(order))
        file.seek(0)
    return descriptor


def read_order(descriptor: int) -> object:
    with open(descriptor, "rb") as file:
        return ORDERS.decode(file.read())


def send_order(connection: socket.socket, order: object, descriptors: Sequence[int] = ()) -> None:
    """As a file, since it may be larger than a packet. Raises OSError."""
    file = order_file(order)
    try:
        socket.send_fds(connection, [b"\0"], [file, *descriptors])
    finally:
        os.close(file)


def receive_order(connection: socket.socket) -> tuple[object | None, list[int]]:
    """With its descriptors. It is None if the other side has gone."""
    try:
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 8)
    except OSError:
        return None, []
    return (read_order(descriptors[0]), descriptors[1:]) if descriptors else (None, [])


def answer(connection: socket.socket, message: Surveyed | Loaded | Description) -> None:
    with contextlib.suppress(OSError):
        connection.send(ANSWERS.encode(message))


def tell_node(inbox: str, message: WorkerReport, seconds: float | None = None) -> None:
    """A node that is frozen takes nothing in, so code that runs inside the script must limit the wait to `seconds`.

    If the node has gone there is nobody to tell, and the clean-up is already under way.
    """
    with (
        contextlib.suppress(OSError),
        contextlib.closing(_socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)) as sender,
    ):
        sender.settimeout(seconds)
        sender.connect("\0" + inbox)
        sender.send(REPORTS.encode(message))
