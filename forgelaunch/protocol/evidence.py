"""What nodes and workers observe. These travel in messages, and `diagnosis` judges them."""

from dataclasses import dataclass, field, replace
from typing import Literal

from forgelaunch.protocol.codec import INTERNAL

LinkOutcome = Literal["ok", "refused", "dropped", "unreachable", "small-only", "mute", "impostor"]

HealthCheckStage = Literal["absent", "arrived", "device-ready", "formed", "entered", "connected", "verified", "passed"]
OperationState = Literal["on-host", "connecting", "scheduled", "started"]
"""gloo runs an operation on the host. NCCL connects, then schedules it on the GPU. "started" needs timing to be on."""
WatchdogState = Literal["ok", "unknown", "failed", "aborting"]
"""What torch's NCCL watchdog has found. After "aborting" it will end the process, and after "failed" it will not."""
Doing = Literal["", "input", "compiling", "debugger", "output"]
"""Why a rank issues no collectives: it waits for a DataLoader, compiles, is at a breakpoint, or cannot write."""
RankState = Literal["starting", "running", "silent", "stopped", "exiting", "ended"]


@dataclass(frozen=True)
class Link:
    """The result of one host calling another."""

    source: str
    target: str
    outcome: LinkOutcome


@dataclass(frozen=True)
class Speed:
    """An all-reduce of one size. Bandwidths are in GB/s, as nccl-tests defines them."""

    size_bytes: int
    seconds: float
    algbw: float
    busbw: float
    best_busbw: float
    """From the quickest repeat, which a busy machine disturbs least."""


@dataclass(frozen=True)
class HealthCheckStep:
    """How far one rank has come in the health check or trial called `check`."""

    check: str
    rank: int
    stage: HealthCheckStage = "absent"
    problem: Literal["", "error", "wrong-sum", "wrong-product", "died", "stopped"] = ""
    error: str = ""
    """One line on the problem."""
    detail: str = ""
    seconds: float = 0.0
    speeds: tuple[Speed, ...] = ()
    libraries: dict[str, str] = field(default_factory=dict)
    transports: tuple[str, ...] = ()
    """How NCCL moved this rank's data: P2P, SHM, NVLS, or a network such as NET/IB/GDRDMA."""


@dataclass(frozen=True)
class PrintedError:
    """A traceback, or a line that names an exception, in a rank's output."""

    text: str
    age_s: float
    thread: str = ""
    """The one that it killed."""


@dataclass(frozen=True)
class Logged:
    """The errors that NCCL and torch's watchdog have lately printed in a rank, or in its part of a health check."""

    rank: int
    text: str
    check: str = ""
    alarm: bool = False
    """The watchdog has just spoken, and may be about to abort the rank."""
    printed: tuple[PrintedError, ...] = ()
    """The script's own errors, at the rank's end."""


@dataclass(frozen=True)
class Operation:
    """A collective, a send or a receive that a rank has issued."""

    group: str
    """Equal on all ranks that take part. The sends from one rank to another count as a group of their own."""
    number: int
    """Its place in the group's sequence, or 0 if that is not known."""
    operation: str
    elements: int | None = None
    """None where the ranks may differ, as in all_to_all."""
    dtype: str = ""
    peer: int | None = None
    """The other rank of a send or a receive."""
    state: OperationState = "on-host"
    batch: int = 0
    """Operations that share a number above 0 were launched as one, and finish as one."""


@dataclass(frozen=True)
class History:
    """What a rank's flight recorder says of its past."""

    issued: dict[str, int] = field(default_factory=dict)
    """The number of its last operation in each group, destroyed groups included."""
    finished: tuple[Operation, ...] = ()
    """The last few, since a rank can get through a collective that its peers are stuck in."""
    uses_p2p: bool = False


