"""Whether torchrun has started a worker for every rank."""

import math

from forgelaunch.diagnosis.fault import Fault, FaultKind, unique
from forgelaunch.health.checkup import Checkup
from forgelaunch.settings.schema import Settings
from forgelaunch.text import listed


async def check(checkup: Checkup) -> list[Fault]:
    attempt = checkup.gates.attempt
    await checkup.cluster.until(lambda: len(attempt.assigned) == len(attempt.owners) or attempt.is_broken(), math.inf)
    return list(attempt.errors)


def deadline_s(settings: Settings) -> float:
    return settings.init_timeout


def overdue(checkup: Checkup, seconds: float) -> list[Fault]:
    attempt = checkup.gates.attempt
    late = unique(host for rank, host in attempt.hosts.items() if rank not in attempt.assigned)
    return [Fault(FaultKind.TORCHRUN, f"torchrun started no workers on {listed(late)} in {seconds:g} s.", hosts=late)]
