"""A small DDP job: fit a noisy function, checkpoint as it goes, and stop cleanly when warned.

    forgelaunch run scripts/train_example.py

Each step's data depends only on the step and the rank, so a run that was restarted ends with the
same weights as one that was not.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from forgelaunch.dist import PreemptionFlag, dist_init, suppress_output

FEATURES, BATCH = 16, 64


def batch(step: int, rank: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(step * 10_007 + rank)
    inputs = torch.randn(BATCH, FEATURES, generator=generator)
    targets = inputs[:, :4].sin().sum(1, keepdim=True) + 0.05 * torch.randn(BATCH, 1, generator=generator)
    return inputs.to(device), targets.to(device)


def save(path: Path, state: dict[str, object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)  # so that a crash never leaves half a checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoints/example.pt"))
    options = parser.parse_args()

    preemption = PreemptionFlag()
    world = dist_init()
    suppress_output()
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(FEATURES, 128), nn.GELU(), nn.Linear(128, 1)).to(world.device)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-2)
    done = 0
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint, map_location=world.device)
        if saved["step"] < options.steps:  # a finished run is started afresh
            network.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            done = saved["step"]
            print(f"resuming after step {done}")
    model = DistributedDataParallel(network)
    # DDP rearranges its buckets after the first backward pass. Getting that over with keeps the
    # rounding of its sums the same after a restart.
    model(batch(0, world.rank, world.device)[0]).sum().backward()

    for step in range(done + 1, options.steps + 1):
        inputs, targets = batch(step, world.rank, world.device)
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        stopping = preemption.should_stop()
        due = stopping or step % options.save_every == 0 or step == options.steps
        if due and world.rank == 0:
            save(options.checkpoint, {"step": step, "model": network.state_dict(), "optimizer": optimizer.state_dict()})
        if due or step == 1:
            print(f"step {step} loss {loss.item():.4f}")
        if stopping:
            print(f"stopping early: step {step} is saved")
            break
    print(f"checkpoint: {options.checkpoint}")
    del model  # if DDP outlives its process group, its destructor can deadlock with gloo's threads
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
