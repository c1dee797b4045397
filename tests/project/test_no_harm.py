"""What torchrun would finish, finishes: whatever pauses, stalls or vanishes on our own side."""

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import FORGELAUNCH, TRAINS_UNTIL_GO, own_processes, wait_for

NO_PATIENCE = ["--heartbeat-timeout=2", "--hang-timeout=4"]


@pytest.mark.fresh("launcher")
def test_training_goes_on_while_the_launcher_is_stopped(work):
    launch = work.run(2, *NO_PATIENCE, work.script(TRAINS_UNTIL_GO, join=True))
    work.await_steps(launch, 5)
    launch.send(signal.SIGSTOP)
    work.await_steps(launch, 160)  # 8 s at least, which is longer than either time-out
    launch.send(signal.SIGCONT)
    work.write("go", "")
    steps = re.findall(r"^step (\d+)", launch.ends(0).out, re.M)
    assert steps == [str(number) for number in range(len(steps))]
    assert [each for each in launch.report["warnings"] if each["kind"] != "silent"] == []


@pytest.mark.fresh("launcher")
def test_output_waits_on_the_node_for_a_stopped_launcher_and_what_is_dropped_is_told(work):
    script = work.script("""
        note("up")
        await_file("go")
        for number in range(50_000):
            print(f"{number:<1000}")
        note("printed")
    """)
    launch = work.run(1, script)
    work.await_notes(launch, "up", 1)
    launch.send(signal.SIGSTOP)
    work.write("go", "")
    work.await_notes(launch, "printed", 1)
    launch.send(signal.SIGCONT)
    (warning,) = launch.ends(0).report["warnings"]
    dropped = int(re.search(r"dropped ([\d,]+) bytes", warning["summary"])[1].replace(",", ""))
    assert (len(launch.raw) + dropped, launch.out.split()[-1]) == (50_000 * 1001, "49999")


@pytest.mark.fresh("launcher", "node")
def test_a_launcher_that_is_stopped_for_too_long_takes_the_blame_itself(work):
    launch = work.run(1, "--orphan-timeout=3", work.script('note("up"); time.sleep(999)'))
    work.await_notes(launch, "up", 1)
    launch.send(signal.SIGSTOP)
    wait_for(lambda: len(work.processes()) == 1)
    launch.send(signal.SIGCONT)
    assert (launch.ends(69).blamed, launch.fault["exclude"]) == (("launcher", [], []), [])


@pytest.mark.fresh("launcher")
def test_a_job_that_finishes_while_its_launcher_is_stopped_keeps_its_result(work):
    script = work.script('note("up"); await_file("go"); print("x" * 1_000_000); note("done")')
    launch = work.run(1, "--orphan-timeout=8", script)
    work.await_notes(launch, "up", 1)
    launch.send(signal.SIGSTOP)
    work.write("go", "")
    work.await_notes(launch, "done", 1)
    time.sleep(10)  # past the time-out
    launch.send(signal.SIGCONT)
    assert len(launch.ends(0).raw) == 1_000_001


