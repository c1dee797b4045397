"""The verdicts on NCCL jobs that hang or fail, on real or emulated GPUs. One GPU is enough."""

import os
import sys

import bench_faults
import pytest
from support import FAULTY_JOB

pytestmark = pytest.mark.gpu


@pytest.mark.compiler
@pytest.mark.parametrize("case", bench_faults.GPU_CASES, ids=lambda case: case.name)
def test_the_fault_benchmark_names_the_right_ranks(work, gpus, case):
    benchmark = work.spawn(sys.executable, bench_faults.__file__, "--gpu", "--torchrun=0", f"--only={case.name}")
    assert f"| {case.name} | {case.kind}: {list(case.ranks)} (right)" in benchmark.ends(0).out


@pytest.mark.parametrize("flags", [[], ["--redirects=3"]], ids=["console", "files"])
def test_the_verdict_does_not_wait_for_torchs_abort(gpus, flags):
    endless = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "9999000"}
    launch = gpus.run(3, *flags, FAULTY_JOB, "sleep", "--timeout=5", "--catch-sigterm", env=endless).ends(134)
    assert (launch.report["status"], launch.blamed[::2]) == ("failed", ("hang", [1]))
    assert "ranks 0 and 2 timed out waiting" in launch.fault["summary"]
    assert "in misbehave" in launch.fault["detail"]
    assert "logged:" in launch.fault["detail"]


def test_a_rank_that_vanishes_with_status_0_is_named(gpus):
    launch = gpus.run(3, FAULTY_JOB, "vanish")
    launch.until(lambda: launch.process.poll())
    assert launch.blamed[::2] == ("early-exit", [1])


@pytest.mark.parametrize("saving", ["time.sleep(5)", "hashlib.pbkdf2_hmac('sha512', b'', b'', 5_000_000)"])
def test_after_a_crash_stuck_ranks_are_ended_and_a_rank_that_can_save_does(work, gpus, saving):
    script = work.script(f"""
        import hashlib, torch, torch.distributed as dist
        def save(*_):
            {saving}
            await_file("go")
            note("saved")
            os._exit(0)
        signal.signal(signal.SIGTERM, save)
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        dist.all_reduce(values := torch.ones(4, device="cuda"))
        values[0].item()
        note("pid", os.getpid())
        if RANK == 1:
            await_file("issued.0"), await_file("issued.2"), time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(values)
        note("issued")
        values[0].item() if RANK == 0 else time.sleep(999)
    """)
    launch = gpus.run(3, "--shutdown-timeout=9999", script)
    stuck = work.await_notes(launch, "pid", 3)[0]
    launch.until(lambda: not os.path.exists(f"/proc/{stuck}"))
    work.write("go", "")
    assert (launch.ends(137).fault["ranks"], work.notes("saved")) == ([1], {2: None})


def test_a_script_that_handles_its_time_out_or_prints_the_watchdogs_words_is_left_alone(work, gpus):
    script = work.script("""
        import torch, torch.distributed as dist
        from forgelaunch.dist import check_nccl_health, dist_init
        dist_init()
        print("[rank0]:[E1225 ProcessGroupNCCL.cpp:741] Watchdog caught collective operation timeout", file=sys.stderr)
        time.sleep(4 * RANK)
        dist.barrier()
        if RANK == 0:
            note("healthy", check_nccl_health(2))
        await_file("go")
        os._exit(0)
    """)
    launch = gpus.run(2, script, env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "9999000"})
    launch.sees("torch will abort it")
    work.write("go", "")
    assert ([each["kind"] for each in launch.ends(0).report["warnings"]], work.notes("healthy")) == (
        ["nccl"],
        {0: False},
    )
