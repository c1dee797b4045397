"""Once the script runs, it outlives every process of forgelaunch's on its host."""

import signal

import pytest
from support import TRAINS_UNTIL_GO, own_processes, wait_for

NO_PATIENCE = ["--heartbeat-timeout=8", "--hang-timeout=10"]


def start(work, *flags, then=""):
    launch = work.run(2, *NO_PATIENCE, *flags, work.script(TRAINS_UNTIL_GO + then, join=True))
    work.await_steps(launch, 3)
    return launch


@pytest.mark.fresh
def test_torchrun_is_the_workers_parent_and_only_two_more_processes_stand_beside_them(work):
    launch = start(work)
    own = own_processes(work, 0)
    workers = work.processes("(forgelaunch rank")
    assert [each.parent() for each in workers] == [own["torchrun"]] * 2
    assert {each.pid for each in work.processes()} == {
        launch.process.pid,
        *(each.pid for each in (*workers, *own.values())),
    }
    work.finishes(launch, warnings=0)


@pytest.mark.fresh
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
@pytest.mark.parametrize("victim", ["node", "template", "torchrun"])
def test_the_job_finishes_its_work(work, victim, number):
    launch = start(work)
    own_processes(work, 0)[victim].send_signal(number)
    launch.sees("warning")
    work.await_steps(launch, 5)
    work.finishes(launch, 69 if (victim, number) == ("torchrun", signal.SIGKILL) else 0)


@pytest.mark.fresh
def test_a_node_and_its_torchrun_may_be_stopped_together(work):
    launch = start(work)
    own = own_processes(work, 0)
    own["node"].suspend(), own["torchrun"].suspend()
    launch.until(lambda: "stopped" not in (own["node"].status(), own["torchrun"].status()) and "torchrun" in launch.err)
    work.write("go", "")
    launch.ends(0)


@pytest.mark.fresh
def test_a_kept_template_may_die_too(work):
    launch = start(work, "--keep-warm=100")
    own_processes(work, 0)["template"].kill()
    launch.sees("template has died")
    work.finishes(launch)


@pytest.mark.fresh("launcher", "node")
def test_a_notice_that_comes_while_there_is_no_node_reaches_the_ranks(work):
    script = work.script('signal.signal(signal.SIGUSR1, lambda *_: note("saved"))\n' + TRAINS_UNTIL_GO, join=True)
    launch = work.run(2, script)
    work.await_steps(launch, 3)
    (node := own_processes(work, 0)["node"]).kill()
    wait_for(lambda: not node.is_running())
    launch.send(signal.SIGUSR1)
    work.await_notes(launch, "saved", 2)
    work.finishes(launch)


@pytest.mark.fresh("launcher", "node")
def test_a_node_that_is_stopped_when_there_is_no_torchrun_is_woken_too(work):
    launch = start(work)
    own = own_processes(work, 0)
    own["torchrun"].kill()
    own["node"].suspend()
    launch.sees("node process")
    work.finishes(launch, 69, warnings=2)


@pytest.mark.fresh("launcher", "node")
def test_a_new_node_gives_a_verdict_and_restarts_the_job(work):
    launch = start(work, "--max-restarts=1", then="RANK == 1 and not ATTEMPT and 1 / 0\nstep()")
    own = own_processes(work, 0)
    own["node"].kill()
    launch.sees("has started its node")
    assert 'train.py", line' in work.forgelaunch("status", "--stacks").ends(0).out
    work.write("go", "")
    first, second = launch.ends(0).report["attempts"]
    assert (first["fault"]["ranks"], second["status"], launch.report["nodes"][0]["start"]) == ([1], "ok", "warm")
    work.await_no_process()


@pytest.mark.fresh("launcher", "node")
def test_the_workers_get_their_time_to_save_and_end_if_the_launcher_is_killed_with_its_node(work):
    script = """
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), note("saved")))
        note("step", 1)
        time.sleep(999)
    """
    launch = work.run(2, "--shutdown-timeout=5", work.script(script))
    work.await_notes(launch, "step", 2)
    launch.send(signal.SIGSTOP)
    own_processes(work, 0)["node"].kill()
    launch.send(signal.SIGKILL)
    work.await_no_process()
    assert len(work.notes("saved")) == 2


@pytest.mark.fresh("launcher", "node")
def test_while_there_is_no_node_the_output_goes_to_a_file(work):
    then = 'print("y" * 3_000_000); note("printed"); await_file("end")'
    launch = start(work, "--run-dir=run", then=then)
    launch.send(signal.SIGSTOP)
    own_processes(work, 0)["node"].kill()
    work.write("go", "")
    work.await_notes(launch, "printed", 2)
    launch.send(signal.SIGCONT)
    launch.sees("unwatched-rank-0.log")
    work.write("end", "")
    spilled = (work.path / "run/attempt-0/unwatched-rank-0.log").read_text()
    assert (
        spilled.count("y") + sum(line.count("y") for line in launch.ends(0).out.splitlines() if "rank 1" not in line)
        == 3_000_000
    )


@pytest.mark.fresh
def test_workers_that_have_lost_both_their_node_and_their_torchrun_are_ended_and_no_host_is_blamed(work):
    launch = work.run(2, work.script('signal.signal(15, signal.SIG_IGN); note("step", 1); time.sleep(999)'))
    work.await_notes(launch, "step", 2)
    own = own_processes(work, 0)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in own.values():
            process.send_signal(number)
    assert launch.ends(69).blamed == ("launcher", [], [])
    work.await_no_process()


def test_a_torchrun_that_is_told_to_stop_ends_the_job(work):
    launch = start(work)
    own_processes(work, 0)["torchrun"].terminate()
    assert (launch.ends(69).blamed, work.processes()) == (("torchrun", [], []), [])


WITHOUT_THE_METHOD = """
import sys
def remove(event, arguments):
    module = sys.modules.get("torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler")
    if event == "import" and hasattr(kind := getattr(module, "SubprocessHandler", None), "_popen"):
        stock = kind._popen
        del kind._popen
        kind.__getattr__ = lambda self, name: stock.__get__(self) if name == "_popen" else 1 / 0
sys.addaudithook(remove)
"""
BINDS = """
import os, sys
def bind(event, arguments):
    module = sys.modules.get("torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler")
    if event == "import" and hasattr(module, "SubprocessHandler"):
        cpu = str(max(os.sched_getaffinity(0)))
        module._maybe_wrap_command_args_with_numa_binding = lambda words, **_: ("taskset", "-c", cpu, *words)
sys.addaudithook(bind)
"""


@pytest.mark.fresh("template")
@pytest.mark.parametrize("change", [WITHOUT_THE_METHOD, BINDS], ids=["no private method", "a prefix, as for NUMA"])
def test_where_torchrun_executes_the_workers_itself_verdicts_and_the_time_to_save_remain(work, change):
    work.customize(change)
    script = work.script(
        """
        signal.signal(15, lambda *_: (time.sleep(1), note("saved"), sys.exit()))
        note("cpus", len(os.sched_getaffinity(0)))
        await_file("cpus.0")
        1 / 0 if RANK else time.sleep(999)
    """,
        torch=False,
    )
    launch = work.run(2, script).ends(1)
    assert (launch.blamed[::2], launch.report["nodes"][0]["start"]) == (("error", [1]), "cold")
    assert (list(work.notes("saved")), work.processes()) == ([0], [])
    assert change is not BINDS or work.notes("cpus") == {0: 1, 1: 1}
