"""Real faults on four lab hosts: what forgelaunch says, whether it is right, how soon, and what torchrun does.

Needs root. Network faults are timed from the launch, and a script's faults from the moment they strike.
With --gpu it runs faults of NCCL jobs on this host's GPUs instead, real or emulated, and needs no root.
It exits with 1 if any verdict is wrong.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchkit import FORGELAUNCH, TORCHRUN, heading, kill, row, stamps, start, workspace
from lab import gpukit
from lab.labkit import Lab

FAULTY_JOB = str(Path(__file__).absolute().with_name("faulty_job.py"))
HOSTS = "--hosts=node[01-04]"
HANG_TIMEOUT_S = 5
JOB = """
import contextlib, ctypes, os, signal, sys, time, torch, torch.distributed as dist
def crash_host():
    def is_here(pid):
        with contextlib.suppress(OSError):
            return pid != str(os.getpid()) and os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net")
    os.system(" ".join(["kill -9", *filter(is_here, filter(str.isdigit, os.listdir("/proc"))), str(os.getpid())]))
def strike():
    if os.environ["RANK"] == "2":
        with open("struck.2", "w") as file:
            file.write(repr(time.time()))
        exec(sys.argv[1])
if sys.argv[2] == "early":
    strike()
dist.init_process_group("gloo")
for number in range(20):
    if (number, sys.argv[2]) == (10, "late"):
        strike()
    dist.all_reduce(torch.ones(1 << 18))
