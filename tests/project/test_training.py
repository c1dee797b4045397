"""Jobs that train wrongly are named, and those that train well are left alone."""

import json
import re

import pytest
from bench_training import BUGS, arguments

pytestmark = pytest.mark.compiler

MODEL = """
import torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
def take_step(model, step, scale=1.0):
    optimizer.zero_grad()
    inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * step + RANK))
    (scale * model(inputs).square().mean()).backward()
    if model is net and "by-hand" in sys.argv:
        for each in net.parameters():
            dist.all_reduce(each.grad)
    optimizer.step()
def save(step):
    if RANK == 0:
        torch.save([step, net.state_dict(), optimizer.state_dict()], "state.pt")
    dist.barrier()
def load():
    if not os.path.exists("state.pt"):
        return 0
    step, weights, state = torch.load("state.pt")
    net.load_state_dict(weights), optimizer.load_state_dict(state)
    return step
"""
END = "\ndist.barrier()\ndist.destroy_process_group()\n"
# A seed for each variant whose mechanism no other case has.
HEALTHY = [
    *(
        ("ddp", 1),
        ("one_batch_for_all", 4),
        ("one_batch_for_all", 5),
        ("hsdp", 6),
        ("tensor_parallel", 3),
        ("pipeline", 8),
    ),
    *(("experts", 9), ("experts", 10), ("zero", 10), ("local_sgd", 12), ("local_sgd", 13), ("gan", 13)),
]


def script(work, body, model=MODEL):
    return work.script(model + re.sub(r"(?m)^ {8}", "", body).rstrip() + END)


def warnings(launch, code=0):
    return [each for each in launch.ends(code).report["warnings"] if each["kind"] != "cpus"]


def only_warning(launch, kind, ranks):
    (warning,) = warnings(launch)
    assert (warning["kind"], warning["ranks"]) == (kind, ranks), warning
    return f"{warning['summary']} {warning['fix']}"


def check_bug(launch, job):
    kind, words = BUGS[job]
    everyone = list(range(launch.ends(0).report["nodes"][0]["workers"]))
    assert words in only_warning(launch, kind, [1] if kind == "not-finite" else everyone)


@pytest.mark.parametrize("job", BUGS)
def test_a_public_bug_is_named(work, job):
    check_bug(work.forgelaunch("run", *arguments(job)), job)


@pytest.mark.parametrize(("job", "seed"), HEALTHY)
def test_a_healthy_job_brings_no_warning(work, job, seed):
    assert warnings(work.forgelaunch("run", *arguments(job, seed))) == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    "job", ["module_forward", "poisoned_all_reduce", "whole_stream", "forward_before_optimizer", "epoch_replayed"]
)
def test_on_gpus_a_bug_is_named(work, gpus, job):
    check_bug(gpus.run(2, *arguments(job)[2:]), job)


@pytest.mark.gpu
def test_on_gpus_the_script_never_waits_for_our_readings(work, gpus):
    body = """
        import torch
        model = torch.nn.Linear(8, 8).cuda()
        optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(4, 8).cuda()
        def train(steps):
            for _ in range(steps):
                model(inputs).sum().backward()
                optimizer.step()
        train(2)
        torch.cuda._sleep(600 * 10**9)
        torch.cuda.set_sync_debug_mode("error")
        train(3)
        note("busy", not torch.cuda.current_stream().query())
        os._exit(0)
    """
    assert (warnings(gpus.run(1, work.script(body))), work.notes("busy")) == ([], {0: True})


@pytest.mark.parametrize(("start", "how"), [("auto", "by-hand"), ("cold", "ddp")])
def test_one_flipped_bit_is_found_by_the_next_check_and_everything_says_so(work, start, how):
    body = """
        model = net if "by-hand" in sys.argv else nn.parallel.DistributedDataParallel(net)
        for step in range(1, 31):
            take_step(model, step)
            if (step, RANK) == (27, 2):
                net[2].weight.data.view(torch.int32)[1, 17] ^= 1 << 10
    """
    hook = work.program("hook", "#!/bin/sh\ncat >> events")
    launch = work.run(3, f"--start={start}", "--metrics-file=m.prom", f"--on-event=./{hook}", script(work, body), how)
    said = only_warning(launch, "replicas-differ", [2])
    assert "between 27 and 28" in said
    assert "`2.weight` is the first" in said
    assert "in doubt" in launch.err.splitlines()[-2] + launch.err.splitlines()[-1]
    assert re.search(r'warnings_total{kind="replicas-differ",.*} 1', (work.path / "m.prom").read_text())
    assert "ok, but replicas-differ" in json.loads((work.path / "events").read_text().splitlines()[-1])["text"]
    assert "ok, but replicas-differ" in work.forgelaunch("status", "--list").ends(0).out
    assert "peak memory" in work.forgelaunch("status").ends(0).out
    assert [each["peak_memory_bytes"] > 50 << 20 for each in launch.report["performance"]["ranks"]] == [True] * 3


