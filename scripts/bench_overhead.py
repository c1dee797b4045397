"""What forgelaunch costs while a job runs, and how soon its quick commands answer."""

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
    with workspace():
        for name, text in {"steps": STEPS, "idle": IDLE, "flood": FLOOD}.items():
            Path(f"{name}.py").write_text(STAMP + text)
        heading("what", "measured")
        for part in (commands, flood, idle, watch):
            part()
