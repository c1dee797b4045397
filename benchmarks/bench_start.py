"""Launch to the first DDP + AdamW step, and from a crash to the next one, beside other launchers.

The launchers take turns, so that a change in the machine's load falls on all of them.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import openings
import psutil
from benchkit import FORGELAUNCH, TORCHRUN, family, heading, kill, row, spread, stamps, start, workspace
from lab import labkit
from lab.gpukit import free_port

JOB = """
import os, sys, time, torch, torch.distributed as dist
def stamp(name):
    with open(f"{name}.{os.environ['RANK']}", "w") as file:
        file.write(repr(time.time()))
gpu = "gpu" in sys.argv
dist.init_process_group("nccl" if gpu else "gloo")
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu else torch.device("cpu")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).to(device))
optimizer = torch.optim.AdamW(model.parameters())
def step():
    model(torch.ones(8, 64, device=device)).sum().backward()
    optimizer.step()
step()
if "crash" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    for number in range(10**9):
        if number == 20 and os.environ["RANK"] == "1":
            stamp("crashed")
            raise RuntimeError("a crash")
        step()
stamp("stepped")
time.sleep(600)
"""
TRAINER = """
import os, time, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
class Stamp(TrainerCallback):
    def on_step_end(self, *arguments, **options):
        with open(f"stepped.{os.environ['RANK']}", "w") as file:
            file.write(repr(time.time()))
        time.sleep(600)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 64
settings = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=2, report_to=[])
Trainer(model, settings, train_dataset=data, callbacks=[Stamp()]).train()
"""
COMPILED = """
import time, torch
layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
model, optimizer = torch.compile(layer), torch.optim.AdamW(layer.parameters())
model(torch.ones(2, 8, 64)).sum().backward()
optimizer.step()
with open("stepped.0", "w") as file:
    file.write(repr(time.time()))
"""
SCRIPTS = {"small": JOB, "trainer": TRAINER}
KEPT = "forgelaunch, kept warm"
# What no launcher can go below: the imports that a first optimizer step needs.
FLOOR = [
    sys.executable,
    "-c",
    "import gc, time; gc.disable(); import torch._dynamo; "
    "open('stepped.0', 'w').write(repr(time.time())); time.sleep(600)",
]


def launchers(workers: int, gpu: bool, peers: Path | None) -> dict[str, list[str]]:
    size, job = f"--nproc-per-node={workers}", ["job.py", *["gpu"] * gpu]
    commands = {
        "forgelaunch": [FORGELAUNCH, "run", size, *["--backend=gloo"] * (not gpu), *job],
        # Under another name, or the launch above would use this one's template.
        KEPT: [FORGELAUNCH, "run", "--keep-warm=600", size, *["--backend=gloo"] * (not gpu), "kept.py", *job[1:]],
        "torchrun": [TORCHRUN, "--standalone", size, *job],
    }
    if peers and (peers / "ft_launcher").exists():
        commands["ft_launcher"] = [*ft_launcher(peers), size, *job]
    if peers and (peers / "accelerate").exists() and workers > 1:
        flags = ["--multi_gpu", f"--num_processes={workers}", f"--main_process_port={free_port()}"]
        commands["accelerate launch"] = [str(peers / "accelerate"), "launch", *flags, *job]
    if peers and (peers / "deepspeed").exists():
        Path("hostfile").write_text(f"localhost slots={workers}\n")
        flags = ["--hostfile=hostfile", "--no_ssh_check", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
        commands["deepspeed"] = [str(peers / "deepspeed"), *flags, *job]
    return commands


def ft_launcher(peers: Path) -> list[str]:
    meeting = ["--nnodes=1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    return [str(peers / "ft_launcher"), "--ignore-missing-fault-tol-cfg", *meeting]


def first_step(commands: list[list[str]], workers: int) -> tuple[float, float]:
    """Seconds until every rank has stepped, and the MiB (PSS) that all the processes then take."""
    began, processes = time.time(), [start(*command) for command in commands]
    try:
        seconds = max(stamps("stepped", workers, processes)) - began
        return seconds, sum(each.memory_full_info().pss for p in processes for each in family(p)) / 2**20
    finally:
        for process in processes:
            kill(process)
        time.sleep(0.3)  # a torchrun that a kept template has forked ends its workers by itself


def one_node(options: argparse.Namespace) -> None:
    heading("workers", "launcher", "seconds to first step", "times sooner than torchrun", "PSS, MiB")
    for workers in options.workers:
        results: dict[str, list[tuple[float, float]]] = {}
        first_step([launchers(workers, options.gpu, options.peers)[KEPT]], workers)
        for _ in range(options.repeats):
            for name, command in launchers(workers, options.gpu, options.peers).items():
                results.setdefault(name, []).append(first_step([command], workers))
            if options.script == "small":
                results.setdefault("(one process, only importing)", []).append(first_step([FLOOR], 1))
        end_kept_template()
        theirs = statistics.median(seconds for seconds, _ in results["torchrun"])
        for name, runs in results.items():
            times, memory = zip(*runs, strict=True)
            own_memory = "" if name == KEPT else round(statistics.median(memory))  # its workers are not below it
            row(workers, name, spread(times), f"{theirs / statistics.median(times):.1f}", own_memory)


def end_kept_template() -> None:
    """Only this benchmark's, which is known by its folder."""
    for process in psutil.process_iter(["cwd", "cmdline"]):
        if process.info["cwd"] == os.getcwd() and " template " in " ".join(process.info["cmdline"]):
            process.kill()


