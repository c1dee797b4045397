"""One rank with a model of MILLIONS parameters. It times what forgelaunch's hooks add to its steps.

Two launchers' steps differ by more than that from noise alone, so the hooks are timed from inside: by hooks before and
after them, and around a backward pass whose engine is timed too.
"""

import json
import resource
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

STEPS, CHECKED = 17, (0, 1, 4, 16)
spent = [0.0] * STEPS


def timed(function, sign=1):
    def call(*arguments, **options):
        began = time.perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            spent[step] += sign * (time.perf_counter() - began)

    return call


for hooks in (_global_optimizer_pre_hooks, _global_optimizer_post_hooks):
    hooks.update({key: timed(hook) for key, hook in hooks.items()})
torch.autograd.backward = timed(torch.autograd.backward)
torch.autograd._engine_run_backward = timed(torch.autograd._engine_run_backward, -1)

dist.init_process_group("gloo")
torch.set_num_threads(1)
width = 1024 if int(sys.argv[1]) < 500 else 2048
blocks = (
    nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(int(sys.argv[1]) * 10**6 // width**2)
)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks), gradient_as_bucket_view=True)
optimizer, durations = torch.optim.SGD(model.parameters(), lr=1e-3), []
for step in range(STEPS):  # noqa: B007 (`timed` reads it)
    began = time.perf_counter()
    for_modules = torch.nn.modules.module._global_forward_pre_hooks
    for_modules.update({key: timed(hook) for key, hook in for_modules.items()})
    optimizer.zero_grad(set_to_none=False)
    model(torch.randn(64, width)).square().mean().backward()
    optimizer.step()
    durations.append(time.perf_counter() - began)
each_s = statistics.median(spent[5:14])
check_s = min(spent[step] for step in CHECKED) - each_s
figures = {
    "step_s": statistics.median(durations),
    "each_s": each_s,
    "check_s": check_s,
    "first_s": sum(spent) - STEPS * each_s + 2 * check_s,  # with the checks after steps 32 and 64
    "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
}
print(json.dumps(figures))
dist.destroy_process_group()
