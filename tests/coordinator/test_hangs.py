"""The verdict on a job that stands still."""

import signal

import pytest
from support import FAULTY_JOB

HANG = "--hang-timeout=4"


def stalls(work, action):
    return work.script(
        f"""
    def culprit():
        {action}
    if RANK == 1:
        culprit()
    step()
    """,
        join=True,
    )


@pytest.mark.parametrize(
    ("action", "words"),
    [
        pytest.param("time.sleep(999)", "has not reached the collective", marks=pytest.mark.core),
        ("import ctypes; ctypes.PyDLL(None).sleep(999)", "holding the GIL"),
        ("time.sleep(3); os.kill(os.getpid(), signal.SIGSTOP)", "is stopped"),
        ("dist.broadcast(torch.ones(4), 0)", "different collectives"),
        ("dist.recv(torch.ones(4), 0)", "different collectives"),
    ],
)
def test_the_rank_that_the_others_wait_for_is_named_with_its_stack(work, action, words):
    launch = work.run(3, HANG, stalls(work, action)).ends(124)
    assert (launch.report["status"], launch.blamed[::2]) == ("hung", ("hang", [1]))
    assert words in launch.fault["summary"]
    assert "in culprit" in launch.fault["detail"]
    assert launch.fault["detail"].count("Stack of ranks 0 and 2") == 1
    assert work.processes() == []


@pytest.mark.compiler
def test_a_hang_in_ddps_backward_pass(work):
    script = work.script(
        """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        for number in range(20):
            loss = model(torch.ones(4)).sum()
            if (RANK, number) == (2, 9):
                time.sleep(999)
            loss.backward()
    """,
        join=True,
    )
    assert work.run(3, HANG, script).ends(124).fault["ranks"] == [2]


def test_a_hang_in_a_subgroup_is_not_blamed_on_those_who_wait_behind_it(work):
    script = work.script(
        """
        low, high = dist.new_group([0, 1]), dist.new_group([2, 3])
        if RANK == 3:
            time.sleep(999)
        for _ in range(5 if RANK < 2 else 1):
            step(low if RANK < 2 else high)
        step()
    """,
        join=True,
    )
    assert work.run(4, HANG, script).ends(124).fault["ranks"] == [3]


def test_a_group_that_stalls_while_another_works_is_hung_unless_it_waits_for_that_one(work):
    script = work.script(
        """
        working, stalling = dist.new_group([0, 3]), dist.new_group([1, 2])
        for _ in range(70 * (RANK in (0, 3))):
            step(working), time.sleep(0.1)
        note("patient", step())
        if RANK == 1:
            time.sleep(999)
        while True:
            step(stalling if RANK == 2 else working), time.sleep(0.1)
    """,
        join=True,
    )
    assert work.run(4, HANG, script).ends(124).fault["ranks"] == [1]
    assert len(work.notes("patient")) == 4


@pytest.mark.parametrize(
    ("wait", "words"),
    [
        ("library.barrier_with_timeout(999, 'x')", "in barrier_with_timeout"),
        ("dist.irecv(torch.ones(1), RANK - 1 if RANK else 2).wait()", "have waited"),
    ],
)
def test_ranks_that_wait_outside_a_collective_are_bystanders(work, wait, words):
    script = work.script(f"import forgelaunch.dist as library\nif RANK == 1: time.sleep(999)\n{wait}", join=True)
    fault = work.run(3, HANG, script).ends(124).fault
    assert (fault["ranks"], words in fault["summary"]) == ([1], True)


def test_a_stall_in_finally_shows_its_error_and_a_notice_does_not_disarm_the_time_out(work):
    script = work.script(
        """
        signal.signal(signal.SIGUSR2, lambda *_: None)
        note("up")
        try:
            {}["key"] if RANK else step()
        finally:
            time.sleep(999)
    """,
        join=True,
    )
    launch = work.run(2, HANG, "--shutdown-timeout=2", script)
    work.await_notes(launch, "up", 2)
    launch.send(signal.SIGUSR2)
    assert launch.ends(124).fault["ranks"] == [1]
    assert "It is handling KeyError: 'key'" in launch.fault["detail"]


@pytest.mark.parametrize("join", ['torch.distributed.init_process_group("gloo")', "forgelaunch.dist.dist_init()"])
def test_a_rank_that_never_reaches_init_process_group(work, join):
    script = work.script(f"import torch, forgelaunch.dist\ntime.sleep(999) if RANK == 2 else {join}")
    launch = work.run(3, HANG, script).ends(124)
    assert launch.fault["ranks"] == [2]
    assert "has not reached init_process_group" in launch.err


@pytest.mark.parametrize("how", ["atexit.register(linger)", "threading.Thread(target=linger).start()"])
def test_a_rank_that_is_stuck_while_exiting(work, how):
    script = work.script(
        f"""
        import atexit, threading
        def linger():
            time.sleep(999)
        dist.destroy_process_group()
        if RANK == 1:
            {how}
    """,
        join=True,
    )
    launch = work.run(2, HANG, script).ends(124)
    assert launch.fault["ranks"] == [1]
    assert "stuck while exiting" in launch.err
    assert "in linger" in launch.fault["detail"]