CAUSES = {
    "added after wrapping": (
        """
        model = nn.parallel.DistributedDataParallel(net)
        optimizer.add_param_group({"params": net.append(nn.Linear(2, 2))[3].parameters()})
        """,
        ("replicas-differ", [0, 1, 2], "`3.weight` is the first that differs. It was added"),
    ),
    "a checkpoint on one rank": (
        """
        model = nn.parallel.DistributedDataParallel(net)
        if RANK == 0:
            net.load_state_dict({name: each + 1 for name, each in net.state_dict().items()})
        """,
        ("replicas-differ", [0], "checkpoint that one rank has loaded"),
    ),
    "a rate by rank": (
        """
        model = nn.parallel.DistributedDataParallel(net)
        optimizer.param_groups[0]["lr"] *= 1 + (RANK == 1)
        """,
        ("replicas-differ", [1], "0.02 on rank 1; 0.01 on ranks 0 and 2"),
    ),
    "a gradient that is NaN": (
        """
        net[0].weight.register_hook(lambda gradient: gradient / (step != 5 or RANK))
        model = nn.parallel.DistributedDataParallel(net)
        """,
        ("not-finite", [0, 1, 2], "since step 5"),
    ),
}


@pytest.mark.parametrize(("setup", "expected"), CAUSES.values(), ids=CAUSES)
def test_the_cause_is_told_within_twenty_steps(work, setup, expected):
    body = (
        setup
        + """
        for step in range(1, 21):
            take_step(model, step)
        await_file("go")
    """
    )
    launch = work.run(3, script(work, body))
    launch.until(lambda: launch.report_path.exists() and any(each["ranks"] for each in launch.report["warnings"]))
    work.write("go", "")
    assert expected[2] in only_warning(launch, *expected[:2])


LOADER = """
        from torch.utils.data import DataLoader, DistributedSampler
        data = torch.randn(128, 8, generator=torch.Generator().manual_seed(0))
        loader, DDP = DataLoader(data, 4, sampler=DistributedSampler(data)), nn.parallel.DistributedDataParallel
"""
LESS_PLAIN = {
    "no_sync in an epoch's last step": (
        """
        model = DDP(net)
        for number in range(1, 101):
            model.require_backward_grad_sync = number != 41
            take_step(model, number)
        """,
        ("replicas-differ", "under `no_sync`"),
    ),
    "gradients that differ in one step": (
        """
        model = DDP(net)
        def meddle(*_):
            net[0].weight.grad += RANK * (step == 3)
        optimizer.register_step_pre_hook(meddle)
        for step in range(1, 9):
            take_step(model, step)
        """,
        ("replicas-differ", "were not in step 3"),
    ),
    "no wrapper, no seed, and a loss that is reduced for the log": (
        """
        nn.init.normal_(net[0].weight, generator=torch.Generator().manual_seed(RANK))
        net = net[:1]
        optimizer = torch.optim.SGD([net[0].weight], lr=0.01)
        for inputs in loader:
            (loss := net(inputs).square().mean()).backward()
            dist.all_reduce(loss.detach())
            optimizer.step()
        """,
        ("replicas-differ", "No DDP wrapper"),
    ),
    "a bypass through a method, and clipped weights": (
        """
        nn.Sequential.loss = lambda self, inputs: self(inputs).square().mean()
        wrapped = DDP(net)
        for inputs in loader:
            wrapped.module.loss(inputs).backward()
            optimizer.step()
            [each.data.clamp_(-0.1, 0.1) for each in net.parameters()]
        """,
        ("replicas-differ", "goes through `wrapped.module`"),
    ),
    "the same batches, and dropout as a function": (
        """
        class Noise(nn.Module):
            def forward(self, inputs):
                return nn.functional.dropout(inputs)
        torch.manual_seed(RANK)
        model = DDP(net.append(Noise()))
        for inputs in DataLoader(data, 4):
            model(inputs).square().mean().backward()
            optimizer.step()
        """,
        ("same-data", "the model's inputs were equal"),
    ),
}


