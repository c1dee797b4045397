"""What this process runs under: SLURM, an mpirun, or a scheduler that only lists the hosts (PBS, LSF, Grid Engine)."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from forgelaunch import linux
from forgelaunch.errors import BadInput
from forgelaunch.starters import slurm
from forgelaunch.starters.scheduler import JobStep, Scheduler

_DAEMON = re.compile(r"mpirun|mpiexec|mpispawn|orte|prte|hydra_|pmi_proxy|palsd")


@dataclass(frozen=True)
class Allocation:
    scheduler: str
    source: str
    """The variable that gives the hosts."""
    hosts: tuple[str, ...]
    """Empty if their file cannot be read. It may be on the job's first host alone."""
    is_task: bool = False
    """blaunch or pbsdsh started this process, and not the job script."""


@dataclass(frozen=True)
class Surroundings:
    scheduler: Scheduler | None = None
    allocation: Allocation | None = None
    """Of a scheduler that only tells us the hosts."""
    mpi_step: JobStep | None = None

    def hosts(self) -> list[str]:
        """The job's; none if they are not known."""
        if self.scheduler:
            return self.scheduler.hosts(required=False)
        return list(self.allocation.hosts) if self.allocation else []

    def step(self) -> JobStep | None:
        """mpirun starts its own daemons with srun, so its tasks have the variables of a step that is not theirs."""
        if self.mpi_step is None and self.scheduler and self.scheduler.in_step:
            return self.scheduler.step()
        return self.mpi_step


def detect(environ: Mapping[str, str]) -> Surroundings:
    """Raises BadInput."""
    scheduler = slurm.detect(environ)
    # SLURM can imitate PBS's variables for old scripts.
    return Surroundings(scheduler, None if scheduler else detect_allocation(environ), detect_mpi_step(environ))


def detect_allocation(environ: Mapping[str, str]) -> Allocation | None:
    is_task = "LSF_PM_TASKID" in environ or environ.get("PBS_NODENUM", "0") != "0"
    is_task = is_task or environ.get("PBS_TASKNUM", "1") != "1"
    if words := environ.get("LSB_MCPU_HOSTS", "").split():
        return Allocation("LSF", "LSB_MCPU_HOSTS", _each_once(words[::2]), is_task)
    if words := environ.get("LSB_HOSTS", "").split():
        return Allocation("LSF", "LSB_HOSTS", _each_once(words), is_task)
    for scheduler, name in (("LSF", "LSB_DJOB_HOSTFILE"), ("PBS", "PBS_NODEFILE"), ("Grid Engine", "PE_HOSTFILE")):
        if path := environ.get(name):
            lines = filter(None, map(str.split, linux.read(path).splitlines()))
            return Allocation(scheduler, name, _each_once([words[0] for words in lines]), is_task)
    return None


def _each_once(names: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


class _MpiVariables(NamedTuple):
    size: str
    rank: str
    local_size: str
    local_rank: str


# srun sets PMI_RANK and PMIX_RANK too, but none of the local ones.
_MPI_LAUNCHERS = (
    _MpiVariables(*(f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))),
    _MpiVariables("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),  # Hydra, of MPICH and Intel MPI
    _MpiVariables(*(f"MV2_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))),
    _MpiVariables("PMI_SIZE", "PALS_RANKID", "PALS_LOCAL_SIZE", "PALS_LOCAL_RANKID"),  # Cray's
)


def detect_mpi_step(environ: Mapping[str, str]) -> JobStep | None:
    """Raises BadInput."""
    names = next((each for each in _MPI_LAUNCHERS if all(name in environ for name in each)), None)
    if names is None or _is_inherited(environ, names.rank):
        return None
    size, rank, local_size, local_rank = (int(environ[name]) if environ[name].isdecimal() else -1 for name in names)
    if not (0 <= rank < size and 0 <= local_rank < local_size <= size):
        raise BadInput(f"mpirun's variables do not fit together: {', '.join(f'{n}={environ[n]}' for n in names)}")
    job, origin = _open_mpi_job(environ) if names is _MPI_LAUNCHERS[0] else _hydra_job()
    job += environ.get("PALS_APID", "")
    return JobStep(
        program="mpirun",
        identity=f"{job} with {size} tasks",
        size=size,
        rank=rank,
        local_size=local_size,
        local_rank=local_rank,
        origin=origin,
        is_wrapped=True,
    )


def _open_mpi_job(environ: Mapping[str, str]) -> tuple[str, str]:
    """The job's name, and mpirun's host."""
    origin = re.search(r"tcp://([^,:;]+)", environ.get("OMPI_MCA_orte_hnp_uri", ""))
    return environ.get("PMIX_NAMESPACE", ""), origin[1] if origin else ""


def _hydra_job() -> tuple[str, str]:
    """Hydra names its job in no variable. But its proxy on each host is told where mpirun listens."""
    for words in _ancestors_commands():
        if "--control-port" in words[:-1]:
            address = words[words.index("--control-port") + 1]
            return address, address.rpartition(":")[0]
    return "", ""


def _is_inherited(environ: Mapping[str, str], name: str) -> bool:
    """A job that a task of an mpirun has submitted gets that task's variables."""
    at_the_start = linux.read(f"/proc/{environ.get('SLURM_TASK_PID', '0')}/environ").split("\0")
    if not any(pair.startswith(f"{name}=") for pair in at_the_start):
        return False
    return not any(_DAEMON.match(os.path.basename(words[0])) for words in _ancestors_commands())


def _ancestors_commands() -> Iterator[list[str]]:
    pid = os.getppid()
    while status := linux.process_status(pid):
        yield linux.read(f"/proc/{pid}/cmdline").split("\0")
        pid = status.parent