def test_when_torchs_own_time_out_comes_first_the_absent_rank_is_blamed(work):
    script = work.script(
        """
        import datetime
        group = dist.new_group(timeout=datetime.timedelta(seconds=5))
        step(group)
        def absent():
            time.sleep(999)
        absent() if RANK == 2 else step(group)
    """,
        join=True,
    )
    launch = work.run(3, script).ends(1)
    assert launch.blamed[::2] == ("hang", [2])
    assert "in absent" in launch.fault["detail"]


def test_by_default_a_stall_is_warned_of_once_and_nothing_is_killed(work):
    launch = work.run(2, stalls(work, 'await_file("go"); time.sleep(4)'), env={"FORGELAUNCH_HANG_WARNING": "2"})
    launch.sees("in culprit")
    work.write("go", "")
    (warning,) = launch.ends(0).report["warnings"]
    assert (warning["kind"], warning["ranks"]) == ("hang", [1])


def test_a_stall_that_has_ended_does_not_use_up_the_warning(work):
    body = 'RANK == 1 and await_file("go"); step(); RANK == 0 and await_file("go on"); step()'
    launch = work.run(2, work.script(body, join=True), env={"FORGELAUNCH_HANG_WARNING": "2"})
    for number, name in enumerate(["go", "go on"], 1):
        launch.until(lambda number=number: launch.err.count("Nothing was stopped") == number)
        work.write(name, "")
    assert [each["ranks"] for each in launch.ends(0).report["warnings"]] == [[1], [0]]


@pytest.mark.parametrize(
    "body",
    [
        pytest.param("time.sleep(8)", id="no collectives"),
        pytest.param("JOIN\nfor _ in range(16): time.sleep(0.5 * RANK); step()", id="slow steps"),
        pytest.param(
            "JOIN\nfor _ in range(16): time.sleep(RANK / 2); [dist.recv, dist.send][RANK](torch.ones(1), 1 - RANK)",
            id="sends only",
        ),
        pytest.param("JOIN\nfor _ in range(90): time.sleep(0.1)", id="collectives outside c10d"),
        pytest.param(
            "JOIN\nimport threading\n"
            "thread = threading.Thread(target=lambda: [time.sleep(0.1) for _ in range(90)], daemon=True)\n"
            "thread.start(); thread.join()",
            id="the same in a thread",
        ),
        pytest.param(
            "JOIN\nimport ctypes\nprint('Watchdog caught collective operation timeout'); ctypes.PyDLL(None).sleep(3)",
            id="quoting the watchdog",
        ),
        pytest.param("JOIN\ndist.destroy_process_group(); time.sleep(8 * (RANK == 0))", id="saving at the end"),
    ],
)
def test_a_job_that_is_not_hung_is_left_alone(work, body):
    script = work.script(body.removeprefix("JOIN\n"), join=body.startswith("JOIN"))
    assert work.run(2, "--hang-timeout=5", script).ends(0).report["warnings"] == []


def test_a_rank_that_freezes_after_the_others_have_finished_is_named(work):
    script = work.script("import ctypes; dist.destroy_process_group(); RANK or ctypes.PyDLL(None).pause()", join=True)
    launch = work.run(2, HANG, script).ends(124)
    assert (launch.fault["ranks"], "before destroy_process_group" in launch.fault["fix"]) == ([0], True)


@pytest.mark.parametrize(
    "stall",
    [
        "time.sleep(999)",
        "torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.5\n"
        "list(torch.utils.data.DataLoader([999], num_workers=1, batch_size=None, collate_fn=time.sleep))",
    ],
    ids=["asleep", "in a DataLoader"],
)
def test_a_job_in_which_nothing_runs_is_hung_though_nobody_waits(work, stall):
    assert "no rank is in a collective" in work.run(2, HANG, work.script(stall, join=True)).ends(124).err


@pytest.mark.parametrize(
    ("arguments", "ranks", "words"),
    [
        ("skip --layout=pipeline", [1, 2], "rank 2 in recv from rank 1"),
        ("resize", [1], "262144 Float elements"),
    ],
)
def test_a_skipped_send_and_another_size_are_named_on_gloo_too(work, arguments, ranks, words):
    launch = work.run(3, HANG, FAULTY_JOB, "--backend=gloo", *arguments.split())
    launch.until(lambda: launch.process.poll())
    assert (launch.fault["ranks"], words in launch.fault["summary"]) == (ranks, True)


def test_the_watch_degrades_with_a_note_where_torch_lacks_its_api(work):
    script = work.script(
        """
        del torch._C._distributed_c10d._dump_fr_trace_json
        time.sleep(999) if RANK == 1 else step()
    """,
        join=True,
    )
    launch = work.run(2, HANG, script).ends(124)
    assert launch.fault["ranks"] == [1]
    assert "flight recorder is off or absent" in launch.err