dist.destroy_process_group()
"""


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    hosts: tuple[str, ...] = ("node03",)
    damage: Callable[[Lab], None] | None = None
    action: str = "pass"
    when: str = "late"


CASES = [
    Case("a link is cut", "link", ("node02", "node03"), lambda lab: lab.do("cut", "node02", "node03")),
    Case("an MTU black hole", "host", damage=lambda lab: lab.do("mtu", "node03")),
    Case("a host is absent", "host", damage=lambda lab: lab.isolate("node03")),
    Case("a firewall rejects a peer", "link", ("node02", "node03"), lambda lab: lab.refuse("node03", "10.77.0.2")),
    Case("a host is slow (10 Mbit/s)", "slow", damage=lambda lab: lab.do("slow", "node03")),
    Case("an exception", "error", action="raise ValueError('bad batch')"),
    Case("a segfault", "crash", action="ctypes.string_at(0)"),
    Case("SIGKILL", "killed", action="os.kill(os.getpid(), 9)"),
    Case("an early exit", "early-exit", action="sys.exit(0)"),
    Case(
        "a DataLoader worker dies",
        "error",
        action="list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: os._exit(9)))",
    ),
    Case("a node is killed, with its sshd", "lost", action="crash_host()"),
    Case("a rank sleeps", "hang", action="time.sleep(999)"),
    Case("a rank holds the GIL", "hang", action="ctypes.PyDLL(None).sleep(999)"),
    Case("a rank is stopped", "hang", action="os.kill(os.getpid(), signal.SIGSTOP)"),
    Case("a rank is in another collective", "hang", action="dist.broadcast(torch.ones(1), 0)"),
    Case("a rank never joins", "hang", action="time.sleep(999)", when="early"),
    Case("a rank is stuck while exiting", "hang", action="import atexit; atexit.register(time.sleep, 999)"),
]


@dataclass(frozen=True)
class GpuCase:
    name: str
    arguments: str
    """For faulty_job.py. Without --timeout, the job has --hang-timeout."""
    kind: str = "hang"
    ranks: tuple[int, ...] = (1,)
    timing: bool = False


GPU_CASES = [
    GpuCase("a rank sleeps in a plain loop", "sleep"),
    GpuCase("a rank sleeps until torch's time-out, among 24 threads", "sleep --timeout 5 --threads 24 --catch-sigterm"),
    GpuCase("a rank skips a collective", "skip"),
    GpuCase("a rank sends another size", "resize --timeout 5"),
    GpuCase("a rank leaves after destroy_process_group", "leave --timeout 600", "early-exit"),
    GpuCase("a rank leaves before DDP's constructor", "leave --layout ddp --step -1 --timeout 600", "early-exit"),
    GpuCase("a pipeline stage sleeps", "sleep --layout pipeline"),
    GpuCase("a pipeline stage skips a send", "skip --layout pipeline", ranks=(1, 2)),
    GpuCase("a rank sleeps after coalesced transfers", "sleep --layout ring"),
    GpuCase("a GPU is wedged in a 2 x 2 mesh", "wedge --layout mesh", ranks=(0, 1)),
    GpuCase("a GPU is wedged, with timing on", "wedge --layout mesh --timeout 5", timing=True),
    GpuCase("a rank is killed, and the others catch SIGTERM", "kill --layout ddp --catch-sigterm", "killed"),
]
GPU_RANKS = 4
WATCHDOG_LINE = re.compile(rb"Watchdog caught collective|raised the following async|Operation timed out after")
wrong_verdicts = []


def judged(case: Case | GpuCase, right: bool) -> str:
    if not right:
        wrong_verdicts.append(case.name)
    return "right" if right else "WRONG"


def forgelaunch(lab: Lab, case: Case, *command: str) -> str:
    began = time.time()
    process = start(*lab.on("login"), FORGELAUNCH, command[0], HOSTS, "--report=report.json", *command[1:])
    process.wait()
    seconds = time.time() - (began if case.damage else stamps("struck", 1, [], 0)[0])
    report = json.loads(Path("report.json").read_text())
    warnings = (each for each in report["warnings"] if each["kind"] != "history")  # that one tells of earlier cases
    found = report["fault"] or next(warnings, {"kind": "none", "hosts": []})
    right = (found["kind"], tuple(found["hosts"])) == (case.kind, case.hosts)
    return f"{found['kind']}: {', '.join(found['hosts'])} ({judged(case, right)}), {seconds:.1f} s"


def torchrun(lab: Lab, case: Case, patience_s: float) -> str:
    """Started on each host by hand. It gets `patience_s` once it has had the time to start."""
    flags = ["--nnodes=4", "--master-addr=10.77.0.1", "job.py", case.action, case.when]
    processes = [start(*lab.on(host), TORCHRUN, f"--node-rank={i}", *flags) for i, host in enumerate(lab.nodes)]
    began = time.time() if case.damage else stamps("struck", 1, [])[0]
    return outcome(processes, began, patience_s + 20 * bool(case.damage))


def outcome(processes: list[subprocess.Popen], began: float, patience_s: float) -> str:
    """How torchrun's launchers end."""
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, began + patience_s - time.time()))
    codes, seconds = [process.poll() for process in processes], time.time() - began
    for process in processes:
        kill(process)
    failed = sum(bool(code) for code in codes)
    if None in codes:
        return f"{codes.count(None)} of {len(codes)} still running after {patience_s:g} s"
    if failed:
        return f"{failed} of {len(codes)} fail, each with its own error, {seconds:.1f} s"
    return "finishes, with no word"


def start_on_gpus(case: GpuCase, *launcher: str, **options) -> list[subprocess.Popen]:
    timing = {"TORCH_NCCL_ENABLE_TIMING": "1"} if case.timing else {}
    job = [FAULTY_JOB, *case.arguments.split()]
    return [
        start(*launcher, *flags, *job, env=os.environ | variables | timing, **(options if number == 0 else {}))
        for number, (flags, variables) in enumerate(gpukit.nodes(GPU_RANKS, gpukit.gpu_count()))
    ]


def forgelaunch_on_gpus(case: GpuCase) -> tuple[str, str]:
    """The verdict, and how long after the watchdog's line it came, if the first launcher showed such a line."""
    limit = [] if "--timeout" in case.arguments else [f"--hang-timeout={HANG_TIMEOUT_S}"]
    first, *others = start_on_gpus(case, FORGELAUNCH, "run", "--report=report.json", *limit, stderr=subprocess.PIPE)
    alarms = [time.time() for line in first.stderr if line.startswith(b"[") and WATCHDOG_LINE.search(line)]
    first.wait()
    ended = time.time()
    for process in others:
        process.wait()
    found = json.loads(Path("report.json").read_text())["fault"] or {"kind": "none", "ranks": [], "summary": ""}
    verdict = judged(case, (found["kind"], tuple(found["ranks"])) == (case.kind, case.ranks))
    if verdict != "right":
        print(found["summary"], file=sys.stderr)
    said = f"{found['kind']}: {found['ranks']} ({verdict}), {ended - stamps('struck', 1, [], 0)[0]:.1f} s"
    return said, f"{ended - alarms[0]:.1f}" if alarms else ""


