"""What forgelaunch and the emulation take to be true of CUDA and NCCL. On a real GPU, this compares the two."""

import sys

import pytest

pytestmark = pytest.mark.gpu


def test_only_the_process_that_started_the_driver_can_tell_that_it_has(work, gpus):
    script = """
        import ctypes, os
        driver = ctypes.CDLL("libcuda.so.1")
        def count():
            return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        print(count(), driver.cuInit(0), count(), flush=True)
        if not os.fork():
            print(count(), driver.cuInit(0), flush=True)
            os._exit(0)
        os.wait()
    """
    answers = work.spawn(sys.executable, work.write("ask.py", script)).ends(0).out
    assert answers == "3 0 0\n3 3\n"  # 3 is "not initialized"


def test_collectives_give_their_results_and_the_cpu_runs_ahead(work, gpus):
    script = work.script("""
        import torch, torch.distributed as dist
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        def mine(count=1, dtype=torch.float32):
            return torch.full((count,), RANK + 1, dtype=dtype, device="cuda")
        results = []
        for dtype in (torch.float32, torch.int64, torch.bfloat16):
            dist.all_reduce(values := mine(1 << 16, dtype))
            results.append(float(values[-1]))
        dist.broadcast(broadcast := mine(), 1)
        dist.all_gather(gathered := [mine(), mine()], mine())
        dist.all_to_all_single(exchanged := mine(2), mine(2))
        ring = [dist.P2POp(dist.isend, mine(), 1 - RANK), dist.P2POp(dist.irecv, received := mine(), 1 - RANK)]
        for each in dist.batch_isend_irecv(ring):
            each.wait()
        results += [broadcast.item(), torch.cat(gathered).tolist(), exchanged.tolist(), received.item()]
        torch.cuda._sleep(3 * 10**9)
        dist.all_reduce(values := mine(1 << 16))
        note("results", [*results, torch.cuda.current_stream().query(), values[0].item()])
        dist.destroy_process_group()
    """)
    gpus.run(2, script).ends(0)
    assert work.notes("results") == {rank: [3, 3, 3, 2, [1, 2], [1, 2], 2 - rank, False, 3] for rank in range(2)}
