"""The watch beside CUDA graphs, on real or emulated GPUs. One GPU is enough."""

import pytest
from support import on_nccl

pytestmark = pytest.mark.gpu


GRAPH = """
graph, static = torch.cuda.CUDAGraph(), torch.zeros(4, device="cuda")
with torch.cuda.graph(graph, capture_error_mode="thread_local"):
    dist.all_reduce(static.fill_(1))
def replay(times):
    for _ in range(times):
        graph.replay()
        time.sleep(0.1)
    note("sum", int(static[0]))
"""


@pytest.mark.parametrize("standing_wait", ["", "late = dist.barrier(on_cpu, async_op=True) if RANK else None"])
def test_a_job_that_advances_only_by_graph_replay_is_not_hung(work, gpus, standing_wait):
    body = f"""
        on_cpu = dist.new_group(backend="gloo")
        {standing_wait}
        replay(90)
        await_file("sum.0"), await_file("sum.1")
        os._exit(0)
    """
    script = on_nccl(work, GRAPH, body)
    assert gpus.run(2, "--hang-timeout=5", script).ends(0).report["warnings"] == []
    assert work.notes("sum") == {0: 2, 1: 2}


@pytest.mark.compiler
def test_steps_in_a_graph_are_counted_and_the_one_that_makes_an_optimizers_state_is_not(work, gpus):
    body = """
        from torch.distributed.checkpoint.state_dict import get_state_dict
        model = torch.nn.Linear(4, 4).cuda()
        optimizer, graph = torch.optim.SGD(model.parameters(), lr=0.1), torch.cuda.CUDAGraph()
        while not sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks: time.sleep(0.1)
        get_state_dict(model, optimizer)
        optimizer.step()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            values.add_(1)
            optimizer.step()
        for _ in range(40): graph.replay()
    """
    assert gpus.run(1, on_nccl(work, body)).ends(0).report["performance"]["steps"] == 41


def test_looking_at_a_job_does_not_spoil_a_graph_capture(work, gpus):
    script = on_nccl(
        work,
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            values += 1
            note("capturing"), await_file("looked")
            graph.capture_end()
        dist.destroy_process_group()
        """,
    )
    # In this mode nothing retires, so a read of the recorder queries the events of old collectives.
    launch = gpus.run(1, script, env={"TORCH_NCCL_BLOCKING_WAIT": "1"})
    work.await_notes(launch, "capturing", 1)
    assert "await_file" in work.forgelaunch("status", "--stacks").ends(0).out
    work.write("looked", "")
    launch.ends(0)
