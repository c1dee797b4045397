"""What the jobs of bench_training.py share: a small model, its data, and a plain loop."""

import hashlib
import os
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
SEED = int(sys.argv[2])
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
HAS_DROPOUT = "FAKEGPU_DEVICES" not in os.environ  # an emulated GPU's random numbers depend on timing
# The same on every rank. Seed 0 is the plainest job of its kind.
choices = random.Random(SEED)
WIDTH, BATCH, STEPS = (
    (32, 8, 24) if not SEED else (choices.choice([16, 32, 64]), choices.choice([4, 8]), choices.randint(6, 70))
)


def sometimes() -> bool:
    return bool(SEED) and choices.random() < 0.5


class Net(nn.Module):
    def __init__(self, seed: int = SEED, dropout: float = 0.0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(
            nn.Linear(16, WIDTH), nn.Tanh(), nn.Dropout(dropout * HAS_DROPOUT), nn.Linear(WIDTH, WIDTH)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 4)
        self.to(DEVICE)

    def forward(self, inputs):
        return self.head(self.norm(self.body(inputs)))


def wrapped(module: nn.Module, **options) -> DistributedDataParallel:
    return DistributedDataParallel(module, **options)


def optimizer_for(parameters) -> torch.optim.Optimizer:
    kinds = [torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop]
    return (choices.choice(kinds) if SEED else kinds[0])(list(parameters), lr=1e-2)


def samples(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :4].sin()


def batches(share: int = RANK, count: int = STEPS):
    """Ranks with the same `share` get the same ones."""
    for step in range(count):
        yield tuple(each.to(DEVICE) for each in samples(BATCH, 1000 * step + share + SEED))


def dataset() -> TensorDataset:
    """An epoch has six steps."""
    return TensorDataset(*samples(6 * BATCH * SIZE, SEED))


def epochs(data, sampler, numbers=range(4), *, sets_epoch=True, **options):
    loader = DataLoader(data, BATCH, sampler=sampler, **options)
    for number in numbers:
        if sets_epoch:
            sampler.set_epoch(number)
        yield from ((inputs.to(DEVICE), targets.to(DEVICE)) for inputs, targets in loader)


def own_data():
    """Made on the spot, or from a loader."""
    if not sometimes():
        return batches()
    data = dataset()
    return epochs(data, DistributedSampler(data, seed=SEED), range(max(1, STEPS // 6)), num_workers=int(sometimes()))


def loss_of(model, batch) -> torch.Tensor:
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def train(model, optimizer, data, before_step=lambda: None) -> None:
    for batch in data:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        before_step()
        optimizer.step()


def run(jobs: dict) -> None:
    """The job that the first argument names returns its model. A digest of this rank's weights goes to a file."""
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    # The model is gone before its group is. Otherwise DDP's destructor can deadlock with gloo's threads.
    Path(f"weights.{RANK}").write_text(_digest(jobs[sys.argv[1]]()))
    dist.barrier()
    dist.destroy_process_group()


def _digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        values = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        if values.untyped_storage().nbytes():
            digest.update(values.detach().double().cpu().numpy().tobytes())
    return digest.hexdigest()
