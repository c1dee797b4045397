"""What forgelaunch needs to know of a scheduler, and to ask of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from forgelaunch.diagnosis.fault import Fault


@dataclass(frozen=True)
class Step:
    """This process as one of the tasks that the scheduler has started together."""

    identity: str
    hosts: tuple[str, ...]
    tasks: tuple[int, ...]
    """How many run on each host."""
    node_index: int
    local_index: int
    gpus_on_node: int | None = None


@dataclass(frozen=True)
class StartCommand:
    """It passes its standard input on to each node."""

    words: Sequence[str]
    variables: dict[str, str]


@dataclass(frozen=True)
class StartErrors:
    """What a start command's error output says."""

    unlaunched: dict[str, str] = field(default_factory=dict)
    """The hosts that it could not start on, with its reason. It then gives up on all the others too."""
    exited: frozenset[str] = frozenset()
    notice: int = 0
    """SIGUSR1 or SIGUSR2, if a task died of it."""


class Scheduler(Protocol):
    start_program: str
    daemon_port: int
    """Where its daemon listens on each host."""
    job_id: str
    task_job_id: str
    """An array's task has an id of its own too."""
    node_name: str
    requeues: int
    """How often the job has been requeued."""
    in_step: bool
    """Whether the scheduler started this process as a task, and so signals it directly."""

    def hosts(self, *, required: bool = True) -> list[str]:
        """The job's hosts. If they cannot be used, it raises BadInput when they are `required`, and else gives none."""

    def step(self) -> Step:
        """Only when `in_step`. Raises BadInput."""

    async def start_command(self, hosts: Sequence[str], folder: str, program: Sequence[str]) -> StartCommand:
        """A command that runs `program` once on each of `hosts`, with all of the job's resources there."""

    def start_errors(self, text: str) -> StartErrors: ...

    async def is_out_of_time(self) -> bool: ...

    async def requeue(self, exclude: Sequence[str]) -> Fault | None:
        """Put the job back in the queue. The scheduler answers by ending it. Returns a warning if that fails."""
