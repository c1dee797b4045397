"""With real processes, and a peer that is really wedged."""

import socket
import sys
import textwrap

import pytest
from support import BIN

LIBRARY = """
import math, warnings, torch, torch.distributed as dist
from forgelaunch.dist import *
def timed(call):
    began = time.monotonic()
    try:
        result = repr(call())
    except RuntimeError as error:
        result = [str(error), error.reason, error.missing_ranks]
    return [result, time.monotonic() - began]
"""
BOUND_S = 2


def library(work, body):
    return work.script(LIBRARY + textwrap.dedent(body))


@pytest.mark.core
def test_it_all_works_under_plain_torchrun(work):
    script = library(
        work,
        """
        import copy
        from torch.distributed.device_mesh import init_device_mesh
        from torch.nn.parallel import DistributedDataParallel as DDP
        flag = PreemptionFlag()
        world = dist_init(gpu_streams=2)
        pair = dist.new_group([1, 2])
        barrier_with_timeout(60, "before the mesh")
        init_device_mesh("cpu", (3,))
        barrier_with_timeout(60, "only two", pair)
        results = [check_nccl_health(60), check_nccl_health(60, pair), broadcast_float(RANK + 0.1, 2)]
        results += [broadcast_object({"from": RANK, "big": "x" * 3_000_000}, 1)["from"]]
        results += [broadcast_object(RANK, 2, group=pair)]
        results += ["could not pickle" in timed(lambda: broadcast_object(lambda: 0, 0))[0][0]]

        torch.manual_seed(0)
        network = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(4)))
        plain = DDP(copy.deepcopy(network), bucket_cap_mb=1)
        spread = world.spread_gradients(DDP(network, bucket_cap_mb=1))
        before = [group._get_sequence_number_for_group() for group in world.groups]
        for model in (plain, spread) * 2:
            model(torch.full((2, 600), RANK + 1.0)).sum().backward()
        for a, b in zip(plain.parameters(), spread.parameters()):
            assert torch.equal(a.grad, b.grad)
        results += [[group._get_sequence_number_for_group() > n for group, n in zip(world.groups, before)]]

        for number in range(99):
            if (RANK, number) == (1, 7):
                signal.raise_signal(signal.SIGUSR1)
            if flag.should_stop():
                break
        note("results", [*results, number, sorted({"typer", "rich"} & sys.modules.keys())])
        dist.barrier()
        dist.destroy_process_group()
    """,
    )
    work.spawn(BIN / "torchrun", "--standalone", "--nproc-per-node=3", script).ends(0)
    assert work.notes("results") == {
        rank: [True, True, 2.1, 1, 2 * bool(rank), True, [True, True], 7, []] for rank in range(3)
    }


@pytest.mark.core
def test_each_call_returns_within_its_bound_when_a_peer_is_wedged(work):
    script = library(
        work,
        f"""
        dist_init()
        groups = [dist.new_group() for _ in range(3)]
        dist.barrier()
        if RANK == 1:
            await_file("results.0"), await_file("results.2")
            os._exit(0)
        with warnings.catch_warnings(record=True) as warned:
            results = [
                timed(lambda: barrier_with_timeout({BOUND_S}, "building the mesh")),
                timed(lambda: check_nccl_health({BOUND_S}, groups[0])),
                timed(lambda: broadcast_float(1.0, 1, {BOUND_S}, groups[1])),
                timed(lambda: broadcast_object(None, 1, {BOUND_S}, groups[2])),
            ]
        note("results", [results, [str(each.message) for each in warned]])
        await_file("results.0"), await_file("results.2")
        os._exit(0)
    """,
    )
    work.run(3, script).ends(0)
    assert sorted(work.notes("results")) == [0, 2]
    for results, warned in work.notes("results").values():
        barrier, health, number, anything = (result for result, _ in results)
        assert barrier == ["building the mesh: rank 1 did not arrive within 2 s", "building the mesh", [1]]
        assert (health, number, len(warned)) == ("False", "nan", 1)
        assert "from rank 1 timed out after 2 s" in anything[0]
        assert max(seconds for _, seconds in results) < BOUND_S + 1


def test_the_bound_holds_however_the_backend_misbehaves(work):
    script = library(
        work,
        """
        world = dist_init()
        class Work:
            def __init__(self, answer): self.wait = lambda timeout: answer
        results = [world.world_size, check_nccl_health()]
        # As NCCL's first collective does, before there is any Work; a wait that answers False; a wrong sum.
        for fake in (lambda t, **_: time.sleep(999), lambda t, **_: Work(False), lambda t, **_: Work(t.add_(1) is t)):
            dist.all_reduce = fake
            results.append(timed(lambda: check_nccl_health(1))[0])
        note("results", results)
    """,
    )
    work.spawn(sys.executable, script, env={"RANK": "0", "TORCHELASTIC_RESTART_COUNT": "0"}).ends(0)
    assert work.notes("results") == {0: [1, True, "False", "False", "False"]}


def test_ranks_may_arrive_further_apart_than_collectives_may_take(work):
    with socket.create_server(("127.0.0.1", 0)) as finder:
        place = f"tcp://127.0.0.1:{finder.getsockname()[1]}"
    script = library(
        work,
        f"""
        if RANK:
            await_file("waiting.0")
            time.sleep(6)
        note("waiting")
        dist_init(RANK, 2, {place!r}, "cpu", "gloo", timeout_sec=4)
        if RANK:
            os.kill(os.getpid(), signal.SIGSTOP)
        try:
            dist.all_reduce(torch.ones(1))
        except RuntimeError as error:
            note("error", str(error))
        os._exit(0)
    """,
    )
    first, _ = (
        work.spawn(sys.executable, script, env={"RANK": rank, "TORCHELASTIC_RESTART_COUNT": "0"}) for rank in "01"
    )
    first.ends(0)
    assert "4000ms" in work.notes("error")[0]


def test_dist_init_names_the_rank_that_never_comes(work):
    script = library(
        work, 'await_file("result.0") if RANK else note("result", timed(lambda: dist_init(arrival_timeout_sec=2)))'
    )
    work.run(2, script).ends(0)
    result, seconds = work.notes("result")[0]
    assert (result[2], seconds < 3) == ([1], True)
