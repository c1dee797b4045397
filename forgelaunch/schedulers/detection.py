"""Which scheduler this process runs under."""

from collections.abc import Mapping

from forgelaunch.schedulers import slurm
from forgelaunch.schedulers.protocol import Scheduler

_DETECTORS = (slurm.detect,)


def detect(environ: Mapping[str, str]) -> Scheduler | None:
    return next(filter(None, (detector(environ) for detector in _DETECTORS)), None)
