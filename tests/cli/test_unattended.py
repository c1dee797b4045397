"""A run that nobody sits beside: its name, --detach, `logs`, `stop`, and what `status` says afterwards."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
from support import wait_for


def stored(work, run):
    asked = work.forgelaunch("status", "--json", run)
    asked.process.wait()
    return json.loads(asked.out)


def test_a_detached_run_outlives_the_login_and_is_found_read_signalled_and_stopped(work):
    script = work.script("""
        signal.signal(signal.SIGUSR1, lambda *_: note("notice"))
        print("before", RANK); note("up")
        await_file("go")
        print("after", RANK)
        time.sleep(999)
    """)
    started = work.run(2, "--no-health", "--detach", "--name=night", script).ends(0)
    run_id = started.out.strip()
    launcher = stored(work, "night")["launcher"]["pid"]
    assert os.getsid(launcher) == launcher
    os.kill(launcher, signal.SIGHUP)

    following = work.forgelaunch("logs", run_id[-6:], "--rank=1", "--follow", "--timestamps")
    following.sees("before 1")
    work.write("go", "")
    following.sees("after 1")
    work.forgelaunch("stop", "night", "--signal=USR1").ends(0)
    wait_for(lambda: len(work.notes("notice")) == 2)

    work.run(1, "--no-health", "--name=later", work.script("", "short.py")).ends(0)
    assert f"Run {run_id} (night): running" in work.forgelaunch("status").ends(0).out
    live = work.forgelaunch("status", "--live").ends(0).out
    assert ("night" in live, "later" in live) == (True, False)
    watching = work.forgelaunch("status", "--live", "--watch", "--json")
    watching.sees(run_id)

    work.forgelaunch("stop", "night").ends(0)
    assert stored(work, run_id)["exit_code"] == 143
    assert watching.ends(0).out.endswith("\n[]\n")
    stamp = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
    assert re.fullmatch(f"{stamp} before 1\n{stamp} after 1\n", following.ends(0).out)
    work.await_no_process()
    assert "had already ended" in work.forgelaunch("stop", "night").ends(0).err
    assert "has ended" in work.forgelaunch("stop", "night", "--signal=USR1").ends(2).err


@pytest.mark.parametrize(
    ("flags", "body", "code", "said"),
    [
        (["--check=false"], "", 69, "failed the check"),
        (["--max-restarts=1"], "raise ValueError('typo')", 1, "ValueError: typo"),
        (["--no-performance", "--give-up-after=2"], "", 2, "--give-up-after counts on the script's steps"),
    ],
)
def test_a_detached_start_that_fails_is_reported_with_its_status(work, flags, body, code, said):
    launch = work.run(1, "--no-health", "--detach", *flags, work.script(body))
    launch.process.wait()
    if code != 2:
        wait_for(lambda: stored(work, launch.out.strip())["exit_code"] == code)
    if not body or launch.process.returncode:  # under load, the script may take seconds to reach its first line
        assert said in launch.ends(code).err


def test_stop_works_where_the_launchers_id_means_nothing_and_refuses_to_guess(work):
    script = work.script("note(sys.argv[1]); time.sleep(999)")
    runs = [work.run(1, "--no-health", "--name=sweep", script, each) for each in "ab"]
    for launch, name in zip(runs, "ab", strict=True):
        work.await_notes(launch, name, 1)
    assert "give the id" in work.forgelaunch("stop", "sweep").ends(2).err
    for command in ("status", "logs"):
        assert "this is the newest" in work.forgelaunch(command, "sweep").ends(0).err
    assert json.loads(work.forgelaunch("status", "other", "--list", "--json").ends(0).out) == []
    assert "--signal takes" in work.forgelaunch("stop", "sweep", "--signal=STOP").ends(2).err
    listed = json.loads(work.forgelaunch("status", "--live", "--json").ends(0).out)
    first = next(each for each in listed if each["command"][-1] == "a")
    path = Path(first["run_dir"]) / "report.json"
    elsewhere = json.loads(path.read_text())
    elsewhere["launcher"]["namespace"] = "elsewhere"
    path.write_text(json.dumps(elsewhere))
    work.forgelaunch("stop", first["run_dir"]).ends(0)
    runs[0].ends(143)
    work.forgelaunch("stop", "sweep", "--signal=kill").ends(0)
    assert runs[1].process.wait() != 0


def test_an_ended_run_shows_its_restarts_and_last_lines_and_keeps_each_attempts_log(work):
    script = work.script("""
        print(f"attempt {ATTEMPT} of rank {RANK}")
        assert ATTEMPT == 2, f"crash {ATTEMPT}"
    """)
    began = time.time()
    work.run(1, "--no-health", "--max-restarts=2", script).ends(0)
    shown = work.forgelaunch("status", env={"COLUMNS": "200"}).ends(0).out
    assert re.search(r"started .*, ended .*, after \d.*; on \S+", shown)
    assert re.search(r"2 restarts:\n.*attempt 0: .*crash 0\n.*attempt 1: .*crash 1\n", shown)
    assert "attempt 2 of rank 0" in shown
    assert "2 restarts" in work.forgelaunch("status", "--list", env={"COLUMNS": "200"}).ends(0).out
    assert work.forgelaunch("logs").ends(0).out == "attempt 2 of rank 0\n"
    first = work.forgelaunch("logs", "--attempt=0", "--timestamps").ends(0).out
    assert began - 1 <= time.mktime(time.strptime(first[:19], "%Y-%m-%d %H:%M:%S")) <= time.time()
    assert "crash 0" in first
    assert "no rank 1" in work.forgelaunch("logs", "--rank=1").ends(2).err
    assert "no logs of attempt 3" in work.forgelaunch("logs", "--attempt=3").ends(2).err


@pytest.mark.compiler
def test_restarts_stop_once_attempts_get_no_further(work):
    script = work.script("""
        import torch
        note("last", ATTEMPT)
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        for _ in range(3 if ATTEMPT == 0 else 6):
            optimizer.step()
        raise ValueError("the same batch")
    """)
    launch = work.run(1, "--no-health", "--max-restarts=9", "--give-up-after=2", script).ends(1)
    assert work.notes("last") == {0: 3}
    assert "2 attempts in a row got no further" in launch.err


@pytest.mark.compiler
def test_an_automatic_limit_spares_the_start_and_ends_a_later_hang(work):
    script = work.script(
        """
        time.sleep(5 * RANK); step()
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        for _ in range(5):
            step(); optimizer.step()
        note("trained")
        time.sleep(999 * RANK); step()
    """,
        join=True,
    )
    launch = work.run(2, "--hang-timeout=auto", script, env={"FORGELAUNCH_HANG_TIMEOUT_FLOOR": "3"}).ends(124)
    assert (len(work.notes("trained")), launch.fault["ranks"]) == (2, [1])


def test_a_run_folder_that_is_used_again_shows_the_new_run_and_keeps_the_old(work):
    script = work.script("print(sys.argv[1]); sys.exit(sys.argv[1] == 'old')")
    old = work.run(1, "--no-health", "--run-dir=run", "--max-restarts=1", script, "old").ends(1)
    work.run(1, "--no-health", "--run-dir=run", script, "new").ends(0)
    assert work.forgelaunch("logs", "./run").ends(0).out == "new\n"
    assert work.forgelaunch("logs", f"run/earlier-{old.report['run_id']}", "--attempt=1").ends(0).out == "old\n"


def test_a_notice_for_a_run_that_is_still_starting_is_refused(work):
    launch = work.run(1, "--no-health", "--check=sh -c 'touch checking; exec sleep 999'", work.script(""))
    launch.until((work.path / "checking").exists)
    assert "still starting" in work.forgelaunch("stop", "--signal=USR1").ends(2).err
    work.forgelaunch("stop").ends(0)
    launch.ends(143)


def test_a_run_between_its_health_check_and_its_workers_is_still_starting(work):
    work.write("site/slow.py", "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)")
    launch = work.run(2, "--name=demo", "--preload=slow", work.script(""))
    work.await_event(launch, "gate-passed")
    assert "still starting" in work.forgelaunch("stop", "--signal=USR1").ends(2).err
    assert "did you mean 'demo'?" in work.forgelaunch("status", "dmeo").ends(2).err
    work.write("go", "")
    launch.ends(0)


def test_a_dry_run_warns_of_what_would_not_work_in_the_night(work):
    def warnings(*flags):
        launch = work.run(1, "--dry-run", "--give-up-after=2", *flags, work.script("")).ends(0)
        return [each["summary"] for each in launch.report["warnings"]]

    work.write("forgelaunch.toml", "renew_restarts_after = 60")
    assert warnings("--on-event=./notify --all") == [
        "--give-up-after has no effect without --max-restarts.",
        "The --on-event hook cannot be run: there is no program ./notify.",
    ]
    work.program("notify", "#!/bin/sh\n")
    assert warnings("--on-event=./notify --all", "--max-restarts=3") == []


def test_a_run_that_could_never_be_found_again_is_not_detached(work, root):
    fill = 'mount -t tmpfs -o size=4k small "$HOME"; exec "$@"'
    launch = work.run(1, "--detach", work.script(""), on=["unshare", "--mount", "sh", "-ec", fill, "-"])
    assert "No space left on device. Choose another --run-dir" in launch.ends(2).err


def test_logs_shows_the_runs_warnings_too(work):
    work.run(1, "--no-health", "--give-up-after=1", "--no-python", "echo", "hello").ends(0)
    shown = work.forgelaunch("logs").ends(0)
    assert (shown.out, "has no effect without --max-restarts" in shown.err) == ("hello\n", True)
