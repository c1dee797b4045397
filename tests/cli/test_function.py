"""`forgelaunch.launch`, from a script and in a real Jupyter kernel."""

import json
import signal
import sys

import pytest
from jupyter_client.manager import start_new_kernel
from support import PATIENCE_S, wait_for

CALLER = """
import json, socket, forgelaunch, helper
def train(scale):
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor(scale * helper.FACTOR))
    return dist.get_rank(), total, socket.gethostname()
values = forgelaunch.launch(train, (2,), **SETTINGS)
print(json.dumps([[rank, total.item(), host] for rank, total, host in values]))
"""
SLEEPS = "forgelaunch.launch(lambda: (print('asleep'), time.sleep(999)), nproc_per_node=1)"


def test_it_runs_on_other_hosts_and_leaves_nothing_behind(work, make_lab):
    lab = make_lab(2)
    work.write("src/helper.py", "FACTOR = 10")
    script = work.write("src/caller.py", "SETTINGS = {'hosts': ['node01:1', 'node02:2'], 'backend': 'gloo'}" + CALLER)
    values = json.loads(work.spawn(*lab.on("login"), sys.executable, script).ends(0).out.splitlines()[-1])
    assert values == [[0, 60, "node01"], [1, 60, "node02"], [2, 60, "node02"]]
    assert not list(work.path.glob("home/**/calls-1/*"))
    listing = work.forgelaunch("status", "--list", on=lab.on("login"), env={"COLUMNS": "200"}).ends(0).out
    assert "forgelaunch.launch" in listing and "main.py" not in listing


def test_importing_forgelaunch_loads_next_to_nothing(work):
    code = "import sys; before = set(sys.modules); import forgelaunch; print(*sorted(set(sys.modules) - before))"
    assert work.spawn(sys.executable, "-c", code).ends(0).out.split() == ["forgelaunch", "forgelaunch.errors"]


def test_a_rank_that_has_no_value_to_send_is_named(work):
    code = """if True:
        import forgelaunch, os, sys, threading
        for ending in (sys.exit, threading.Lock):
            try:
                forgelaunch.launch(lambda: int(os.environ["RANK"]) and ending(), nproc_per_node=2, no_health=True)
            except forgelaunch.JobFailed as error:
                print(error.verdict)
    """
    said = work.spawn(sys.executable, "-c", code).ends(0).out
    assert "has not returned on rank 1" in said
    assert "cannot be sent back" in said


def test_the_job_ends_with_a_caller_that_is_killed(work):
    caller = work.spawn(sys.executable, "-c", f"import forgelaunch, time; {SLEEPS}")
    caller.sees("asleep")
    caller.send(signal.SIGKILL)
    work.await_no_process()


@pytest.mark.gpu
def test_it_works_after_the_caller_has_touched_cuda(work, gpus):
    code = """if True:
        import forgelaunch, torch
        torch.ones(1).cuda()
        print(forgelaunch.launch(lambda: torch.ones(2).cuda().sum().item(), nproc_per_node=1, skip_check="gpu-holders"))
    """
    assert work.spawn(sys.executable, "-c", code).ends(0).out == "[2.0]\n"


def test_in_a_notebook_output_failures_and_interrupts_reach_the_cell(work):
    variables = work.environ | {"JUPYTER_RUNTIME_DIR": str(work.path)}
    manager, client = start_new_kernel(PATIENCE_S, env=variables, cwd=work.path)

    def run(code, on_text=lambda text: None):
        texts = []

        def take(message):
            texts.append(message["content"].get("text", ""))
            on_text(texts[-1])

        return client.execute_interactive(code, timeout=PATIENCE_S, output_hook=take)["content"], "".join(texts)

    try:
        run("""if True:
            import forgelaunch, os, time
            def train(bad):
                print("hello from", rank := int(os.environ["RANK"]), os.environ["GREETING"])
                return 1 / (rank - bad)
            settings = {"nproc_per_node": 2, "env": {"GREETING": "é"}}
        """)
        _, shown = run("print(forgelaunch.launch(train, [2], **settings))")
        assert all(words in shown for words in ("hello from 0 é", "hello from 1 é", "[-0.5, -1.0]"))
        reply, _ = run("forgelaunch.launch(train, [1], **settings)")
        assert reply["ename"] == "JobFailed"
        assert "return 1 / (rank - bad)" in reply["evalue"]
        assert run("import sys; print(sys.last_value.report['fault']['ranks'])")[1] == "[1]\n"
        assert "must be" in run("forgelaunch.launch(train, max_restarts='many')")[0]["evalue"]
        assert "did you mean 'nproc_per_node'" in run("forgelaunch.launch(train, nproc_per_nod=2)")[0]["evalue"]
        reply, _ = run(SLEEPS, lambda text: "asleep" in text and manager.interrupt_kernel())
        assert reply["ename"] == "KeyboardInterrupt"
        wait_for(lambda: not work.processes("rank 0"))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
