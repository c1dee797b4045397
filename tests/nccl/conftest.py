import os

import pytest
from lab import gpukit


class Gpus:
    """Launches NCCL jobs on this host's GPUs, real or emulated."""

    def __init__(self, work):
        self._work = work
        self.count = gpukit.gpu_count()

    def run(self, ranks, *arguments, env=None, command="run"):
        """Returns the launch that has the verdict. Other tests may hold the same GPUs, and the CPUs may be few."""
        skipped = ["--skip-check=gpu-holders", "--skip-check=cpus"]
        launches = [
            self._work.forgelaunch(command, *skipped, *flags, *arguments, env=variables | (env or {}))
            for flags, variables in gpukit.nodes(ranks, self.count)
        ]
        return launches[0]


@pytest.fixture
def gpus(work):
    assert gpukit.gpu_count(), "these tests need a GPU build of torch, and a GPU or tests/lab/fakegpu/run"
    del work.environ["CUDA_VISIBLE_DEVICES"]
    work.environ |= {name: value for name, value in os.environ.items() if name.startswith(("CUDA_", "NCCL_"))}
    return Gpus(work)


@pytest.fixture
def emulated(gpus):
    assert gpukit.is_emulated(), "these tests inject faults, so they need tests/lab/fakegpu/run"
    return gpus
