"""Real NCCL, on every GPU of this host. One is enough, but for the last test."""

import os

import pytest
import torch
from support import EXAMPLE

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpus(work):
    assert torch.cuda.device_count(), "these tests need a GPU, and a GPU build of torch"
    del work.environ["CUDA_VISIBLE_DEVICES"]
    work.environ |= {name: value for name, value in os.environ.items() if name.startswith(("CUDA_", "NCCL_"))}
    return torch.cuda.device_count()


def test_the_example_trains_behind_an_nccl_gate(work, gpus):
    launch = work.forgelaunch("run", EXAMPLE).ends(0)
    assert (launch.report["health"]["backend"], launch.report["nodes"][0]["workers"]) == ("nccl", gpus)
    first, *_, last = (float(line.split()[-1]) for line in launch.out.splitlines() if " loss " in line)
    assert last < first / 4


def test_a_probe_measures_and_names_the_libraries(work, gpus):
    report = work.forgelaunch("probe").ends(0).report
    assert report["health"]["speeds"]
    assert report["nodes"][0]["driver"]
    assert report["nodes"][0]["libraries"].keys() & {"libcuda", "librccl"}


@pytest.mark.parametrize("function", ["init_process_group", "all_reduce"])
def test_a_wedged_gate_ends_at_its_deadline(work, gpus, function):
    work.sabotage("RANK == 0", "time.sleep(999)", function)
    launch = work.forgelaunch("run", "--init-timeout=20", "--health-timeout=3", work.script('note("ran")')).ends(69)
    assert (launch.fault["ranks"], work.notes("ran"), work.processes()) == ([0], {}, [])


def test_a_warm_worker_can_use_its_gpu_after_each_restart(work, gpus):
    script = work.script("""
        import torch, torch.distributed as dist
        untouched = not torch.cuda.is_initialized()
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        dist.all_reduce(ones := torch.ones(1, device="cuda"))
        note(f"seen{ATTEMPT}", [untouched, int(ones)])
        dist.barrier()
        dist.destroy_process_group()
        sys.exit(ATTEMPT == 0)
    """)
    launch = work.forgelaunch("run", "--max-restarts=1", script).ends(0)
    assert launch.report["nodes"][0]["start"] == "warm"
    assert work.notes("seen1") == {rank: [True, gpus] for rank in range(gpus)}


def test_the_library_works_on_nccl(work, gpus):
    script = work.script("""
        import torch, torch.distributed as dist
        from forgelaunch.dist import *
        world = dist_init(gpu_streams=2)
        barrier_with_timeout(60, "a test")
        model = world.spread_gradients(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda()))
        model(torch.ones(1, 1, device=world.device)).backward()
        shared = [broadcast_float(RANK + 0.5, 0), broadcast_object({"from": RANK}, 0), model.module.bias.grad.item()]
        note("results", [dist.get_backend(), check_nccl_health(), *shared])
        dist.destroy_process_group()
    """)
    work.forgelaunch("run", script).ends(0)
    assert work.notes("results") == {rank: ["nccl", True, 0.5, {"from": 0}, pytest.approx(1)] for rank in range(gpus)}


def test_the_bound_holds_for_a_first_collective_whose_peer_never_comes(work, gpus):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    script = work.script("""
        import torch, torch.distributed as dist
        from forgelaunch.dist import check_nccl_health
        torch.cuda.set_device(RANK)
        dist.init_process_group("nccl")
        torch.ones(1, device="cuda")
        began = time.monotonic()
        await_file("result.0") if RANK else note("result", [check_nccl_health(3), time.monotonic() - began < 4])
        os._exit(0)
    """)
    work.run(2, script).ends(0)
    assert work.notes("result") == {0: [False, True]}
