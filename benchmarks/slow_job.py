"""A DDP job with jitter, evaluation and checkpoints, which can be made slow in several ways. It sleeps for its work."""

import argparse
import gc
import os
import random
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("fault", choices=["none", "straggler", "input", "uneven", "garbage", "all"])
parser.add_argument("--by", type=float, default=0.15, help="how much longer a step becomes")
parser.add_argument("--rank", type=int, default=1)
parser.add_argument("--after", type=float, default=0, help="the fault strikes after about so many seconds")
parser.add_argument("--step", type=float, default=0.2)
parser.add_argument("--seconds", type=float, default=90, help="it also ends once there is a file called stop")
parser.add_argument("--pauses", action="store_true", help="rank 0 saves and evaluates while the others wait")
parser.add_argument("--spin", type=float, default=0, help="the share of the work that needs a CPU")
parser.add_argument("--gpu", action="store_true")
options = parser.parse_args()
extra_s = options.by * options.step


def has_struck(step):
    return step * options.step >= options.after


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, step):
        time.sleep(extra_s if options.fault == "input" and has_struck(step) else 0)
        return torch.ones(64)


def work(seconds):
    until = time.thread_time() + seconds * options.spin
    while time.thread_time() < until:
        pass
    time.sleep(seconds * (1 - options.spin))


def augment_batch():
    time.sleep(extra_s)


def suffer(step):
    turn = random.Random(step).randrange(dist.get_world_size())
    if options.fault == "all" or rank == {"straggler": options.rank, "uneven": turn}.get(options.fault):
        augment_batch()
    if options.fault == "garbage" and rank == turn:
        gc.collect()


dist.init_process_group("nccl" if options.gpu else "gloo")
rank = dist.get_rank()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if options.gpu else torch.device("cpu")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
garbage = [[each] for each in range(10**6)] if options.fault == "garbage" else []
began = time.monotonic()
for step, batch in enumerate(torch.utils.data.DataLoader(Samples())):
    work(options.step * random.uniform(0.95, 1.05))
    if has_struck(step):
        suffer(step)
    model(batch.to(device)).sum().backward()
    optimizer.step()
    if options.pauses and step % 40 == 39:
        time.sleep((3 if step % 80 == 79 else 1) if rank == 0 else 0)
    is_over = torch.tensor(float(time.monotonic() - began > options.seconds or os.path.exists("stop")), device=device)
    dist.all_reduce(is_over)
    if is_over.item():
        break
dist.destroy_process_group()