def gpu_faults(options: argparse.Namespace) -> None:
    heading("fault", "forgelaunch run", "seconds after the watchdog's line", "torchrun")
    for case in (each for each in GPU_CASES if options.only in each.name):
        ours, theirs = forgelaunch_on_gpus(case), "not run"
        if options.torchrun:
            processes = start_on_gpus(case, TORCHRUN)
            theirs = outcome(processes, stamps("struck", 1, [])[0], options.torchrun)
        row(case.name, *ours, theirs)


def faults(options: argparse.Namespace) -> None:
    heading("fault", "forgelaunch run", "forgelaunch probe", "torchrun")
    for case in (each for each in CASES if options.only in each.name):
        with Lab(4) as lab:
            if case.damage:
                case.damage(lab)
            script = [f"--hang-timeout={HANG_TIMEOUT_S}", "job.py", case.action, case.when]
            ran = forgelaunch(lab, case, "run", *script) if case.kind != "slow" else "not measured"
            probed = forgelaunch(lab, case, "probe") if case.damage else ""
            # The host that has crashed cannot be used again.
            comparable = options.torchrun and case.kind != "lost"
            row(case.name, ran, probed, torchrun(lab, case, options.torchrun) if comparable else "not run")


def false_alarms(probes: int) -> None:
    heading("load", "healthy probes", "with a fault or a warning", "slowest, s")
    with Lab(4) as lab:
        for name, spinners in (("none", 0), ("both cores busy", 2)):
            load = [start(sys.executable, "-c", "while True: pass") for _ in range(spinners)]
            alarms, slowest = 0, 0.0
            try:
                for _ in range(probes // 2):
                    began = time.time()
                    process = start(*lab.on("login"), FORGELAUNCH, "probe", HOSTS, "--json", stdout=subprocess.PIPE)
                    report = json.loads(process.communicate()[0])
                    alarms += bool(report["faults"] or report["warnings"])
                    slowest = max(slowest, time.time() - began)
            finally:
                for process in load:
                    kill(process)
            row(name, probes // 2, alarms, f"{slowest:.1f}")


def sixteen_hosts() -> None:
    heading("16 hosts, one worker each", "exit status", "warnings", "seconds")
    with Lab(16, slurm="24.11") as lab:
        ways = {"ssh": [FORGELAUNCH, "run", "--hosts=node[01-16]"], "SLURM": ["salloc", "-N16", FORGELAUNCH, "run"]}
        for name, command in ways.items():
            began = time.time()
            code = start(*lab.on("login"), *command, "--report=report.json", "job.py", "", "never").wait()
            row(name, code, len(json.loads(Path("report.json").read_text())["warnings"]), f"{time.time() - began:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the faults with this in their name")
    parser.add_argument("--torchrun", type=float, default=15, metavar="S", help="how long to wait for it; 0 skips it")
    parser.add_argument("--healthy", type=int, metavar="N", help="instead, count the false alarms in N probes")
    parser.add_argument("--sixteen", action="store_true", help="instead, run a healthy job on 16 hosts")
    parser.add_argument("--gpu", action="store_true", help="instead, run faults of NCCL jobs on this host's GPUs")
    options = parser.parse_args()
    with workspace():
        Path("job.py").write_text(JOB)
        if options.sixteen:
            sixteen_hosts()
        elif options.healthy:
            false_alarms(options.healthy)
        elif options.gpu:
            gpu_faults(options)
        else:
            faults(options)
    sys.exit(f"wrong: {', '.join(wrong_verdicts)}" if wrong_verdicts else 0)


if __name__ == "__main__":
    main()
