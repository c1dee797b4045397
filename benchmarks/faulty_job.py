"""A training-like loop in which one rank misbehaves. The fault benchmark and the tests run it."""

import argparse
import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

FAULTS = ("none", "mark", "sleep", "skip", "resize", "leave", "vanish", "wedge", "raise", "kill")
ELEMENTS = 1 << 16
WEDGED_CYCLES = 400 * 10**9  # minutes, on any GPU

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("fault", choices=FAULTS, help="each but none leaves the time in struck.RANK; mark does no more")
parser.add_argument("--layout", choices=["data", "ddp", "mesh", "pipeline", "ring"], default="data")
parser.add_argument("--rank", type=int, default=1, help="the guilty rank")
parser.add_argument("--step", type=int, default=3, help="when; -1 is before the first collective")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--timeout", type=float, help="torch's own, in seconds, from the second step on")
parser.add_argument("--catch-sigterm", action="store_true", help="as a script that saves when it is stopped does")
parser.add_argument("--threads", type=int, default=0, help="idle ones, as loggers and loaders have")
parser.add_argument("--backend", default="nccl")
options = parser.parse_args()
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def misbehave(step: int) -> str:
    """Returns the fault, for those that the step itself must commit."""
    if (step, rank) != (options.step, options.rank) or options.fault == "none":
        return "none"
    Path(f"struck.{rank}").write_text(repr(time.time()))
    if options.fault == "sleep":
        time.sleep(999)
    elif options.fault == "wedge":
        torch.cuda._sleep(WEDGED_CYCLES)
    elif options.fault == "raise":
        raise ValueError("a bad batch")
    elif options.fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif options.fault == "vanish":
        os._exit(0)
    elif options.fault == "leave":
        dist.destroy_process_group()
        raise SystemExit(0)
    return options.fault


def data_step(values: torch.Tensor, skip: bool) -> None:
    if not skip:
        dist.all_reduce(values)
    dist.all_reduce(values[:1])


def ddp_step(values: torch.Tensor, skip: bool) -> None:
    if not skip:
        model(values[:8]).sum().backward()


def mesh_step(values: torch.Tensor, skip: bool) -> None:
    """Tensor parallelism within pairs of ranks, then data parallelism across the pairs."""
    if not skip:
        dist.all_reduce(values, group=tensor_group)
    dist.all_reduce(values, group=data_group)


def pipeline_step(values: torch.Tensor, skip: bool) -> None:
    if rank > 0:
        dist.recv(values, rank - 1)
    if rank < size - 1:
        if not skip:
            dist.send(values, rank + 1)
        dist.recv(values, rank + 1)
    if rank > 0:
        dist.send(values, rank - 1)


def ring_step(values: torch.Tensor, skip: bool) -> None:
    """Coalesced transfers, whose entries in the recorder are never retired."""
    received = torch.empty_like(values)
    transfers = [dist.P2POp(dist.isend, values, (rank + 1) % size), dist.P2POp(dist.irecv, received, (rank - 1) % size)]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    data_step(values, skip)


if options.catch_sigterm:
    signal.signal(signal.SIGTERM, lambda *_: None)
for _ in range(options.threads):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
device = torch.device("cpu" if options.backend == "gloo" else f"cuda:{os.environ['LOCAL_RANK']}")
if device.type == "cuda":
    torch.cuda.set_device(device)
    torch.cuda._sleep(1)  # loading a kernel later would wait for the GPU
dist.init_process_group(options.backend)
misbehave(-1)
groups = [dist.group.WORLD]
if options.layout == "mesh":
    tensor_group, _ = dist.new_subgroups(2)
    data_group, _ = dist.new_subgroups_by_enumeration([list(range(first, size, 2)) for first in (0, 1)])
    groups += [tensor_group, data_group]
if options.layout == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))

for step in range(options.steps):
    if step == 1 and options.timeout:  # the first step connects, which a busy machine is slow to do
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
        for group in groups:
            set_timeout(timedelta(seconds=options.timeout), group)
    committed = misbehave(step)
    values = torch.ones(ELEMENTS * (4 if committed == "resize" else 1), device=device)
    globals()[f"{options.layout}_step"](values, committed == "skip")
    values[0].item()
dist.destroy_process_group()
