"""The library on real or emulated GPUs. One GPU is enough."""

import pytest
from support import on_nccl

pytestmark = pytest.mark.gpu


@pytest.mark.compiler
@pytest.mark.parametrize(
    "join", ["world = dist_init(gpu_streams=2); device = world.device", "dist.init_process_group(); device = own"]
)
def test_the_library_works_on_nccl_however_the_group_was_made(work, gpus, join):
    script = work.script(f"""
        import torch, torch.distributed as dist
        from forgelaunch.dist import *
        own = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        {join}
        barrier_with_timeout(60, "a test")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
        if "world" in globals():
            world.spread_gradients(model)
        model(torch.ones(1, 1, device=device)).backward()
        shared = [broadcast_float(RANK + 0.5, 0), broadcast_object({{"from": RANK}}, 0), model.module.bias.grad.item()]
        note("results", [check_nccl_health(60), *shared])
        dist.destroy_process_group()
    """)
    gpus.run(2, script).ends(0)
    assert work.notes("results") == {rank: [True, 0.5, {"from": 0}, pytest.approx(1)] for rank in range(2)}


@pytest.mark.parametrize(("gloo_interface", "stops_at"), [("lo", 7), ("absent0", 8)])
def test_should_stop_agrees_without_waiting_for_the_gpu(work, gpus, gloo_interface, stops_at):
    script = on_nccl(
        work,
        f"""
        from forgelaunch.dist import PreemptionFlag
        os.environ["GLOO_SOCKET_" + "IFNAME"] = {gloo_interface!r}
        flag, busy = PreemptionFlag(), None
        for step in range(99):
            if (RANK, step) == (1, 7):
                flag.set()
            if step == 3:
                torch.cuda._sleep(6 * 10**9)
            stop = flag.should_stop()
            if step == 3:
                busy = not torch.cuda.current_stream().query()
            if stop:
                break
        note("results", [busy, step])
        torch.cuda.synchronize()
        dist.destroy_process_group()
        """,
    )
    gpus.run(2, script).ends(0)
    assert work.notes("results") == {0: [True, stops_at], 1: [True, stops_at]}


def test_a_barrier_that_is_reached_just_in_time_keeps_its_group(work, gpus):
    script = on_nccl(
        work,
        """
        from forgelaunch.dist import barrier_with_timeout, check_nccl_health
        barrier_with_timeout(60, "lining up")
        torch.cuda._sleep(3 * 10**9 * RANK)
        barrier_with_timeout(1, "with work queued")
        note("healthy", check_nccl_health(60))
        dist.destroy_process_group()
        """,
    )
    gpus.run(2, script).ends(0)
    assert work.notes("healthy") == {0: True, 1: True}


def test_the_bound_holds_for_a_first_collective_whose_peer_never_comes(work, gpus):
    script = work.script("""
        import torch, torch.distributed as dist
        from forgelaunch.dist import check_nccl_health
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        await_file("result.0") if RANK else note("result", check_nccl_health(3))
        os._exit(0)
    """)
    gpus.run(2, script).ends(0)
    assert work.notes("result") == {0: False}
