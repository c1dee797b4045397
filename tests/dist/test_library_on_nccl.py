"""Healthy NCCL jobs, on real or emulated GPUs. One GPU is enough."""

import textwrap

import pytest
from support import EXAMPLE, TRAINER

pytestmark = pytest.mark.gpu

ON_NCCL = """
import torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
values = torch.ones(4, device="cuda")
dist.all_reduce(values)
torch.cuda._sleep(1)
torch.cuda.synchronize()
"""


def on_nccl(work, *bodies):
    return work.script(ON_NCCL + "".join(map(textwrap.dedent, bodies)))


def test_the_example_trains_behind_an_nccl_gate(gpus):
    launch = gpus.run(2, EXAMPLE).ends(0)
    assert (launch.report["health"]["backend"], launch.report["warnings"]) == ("nccl", [])
    assert launch.report["nodes"][0]["transports"]
    first, *_, last = (float(line.split()[-1]) for line in launch.out.splitlines() if " loss " in line)
    assert last < first / 4


def test_a_trainer_trains_warm(work, gpus):
    report = gpus.run(2, work.script(TRAINER), "gpu").ends(0).report
    assert (report["health"]["backend"], "transformers" in report["nodes"][0]["imported_ahead"]) == ("nccl", True)
    assert work.notes("result")[0] == work.notes("result")[1]


def test_a_probe_measures_and_names_the_libraries(gpus):
    report = gpus.run(2, command="probe").ends(0).report
    assert [each["size_bytes"] for each in report["health"]["speeds"]][:2] == [8, 1 << 20]
    assert report["nodes"][0]["busbw"] > 0
    loaded = report["nodes"][0]["libraries"]
    assert "librccl" in loaded or ("libcuda" in loaded and report["nodes"][0]["driver"])


@pytest.mark.long
def test_a_wedged_gate_ends_at_its_deadline(work, gpus):
    work.sabotage("RANK == 1", "time.sleep(999)")
    launch = gpus.run(2, "--health-timeout=2", work.script('note("ran")')).ends(69)
    assert (launch.fault["ranks"], work.notes("ran")) == ([1], {})
    work.await_no_process()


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


def test_a_module_that_starts_the_driver_behind_torchs_back_makes_the_start_cold(work, gpus):
    work.write(
        "site/sitecustomize.py",
        "import ctypes, sys\nif 'template' in sys.orig_argv: ctypes.CDLL('libcuda.so.1').cuInit(0)",
    )
    launch = gpus.run(1, on_nccl(work, 'note("sum", int(values[0]))')).ends(0)
    assert ("initializes CUDA" in launch.err, work.notes("sum")) == (True, {0: 1})


@pytest.mark.long
def test_the_users_debug_files_and_recorder_size_are_the_scripts_alone(work, gpus):
    script = work.script("""
        time.sleep(1.5)  # the watch has looked by now
        note("before", [open("nccl.log").read(), os.path.exists("topology.xml")])
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "7")
        import torch, torch.distributed as dist
        from forgelaunch.worker import private
        dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
        for _ in range(20):
            dist.all_reduce(torch.ones(1, device="cuda"))
        dumps = private.recorder_dumps(private.BUILT_IN_BACKENDS, entries=True)
        note("kept", sum(len(dump.get("entries", [])) for dump in dumps))
        dist.destroy_process_group()
    """)
    work.write("nccl.log", "from an earlier run")
    files = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": "nccl.log", "NCCL_TOPO_DUMP_FILE": "topology.xml"}
    launch = gpus.run(1, script, env=files).ends(0)
    assert (work.notes("before"), work.notes("kept")) == ({0: ["from an earlier run", False]}, {0: 7})
    assert "NCCL INFO" in (work.path / "nccl.log").read_text()
    assert "NCCL INFO" not in launch.out + launch.err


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
@pytest.mark.long_after(1)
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


@pytest.mark.parametrize(
    "join", ["world = dist_init(gpu_streams=2); device = world.device", "dist.init_process_group(); device = own"]
)
@pytest.mark.long_after(1)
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
@pytest.mark.long_after(1)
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


@pytest.mark.long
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
