"""The hosts of a PBS, LSF or Grid Engine job. Their counts and repeats are CPU slots, so only the names are kept."""

from collections.abc import Mapping
from dataclasses import dataclass

from forgelaunch import linux


@dataclass(frozen=True)
class Allocation:
    scheduler: str
    source: str
    """The variable that gives the hosts."""
    hosts: tuple[str, ...]
    """Empty if their file cannot be read. It may be on the job's first host alone."""
    is_task: bool = False
    """blaunch or pbsdsh started this process, and not the job script."""


def detect(environ: Mapping[str, str]) -> Allocation | None:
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
