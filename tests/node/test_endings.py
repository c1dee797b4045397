"""Signals, and what is left afterwards."""

import os
import signal

import pytest
from support import wait_for

STUBBORN = """
    import subprocess
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.run(["setsid", "--fork", "sleep", "999"])  # detached, and deaf to SIGTERM
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: note("got", received))
    note("up", os.getpid())
    time.sleep(999)
"""


@pytest.mark.core
@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.fresh), signal.SIGTERM])
def test_workers_get_the_signal_and_their_time_to_save(work, number):
    script = work.script(f"""
        signal.signal({int(number)}, lambda *_: (time.sleep(2), note("saved"), sys.exit(0)))
        note("up")
        time.sleep(999)
    """)
    launch = work.run(2, script)
    work.await_notes(launch, "up", 2)
    os.killpg(launch.process.pid, number)
    assert launch.ends(128 + number).report["status"] == "interrupted"
    assert (len(work.notes("saved")), work.processes()) == (2, [])


def test_workers_that_will_not_stop_are_killed_after_the_shutdown_timeout(work):
    script = work.script("""
        signal.signal(signal.SIGTERM, lambda *_: (note("got"), time.sleep(20), note("outlived")))
        note("up")
        time.sleep(999)
    """)
    launch = work.run(2, "--shutdown-timeout=3", script)
    work.await_notes(launch, "up", 2)
    launch.send(signal.SIGTERM)
    launch.ends(143)
    assert (len(work.notes("got")), work.notes("outlived"), work.processes()) == (2, {}, [])


@pytest.mark.fresh
def test_a_second_ctrl_c_forces(work):
    launch = work.run(2, "--shutdown-timeout=9999", work.script(STUBBORN))
    work.await_notes(launch, "up", 2)
    launch.send(signal.SIGINT)
    assert work.await_notes(launch, "got", 2) == {0: 2, 1: 2}
    launch.send(signal.SIGINT)
    launch.ends(130)
    assert work.processes() == []


@pytest.mark.fresh
@pytest.mark.parametrize("victims", [["run"], ["forgelaunch.node", "run"]])
def test_nothing_outlives_a_killed_launcher(work, victims):
    launch = work.run(2, "--shutdown-timeout=1", work.script(STUBBORN))
    work.await_notes(launch, "up", 2)
    launch.send(signal.SIGSTOP)
    for process in [p for word in victims for p in work.processes(f" {word} ")]:
        process.kill()
    launch.ends(-9)
    work.await_no_process()
    work.forgelaunch("probe", "--quick").ends(0)  # sweeps what a killed node left
    assert os.listdir(work.path / f"tmp/forgelaunch-{os.getuid()}") == []


@pytest.mark.fresh
@pytest.mark.parametrize(("flags", "code"), [(["--no-leave-running"], 0), ([], 1)])
def test_a_leftover_that_we_end_is_named_and_a_scripts_own_helpers_are_not(work, flags, code):
    script = work.script(f"""
        import multiprocessing.resource_tracker, subprocess
        multiprocessing.resource_tracker.ensure_running()
        note("left", subprocess.Popen(["sleep", "999"], start_new_session=True).pid)
        sys.exit({code})
    """)
    (warning,) = work.run(1, *flags, script).ends(code).report["warnings"]
    assert warning["summary"].endswith(f"ended: sleep 999 (pid {work.notes('left')[0]}).")
    assert (warning["kind"], work.processes()) == ("leftover", [])


@pytest.mark.fresh
def test_what_a_finished_script_left_running_lives_on_and_can_print(work):
    work.write("upload.sh", "until [ -e go ]; do sleep 0.1; done; echo still here && touch uploaded")
    script = work.script('import subprocess; subprocess.Popen(["sh", "upload.sh"], start_new_session=True)')
    report = work.run(1, script).ends(0).report
    assert report["warnings"] == []
    work.write("go", "")
    wait_for((work.path / "uploaded").exists)
    work.await_no_process()
    assert (work.path / report["run_dir"] / "attempt-0/left-running-rank-0.log").read_text() == "still here\n"


@pytest.mark.fresh
def test_what_is_left_running_under_tee_keeps_its_files(work):
    work.write("upload.sh", "until [ -e go ]; do sleep 0.1; done; echo still here")
    script = work.script('import subprocess; subprocess.Popen(["sh", "upload.sh"])')
    folder = work.run(1, "--tee=3", script).ends(0).sees(r"prints to (\S+)")[1]
    work.write("go", "")
    work.await_no_process()
    assert [each.read_text() for each in (work.path / folder).glob("**/stdout.log")] == ["still here\n"]


@pytest.mark.quick
def test_ctrl_c_after_a_crash_keeps_the_cause(work):
    script = work.script("""
        signal.signal(signal.SIGTERM, lambda *_: note("saving"))
        note("up")
        await_file("up.0")
        1 / 0 if RANK else await_file("go")
    """)
    launch = work.run(2, script)
    work.await_notes(launch, "saving", 1)
    launch.send(signal.SIGINT)
    launch.sees("SIGINT: stopping")
    work.write("go", "")
    assert launch.ends(1).blamed[::2] == ("error", [1])


@pytest.mark.fresh("template")
def test_ctrl_c_while_torch_is_importing(work):
    work.write("site/torch.py", "import time\nopen('importing', 'w')\ntime.sleep(999)")
    launch = work.run(2, work.script(""))
    launch.until((work.path / "importing").exists)
    launch.send(signal.SIGINT)
    launch.ends(130)
    assert work.processes() == []


@pytest.mark.fresh("launcher")
def test_under_nohup_a_hang_up_changes_nothing(work):
    script = work.script("""
        signal.signal(signal.SIGUSR2, lambda *_: sys.exit(0))
        note("up")
        time.sleep(999)
    """)
    launch = work.run(1, script, on=["nohup"])
    work.await_notes(launch, "up", 1)
    os.killpg(launch.process.pid, signal.SIGHUP)
    launch.send(signal.SIGUSR2)
    launch.ends(0)


def test_a_program_behind_a_shell_gets_its_time_too(work):
    saves = 'signal.signal(15, lambda *_: (time.sleep(4), note("saved"), sys.exit()))'
    work.script(f'{saves}; note("up"); time.sleep(999)', torch=False)
    launch = work.run(1, "--no-python", "sh", "-c", "python train.py; true")
    work.await_notes(launch, "up", 1)
    launch.send(signal.SIGTERM)
    launch.ends(143)
    assert len(work.notes("saved")) == 1


def test_after_a_failure_a_rank_gets_more_than_torchruns_30_seconds(work):
    script = work.script("""
        if RANK == 1:
            await_file("up.0")
            sys.exit(7)
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(45), note("saved"), sys.exit(0)))
        note("up")
        time.sleep(999)
    """)
    launch = work.run(2, "--shutdown-timeout=90", script).ends(7)
    assert (launch.fault["ranks"], list(work.notes("saved"))) == ([1], [0])
