"""Hosts that pause, crash or are cut off, and the spares that replace them, over real sshd."""

import signal

import pytest
from support import EXAMPLE, TRAINS_UNTIL_GO, own_processes, weights

IDLE = 'note("up", os.getpid()); time.sleep(999)'


@pytest.mark.fresh("launcher", "node")
def test_a_pause_is_no_death_but_a_crashed_host_is_lost(work, make_lab):
    lab = make_lab(2)
    flags = ["--hosts=node01,node02", "--heartbeat-timeout=3"]
    launch = work.forgelaunch("run", *flags, work.script(TRAINS_UNTIL_GO, join=True), on=lab.on("login"))
    work.await_steps(launch, 1)
    launch.send(signal.SIGSTOP)
    work.await_steps(launch, 140)
    launch.send(signal.SIGCONT)
    own = own_processes(work, 1).values()
    for process in own:
        process.suspend()
    launch.sees("no word from node02")
    for process in own:
        process.resume()
    work.await_steps(launch, 40)
    lab.crash("node02")
    assert launch.ends(69).blamed == ("lost", ["node02"], [])
    work.await_no_process()


def test_a_job_outlasts_a_launcher_that_is_cut_off_and_a_blip_between_its_nodes(work, make_lab):
    lab = make_lab(2)
    script = work.script(TRAINS_UNTIL_GO, join=True)
    launch = work.forgelaunch("run", "--hosts=node01,node02", script, on=lab.on("login"))
    work.await_steps(launch, 1)
    lab.isolate("login")
    launch.sees("no word from node01 and node02")
    work.await_steps(launch, 20)
    lab.do("heal")
    launch.sees(rf"node02 rank 1\] step {work.notes('step')[0]} ")  # each connection resumes in its own time
    lab.isolate("node02")
    launch.sees("no word from node02 for")
    lab.do("heal")
    work.write("go", "")
    assert [each["hosts"] for each in launch.ends(0).report["warnings"]] == [[], ["node02"]]


def test_a_host_that_is_cut_off_is_lost_once_the_job_stands_still(work, make_lab):
    lab = make_lab(2)
    flags = ["--hosts=node01,node02", "--heartbeat-timeout=5", "--shutdown-timeout=1"]
    launch = work.forgelaunch("run", *flags, work.script(TRAINS_UNTIL_GO, join=True), on=lab.on("login"))
    work.await_steps(launch, 1)
    lab.isolate("node02")
    assert launch.ends(69).blamed == ("lost", ["node02"], [])


@pytest.mark.parametrize("how", ["killed", "cut off"])
def test_nodes_end_their_workers_when_the_launcher_is_gone(work, make_lab, how):
    lab = make_lab(2)
    launch = work.forgelaunch(
        "run",
        "--hosts=node01,node02",
        work.script(IDLE),
        on=lab.on("login"),
        env={"FORGELAUNCH_ORPHAN_TIMEOUT": "6"},
    )
    work.await_notes(launch, "up", 2)
    if how == "killed":
        launch.send(signal.SIGKILL)
    else:
        lab.isolate("login")
        assert launch.ends(69).blamed == ("launcher", [], [])
    work.await_no_process()


def test_when_all_ranks_wait_alike_the_links_are_checked(work, make_lab):
    lab = make_lab(3)
    script = work.script('note("up")\nwhile True: step(); time.sleep(0.01)', join=True)
    launch = work.forgelaunch("run", "--hosts=node[01-03]", "--hang-timeout=4", script, on=lab.on("login"))
    work.await_notes(launch, "up", 3)
    lab.do("cut", "node02", "node03")
    assert launch.ends(124).blamed == ("link", ["node02", "node03"], [])


@pytest.mark.compiler
def test_spares_replace_a_host_that_fails_the_health_check_and_the_lost_first_host(work, make_lab):
    lab = make_lab(4)
    options = ["--steps=40", "--save-every=10"]
    work.run(2, EXAMPLE, *options, "--checkpoint=calm.pt").ends(0)
    work.sabotage("os.uname().nodename == 'node02'", "os.abort()")
    script = work.script("""
        import runpy
        from torch.optim.optimizer import register_optimizer_step_post_hook
        def after_step(optimizer, *_):
            if (ATTEMPT, int(next(iter(optimizer.state.values()))["step"])) == (0, 25):
                note("midway")
                time.sleep(999)
        register_optimizer_step_post_hook(after_step)
        example = runpy.run_path(sys.argv.pop(1), run_name="__main__")
    """)
    launch = work.forgelaunch(
        "run",
        "--hosts=node[01-04]",
        "--spares=2",
        script,
        EXAMPLE,
        *options,
        "--checkpoint=upset.pt",
        on=lab.on("login"),
    )
    work.await_notes(launch, "midway", 2)
    lab.crash("node01")
    attempts = launch.ends(0).report["attempts"]
    assert [each["hosts"] for each in attempts] == [["node01", "node02"], ["node01", "node03"], ["node04", "node03"]]
    assert weights(work.path / "upset.pt") == weights(work.path / "calm.pt")


def test_a_spare_takes_the_size_of_the_host_it_replaces_and_its_own_loss_is_told(work, make_lab):
    lab = make_lab(3)
    script = work.script('note(f"size{ATTEMPT}", os.environ["WORLD_SIZE"]); ATTEMPT or time.sleep(999)')
    launch = work.forgelaunch("run", "--hosts=node01:1,node02:2,node03:2", "--spares=2", script, on=lab.on("login"))
    work.await_notes(launch, "size0", 1)
    lab.crash("node02")
    launch.sees("node02 was lost")
    lab.crash("node01")
    assert (launch.ends(0).report["attempts"][-1]["hosts"], work.notes("size1")) == (["node03"], {0: "1"})


def test_a_spare_that_is_too_small_never_shrinks_the_job(work, make_lab):
    lab = make_lab(1)
    launch = work.forgelaunch("run", "--hosts=node09:2,node01:1", "--spares=1", work.script(""), on=lab.on("login"))
    assert "No spare can run the 2 workers of node09" in launch.ends(69).err
