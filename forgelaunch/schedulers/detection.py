"""What this process runs under."""

from collections.abc import Mapping
from dataclasses import dataclass

from forgelaunch.schedulers import allocations, mpi, slurm
from forgelaunch.schedulers.allocations import Allocation
from forgelaunch.schedulers.protocol import Scheduler, Step


@dataclass(frozen=True)
class Surroundings:
    scheduler: Scheduler | None = None
    allocation: Allocation | None = None
    """Of a scheduler that only tells us the hosts."""
    mpi_step: Step | None = None

    def hosts(self) -> list[str]:
        """The job's; none if they are not known."""
        if self.scheduler:
            return self.scheduler.hosts(required=False)
        return list(self.allocation.hosts) if self.allocation else []

    def step(self) -> Step | None:
        """mpirun starts its own daemons with srun, so its tasks have the variables of a step that is not theirs."""
        if self.mpi_step is None and self.scheduler and self.scheduler.in_step:
            return self.scheduler.step()
        return self.mpi_step


def detect(environ: Mapping[str, str]) -> Surroundings:
    """Raises BadInput."""
    scheduler = slurm.detect(environ)
    # SLURM can imitate PBS's variables for old scripts.
    return Surroundings(scheduler, None if scheduler else allocations.detect(environ), mpi.detect(environ))
