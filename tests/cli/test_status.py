"""`forgelaunch status`, from another shell."""

import json
import os
import signal
import stat
from pathlib import Path

import pytest
from support import wait_for


def ask(work, *arguments):
    asked = work.forgelaunch("status", "--json", *arguments)
    return asked.process.wait(), json.loads(asked.out)


def test_a_run_is_seen_live_then_stalled_then_ended(work):
    assert "no runs" in work.forgelaunch("status").ends(2).err
    script = work.script(
        """
        def evaluating():
            await_file("go")
            raise ValueError("the end")
        note("up", os.getpid())
        while not (RANK == 1 and os.path.exists("stall")):
            step()
            time.sleep(0.05)
        evaluating()
    """,
        join=True,
    )
    launch = work.run(2, script)
    pids = work.await_notes(launch, "up", 2)
    code, live = ask(work, "--stacks")
    assert (code, live["status"], live["fault"]) == (0, "running", None)
    assert [(each["rank"], each["pid"]) for each in live["ranks"]] == sorted(pids.items())
    assert all(
        each["memory_bytes"] and each["progress"]["groups"] and "train.py" in each["stack"] for each in live["ranks"]
    )

    work.write("stall", "")
    wait_for(lambda: ask(work, "--stalled-after=3")[0] == 124)
    shown = work.forgelaunch("status", "--stalled-after=3", "--stacks").ends(124).out
    assert "Rank 1 on" in shown
    assert "in evaluating" in shown
    assert "in all_reduce" in shown

    work.write("go", "")
    folder = launch.ends(1).report["run_dir"]
    for name in (launch.report["run_id"], folder):
        shown = work.forgelaunch("status", name).ends(1).out
        assert "ValueError: the end" in shown
        assert folder in shown
    assert launch.report["run_id"] in work.forgelaunch("status", "--list").ends(0).out
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [Path(folder), *Path(folder).rglob("*")])


@pytest.mark.fresh("launcher")
def test_a_killed_run_is_never_shown_as_running(work):
    launch = work.run(1, work.script('note("up"); time.sleep(999)'))
    work.await_notes(launch, "up", 1)
    launch.process.kill()
    launch.ends(-9)
    code, now = ask(work)
    assert (code, now["status"], now["fault"]["kind"]) == (69, "failed", "launcher")
    assert "running" not in work.forgelaunch("status", "--list").ends(0).out

    # From another machine, where the launcher's id means nothing.
    path = Path(now["run_dir"]) / "report.json"
    stored = json.loads(path.read_text())
    stored["launcher"]["namespace"] = "elsewhere"
    path.write_text(json.dumps(stored))
    assert "does not answer" in work.forgelaunch("status").ends(0).out
    for each in (path.parent, *path.parent.rglob("*")):
        os.utime(each, (0, 0))
    assert "long ceased" in work.forgelaunch("status").ends(69).out


@pytest.mark.fresh("launcher")
def test_a_run_whose_launcher_is_paused_is_live(work):
    launch = work.run(1, work.script('note("up"); await_file("go")'))
    work.await_notes(launch, "up", 1)
    launch.send(signal.SIGSTOP)
    code, now = ask(work)
    assert (code, now["status"], "is paused" in now["fault"]["summary"]) == (0, "running", True)
    launch.send(signal.SIGCONT)
    work.write("go", "")
    launch.ends(0)
