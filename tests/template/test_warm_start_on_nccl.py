"""The warm start on real or emulated GPUs. One GPU is enough."""

import pytest
from support import TRAINER, on_nccl

pytestmark = pytest.mark.gpu


@pytest.mark.compiler
def test_a_trainer_trains_warm(work, gpus):
    report = gpus.run(2, work.script(TRAINER), "gpu").ends(0).report
    assert (report["health"]["backend"], "transformers" in report["nodes"][0]["imported_ahead"]) == ("nccl", True)
    assert work.notes("result")[0] == work.notes("result")[1]


@pytest.mark.fresh
def test_each_gpu_gets_a_warm_worker_after_each_restart_and_nccl_is_not_held_to_loopback(work, gpus):
    script = work.script("""
        import torch, torch.distributed as dist
        untouched = not torch.cuda.is_initialized()
        pinned, os.environ["NCCL_SOCKET_" + "IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME"), "=lo"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        dist.all_reduce(ones := torch.ones(1, device="cuda"))
        note(f"seen{ATTEMPT}", [untouched, pinned, int(ones)])
        dist.barrier()
        dist.destroy_process_group()
        sys.exit(ATTEMPT == 0)
    """)
    launch = work.forgelaunch("run", "--max-restarts=1", script, env={"NCCL_SOCKET_IFNAME": None}).ends(0)
    assert launch.report["nodes"][0]["start"] == "warm"
    assert work.notes("seen1") == {rank: [True, None, gpus.count] for rank in range(gpus.count)}


@pytest.mark.fresh("template")
def test_a_module_that_starts_the_driver_behind_torchs_back_makes_the_start_cold(work, gpus):
    work.customize(
        "import ctypes, sys\nif 'template' in sys.orig_argv: ctypes.CDLL('libcuda.so.1').cuInit(0)",
    )
    launch = gpus.run(1, on_nccl(work, 'note("sum", int(values[0]))')).ends(0)
    assert ("initializes CUDA" in launch.err, work.notes("sum")) == (True, {0: 1})
