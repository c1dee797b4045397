"""Jobs of several shapes with every feature on, among disturbances or faults that are drawn from a seed.

Needs root, and Transformers for the trainer shape. Under tests/lab/fakegpu/run the jobs run on NCCL.
It exits with 1 if any seed goes wrong. A seed fixes what is drawn, but not the timing of the machine.
"""

import argparse
import collections
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chaos_faults
import chaos_harm
from benchkit import TORCHRUN, heading, row, start, workspace
from chaos_trial import JOB, Trial, describe, weights
from lab import gpukit

SHAPES = ("ddp", "fsdp", "pipeline", "loaders", "trainer")


def weights_under_torchrun(shape: str) -> list[str]:
    job = [JOB, shape, f"--steps={chaos_harm.STEPS}", "--pause=0", *["--gpu"] * gpukit.is_emulated()]
    if start(TORCHRUN, "--standalone", "--nproc-per-node=2", *job).wait():
        sys.exit(f"the {shape} job fails under torchrun")
    return weights()


def one_seed(options: argparse.Namespace) -> None:
    draw, (shape,) = random.Random(f"{options.what} {options.first}"), options.shapes
    problems = chaos_harm.run(draw, shape, options.alone) if options.what == "harm" else chaos_faults.run(draw, shape)
    if problems:
        sys.exit("\n".join([*problems, Path("errors").read_text(errors="replace")[-3000:]]))


def many_seeds(options: argparse.Namespace) -> None:
    expected = {shape: weights_under_torchrun(shape) if options.what == "harm" else [] for shape in options.shapes}

    def try_seed(seed: int) -> tuple[str, bool]:
        shape = options.shapes[seed % len(options.shapes)]
        command = [sys.executable, __file__, options.what, f"--first={seed}", "--shapes", shape, "--alone"]
        done = subprocess.run(["unshare", "--mount", *command, *expected[shape]], capture_output=True, text=True)
        verdict = "WRONG" if done.returncode else "right"
        print(f"seed {seed}, {shape}: {verdict}\n{done.stdout}{done.stderr}", file=sys.stderr, flush=True)
        return shape, not done.returncode

    with ThreadPoolExecutor(options.together) as pool:
        results = collections.Counter(pool.map(try_seed, range(options.first, options.first + options.seeds)))
    heading("shape", "runs", "right")
    for shape in options.shapes:
        row(shape, results[shape, True] + results[shape, False], results[shape, True])
    sys.exit(any(not is_right for _, is_right in results))


def soak(minutes: float) -> None:
    """Each process is measured once the job has settled, and again at the end."""

    def usage() -> dict[str, tuple[float, int]]:
        return {describe(each): (each.memory_info().rss / 2**20, each.num_fds()) for each in trial.processes()}

    def keep_asking(seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            trial.ask("status", "--stacks")
            time.sleep(min(30, max(0, until - time.monotonic())))

    with Trial(0, 2) as trial:
        trial.launch(["loaders", "--steps=10000000"])
        trial.await_step(0)
        keep_asking(minutes * 12)
        settled = usage()
        keep_asking(minutes * 48)
        ended = usage()
        heading("process", f"MiB at {minutes / 5:g} minutes", f"at {minutes:g}", "descriptors before", "and after")
        for name, (memory, descriptors) in settled.items():
            row(name, f"{memory:.1f}", f"{ended[name][0]:.1f}", descriptors, ended[name][1])
        print(f"\n{trial.step()} steps; `stop` returns {trial.ask('stop').returncode}; left: {trial.leftovers()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["harm", "faults", "soak"])
    parser.add_argument("--seeds", type=int, default=10, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES, help="seeds take turns among these")
    parser.add_argument("--together", type=int, default=4, help="jobs at a time")
    parser.add_argument("--minutes", type=float, default=30, help="of the soak")
    parser.add_argument("--alone", nargs="*", help=argparse.SUPPRESS)  # in a namespace, with the expected weights
    options = parser.parse_args()
    if options.what == "soak" and options.alone is None:
        os.execvp("unshare", ["unshare", "--mount", sys.executable, *sys.argv, "--alone"])
    with workspace():
        if options.what == "soak":
            soak(options.minutes)
        elif options.alone is None:
            many_seeds(options)
        else:
            one_seed(options)


if __name__ == "__main__":
    main()
