"""Real faults on four lab hosts: what forgelaunch says, whether it is right, how soon, and what torchrun does.

Needs root. Network faults are timed from the launch, and a script's faults from the moment they strike.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchkit import FORGELAUNCH, TORCHRUN, heading, kill, row, stamps, start, workspace
from labkit import Lab

HOSTS = "--hosts=node[01-04]"
HANG_TIMEOUT_S = 5
JOB = """
import ctypes, os, signal, sys, time, torch, torch.distributed as dist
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
    Case(
        "a node is killed",
        "lost",
        action="os.system(f'kill -9 $(ps -o ppid= {os.getppid()}) {os.getppid()} {os.getpid()}')",
    ),
    Case("a rank sleeps", "hang", action="time.sleep(999)"),
    Case("a rank holds the GIL", "hang", action="ctypes.PyDLL(None).sleep(999)"),
    Case("a rank is stopped", "hang", action="os.kill(os.getpid(), signal.SIGSTOP)"),
    Case("a rank is in another collective", "hang", action="dist.broadcast(torch.ones(1), 0)"),
    Case("a rank never joins", "hang", action="time.sleep(999)", when="early"),
    Case("a rank is stuck while exiting", "hang", action="import atexit; atexit.register(time.sleep, 999)"),
]


def forgelaunch(lab: Lab, case: Case, *command: str) -> str:
    began = time.time()
    process = start(*lab.on("login"), FORGELAUNCH, command[0], HOSTS, "--report=report.json", *command[1:])
    process.wait()
    seconds = time.time() - (began if case.damage else stamps("struck", 1, [], 0)[0])
    report = json.loads(Path("report.json").read_text())
    found = report["fault"] or next(iter(report["warnings"]), {"kind": "none", "hosts": []})
    right = (found["kind"], tuple(found["hosts"])) == (case.kind, case.hosts)
    return f"{found['kind']}: {', '.join(found['hosts'])} ({'right' if right else 'WRONG'}), {seconds:.1f} s"


def torchrun(lab: Lab, case: Case, patience_s: float) -> str:
    """Started on each host by hand. It gets `patience_s` once it has had the time to start."""
    flags = ["--nnodes=4", "--master-addr=10.77.0.1", "job.py", case.action, case.when]
    processes = [start(*lab.on(host), TORCHRUN, f"--node-rank={i}", *flags) for i, host in enumerate(lab.nodes)]
    began = time.time() if case.damage else stamps("struck", 1, [])[0]
    patience_s += 20 * bool(case.damage)
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, began + patience_s - time.time()))
    codes, seconds = [process.poll() for process in processes], time.time() - began
    for process in processes:
        kill(process)
    failed = sum(bool(code) for code in codes)
    if None in codes:
        return f"{codes.count(None)} of 4 still running after {patience_s:g} s"
    return f"{failed} of 4 fail, each with its own error, {seconds:.1f} s" if failed else "finishes, with no word"


def faults(options: argparse.Namespace) -> None:
    heading("fault", "forgelaunch run", "forgelaunch probe", "torchrun")
    for case in (each for each in CASES if options.only in each.name):
        with Lab(4) as lab:
            if case.damage:
                case.damage(lab)
            script = [f"--hang-timeout={HANG_TIMEOUT_S}", "job.py", case.action, case.when]
            ran = forgelaunch(lab, case, "run", *script) if case.kind != "slow" else "not measured"
            probed = forgelaunch(lab, case, "probe") if case.damage else ""
            # Its kill would reach beyond the node under torchrun, whose workers have no grandparent of their own.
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
    with Lab(16, slurm=True) as lab:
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
    options = parser.parse_args()
    with workspace():
        Path("job.py").write_text(JOB)
        if options.sixteen:
            sixteen_hosts()
        elif options.healthy:
            false_alarms(options.healthy)
        else:
            faults(options)


if __name__ == "__main__":
    main()