def test_a_reader_that_pauses_gets_all_output_and_the_verdict(work):
    script = work.script(
        """
        note("up")
        for number in range(4000):
            RANK or print(f"{number:<1000}")
            step()
        RANK or 1 / 0
    """,
        join=True,
    )
    launch = work.run(2, "--hang-timeout=3", script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    work.await_notes(launch, "up", 2)
    time.sleep(8)  # the pause, in mid-run
    output = launch.process.stdout.read(3_900_000)
    launch.until(lambda: launch.report["ended"])
    time.sleep(12)  # and another at the end
    output += launch.process.stdout.read()
    launch.ends(1)
    assert len(re.findall(rb"^\d+ +$", output, re.M)) == 4000
    assert b"failed: Rank 0" in output


def test_a_run_folder_that_stalls_costs_the_logs_and_not_the_job(work):
    os.makedirs(work.path / "run/attempt-0")
    os.mkfifo(work.path / "run/attempt-0/rank-0.log")  # opening it blocks, as on a file server that is away
    script = work.script('print("x" * 3_000_000); sys.exit(7)')
    launch = work.run(1, "--run-dir=run", script).ends(7)
    assert (len(launch.raw), launch.fault["ranks"]) == (3_000_001, [0])
    assert [each["kind"] for each in launch.report["warnings"]] == ["logs"]


def test_a_run_folder_that_is_merely_slow_does_not_hold_the_verdict_back(work):
    os.makedirs(work.path / "run/attempt-0")
    os.mkfifo(work.path / "run/attempt-0/rank-0.log")
    work.spawn("sh", "-c", "exec <run/attempt-0/rank-0.log; while sleep 1; do head -c 65536 >/dev/null; done")
    launch = work.run(1, "--run-dir=run", work.script('print("x" * 15_000_000)')).ends(0)
    assert [each["kind"] for each in launch.report["warnings"]] == ["logs"]


@pytest.mark.parametrize("damage", ["emptied", "read-only"])
def test_a_crash_is_seen_and_restarted_whatever_became_of_the_temp_folder(work, root, damage):
    script = work.script("""
        note(f"hosts{ATTEMPT}", open(os.environ["FORGELAUNCH_HOSTFILE"]).read())
        await_file("go")
        ATTEMPT or 1 / 0
    """)
    shell = 'mount -t tmpfs own "$TMPDIR" && exec "$@"'
    launch = work.spawn("unshare", "--mount", "sh", "-c", shell, "-", FORGELAUNCH, "run", "--max-restarts=1", script)
    work.await_notes(launch, "hosts0", 1)
    if damage == "emptied":
        for path in Path(f"/proc/{launch.process.pid}/root{work.path}/tmp").iterdir():
            shutil.rmtree(path)
    else:
        work.spawn("nsenter", "-m", f"-t{launch.process.pid}", "mount", "-o", "remount,ro", work.path / "tmp").ends(0)
    work.write("go", "")
    assert "ZeroDivisionError" in launch.ends(0).report["attempts"][0]["fault"]["summary"]
    assert work.notes("hosts1") == work.notes("hosts0")


@pytest.mark.parametrize(
    "join",
    [
        'dist.init_process_group("gloo", rank=RANK, world_size=2)',
        'os.environ["WORLD_SIZE"] = "2"; dist.init_process_group("gloo")',
        'with contextlib.suppress(Exception): dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=7))',
    ],
    ids=["by argument", "by variable", "or give up on it"],
)
def test_a_rank_may_leave_while_the_others_form_a_smaller_world(work, join):
    script = work.script(f"""
        import contextlib, datetime, torch.distributed as dist
        if RANK < 2:
            time.sleep(8 * RANK)
            {join}
    """)
    work.run(3, script).ends(0)


def test_a_failing_ranks_background_save_gets_its_time_and_its_peers(work):
    script = work.script(
        """
        import atexit, threading
        saving = dist.new_group()
        def save():
            time.sleep(5)
            note("saved", step(saving))
        threading.Thread(target=save).start()
        atexit.register(lambda: (time.sleep(1), note("handled")))
        1 / 0 if RANK else time.sleep(999)
    """,
        join=True,
    )
    assert work.run(2, script).ends(1).fault["ranks"] == [1]
    assert (work.notes("saved"), list(work.notes("handled"))) == ({0: 2, 1: 2}, [1])


@pytest.mark.fresh("launcher", "node")
def test_a_script_can_print_nearly_a_megabyte_while_all_our_processes_are_frozen(work):
    launch = work.run(1, work.script('note("up"); await_file("go"); print("x" * 1_000_000); note("printed")'))
    work.await_notes(launch, "up", 1)
    ours = [launch.process, *own_processes(work, 0).values()]
    for process in ours:
        process.send_signal(signal.SIGSTOP)
    work.write("go", "")
    work.await_notes(launch, "printed", 1)
    for process in ours:
        process.send_signal(signal.SIGCONT)
    assert len(launch.ends(0).raw) == 1_000_001
