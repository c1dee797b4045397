"""A slow rank on NCCL, where the CPU runs ahead of the GPU."""

import pytest
from support import ROOT

SLOW_JOB = str(ROOT / "benchmarks/slow_job.py")


@pytest.mark.compiler
@pytest.mark.gpu
def test_a_rank_that_is_slow_on_its_cpu_is_named_with_its_line(work, gpus):
    launch = gpus.run(2, SLOW_JOB, "straggler", "--by=1", "--step=0.3", "--seconds=999", "--gpu")
    launch.sees(r"Rank 1 on \S+ holds the job back by \d+%: it spends the extra time in augment_batch")
    work.write("stop", "")
    launch.ends(0)


@pytest.mark.compiler
@pytest.mark.emulated
def test_with_timing_a_slow_gpu_is_named_and_the_driver_says_why(work, emulated):
    variables = {
        "TORCH_NCCL_ENABLE_TIMING": "1",
        "FAKEGPU_FAULT": "slow-kernels=0.01 rank=1",
        "FAKEGPU_NVML": str(work.path / work.write("nvml", "gpu=1 throttle=32")),
    }
    launch = emulated.run(2, SLOW_JOB, "none", "--step=0.1", "--seconds=999", "--gpu", env=variables)
    launch.sees(r"Rank 1 on \S+ holds the job back by \d+%: it has a GPU that is throttled \(temperature\)")
    work.write("stop", "")
    launch.ends(0)


LOADS = """
import torch
optimizer = torch.optim.SGD([torch.ones(4, device="cuda")])
class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        for _ in range(25):
            yield time.sleep(0.1) or 0
for batch in torch.utils.data.DataLoader(Data()):
    torch.cuda.synchronize()
    torch.cuda._sleep(int(sys.argv[1]))
    optimizer.step()
"""


@pytest.mark.compiler
@pytest.mark.emulated
@pytest.mark.parametrize(("gpu_ns", "is_lost"), [(300_000_000, False), (1, True)])
def test_loading_is_a_loss_only_while_the_gpu_has_no_work(work, emulated, gpu_ns, is_lost):
    (rank,) = emulated.run(1, "--no-health", work.script(LOADS), str(gpu_ns)).ends(0).report["performance"]["ranks"]
    assert rank["input"] > 0.5 if is_lost else rank["input"] < 0.1