@pytest.mark.parametrize(("body", "expected"), LESS_PLAIN.values(), ids=LESS_PLAIN)
def test_a_mistake_is_named_among_a_scripts_other_habits(work, body, expected):
    assert expected[1] in only_warning(work.run(2, script(work, LOADER + body)), expected[0], [0, 1])


def test_rounds_of_fedavg_and_stages_that_each_begin_with_epoch_0_are_no_fault(work):
    body = """
        import copy
        for round in range(3):
            loader.sampler.set_epoch(round)
            own = copy.deepcopy(net)
            optimizer = torch.optim.SGD(own.parameters(), lr=0.01)
            for inputs in loader:
                own(inputs).square().mean().backward()
                optimizer.step()
            dist.all_gather_object(states := [None, None], own.state_dict())
            net.load_state_dict({name: (states[0][name] + states[1][name]) / 2 for name in states[0]})
        model = DDP(net)
        loader = DataLoader(data[:64], 4, sampler=DistributedSampler(data[:64]))
        for trained in (net[0], net[2]):
            optimizer = torch.optim.SGD(trained.parameters(), lr=0.01)
            for inputs in loader:
                model(inputs).square().mean().backward()
                optimizer.step()
    """
    assert warnings(work.run(2, script(work, LOADER + body))) == []


def test_the_look_can_be_turned_off(work):
    assert warnings(work.forgelaunch("run", "--skip-check=training", *arguments("module_forward"))) == []


def test_uneven_inputs_and_an_optimizer_that_one_rank_has_are_no_fault(work):
    body = """
        model, probe = nn.parallel.DistributedDataParallel(net), nn.Linear(2, 2)
        for_probe = torch.optim.SGD(probe.parameters(), lr=0.1)
        for epoch in range(3):
            with model.join():
                for step in range(4 + RANK):
                    take_step(model, 10 * epoch + step)
            for _ in range(5 * (RANK == 0)):
                probe(torch.ones(2)).sum().backward()
                for_probe.step()
        """
    model = MODEL.replace("Adam", "SGD")  # whose state would differ after uneven steps
    assert warnings(work.run(2, script(work, body, model))) == []


def test_unusual_scripts_are_left_alone_and_a_flop_counter_on_one_rank_blinds_nothing(work):
    body = """
        import contextlib, torch._dynamo
        from torch.utils.flop_counter import FlopCounterMode
        torch._dynamo.config.error_on_recompile = True
        optimizer.add_param_group({"params": nn.LazyLinear(2).parameters()})
        optimizer.add_param_group({"params": [unused := nn.Parameter(torch.full((4,), torch.nan))]})
        model, evaluate = nn.parallel.DistributedDataParallel(net), torch.compile(lambda x: net(x), backend="eager")
        for step in range(1, 25):
            with FlopCounterMode(display=False) if (step, RANK) == (6, 0) else contextlib.nullcontext():
                take_step(model, step)
            if step == 1:
                net(torch.arange(20.0).unfold(0, 8, 1))
            with torch.no_grad():
                evaluate(torch.ones(8)) if step > 1 else None
                net[0].bias += (step, RANK) == (20, 1)
    """
    assert "between 19 and 20" in only_warning(work.run(2, script(work, body)), "replicas-differ", [0, 1])


def test_a_sweep_an_attack_on_inputs_and_a_graph_that_each_rank_slices_are_no_fault(work):
    body = """
        from torch.utils.data import DataLoader, DistributedSampler
        data = torch.utils.data.TensorDataset(torch.randn(48, 8))
        loader = DataLoader(data, 4, sampler=DistributedSampler(data))
        for trial in range(3):
            model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1)))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for step, _ in enumerate(loader):
                model(data.tensors[0] + step)[RANK::2].square().mean().backward()
                optimizer.step()
        for _ in range(3):
            for (inputs,) in loader:
                net(inputs).sum().backward()
        attack = torch.optim.Adam([noise := torch.randn(4, 8, requires_grad=True)])
        for _ in range(15):
            net(inputs + noise).sum().backward()
            attack.step()
    """
    assert warnings(work.run(2, script(work, body))) == []