@dataclass(frozen=True)
class StoreCall:
    """A connection to a store that init_process_group is waiting for."""

    host: str
    port: int
    rank: int
    size: int

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Progress:
    """Where a rank stands in its collectives."""

    ticks: int = 0
    """Changes whenever a collective is issued or completes, or a CUDA graph is replayed; 0 until the first."""
    waiting: str = ""
    """The call that the rank is waiting in, if any."""
    joined: bool = False
    """Whether it has ever had a process group."""
    groups: dict[str, int] = field(default_factory=dict)
    """Collectives issued, by the name of each live group that it belongs to."""
    pending: tuple[Operation, ...] = ()
    """The oldest unfinished operation of each group, in order of issue. Read only on request, since that is slow."""
    history: History | None = None
    """Read along with `pending`."""
    activity: int = 0
    """Grows while the script runs Python code, which may drive collectives that torch does not count."""
    blocked: bool = False
    """The script is held by an unfinished collective, so that it can run no signal handler."""
    watchdog: WatchdogState = "ok"
    doing: Doing = ""
    awaits_every_rank: bool = False
    """It is in init_process_group, for a world of all the job's ranks rather than a smaller one."""
    store_call: StoreCall | None = field(default=None, metadata=INTERNAL)
    """Only to an address that the script has set itself."""
    rejoining: bool = field(default=False, metadata=INTERNAL)
    """It has destroyed its default group, and has not got another."""
    joining_s: float | None = field(default=None, metadata=INTERNAL)
    """From the script's start until it was seen in init_process_group. A rank that comes last may not be."""
    group_s: float | None = field(default=None, metadata=INTERNAL)
    """Until it had a process group."""
    first_step_s: float | None = field(default=None, metadata=INTERNAL)
    """Until an optimizer had taken a step."""
    has_steps: bool = field(default=False, metadata=INTERNAL)
    """Of an optimizer, or in the period of its collectives."""
    groups_made: int = field(default=0, metadata=INTERNAL)
    """How often it has called init_process_group and new_group, whether or not it was a member."""
    new_group_size: int = field(default=0, metadata=INTERNAL)
    """Of the group that it is waiting to make."""
    build_lock: str = field(default="", metadata=INTERNAL)
    """The file that it waits to see removed, since another process seems to be building an extension."""
    exiting: bool = field(default=False, metadata=INTERNAL)
    """The interpreter of a script behind a wrapper is shutting down. Any other script tells of its own end."""
    is_frozen: bool = field(default=False, metadata=INTERNAL)
    """Its main thread sleeps with the GIL held, so the rest of this may be out of date."""

    def brief(self) -> "Progress":
        return replace(self, pending=(), history=None)


@dataclass(frozen=True)
class Frame:
    path: str
    line: int
    function: str
    source: str = ""


@dataclass(frozen=True)
class Stacks:
    """A rank's threads, each with its outermost frame first."""

    main: tuple[Frame, ...] = ()
    handling: str = ""
    """The exception that the main thread is handling, in `except` or `finally`."""
    raised_at: tuple[Frame, ...] = ()
    others: tuple[tuple[Frame, ...], ...] = ()
    loader: tuple[Frame, ...] = ()
    """Of the DataLoader's process that it waits for."""


@dataclass(frozen=True)
class Snapshot:
    """A rank, seen from its node at one moment."""

    rank: int
    host: str
    state: RankState
    progress: Progress = Progress()
    stack: str = ""
    """`stacks` as text, in a report."""
    pid: int = 0
    cpu_percent: float = 0.0
    memory_bytes: int = 0
    stacks: Stacks = field(default=Stacks(), metadata=INTERNAL)
    printed: tuple[PrintedError, ...] = field(default=(), metadata=INTERNAL)


@dataclass(frozen=True)
class ScriptEnded:
    """A script has reached its end, and its process is about to exit with `code`."""

    rank: int
    code: int
    errors: tuple[str, ...] = ()
    """The exception's message, after those of its causes."""
    traceback: str = ""
    progress: Progress = Progress()
    seldom_passes: bool = False
    """A syntax or import error, or a refusal of the arguments."""
    has_exit_work: bool = True
    """It has exit handlers, threads or child processes that the interpreter will wait for."""
    peak_memory_bytes: int = 0


