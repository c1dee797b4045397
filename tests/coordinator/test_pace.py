"""Steps, shares and the warnings about a job's pace, from unchanged scripts."""

import json
import textwrap

import pytest
from support import ROOT

SLOW_JOB = str(ROOT / "benchmarks/slow_job.py")
MODEL = """
import torch
model = torch.nn.Linear(4, 4)
def backward():
    model(torch.ones(4)).sum().backward()
"""
LOOPS = {
    "accumulation": """
        optimizer = torch.optim.SGD(model.parameters())
        for number in range(48):
            backward()
            if number % 4 == 3: optimizer.step()
    """,
    "two optimizers, one inside a subclass, and one made anew": """
        class Clipped(torch.optim.SGD):
            def step(self): super().step()
        first = Clipped([model.weight])
        for _ in range(12):
            backward(); torch.optim.SGD([model.bias]).step(); first.step()
    """,
    "compiled": """
        from torch._dynamo.utils import counters
        class Plain(torch.optim.Optimizer):
            def step(self):
                for each in self.param_groups[0]["params"]: each.data.sub_(each.grad)
        torch._dynamo.config.error_on_recompile = True
        first, second = Plain([model.weight], {}), torch.optim.Adam([model.bias])
        whole = torch.compile(lambda: first.step(), backend="eager", fullgraph=True)
        broken = torch.compile(second.step, backend="eager")
        for _ in range(12):
            backward(); whole(); broken()
        assert sum(counters["graph_break"].values()) == 1  # Adam's own
    """,
    "no optimizer": """
        torch.distributed.init_process_group("gloo")
        for _ in range(12):
            time.sleep(0.1); backward()
            for each in model.parameters(): torch.distributed.all_reduce(each.grad)
    """,
}


@pytest.mark.compiler
@pytest.mark.parametrize("loop", LOOPS)
def test_steps_are_counted(work, loop):
    launch = work.run(1, "--no-health", work.script(MODEL + textwrap.dedent(LOOPS[loop]))).ends(0)
    performance = launch.report["performance"]
    assert (performance["steps"], [each["steps"] for each in performance["ranks"]]) == (12, [12])
    assert 0 < performance["goodput"] < 1


@pytest.mark.compiler
@pytest.mark.parametrize(("flags", "steps"), [([], 40), (["--no-performance", "--skip-check=training"], 0)])
def test_a_healthy_job_is_sampled_without_a_look_at_its_frames_or_its_random_numbers(work, flags, steps):
    script = work.script(
        MODEL
        + textwrap.dedent("""
        import random
        from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
        looks, state, optimizer = [], random.getstate(), torch.optim.SGD(model.parameters())
        sys.addaudithook(lambda event, _: event.startswith("sys._current_") and looks.append(event))
        for _ in torch.utils.data.DataLoader(range(40)):
            time.sleep(0.05); backward(); optimizer.step()
        note("seen", [looks, random.getstate() == state, len(hooks)])
    """)
    )
    assert work.run(1, "--no-health", *flags, script).ends(0).report["performance"]["steps"] == steps
    assert work.notes("seen") == {0: [[], True, 0 if flags else 3]}


@pytest.mark.compiler
def test_a_slow_rank_is_named_with_its_line_and_status_shows_who_waits(work):
    launch = work.run(3, SLOW_JOB, "straggler", "--by=0.6", "--seconds=999")
    launch.sees(
        r"Rank 1 on \S+ holds the job back by \d+%: it spends the extra time in augment_batch \(slow_job.py:\d+\)"
    )
    watch = work.forgelaunch("status", "--watch")
    watch.sees(r"(?s)(step \d+, 0\.\d+ s a step, goodput \d+%  [▁-█]+\n.*){2}")
    ranks = json.loads(work.forgelaunch("status", "--json").ends(0).out)["performance"]["ranks"]
    assert min(ranks, key=lambda each: each["waiting"])["rank"] == 1
    work.write("stop", "")
    (warning,) = [each for each in launch.ends(0).report["warnings"] if each["kind"] == "straggler"]
    assert (warning["ranks"], warning["exclude"]) == ([1], [])
    assert ": ok (exit status 0)" in watch.ends(0).out


@pytest.mark.compiler
def test_a_loader_that_becomes_slow_is_told_as_a_wait_for_data_and_as_a_slowdown(work):
    launch = work.run(2, SLOW_JOB, "input", "--by=2", "--after=16", "--seconds=999")
    launch.sees(r"The job spends \d+% of each step waiting for its DataLoader")
    launch.sees(r"The job has been \d+% slower since .*\n.*waiting for the DataLoader")
    work.write("stop", "")
    assert "straggler" not in [each["kind"] for each in launch.ends(0).report["warnings"]]