def test_fail_on_not_finite_goes_back_to_the_last_good_checkpoint(work):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: torch.save("spoilt", "state.pt"))
        note(f"resumed-{ATTEMPT}", first := load())
        model = nn.parallel.DistributedDataParallel(net)
        for step in range(first + 1, 13):
            take_step(model, step, float("nan") if (step, RANK, ATTEMPT) == (8, 1, 0) else 1.0)
            save(step)
        note("finite", bool(net[0].weight.isfinite().all()))
    """
    report = work.run(2, "--fail-on=not-finite", "--max-restarts=3", script(work, body)).ends(0).report
    first, _ = report["attempts"]
    assert (first["status"], first["fault"]["kind"], first["fault"]["ranks"]) == ("failed", "not-finite", [1])
    assert (work.notes("resumed-1"), work.notes("finite")) == ({0: 7, 1: 7}, {0: True, 1: True})


def test_fail_on_takes_any_kind_however_early_or_late_it_comes(work):
    late = work.forgelaunch("run", "--fail-on=same-file", *arguments("one_file")).ends(1)
    assert (late.report["status"], late.fault["kind"]) == ("failed", "same-file")
    early = work.run(1, "--fail-on=environment", "--give-up-after=2", work.script("note('ran')")).ends(1)
    assert (early.fault["kind"], work.notes("ran")) == ("environment", {})
    assert "did you mean not-finite" in work.run(1, "--fail-on=notfinite", "train.py").ends(2).err


RESTARTS = """
        first = load() if "loads" in sys.argv else 0
        model = nn.parallel.DistributedDataParallel(net)
        for step in range(first + 1, first + 7):
            take_step(model, step)
        save(step)
        if not (ATTEMPT or os.environ.get("SLURM_RESTART_COUNT")):
            heard = "until grep -q 'has_saved.: true' run/events.jsonl; do sleep 0.1; done"
            sys.exit(os.system(f"{heard}; scontrol requeue $SLURM_JOB_ID; sleep 999") if "requeues" in sys.argv else 1)
"""


@pytest.mark.parametrize("seed", ["torch.manual_seed(0)", "torch.seed()"])
def test_an_attempt_that_begins_again_is_named(work, seed):
    name = script(work, RESTARTS, MODEL.replace("torch.manual_seed(0)", seed))
    assert "a checkpoint has been saved" in only_warning(work.run(2, "--max-restarts=1", name), "not-resumed", [0, 1])
    (work.path / "state.pt").unlink()
    assert warnings(work.run(2, "--max-restarts=1", name, "loads")) == []


def test_a_requeued_job_that_begins_again_is_named(work, make_slurm):
    slurm, name = make_slurm(1), script(work, RESTARTS)
    job = slurm.batch(["--requeue"], f"forgelaunch run --backend=gloo --nproc-per-node=1 --run-dir=run {name} requeues")
    # SLURM's delay must not be cut short: a node refuses a job that comes back in the second in which it was killed.
    slurm.ends(job)
    assert slurm.show(job)["Restarts"] == "1"
    kinds = [each["kind"] for each in json.loads((work.path / "run/report.json").read_text())["warnings"]]
    assert "not-resumed" in kinds


def test_an_error_of_the_scripts_signal_handler_passes_through_our_hooks(work):
    body = """
        def interrupt(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, interrupt)
        sys.modules["forgelaunch.worker.training.weights"].is_due = lambda *_, **__: signal.raise_signal(signal.SIGALRM)
        try:
            optimizer.step()
            sys.exit("the error was swallowed")
        except TimeoutError:
            pass
    """
    assert warnings(work.run(1, script(work, body))) == []


@pytest.mark.internal_error
def test_an_error_of_ours_turns_the_look_off_with_one_warning(work):
    body = """
        sys.modules["forgelaunch.worker.training.weights"].is_due = None
        for step in range(5):
            take_step(net, step)
    """
    assert [each["kind"] for each in warnings(work.run(1, script(work, body)))] == ["internal"]
