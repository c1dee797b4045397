"""What forgelaunch needs to know of a scheduler, and to ask of it."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from forgelaunch.protocol.fault import Fault


@dataclass(frozen=True, kw_only=True)
class JobStep:
    """This process as one of the tasks that srun or mpirun has started together."""

    program: str
    identity: str
    """The same in all of its tasks, and different from other steps'."""
    size: int
    rank: int
    local_size: int
    local_rank: int
    names: tuple[str, ...] = ()
    """The host of each rank. mpirun does not tell."""
    origin: str = ""
    """The host on which `program` runs, if that is known."""
    gpus_on_node: int | None = None
    is_wrapped: bool = False
    """The task is another program, such as a notebook server, and forgelaunch was started from that."""

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.names))


class Sharing(enum.Enum):
    """What a start does about other steps of the job, which may hold its resources."""

    GIVE_UP = enum.auto()
    WAIT = enum.auto()
    SHARE = enum.auto()


@dataclass(frozen=True)
class StartCommand:
    """It starts a program once on each of `hosts`, and passes its standard input on to each."""

    hosts: Sequence[str]
    words: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class NodeStart:
    """How to start the nodes, and what each should find."""

    commands: Sequence[StartCommand]
    variables: dict[str, str]
    """The commands' environment."""
    restored: dict[str, str]
    """The job's variables that the commands would lose or change, and that the script is to see all the same."""
    gpus: dict[str, int]
    """How many the job has on each host, as far as that is known."""
    gpus_are_claimed: bool = True
    """False if the user's own flags choose the GPUs, so that fewer may be meant."""
    warning: Fault | None = None


@dataclass(frozen=True)
class StartErrors:
    """What a start command's error output says."""

    unlaunched: dict[str, str] = field(default_factory=dict)
    """The hosts that it could not start on, with its reason. It then gives up on all the others too."""
    exited: frozenset[str] = frozenset()
    notice: int = 0
    """SIGUSR1 or SIGUSR2, if a task died of it."""
    next_try: Sharing | None = None
    """If it has given up before starting anything."""


class Scheduler(Protocol):
    """One that can start our nodes and requeue the job. Of others, `surroundings.py` reads only the hosts."""

    start_program: str
    daemon_port: int
    """Where its daemon listens on each host."""
    job_id: str
    task_job_id: str
    """An array's task has an id of its own too."""
    node_name: str
    """Its name for this host. Empty if this process is not on the job's hosts, as after salloc on a login node."""
    requeues: int
    """How often the job has been requeued."""
    in_step: bool
    """Whether the scheduler started this process as a task, together with any others."""
    in_batch_script: bool

    def hosts(self, *, required: bool = True) -> list[str]:
        """The job's hosts. If they cannot be used, it raises BadInput when they are `required`, and else gives none."""

    def step(self) -> JobStep:
        """Only when `in_step`. Raises BadInput."""

    async def node_start(
        self, hosts: Sequence[str], flags: Sequence[str], program: Sequence[str], sharing: Sharing
    ) -> NodeStart:
        """For `program`, with all of the job's resources on `hosts`. Further `flags` overrule our own."""

    def start_errors(self, text: str) -> StartErrors: ...

    async def open_ports(self) -> tuple[int, int] | None:
        """The first and last port on which the job's hosts can reach this one, if the site names such a range."""

    async def address_of(self, host: str) -> str:
        """Where its own daemons find `host`, whose name need not resolve. Empty if it cannot be asked."""

    async def is_out_of_time(self) -> bool: ...

    async def unused_gpus_warning(self) -> Fault | None:
        """If the user's own step spans the job's hosts, and has fewer GPUs on this one than the job."""

    async def requeue_warning(self) -> Fault | None:
        """Why `requeue` would fail, if it would."""

    async def requeue(self, exclude: Sequence[str]) -> Fault | None:
        """Put the job back in the queue. The scheduler answers by ending it. Returns a warning if that fails."""
