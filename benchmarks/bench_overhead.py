"""What forgelaunch costs while a job runs, and how soon its quick commands answer."""

import argparse
import ast
import os
import statistics
import subprocess
import time
from pathlib import Path

import psutil
from benchkit import FORGELAUNCH, TORCHRUN, family, heading, kill, row, spread, stamps, start, workspace

STAMP = """
import os, sys, time
def stamp(name, value):
    with open(f"{name}.{os.environ['RANK']}", "w") as file:
        file.write(repr(value))
"""
STEPS = """
import threading, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))))
watch = set(sys._current_frames()) - {each.ident for each in threading.enumerate()}
def watch_seconds():
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in watch)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
began, spent = time.perf_counter(), watch_seconds()
for _ in range(4000):
    model(torch.ones(64, 256)).sum().backward()
    optimizer.step()
stamp("share", (watch_seconds() - spent) / (time.perf_counter() - began) * 100)
stamp("step", (time.perf_counter() - began) / 4)
dist.destroy_process_group()
"""
IDLE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
stamp("idle", os.getpid())
time.sleep(600)
"""
FLOOD = """
stamp("began", time.time())
while True:
    sys.stdout.write(("step 123456 loss 0.123456 lr 3e-4 " + "x" * 45 + "\\n") * 10)
"""


# A step of 0.3 s, mostly asleep, with a recorder as full as a real job's. It times the watch's full reads from outside.
STALLS = """
import torch, torch.distributed as dist
from forgelaunch.worker.recent_collectives import RecentCollectives
stalls, read, step = {}, RecentCollectives._read, 0
def timed(self):
    at, began = step, time.thread_time()
    read(self)
    stalls[at] = stalls.get(at, 0) + time.thread_time() - began
RecentCollectives._read = timed
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
weight = torch.nn.Parameter(torch.ones(4, device=device))
weight.grad = torch.zeros(4, device=device)
for _ in range(2000):
    dist.all_reduce(weight.grad)
optimizer = torch.optim.SGD([weight], lr=0)
stalls.clear()
began = time.monotonic()
for _ in range(int(sys.argv[1])):
    dist.all_reduce(weight.grad)
    weight.grad.sum().item()
    step += 1
    optimizer.step()
    time.sleep(0.3)
stamp("stalls", [time.monotonic() - began, stalls])
dist.destroy_process_group()
"""


def stalls(ranks: int = 16, steps: int = 1000) -> None:
    """A step is as late as the rank that was held up for longest in it. It counts from the first step on."""
    variables = {"TORCH_NCCL_ENABLE_TIMING": "1", "FAKEGPU_DEVICES": str(ranks)}
    flags = [f"--env={name}={value}" for name, value in variables.items()]
    process = start(FORGELAUNCH, "run", f"--nproc-per-node={ranks}", *flags, "stalls.py", str(steps))
    process.wait()
    seconds, by_rank = zip(
        *(ast.literal_eval(Path(f"stalls.{rank}").read_text()) for rank in range(ranks)), strict=True
    )
    longest = {step: max(each.get(step, 0) for each in by_rank) for step in sorted(set().union(*by_rank))}
    row(f"steps of {steps} in which any of {ranks} ranks reads its whole recorder", ", ".join(map(str, longest)))
    row("share of time for which any of them is stalled by that, %", f"{sum(longest.values()) / max(seconds):.2%}"[:-1])


def watch() -> None:
    steps: dict[str, list[float]] = {"forgelaunch": [], "torchrun": []}
    shares = []
    for _ in range(3):
        for name, command in (("forgelaunch", [FORGELAUNCH, "run"]), ("torchrun", [TORCHRUN])):
            process = start(*command, "--standalone", "--nproc-per-node=2", "steps.py")
            process.wait()
            steps[name].append(max(stamps("step", 2, [process])))
            shares += stamps("share", 2, [process]) * (name == "forgelaunch")
    for name, times in steps.items():
        row(f"DDP step under {name}, ms", spread(times))
    row("the watch thread's CPU time, % of step time", spread(shares, 3))


def idle(seconds: int = 20) -> None:
    process = start(FORGELAUNCH, "run", "--nproc-per-node=8", "idle.py")
    workers = stamps("idle", 8, [process])
    ours = [each for each in family(process) if each.pid not in workers]

    def used() -> float:
        tasks = (task for each in ours for task in Path(f"/proc/{each.pid}/task").iterdir())
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    time.sleep(3)
    before = used()
    time.sleep(seconds)
    row(
        "launcher, node, template and torchrun of 8 idle workers, % of a core",
        f"{(used() - before) / seconds * 100:.2f}",
    )
    kill(process)


def flood(seconds: int = 5) -> None:
    process = start(FORGELAUNCH, "run", "--nproc-per-node=2", "flood.py", stdout=subprocess.PIPE)
    stamps("began", 2, [process])
    assert process.stdout
    lines, began = 0, time.monotonic()
    while time.monotonic() - began < seconds:
        lines += os.read(process.stdout.fileno(), 1 << 20).count(b"\n")
    launcher = psutil.Process(process.pid)
    row("80-byte lines relayed and logged, a second", f"{lines // seconds:,}")
    row(
        "launcher and node during that flood, MiB",
        sum(p.memory_info().rss for p in (launcher, *launcher.children())) >> 20,
    )
    began = time.monotonic()
    process.terminate()
    process.communicate()
    row("SIGTERM to exit during that flood, s", f"{time.monotonic() - began:.2f}")


def commands() -> None:
    for words in (["--help"], ["run", "--help"], ["config"], ["run", "--dry-run", "idle.py"], ["probe", "--quick"]):
        times = []
        for _ in range(9):
            began = time.monotonic()
            start(FORGELAUNCH, *words).wait()
            times.append(time.monotonic() - began)
        row(f"`forgelaunch {' '.join(words)}`, s", f"{statistics.median(times):.2f}")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (commands, flood, idle, watch, stalls)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    chosen = [parts[name] for name in parser.parse_args().parts or parts]
    with workspace():
        for name, text in {"steps": STEPS, "idle": IDLE, "flood": FLOOD, "stalls": STALLS}.items():
            Path(f"{name}.py").write_text(STAMP + text)
        heading("what", "measured")
        for part in chosen:
            part()
