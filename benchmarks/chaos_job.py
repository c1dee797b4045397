"""A job of one of several shapes that always ends with the same weights, unless a fault is asked for.

Each rank keeps its step in the file step.RANK, and leaves a digest of its weights in weights.RANK.
"""

import argparse
import ctypes
import hashlib
import os
import queue
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shape", choices=["ddp", "fsdp", "pipeline", "loaders", "trainer"])
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--pause", type=float, default=0.15, help="seconds in each step")
parser.add_argument("--gpu", action="store_true")
parser.add_argument("--fault", action="append", default=[], metavar="KIND:RANK:STEP")
options = parser.parse_args()
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if options.gpu else "cpu")
WIDTH = 16


def strike(kind: str) -> None:
    Path(f"struck.{rank}").write_text(kind)
    match kind:
        case "exception":
            raise ValueError("a bad batch")
        case "segfault":
            ctypes.string_at(0)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "early-exit":
            sys.exit(0)
        case "sleep":
            time.sleep(999)
        case "gil":
            ctypes.PyDLL(None).sleep(999)
        case "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "xid":
            with open(os.environ["FAKEGPU_NVML"], "a") as driver:
                driver.write(f"host={os.uname().nodename} gpu={device.index} xid=79\n")
            raise RuntimeError("CUDA error: unspecified launch failure")


def begin(step: int) -> None:
    Path(f".step.{rank}").write_text(str(step))
    os.replace(f".step.{rank}", f"step.{rank}")
    print(f"step {step}", "." * 8000)
    time.sleep(options.pause)
    for kind, culprit, when in (each.split(":") for each in options.fault):
        if (int(culprit), int(when)) == (rank, step):
            strike(kind)


def batch(step: int) -> torch.Tensor:
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(step * size + rank))


def network() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH)).to(device)


def train(model: torch.nn.Module, batches) -> list[torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for step, inputs in enumerate(batches):
        begin(step)
        optimizer.zero_grad()
        loss = model(inputs.to(device)).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
    return list(model.parameters())


def ddp() -> list[torch.Tensor]:
    return train(torch.nn.parallel.DistributedDataParallel(network()), map(batch, range(options.steps)))


def fsdp() -> list[torch.Tensor]:
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network(), mesh=dist.init_device_mesh(device.type, (size,)))
    return [each.full_tensor() for each in train(model, map(batch, range(options.steps)))]


def loaders() -> list[torch.Tensor]:
    """A DataLoader's processes, a thread that fetches ahead, and threads that make garbage."""

    def litter() -> None:
        while True:
            cycle: list[object] = [threading.local()]
            cycle.append(cycle)
            time.sleep(0.02)

    def fetch() -> None:
        for inputs in batches:
            ready.put(inputs)

    ready: queue.Queue[torch.Tensor] = queue.Queue(2)
    batches = iter(torch.utils.data.DataLoader(range(options.steps), batch_size=None, collate_fn=batch, num_workers=1))
    for work in (fetch, *[litter] * 4):
        threading.Thread(target=work, daemon=True).start()
    return train(torch.nn.parallel.DistributedDataParallel(network()), (ready.get() for _ in range(options.steps)))


def pipeline() -> list[torch.Tensor]:
    stage = network()
    optimizer = torch.optim.AdamW(stage.parameters(), foreach=False)
    for step in range(options.steps):
        begin(step)
        optimizer.zero_grad()
        inputs = batch(step).to(device)
        if rank > 0:
            dist.recv(inputs, rank - 1)
        outputs = stage(inputs.requires_grad_())
        gradient = outputs.detach().clone()
        if rank < size - 1:
            dist.send(outputs.detach(), rank + 1)
            dist.recv(gradient, rank + 1)
        outputs.backward(gradient)
        if rank > 0:
            dist.send(inputs.grad, rank - 1)
        optimizer.step()
        gradient.sum().item()
    return list(stage.parameters())


def trainer() -> list[torch.Tensor]:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = network()

        def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": self.layers(inputs).square().mean()}

    class Steps(TrainerCallback):
        def on_step_begin(self, arguments, state, control, **_) -> None:
            begin(state.global_step)

    arguments = TrainingArguments(
        "out",
        use_cpu=not options.gpu,
        ddp_backend=dist.get_backend(),
        max_steps=options.steps,
        optim="adamw_torch",
        save_strategy="no",
        dataloader_pin_memory=False,
        report_to=[],
    )
    model, data = Model(), [{"inputs": row} for row in torch.randn(64, WIDTH)]
    Trainer(model, arguments, train_dataset=data, callbacks=[Steps()]).train()
    return list(model.parameters())


tempfile.tempdir = os.getcwd()  # a DataLoader would not survive an emptied temp folder, under any launcher
torch.set_num_threads(1)
torch.manual_seed(0)
if options.gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if options.gpu else "gloo")
weights = [each.detach().cpu().flatten().tolist() for each in globals()[options.shape]()]
Path(f"weights.{rank}").write_text(hashlib.sha256(repr(weights).encode()).hexdigest())
dist.barrier()
dist.destroy_process_group()
