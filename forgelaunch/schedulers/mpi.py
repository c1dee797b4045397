"""This process as one of the tasks of an mpirun. No MPI library is loaded."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from forgelaunch import linux
from forgelaunch.errors import BadInput
from forgelaunch.schedulers.protocol import Step


class _Variables(NamedTuple):
    size: str
    rank: str
    local_size: str
    local_rank: str


# srun sets PMI_RANK and PMIX_RANK too, but none of the local ones.
_LAUNCHERS = (
    _Variables(*(f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))),
    _Variables("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),  # Hydra, of MPICH and Intel MPI
    _Variables(*(f"MV2_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))),
    _Variables("PMI_SIZE", "PALS_RANKID", "PALS_LOCAL_SIZE", "PALS_LOCAL_RANKID"),  # Cray's
)


_DAEMON = re.compile(r"mpirun|mpiexec|mpispawn|orte|prte|hydra_|pmi_proxy|palsd")


def detect(environ: Mapping[str, str]) -> Step | None:
    """Raises BadInput."""
    names = next((each for each in _LAUNCHERS if all(name in environ for name in each)), None)
    if names is None or _is_inherited(environ, names.rank):
        return None
    size, rank, local_size, local_rank = (int(environ[name]) if environ[name].isdecimal() else -1 for name in names)
    if not (0 <= rank < size and 0 <= local_rank < local_size <= size):
        raise BadInput(f"mpirun's variables do not fit together: {', '.join(f'{n}={environ[n]}' for n in names)}")
    job, origin = _open_mpi_job(environ) if names is _LAUNCHERS[0] else _hydra_job()
    job += environ.get("PALS_APID", "")
    return Step(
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