def health_check(options: argparse.Namespace) -> None:
    """Under tests/lab/fakegpu/run, with each communicator taking 3 s to make."""
    os.environ["FAKEGPU_FAULT"] = "slow-init=3"
    flags = {"forgelaunch": [], "forgelaunch --no-health": ["--no-health"]}
    results: dict[str, list[float]] = {name: [] for name in flags}
    for _ in range(options.repeats):
        for name, times in results.items():
            times.append(first_step([[FORGELAUNCH, "run", "--nproc-per-node=2", *flags[name], "job.py"]], 2)[0])
    compare("seconds to first step", results)


def compile_cache(options: argparse.Namespace) -> None:
    """A new temp folder makes a fresh node. The first launch fills the cache, and is not counted."""
    Path("compiled.py").write_text(COMPILED)
    commands = {"forgelaunch": [FORGELAUNCH, "run", "--compile-cache=cache"], "torchrun": [TORCHRUN, "--standalone"]}
    results: dict[str, list[float]] = {name: [] for name in commands}
    for name in ["forgelaunch", *list(commands) * options.repeats]:
        began, fresh = time.time(), os.environ | {"TMPDIR": tempfile.mkdtemp(dir=os.getcwd())}
        process = start(*commands[name], "compiled.py", env=fresh)
        results[name].append(stamps("stepped", 1, [process])[0] - began)
        process.wait()
    del results["forgelaunch"][0]
    compare("seconds to a compiled model's first step on a fresh node", results)


def restart(options: argparse.Namespace) -> None:
    flags = ["--nproc-per-node=4", "--max-restarts=1", "job.py", "crash"]
    commands = {"forgelaunch": [FORGELAUNCH, "run", "--backend=gloo"]}
    # Without this variable, torchrun's second attempt fails on the first one's keys.
    commands["torchrun"] = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", TORCHRUN, "--standalone"]
    if options.peers and (options.peers / "ft_launcher").exists():
        commands["ft_launcher"] = ft_launcher(options.peers)
    results: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(options.repeats):
        for name, times in results.items():
            process = start(*commands[name], *flags)
            try:
                times.append(max(stamps("stepped", 4, [process])) - stamps("crashed", 1, [process])[0])
            finally:
                kill(process)
    compare("seconds from crash to next step", results)


def programs(options: argparse.Namespace) -> None:
    """The openings of real programs, with two workers."""
    heading("program", "forgelaunch, s", "torchrun, s", "times sooner", "imported ahead", "ended by")
    for name, (files, entry) in openings.PROGRAMS.items():
        for path, text in files.items():
            Path(path).parent.mkdir(exist_ok=True)
            Path(path).write_text(text)
        ours = [FORGELAUNCH, "run", "--backend=gloo", "--report=report.json", "--nproc-per-node=2", *entry]
        theirs = [TORCHRUN, "--standalone", "--nproc-per-node=2", *entry]
        _, *turns = [[first_step([each], 2)[0] for each in (ours, theirs)] for _ in range(options.repeats + 1)]
        own_s, their_s = zip(*turns, strict=True)
        node = json.loads(Path("report.json").read_text())["nodes"][0]
        ahead = ", ".join(
            dict.fromkeys(".".join(each.split(".")[: 1 + ("._" in each)]) for each in node["imported_ahead"])
        )
        ratio = statistics.median(their_s) / statistics.median(own_s)
        row(name, spread(own_s), spread(their_s), f"{ratio:.1f}", ahead or "nothing", node["imports_ended_at"])


def three_hosts(options: argparse.Namespace) -> None:
    results: dict[str, list[float]] = {"forgelaunch": [], "torchrun": []}
    with labkit.Lab(3) as lab:
        ours = [[*lab.on("login"), FORGELAUNCH, "run", "--backend=gloo", "--hosts=node[01-03]:1", "job.py"]]
        for repeat in range(options.repeats):
            flags = ["--nnodes=3", "--master-addr=node01", f"--master-port={29500 + repeat}"]
            theirs = [
                [*lab.on(host), TORCHRUN, *flags, f"--node-rank={i}", "job.py"] for i, host in enumerate(lab.nodes)
            ]
            results["forgelaunch"].append(first_step(ours, 3)[0])
            time.sleep(2)  # its nodes end by themselves, and should not take the next run's CPUs
            results["torchrun"].append(first_step(theirs, 3)[0])
    compare("seconds to first step on 3 hosts", results)


def compare(what: str, results: dict[str, list[float]]) -> None:
    heading("launcher", what, "times forgelaunch's")
    for name, times in results.items():
        row(name, spread(times), f"{statistics.median(times) / statistics.median(results['forgelaunch']):.1f}")


def main() -> None:
    parts = {
        "start": one_node,
        "restart": restart,
        "hosts": three_hosts,
        "health-check": health_check,
        "compile": compile_cache,
    }
    parts["programs"] = programs
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, nargs="?", default="start", help="hosts needs root, for the lab")
    parser.add_argument("--script", choices=SCRIPTS, default="small", help="trainer needs transformers and accelerate")
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--gpu", action="store_true", help="train on GPUs, with NCCL")
    parser.add_argument(
        "--peers",
        type=lambda text: Path(text).absolute(),
        help="a bin folder with ft_launcher, accelerate or deepspeed",
    )
    options = parser.parse_args()
    with workspace():
        for name in ("job.py", "kept.py"):
            Path(name).write_text(SCRIPTS[options.script])
        first_step([launchers(1, options.gpu, options.peers)["forgelaunch"]], 1)  # fills the disk cache
        parts[options.part](options)


if __name__ == "__main__":
    main()
