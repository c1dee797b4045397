"""Restarts and warnings, on one node."""

import signal

import psutil
import pytest
from support import EXAMPLE, weights

# Runs the example as it is, but upsets rank 1 in the given step of each attempt.
UPSET = """
import runpy, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
def after_step(optimizer, *_):
    done = int(next(iter(optimizer.state.values()))["step"])
    if RANK == 1 and (ATTEMPT, done) == (0, 25):
        os.kill(os.getpid(), signal.SIGKILL)
    if RANK == 1 and (ATTEMPT, done) == (1, 45):
        time.sleep(999)
register_optimizer_step_post_hook(after_step)
note(f"attempt{ATTEMPT}", os.environ["TORCHELASTIC_MAX_RESTARTS"])
example = runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.compiler
@pytest.mark.core
def test_the_example_survives_a_crash_and_a_hang_with_the_same_weights(work):
    options = ["--steps=60", "--save-every=10"]
    work.run(3, EXAMPLE, *options, "--checkpoint=calm.pt").ends(0)
    launch = work.run(
        3, "--max-restarts=2", "--hang-timeout=5", work.script(UPSET), EXAMPLE, *options, "--checkpoint=upset.pt"
    ).ends(0)
    assert weights(work.path / "upset.pt") == weights(work.path / "calm.pt")
    attempts = launch.report["attempts"]
    assert [(each["status"], each["fault"] and each["fault"]["ranks"]) for each in attempts] == [
        ("failed", [1]),
        ("hung", [1]),
        ("ok", None),
    ]
    assert launch.err.count("healthy: gloo") == 3
    assert work.notes("attempt2") == dict.fromkeys(range(3), "2")
    with open(f"{launch.report['run_dir']}/{attempts[1]['logs']}/rank-0.log") as log:
        assert "resuming after step 20" in log.read()


@pytest.mark.fresh
def test_twenty_restarts_leak_nothing_and_then_run_out(work):
    script = work.script("""
        if ATTEMPT in (5, 20):
            note(f"at{ATTEMPT}")
            await_file(f"go{ATTEMPT}")
        os._exit(3)
    """)
    launch, usage = work.run(1, "--max-restarts=20", script), []
    for attempt in (5, 20):
        work.await_notes(launch, f"at{attempt}", 1)
        (node,) = work.processes("forgelaunch.node")
        lasting = [psutil.Process(launch.process.pid), node, *node.children()]
        descriptors = [process.num_fds() for process in lasting[1:]]
        usage.append(
            (
                len(node.children(recursive=True)),
                descriptors,
                lasting[0].num_fds(),
                sum(p.memory_info().rss for p in lasting),
            )
        )
        work.write(f"go{attempt}", "")
    early, late = usage
    assert early[:2] == late[:2]
    assert late[2] <= early[2] + 2  # it may be writing its report or a log just then
    assert late[3] - early[3] < 3 << 20
    assert len(launch.ends(3).report["attempts"]) == 21


def test_a_restart_runs_the_code_that_is_now_on_disk(work):
    work.write("helper.py", "VERSION = 1")
    script = work.script(
        """
        import helper
        note(f"saw{ATTEMPT}", [helper.VERSION, "first"])
        if not ATTEMPT:
            text = open(__file__).read().replace('"first"', '"second"')
            open(__file__, "w").write(text)
            open("helper.py", "w").write("VERSION = 22")
            eval("{")  # a SyntaxError in data, which may heal
    """,
        torch=False,
    )
    work.run(1, "--max-restarts=1", "--preload=helper", script).ends(0)
    assert (work.notes("saw0")[0], work.notes("saw1")[0]) == ([1, "first"], [22, "second"])


@pytest.mark.parametrize(
    ("entry", "code"), [(["train.py"], 1), (["-m", "absent_module"], 1), (["train.py", "--lf"], 2)]
)
def test_an_error_that_seldom_passes_is_given_up_on_once_it_has_repeated(work, entry, code):
    work.script("import argparse; argparse.ArgumentParser().parse_args(); import absent_module")
    launch = work.run(2, "--max-restarts=10", *entry).ends(code)
    assert len(launch.report["attempts"]) == 2
    assert "not restarting" in launch.err


@pytest.mark.parametrize(
    "body",
    [
        "from argparse import ArgumentParser as Own; Own.error = lambda *_: sys.exit(2); Own().parse_args()",
        "import hydra; hydra.main(version_base=None)(lambda config: None)()",
    ],
    ids=["an error method of its own", "Hydra"],
)
def test_a_mistyped_argument_does_not_use_up_the_restarts(work, body):
    pytest.importorskip("hydra")
    launch = work.run(1, "--max-restarts=10", work.script(body), "lrr=1")
    launch.process.wait()
    assert len(launch.report["attempts"]) == 2


def test_import_errors_that_pass_are_retried(work):
    script = work.script("if ATTEMPT < 2: raise ImportError(f'libpart{ATTEMPT}.so: Stale file handle')")
    work.run(1, "--max-restarts=2", script).ends(0)


def test_notices_reach_each_rank_once_and_start_no_countdown(work):
    script = work.script("""
        import torch
        got = []
        def count(number, _):
            got.append(number)
            note(f"got{len(got)}" if os.getpid() == pid else "child")
        pid = os.getpid()
        signal.signal(signal.SIGUSR1, count), signal.signal(signal.SIGUSR2, count)
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
        next(batches)
        note("up")
        await_file("got3.0"), await_file("got3.1")
        time.sleep(2)
        note("all", [got, len(list(batches))])
    """)
    launch = work.run(2, "--shutdown-timeout=0", script)
    work.await_notes(launch, "up", 2)
    for index, number in enumerate([signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR1], 1):
        launch.send(number)
        work.await_notes(launch, f"got{index}", 2)
    launch.ends(0)
    assert (work.notes("all"), work.notes("child")) == ({rank: [[10, 12, 10], 98] for rank in (0, 1)}, {})


@pytest.mark.parametrize(
    ("flags", "ending", "code", "saved"),
    [
        ([], "sys.exit(75)", 75, [0, 1]),
        (["--requeue"], "sys.exit(3)", 75, [0, 1]),
        (["--requeue"], "1 / 0", 1, [1]),
    ],
)
def test_a_warned_job_is_not_restarted_and_a_bug_is_not_preemption(work, flags, ending, code, saved):
    script = work.script(f"""
        def warned(*_):
            RANK or time.sleep({3 if 0 in saved else 999})
            note("saved")
            {ending}
        signal.signal(signal.SIGUSR1, warned)
        note("up")
        time.sleep(999)
    """)
    launch = work.run(2, "--max-restarts=2", *flags, script)
    work.await_notes(launch, "up", 2)
    launch.send(signal.SIGUSR1)
    assert len(launch.ends(code).report["attempts"]) == 1
    assert sorted(work.notes("saved")) == saved


def test_a_lone_notice_outside_a_scheduler_is_no_preemption(work):
    script = work.script("""
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
        note("up")
        ATTEMPT or time.sleep(999)
    """)
    launch = work.run(1, "--max-restarts=1", script)
    work.await_notes(launch, "up", 1)
    launch.send(signal.SIGUSR1)
    assert len(launch.ends(0).report["attempts"]) == 2


def test_the_last_screen_keeps_the_first_cause_when_a_restarts_health_check_fails_too(work):
    work.sabotage("os.path.exists('crashed.0')", "os.abort()")
    launch = work.run(1, "--max-restarts=2", work.script('note("crashed"); 1 / 0')).ends(69)
    assert [each["status"] for each in launch.report["attempts"]] == ["failed", "unhealthy", "unhealthy"]
    assert "ZeroDivisionError" in launch.err.rpartition("forgelaunch: unhealthy")[2]
