"""Starting a job of several NCCL ranks on this host, however few GPUs it has. For the tests and the benchmarks."""

import functools
import os
import socket
import subprocess
import sys


@functools.cache
def gpu_count() -> int:
    if is_emulated() and "CUDA_VISIBLE_DEVICES" not in os.environ:  # which saves an import of torch
        return int(os.environ["FAKEGPU_DEVICES"])
    asked = subprocess.run(
        [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"], check=True, stdout=subprocess.PIPE
    )
    return int(asked.stdout)


def is_emulated() -> bool:
    return "FAKEGPU_DEVICES" in os.environ


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as finder:
        return finder.getsockname()[1]


def nodes(ranks: int, gpus: int) -> list[tuple[list[str], dict[str, str]]]:
    """The flags and the variables for each launcher, forgelaunch's or torchrun's. The first one has the verdict.

    NCCL refuses two ranks on one GPU of one host. With too few `gpus`, each rank is therefore a node that NCCL takes
    for a host of its own, and they share the first GPU and talk over loopback.
    """
    variables = {"NCCL_SOCKET_IFNAME": "=lo"}
    if ranks <= gpus:
        return [(["--standalone", f"--nproc-per-node={ranks}"], variables)]
    meeting = [f"--nnodes={ranks}", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [([*meeting, f"--node-rank={rank}"], variables | {"NCCL_HOSTID": f"node{rank}"}) for rank in range(ranks)]


class Gpus:
    """Launches NCCL jobs on this host's GPUs, real or emulated."""

    def __init__(self, work):
        self._work = work
        self.count = gpu_count()

    def run(self, ranks, *arguments, env=None, command="run"):
        """Returns the launch that has the verdict. Other tests may hold the same GPUs, and the CPUs may be few."""
        skipped = ["--skip-check=gpu-holders", "--skip-check=cpus"]
        launches = [
            self._work.forgelaunch(command, *skipped, *flags, *arguments, env=variables | (env or {}))
            for flags, variables in nodes(ranks, self.count)
        ]
        return launches[0]
