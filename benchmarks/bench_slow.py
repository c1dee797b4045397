"""How often a rank that is 15% slower is named, and how often a healthy job is warned of.

Each job has four ranks that mostly sleep, so several run at once.
"""

import argparse
import json
import os
import re
import sys
import time
from pathlib import Path

from benchkit import FORGELAUNCH, heading, kill, row, spread, start, workspace

JOB = str(Path(__file__).with_name("slow_job.py").absolute())
KINDS = ("straggler", "data-wait", "slowdown")
STEPS_S = (0.05, 0.1, 0.2, 0.3, 0.5)


def run_together(jobs: list[list[str]], gpu: bool) -> list[list[dict]]:
    """Each job's warnings about its pace, with the seconds since its script started."""
    processes = []
    for number, arguments in enumerate(jobs):
        flags = ["--nproc-per-node=4", f"--run-dir=run{number}", *["--backend=gloo"] * (not gpu)]
        processes.append(start(FORGELAUNCH, "run", *flags, JOB, *arguments, *["--gpu"] * gpu))
        time.sleep(5)  # so that only one imports torch at a time
    if any(process.wait() for process in processes):
        sys.exit("a job has failed")
    return [warnings_of(Path(f"run{number}")) for number in range(len(jobs))]


def warnings_of(folder: Path) -> list[dict]:
    events = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    began = next(each["time"] for each in events if each["event"] == "script-started")
    warned = (each for each in events if each["event"] == "warning" and each["fault"]["kind"] in KINDS)
    return [each["fault"] | {"after": each["time"] - began} for each in warned]


def in_batches(jobs: list[list[str]], options: argparse.Namespace) -> list[list[dict]]:
    batches = (jobs[first : first + options.together] for first in range(0, len(jobs), options.together))
    return [warnings for batch in batches for warnings in run_together(batch, options.gpu)]


def stragglers(options: argparse.Namespace) -> None:
    jobs = [
        ["straggler", f"--rank={run % 4}", f"--step={STEPS_S[run % len(STEPS_S)]}", "--seconds=70"]
        for run in range(options.runs)
    ]
    found = in_batches(jobs, options)
    right = [
        warnings[0]
        for run, warnings in enumerate(found)
        if [each["ranks"] for each in warnings] == [[run % 4]] and "in augment_batch" in warnings[0]["summary"]
    ]
    heading("runs with a rank 15% slower", "rank and function right", "seconds to the warning", "the figure given, %")
    figures = [int(re.search(r"by (\d+)%", each["summary"])[1]) for each in right]
    row(len(jobs), len(right), *([spread([each["after"] for each in right], 0), spread(figures, 0)] if right else []))


def healthy(options: argparse.Namespace) -> None:
    heading("load", "healthy runs", "with a warning")
    for load, burners in (("none", 0), ("all cores busy", os.cpu_count())):
        busy = [start(sys.executable, "-c", "while True: pass") for _ in range(burners)]
        flags = ["none", "--pauses", "--seconds=100", f"--spin={0.02 if burners else 0}"]
        try:
            found = in_batches([[*flags, f"--step={STEPS_S[run % 5]}"] for run in range(options.runs // 2)], options)
        finally:
            for each in busy:
                kill(each)
        row(load, len(found), sum(map(bool, found)))
        for warning in (each for warnings in found for each in warnings):
            print(warning["summary"], file=sys.stderr)


def main() -> None:
    parts = {"stragglers": stragglers, "healthy": healthy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--together", type=int, default=5)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    with workspace():
        parts[options.part](options)


if __name__ == "__main__":
    main()
