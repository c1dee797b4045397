"""Whether wrong training is named, healthy training is left alone and unchanged, and what looking at it costs."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchkit import FORGELAUNCH, TORCHRUN, heading, row, workspace

HERE = Path(__file__).absolute().parent
DIFFER = "replicas-differ"
# Each bug's kind of warning, and words that it must have.
BUGS = {
    "module_forward": (DIFFER, "goes through `model.module`"),
    "head_bypassed": (DIFFER, "`head.module`"),
    "unwrapped": (DIFFER, "No DDP wrapper"),
    "fused_loss": (DIFFER, "bypasses the DDP wrapper"),
    "late_sync_flag": (DIFFER, "no_sync"),
    "no_sync_off_by_one": (DIFFER, "no_sync"),
    "moved_after_wrapping": (DIFFER, "moved, cast"),
    "own_plateau": (DIFFER, "learning rates differ"),
    "replicas_own_seeds": (DIFFER, "other seeds"),
    "shard_groups_of_one": (DIFFER, "nothing else averages"),
    "clipped_apart": (DIFFER, "`norm."),
    "forward_before_optimizer": ("not-trained", "FSDP"),
    "optimizer_before_fsdp": ("not-trained", "FSDP"),
    "sharding_dropped": ("same-data", "same batches"),
    "whole_stream": ("same-data", "same batches"),
    "sampler_seeds": ("same-data", "shards overlap"),
    "no_set_epoch": ("same-order", "set_epoch"),
    "epoch_replayed": ("not-resumed", "first epoch"),
    "poisoned_all_reduce": ("not-finite", "at step 6"),
    "one_file": ("same-file", "checkpoint.pt"),
}
HEALTHY = (
    *("ddp", "accumulation", "all_reduce_by_hand", "one_batch_for_all", "fsdp2", "hsdp", "tensor_parallel", "pipeline"),
    *("experts", "zero", "deepspeed", "local_sgd", "gan", "frozen_layers", "compiled", "trainer", "lightning"),
)
_ON_A_MESH = ("replicas_own_seeds", "hsdp", "tensor_parallel")
_OF_THE_HOST = ("--skip-check=cpus", "--skip-check=gpu-holders", "--skip-check=memlock")


def arguments(job: str, seed: int = 0) -> list[str]:
    """For either launcher."""
    script = HERE / ("training_bugs.py" if job in BUGS else "training_healthy.py")
    restarts = ["--max-restarts=1"] * (job == "epoch_replayed")
    return ["--standalone", f"--nproc-per-node={4 if job in _ON_A_MESH else 2}", *restarts, str(script), job, str(seed)]


def launch(job: str, seed: int, *, by_torchrun: bool = False) -> tuple[list[dict], list[str]]:
    """The warnings, and each rank's digest of its weights. Each thread has a folder, and a template kept for it."""
    (folder := Path(str(threading.get_ident()))).mkdir(exist_ok=True)
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    ours = [FORGELAUNCH, "run", "--report=report.json", "--keep-warm=60", *_OF_THE_HOST]
    command = [*([TORCHRUN] if by_torchrun else ours), *arguments(job, seed)]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if ended.returncode:
        return [{"kind": "FAILED", "summary": ended.stderr[-3000:]}], []
    warnings = [] if by_torchrun else json.loads((folder / "report.json").read_text())["warnings"]
    return warnings, [path.read_text() for path in sorted(folder.glob("weights.*"))]


def bugs(options: argparse.Namespace, pool: ThreadPoolExecutor) -> None:
    heading("bug", "named", "warnings")
    jobs, named = options.only or list(BUGS), 0
    for job, (warnings, _) in zip(jobs, pool.map(lambda job: launch(job, 0), jobs), strict=True):
        kind, words = BUGS[job]
        is_named = [each["kind"] for each in warnings] == [kind] and words in warnings[0]["summary"] + warnings[0][
            "fix"
        ]
        named += is_named
        row(job, "yes" if is_named else "NO", " / ".join(f"{each['kind']}: {each['summary']!r}" for each in warnings))
    print(f"{named} of {len(jobs)} named")


def healthy(options: argparse.Namespace, pool: ThreadPoolExecutor) -> None:
    kinds = options.only or HEALTHY
    jobs = [(kinds[number % len(kinds)], options.first + number) for number in range(options.jobs)]

    def check(number: int) -> tuple[list[dict], bool | None]:
        warnings, weights = launch(*jobs[number])
        is_compared = number < options.compared
        return warnings, bool(weights) and weights == launch(*jobs[number], by_torchrun=True)[
            1
        ] if is_compared else None

    heading("job", "seed", "torchrun's weights", "warnings")
    results = []
    for job, (warnings, is_same) in zip(jobs, pool.map(check, range(len(jobs))), strict=True):
        results.append((warnings, is_same))
        row(*job, {True: "yes", False: "NO", None: ""}[is_same], " / ".join(each["summary"] for each in warnings))
    compared = [is_same for _, is_same in results if is_same is not None]
    print(f"{sum(bool(warnings) for warnings, _ in results)} of {len(jobs)} had a warning or failed")
    print(f"{sum(compared)} of {len(compared)} had torchrun's weights")


def cost(options: argparse.Namespace, pool: ThreadPoolExecutor) -> None:
    heading("parameters", "step, s", "each step, ms", "a check, ms", "first 128 steps", "later steps", "memory, MiB")
    for millions in options.millions:
        command = [FORGELAUNCH, "run", "--nproc-per-node=1", str(HERE / "training_cost.py"), str(millions)]
        runs = [
            json.loads(subprocess.run([*command[:2], *flags, *command[2:]], stdout=subprocess.PIPE, check=True).stdout)
            for flags in ([], ["--skip-check=training"])
        ]
        on, step_s = runs[0], runs[1]["step_s"]
        first, later = (on["first_s"] + 128 * on["each_s"]) / 128, on["each_s"] + on["check_s"] / 128
        times = (f"{1000 * on[name]:.2f}" for name in ("each_s", "check_s"))
        shares = (f"{seconds / step_s:.3%}" for seconds in (first, later))
        row(f"{millions} million", f"{step_s:.2f}", *times, *shares, (on["peak"] - runs[1]["peak"]) >> 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["bugs", "healthy", "cost"])
    parser.add_argument("--only", nargs="+", metavar="JOB")
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--first", type=int, default=1, help="the first seed")
    parser.add_argument("--compared", type=int, default=len(HEALTHY), help="how many also run under torchrun")
    parser.add_argument("--together", type=int, default=os.cpu_count())
    parser.add_argument("--millions", type=int, nargs="+", default=[100, 1000])
    options = parser.parse_args()
    with workspace(), ThreadPoolExecutor(options.together) as pool:
        vars(sys.modules[__name__])[options.part](options, pool)


if __name__ == "__main__":
    main()
