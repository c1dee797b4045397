"""`forgelaunch explain` on the logs of the fault benchmark's jobs under stock torchrun.

`record` runs those jobs with the torchrun beside this interpreter, or with --torchrun, and keeps the logs.
Under tests/lab/fakegpu/run it takes the jobs for NCCL. `judge` scores all the logs, and `large` times a log of 1 GB.
"""

import argparse
import contextlib
import gzip
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench_faults import CASES, FAULTY_JOB, GPU_CASES, JOB
from benchkit import FORGELAUNCH, TORCHRUN, heading, kill, row, start
from lab import gpukit

LOGS = Path(__file__).absolute().parents[1] / "tests/diagnosis/torchrun_logs"
TIMEOUT_S, PATIENCE_S = 8, 240
# torch's own time-out ends what forgelaunch's --hang-timeout ends in the fault benchmark.
ON_GLOO = """\
import datetime, runpy, sys, torch.distributed.distributed_c10d as c10d
c10d.default_pg_timeout = datetime.timedelta(seconds=30)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_NOT_FOR_ONE_HOST = ("crash_host", "atexit")


def jobs() -> dict[str, tuple[list[str], list[int]]]:
    """By name: the script with its arguments, and the culprits."""
    if gpukit.is_emulated():
        timeout = ["--timeout", str(TIMEOUT_S)]
        cases = [(each.name, each.arguments, each.ranks) for each in GPU_CASES if "--step -1" not in each.arguments]
        cases += [("an exception", "raise --layout ddp", (1,))]
        return {name: ([FAULTY_JOB, *words.split(), *timeout], list(ranks)) for name, words, ranks in cases}
    own = (each for each in CASES if not each.damage and not any(word in each.action for word in _NOT_FOR_ONE_HOST))
    found = {each.name: (["on_gloo.py", "job.py", each.action, each.when], [2]) for each in own if each.when == "late"}
    for words in ("resize", "skip", "sleep --layout mesh", "raise --layout ddp"):
        found[words] = ["on_gloo.py", FAULTY_JOB, *words.split(), "--backend=gloo"], [1]
    return found


def record(options: argparse.Namespace) -> None:
    """Every third job has two nodes, and every third a --log-dir."""
    python = str(Path(options.torchrun).with_name("python"))
    asked = [python, "-c", "import sys, torch; print(torch.__version__.partition('+')[0], sys.prefix, sys.base_prefix)"]
    version, prefix, base = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.split()

    def run(numbered: tuple[int, tuple[str, tuple[list[str], list[int]]]]) -> tuple[str, dict]:
        number, (name, (job, culprits)) = numbered
        two_nodes = [
            "--nnodes=2",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={gpukit.free_port()}",
        ]
        one_node = ["--standalone", "--nproc-per-node=4", *["--log-dir=logs", "--tee=3"] * (number % 3 == 2)]
        nodes = [[*two_nodes, f"--node-rank={rank}"] for rank in (0, 1)] if number % 3 == 1 else [one_node]
        with tempfile.TemporaryDirectory() as folder:
            _run_nodes(options.torchrun, nodes, job, Path(folder), timing="timing on" in name)
            plain = {
                folder: "/home/user",
                prefix: "/opt/env",
                str(LOGS.parents[2]): "/home/user",
                base + "/lib": "/usr/lib",
            }
            files = {}
            for path in (*Path(folder).glob("*.out"), *Path(folder).glob("logs/**/*.log")):
                text = re.sub(rf"\b{socket.gethostname()}\b", "node01", path.read_text(errors="replace"))
                for own, shown in plain.items():
                    text = text.replace(own, shown)
                files[str(path.relative_to(folder))] = text
        return name, {"culprits": culprits, "files": files}

    with ThreadPoolExecutor(options.together) as pool:
        logs = dict(pool.map(run, enumerate(jobs().items())))
    LOGS.mkdir(exist_ok=True)
    name = f"{'nccl' if gpukit.is_emulated() else 'gloo'}-{version}.json.gz"
    (LOGS / name).write_bytes(gzip.compress(json.dumps(logs).encode(), mtime=0))


def _run_nodes(torchrun: str, nodes: list[list[str]], job: list[str], folder: Path, *, timing: bool) -> None:
    (folder / "job.py").write_text(JOB)
    (folder / "on_gloo.py").write_text(ON_GLOO)
    processes, deadline = [], time.monotonic() + PATIENCE_S
    for number, flags in enumerate(nodes):
        variables = {"NCCL_SOCKET_IFNAME": "=lo", "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(folder)}
        variables |= {"CUDA_VISIBLE_DEVICES": ("0,1", "2,3")[number]} if len(nodes) > 1 and gpukit.is_emulated() else {}
        variables |= {"TORCH_NCCL_ENABLE_TIMING": "1"} if timing else {}
        with open(folder / f"node{number}.out", "wb") as log:
            processes.append(
                start(torchrun, *flags, *job, cwd=folder, env=os.environ | variables, stdout=log, stderr=log)
            )
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        kill(process)


def recorded() -> dict[str, dict]:
    files = {
        path.name.removesuffix(".json.gz"): json.loads(gzip.decompress(path.read_bytes())) for path in LOGS.iterdir()
    }
    return {f"{source}: {name}": log for source in sorted(files) for name, log in files[source].items()}


def explain(*paths: object) -> dict:
    answer = subprocess.run([FORGELAUNCH, "explain", "--json", *map(str, paths)], stdout=subprocess.PIPE, check=True)
    return json.loads(answer.stdout)["fault"] or {"kind": "", "ranks": [], "summary": ""}


def judge(options: argparse.Namespace) -> None:
    heading("log", "named", "verdict")
    scores = []
    for name, log in recorded().items():
        with tempfile.TemporaryDirectory() as folder:
            for path in (path for path in log["files"] if path.endswith(".out")):
                Path(folder, path).write_text(log["files"][path])
            fault = explain(*sorted(Path(folder).iterdir()))
        scores.append(
            "A BYSTANDER" if set(fault["ranks"]) - set(log["culprits"]) else "culprit" if fault["ranks"] else "nobody"
        )
        row(name, scores[-1], f"{fault['kind']}: {fault['summary']!r}")
    print({score: scores.count(score) for score in set(scores)})


def large(options: argparse.Namespace) -> None:
    """A failure in the middle of 1 GB."""
    heading("filled with", "seconds", "MiB", "ranks")
    failure = next(log for name, log in recorded().items() if "an exception" in name)["files"]["node0.out"]
    caught = 'Traceback (most recent call last):\n  File "data.py", line 7, in read\nOSError: skipped a sample\n'
    step = "step 123456 | loss 2.3456 | lr 0.00030 | 12345 tokens/s | grad norm 0.98\n"
    fillings = {"steps": step, "coloured steps": f"3: \x1b[32m{step[:-1]}\x1b[0m\r\n", "caught errors": step + caught}
    for name, filling in fillings.items():
        with tempfile.NamedTemporaryFile("w") as file:
            for half in (failure, ""):
                file.writelines([filling * (10**6 // len(filling))] * 500 + [half])
            file.flush()
            began, process = (
                time.monotonic(),
                start(FORGELAUNCH, "explain", "--json", file.name, stdout=subprocess.PIPE),
            )
            ranks = json.loads(process.stdout.read())["fault"]["ranks"]
            row(name, f"{time.monotonic() - began:.1f}", os.wait4(process.pid, 0)[2].ru_maxrss >> 10, ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["record", "judge", "large"])
    parser.add_argument("--torchrun", default=TORCHRUN, metavar="PATH")
    parser.add_argument("--together", type=int, default=3)
    options = parser.parse_args()
    vars(sys.modules[__name__])[options.part](options)


if __name__ == "__main__":
    main()
