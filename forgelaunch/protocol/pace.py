"""What is measured of a rank's speed. A share is a part of the time, from 0 to 1. Each time is on its host's clock."""

from dataclasses import dataclass
from typing import Literal

SampleState = Literal["compute", "waiting", "input", "collecting"]
"""A rank waits in a collective, waits for its DataLoader, collects garbage, or else computes."""
PARTS, PART_S = 5, 10.0
"""A warning needs the same finding in each of so many stretches of training."""
PHASES = 10
"""A step is cut into so many slices, to see whether all ranks wait at the same time."""


@dataclass(frozen=True)
class Site:
    """The innermost line of the user's own code."""

    path: str
    line: int
    function: str
    inside: str = ""
    """The library function in which the time is spent, if any."""
    may_wait_for_gpu: bool = False


@dataclass(frozen=True)
class Sample:
    at: float
    seconds: float
    """The time since the sample before, for which this one stands."""
    state: SampleState
    site: Site | None = None
    """Only while a profile is being taken."""


@dataclass(frozen=True)
class Steps:
    """One step, or several quick ones in a row."""

    ended_at: float
    seconds: float
    count: int = 1


@dataclass(frozen=True, kw_only=True)
class Timings:
    """From a worker to its node: what has happened since its last report."""

    steps: int
    """In all."""
    by_optimizer: bool = True
    """Otherwise a step is one period of the collectives."""
    resumed_from: int | None = None
    """The optimizer's own count before its first step here, if it keeps one."""
    new_steps: tuple[Steps, ...] = ()
    samples: tuple[Sample, ...] = ()
    starved: float = 0.0
    """The share for which the script was ready to run, and had no CPU."""
    role: str = ""
    """Equal for ranks that should take equally long. Empty if that is not known of any other."""
    on_gpu: bool = False
    gpu_wait: float | None = None
    """The share of a step that its longest collective takes on the GPU, if NCCL's timing is on."""


@dataclass(frozen=True)
class Shares:
    waiting: float = 0.0
    input: float = 0.0
    collecting: float = 0.0
    starved: float = 0.0

    @property
    def compute(self) -> float:
        return max(0.0, 1 - self.waiting - self.input)


@dataclass(frozen=True, kw_only=True)
class RankPace:
    """From a node to the coordinator: one rank's timings, reduced."""

    rank: int
    steps: int
    resumed_from: int | None = None
    step_s: float = 0.0
    """The median of the whole attempt."""
    recent_step_s: float = 0.0
    stepping_s: float = 0.0
    """From the end of the first step to that of the last."""
    since_last_step_s: float = 0.0
    role: str = ""
    on_gpu: bool = False
    overall: Shares = Shares()
    recent: Shares = Shares()
    waits: tuple[float, ...] = ()
    """In each of the last parts, the newest first, leaving out the rare long steps of checkpoints and evaluation."""
    gpu_waits: tuple[float, ...] = ()
    inputs: tuple[float, ...] = ()
    """In the same parts, with the long steps, since a loader may stall only now and then."""


@dataclass(frozen=True)
class SiteShare:
    site: Site
    state: SampleState
    share: float


@dataclass(frozen=True, kw_only=True)
class RankProfile:
    """A closer look at one rank, for explaining a warning."""

    rank: int
    sites: tuple[SiteShare, ...] = ()
    working: tuple[float, ...] = ()
    """The share for which it does not wait, in each slice of a step."""
    throttled: tuple[str, ...] = ()
    """Why the driver slows its GPU down."""
