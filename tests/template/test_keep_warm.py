"""A template that is kept for the next launch."""

import psutil
import pytest
from support import wait_for

MODULE = """
import os
MODE, VERSION = os.environ.get("KEPT_MODE"), {version}
"""
SCRIPT = """
import torch, sentencepiece as kept, own
template = int(open(f"/proc/{os.getppid()}/stat").read().split()[3])
note("seen", [template, kept.MODE, kept.VERSION, own.VALUE, os.environ.get("OLDPWD"), sys.argv[1:], os.umask(0)])
print("said", RANK)
"""


@pytest.fixture
def launch(work):
    work.add_site_folder("installed")
    work.write("installed/sentencepiece.py", MODULE.format(version=1))
    work.write("own.py", "VALUE = 1")
    work.script(SCRIPT)

    def launch(*arguments, seconds=200, **options):
        return work.run(1, f"--keep-warm={seconds}", "train.py", *arguments, **options)

    return launch


def keepers(work):
    return work.processes(" template ")


def test_a_kept_template_keeps_no_orphan_of_a_job_whose_torchrun_has_died(work):
    script = """
        import torch, subprocess
        subprocess.Popen(["sleep", "999"], start_new_session=True)
        note("up")
        time.sleep(999)
    """
    launch = work.run(1, "--keep-warm=200", work.script(script))
    work.await_notes(launch, "up", 1)
    work.processes("torchrun (forgelaunch)")[0].kill()
    launch.sees("torchrun has died")
    launch.send(15)
    launch.ends(143)
    assert work.processes("sleep 999") == []


@pytest.mark.fresh("template")
def test_the_next_launch_gets_the_imports_and_all_else_afresh(work, launch):
    work.environ["FORGELAUNCH_LEAVE_RUNNING"] = "0"
    launch().ends(0)
    (keeper,) = keepers(work)
    work.write("own.py", "VALUE = 'edited'")
    work.script(SCRIPT + "__import__('subprocess').Popen(['sleep', '999'], start_new_session=True)")
    second = launch("an argument", env={"OLDPWD": "new"}).ends(0)
    assert work.notes("seen")[0][:6] == [keeper.pid, None, 1, "edited", "new", ["an argument"]]
    assert (second.out, [each["kind"] for each in second.report["warnings"]]) == ("said 0\n", ["leftover"])

    work.script(SCRIPT)
    for each in [launch(), launch()]:
        assert "not used" not in each.ends(0).err
    wait_for(lambda: work.processes() == [keeper])
    assert str(keeper.pid) in work.forgelaunch("warm").ends(0).out


@pytest.mark.parametrize("change", ["variable", "file", "permissions"])
def test_it_is_not_used_after_a_change_that_it_would_hide_and_is_left_alone(work, launch, change):
    launch().ends(0)
    (keeper,) = keepers(work)
    if change == "file":
        work.write("installed/sentencepiece.py", MODULE.format(version=22))
    options = {"variable": {"env": {"KEPT_MODE": "x"}}, "file": {}, "permissions": {"umask": 0o077}}[change]
    said = launch(seconds=2, **options).ends(0).err
    pid, mode, version, *_, umask = work.notes("seen")[0]
    assert (pid != keeper.pid, said.count("the kept template is not used")) == (True, 1)
    assert {"variable": mode == "x", "file": version == 22, "permissions": umask == 0o077}[change]
    wait_for(lambda: work.processes() == [keeper])  # the second one ends once it is idle
    if change != "file":
        launch().ends(0)
        assert work.notes("seen")[0][0] == keeper.pid


@pytest.mark.fresh("launcher")
def test_a_killed_launcher_leaves_only_the_kept_template_and_stop_ends_that(work, launch, make_lab):
    work.script(SCRIPT + "time.sleep(999)")
    host = make_lab(1).on("node01")  # so that other tests' templates are out of reach
    running = launch(on=host)
    work.await_notes(running, "seen", 1)
    running.process.kill()
    keeper = psutil.Process(work.notes("seen")[0][0])
    wait_for(lambda: work.processes() == [keeper])
    assert work.forgelaunch("warm", "--stop", on=host).ends(0).out.startswith("Stopped 1 template")
    work.await_no_process()


@pytest.mark.fresh
def test_it_ends_with_its_allocation(work, launch, make_slurm):
    slurm = make_slurm(1)
    slurm.ends(slurm.batch([], "for _ in 1 2; do forgelaunch run --keep-warm=999 train.py; cat seen.0; echo; done"))
    first, second = (line for line in slurm.output().splitlines() if line.startswith("["))
    assert first == second
    work.await_no_process()


def test_where_nothing_can_be_kept_one_line_says_so(work, launch):
    work.script("os.environ['OMP_NUM_THREADS'] = '2'", torch=False)
    assert launch().ends(0).err.count("nothing is kept warm") == 1
    work.await_no_process()