@dataclass(frozen=True)
class Exited:
    """A worker's process has ended. `code` is negative for a signal."""

    rank: int
    code: int
    stopped: bool = False
    """Whether it had been told to stop."""
    out_of_memory: bool = False
    stderr: str = ""
    memory: str = ""
    """What its memory did before it failed, as a sentence."""


@dataclass(frozen=True)
class RankResult:
    """All that is known of how one rank ended."""

    rank: int
    host: str
    order: int
    """When the coordinator first heard of its end, counted in events, since hosts' clocks may disagree."""
    script_ended: ScriptEnded | None = None
    exited: Exited | None = None
    late: bool = False
    """Its end was first heard of after the order to stop."""
    logged: str = ""
    """The errors that NCCL and torch's watchdog printed shortly before."""
    printed: tuple[PrintedError, ...] = ()
    watchdog: WatchdogState = "ok"
    abort_due: bool = False
    """It was stuck while torch was about to abort it, and that counts as the abort."""


@dataclass(frozen=True)
class Gpu:
    """What NVML says of one device."""

    index: int
    uuid: str = ""
    model: str = ""
    unreachable: str = ""
    """NVML's error, if the GPU gives no handle or has been lost."""
    recovery_action: int = 0
    """What the driver asks for, as nvmlDeviceGpuRecoveryAction_t numbers it."""
    remap_failed: bool = False
    remap_pending: bool = False
    ecc_errors: int = 0
    throttled: tuple[str, ...] = ()
    holders: tuple[str, ...] = ()
    """Each process's id, and its name where that can be had."""
    nvlinks: int | None = None
    """How many are active."""
    pcie_width: int | None = None
    fabric_ready: bool | None = None
    """Whether it is registered with the fabric manager; None where there is no NVSwitch fabric."""
    used_bytes: int = 0
    free_bytes: int = 0


@dataclass(frozen=True)
class Nvml:
    """What the driver says of the job's GPUs."""

    driver: str = ""
    gpus: tuple[Gpu, ...] = ()
    total: int | None = None
    """How many GPUs it knows, whichever are the job's."""
    error: str = ""
    timed_out_s: float | None = None


@dataclass(frozen=True)
class Xid:
    gpu: int
    number: int


@dataclass(frozen=True)
class HardwareReading:
    """While the script runs."""

    gpus: tuple[Gpu, ...] = ()
    xids: tuple[Xid, ...] = ()
    """Since the last reading."""
    infiniband: dict[str, int] = field(default_factory=dict)
    """Error counters, by `device:port/counter`."""
    is_answer: bool = False
    """It was asked for."""


@dataclass(frozen=True)
class HardwareEvent:
    check: str
    """Its name for --skip-check."""
    what: str
    """It completes "the host has"."""
    is_damaging: bool = False
    """It can make a job fail, and no script can cause it."""
    is_applications: bool = False
    may_follow: bool = False
    """The death of a rank can cause it, on the GPUs that were linked to that rank's."""
    age_s: float = 0.0


@dataclass(frozen=True)
class Room:
    """How much memory is left."""

    free_bytes: int
    limit: str
    """Such as "the host's 64 GiB"."""


@dataclass(frozen=True)
class Machine:
    """What a node knows of its host without torch. A limit of -1 means none."""

    cpus: int = 1
    shm_free_bytes: int = -1
    memlock_bytes: int = -1
    open_files: int = -1
    infiniband: dict[str, str] = field(default_factory=dict)
    """The state of each port."""
    nccl_settings: dict[str, str] = field(default_factory=dict)

    def active_ports(self) -> list[str]:
        return [port for port, state in self.infiniband.items() if state == "ACTIVE"]


@dataclass(frozen=True)
class Software:
    """What a node knows once torch is imported and NVML has answered."""

    torch: str = ""
    nccl: str = ""
    gpu_count: int = 0
    """How many torch sees."""
    gpus_present: int = 0
    """How many the host has, if the job was not limited to some."""
    nvml: Nvml = Nvml()
