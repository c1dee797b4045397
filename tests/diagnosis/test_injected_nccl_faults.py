"""The verdicts on faults that only emulated GPUs can be given."""

import re

import pytest
from support import FAULTY_JOB

pytestmark = pytest.mark.emulated


def test_a_watchdog_line_counts_in_a_rank_that_waits_with_the_gil(work, emulated):
    script = work.script("""
        import ctypes, datetime, torch, torch.distributed as dist
        torch.cuda.set_device(RANK)
        dist.init_process_group("nccl")
        for _ in range(30): dist.barrier(); time.sleep(0.1)
        dist.set_timeout(datetime.timedelta(seconds=8))
        time.sleep(999) if RANK else dist.all_reduce(torch.ones(1, device="cuda"))
        ctypes.PyDLL(None).cudaDeviceSynchronize()
    """)
    launch = emulated.run(2, script, env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "9999000"})
    assert launch.ends(134).blamed[::2] == ("hang", [1])


@pytest.mark.parametrize(
    ("fault", "words"),
    [("async-error empty", "remote process exited"), ("async-error empty code=2", "Unknown NCCL error|system error")],
)
def test_an_asynchronous_error_is_told_as_that_and_at_once(emulated, fault, words):
    env = {"FAKEGPU_FAULT": f"{fault} rank=1 at=9", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "9999000"}
    launch = emulated.run(3, FAULTY_JOB, "none", env=env)
    launch.until(lambda: launch.process.poll())  # newer versions of torch raise, where older ones only abort
    assert launch.blamed[::2] == ("nccl", [1])
    assert re.search(words, launch.fault["summary"])


def test_a_slow_gpu_is_no_hang(emulated):
    env = {"FAKEGPU_FAULT": "slow-kernels=0.2 rank=1"}
    launch = emulated.run(2, "--hang-timeout=5", FAULTY_JOB, "none", "--steps=40", env=env).ends(0)
    assert launch.report["warnings"] == []
