"""Batch scripts, salloc and srun, on real SLURM."""

import json
import signal
import time

import psutil
import pytest
from lab.slurmkit import GLOO, ON_BOTH_VERSIONS, WHERE
from support import EXAMPLE, FORGELAUNCH, ROOT, TRAINS_UNTIL_GO, weights


def test_the_shipped_batch_script_runs_a_worker_for_each_gpu(work, make_slurm):
    slurm = make_slurm(2)
    slurm.lab.do("decoy")
    job = slurm.submit(
        str(ROOT / "examples/batch.sbatch"), "--backend=gloo", work.script(WHERE + 'await_file("go")', join=True)
    )
    slurm.until(lambda: len(work.notes("where")) == 8)
    assert (slurm.report(job)["status"], len(slurm.report(job)["ranks"])) == ("running", 8)
    work.write("go", "")
    slurm.ends(job)
    assert work.notes("where") == {rank: [f"node0{1 + rank // 4}", 8, rank % 4, "0,1,2,3"] for rank in range(8)}
    work.await_no_process()


@pytest.mark.parametrize(
    ("flags", "line", "expected"),
    [
        (["-N2", "-n3", "--gpus-per-task=1"], "", [("node01", 0, "0,1"), ("node01", 1, "0,1"), ("node02", 0, "0")]),
        (["-N2", "--gres=gpu:1"], "srun", [("node01", 0, "0"), ("node02", 0, "0")]),
        (["-N2", "-n3", "--gpus-per-task=1"], "srun", [("node01", 0, "0"), ("node01", 0, "1"), ("node02", 0, "0")]),
        (["-N2", "--gres=gpu:2"], "srun -N1 -n1 -w node02", [("node02", 0, "0,1"), ("node02", 1, "0,1")]),
    ],
    ids=["bare", "a task a node", "a bound task a GPU", "a smaller step"],
)
def test_every_gpu_gets_one_worker(work, make_slurm, flags, line, expected):
    slurm = make_slurm(2)
    slurm.ends(slurm.batch(flags, f"{line} forgelaunch run {GLOO} {work.script(WHERE)}"))
    seen = work.notes("where")
    assert [(host, local, gpus) for host, _, local, gpus in map(seen.get, range(len(seen)))] == expected
    assert {size for _, size, _, _ in seen.values()} == {len(expected)}
    assert slurm.output().count("healthy:") == 1


@ON_BOTH_VERSIONS
def test_the_shipped_srun_script_never_squares_the_workers(work, make_slurm, version):
    slurm = make_slurm(2, version)
    small = ["--ntasks-per-node=2", "--gpus-per-node=2"]
    job = slurm.submit(*small, str(ROOT / "examples/srun.sbatch"), GLOO, "--nproc-per-node=2", work.script(WHERE))
    slurm.ends(job)
    assert work.notes("where") == {rank: [f"node0{1 + rank // 2}", 4, rank % 2, "0,1"] for rank in range(4)}
    assert [(node["host"], node["workers"]) for node in slurm.report(job)["nodes"]] == [("node01", 2), ("node02", 2)]


def test_salloc_arrays_sharing_nodes_and_heterogeneous_jobs(work, make_slurm):
    slurm = make_slurm(2)
    login = slurm.lab.on("login")
    assert len(work.spawn(*login, "salloc", "-N2", FORGELAUNCH, "probe", "--quick").ends(0).report["nodes"]) == 2
    refused = work.spawn(*login, "salloc", "-N1", ":", "-N1", FORGELAUNCH, "probe", "--quick").ends(2)
    assert "heterogeneous" in refused.err
    alone = work.spawn(*login, "salloc", "-N2", FORGELAUNCH, "probe", "--quick", "--master-addr=node01").ends(0)
    assert "Only this one of the allocation's 2 nodes" in alone.err
    assert "heterogeneous" in work.spawn(*login, "srun", "-N1", FORGELAUNCH, "probe", ":", "-N1", "true").ends(2).err

    meet = "touch in.$SLURM_ARRAY_TASK_ID; until [ -e in.0 -a -e in.1 ]; do sleep 0.1; done"
    job = slurm.batch(
        ["-N2", "--array=0-1"], f"{meet}; srun forgelaunch probe --quick --run-dir run$SLURM_ARRAY_TASK_ID"
    )
    for task in (0, 1):
        slurm.ends(f"{job}_{task}")
        assert len(slurm.report(f"{job}_{task}")["nodes"]) == 2
    assert slurm.report(slurm.show(f"{job}_0")["JobId"])["slurm_job_id"] == f"{job}_0"


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda lab: lab.do("mtu", "node03"), ("host", ["node03"])),
        (lambda lab: lab.do("cut", "node01", "node03"), ("link", ["node01", "node03"])),
        (lambda lab: lab.crash("node03"), ("host", ["node03"])),
    ],
    ids=["MTU", "link", "crash"],
)
def test_a_node_that_srun_cannot_reach_is_named_and_the_others_are_checked(work, make_slurm, damage, expected):
    slurm = make_slurm(4)
    slurm.batch(
        ["-N4"],
        "touch started; until [ -e go ]; do sleep 0.1; done; forgelaunch probe --quick --report r.json; echo status $?",
    )
    slurm.until((work.path / "started").exists)
    damage(slurm.lab)
    work.write("go", "")
    slurm.until(lambda: "status 69" in slurm.output())
    report = json.loads((work.path / "r.json").read_text())
    assert ([(each["kind"], each["hosts"]) for each in report["faults"]], report["links_checked"]) == ([expected], 6)


def test_a_lost_node_does_not_end_the_step_when_there_is_a_spare(work, make_slurm):
    slurm = make_slurm(3)
    script = work.script('note(f"on{ATTEMPT}", os.uname().nodename); ATTEMPT or time.sleep(999)')
    job = slurm.batch(["-N3", "--no-kill"], f"forgelaunch run --spares=1 {script}")
    slurm.until(lambda: len(work.notes("on0")) == 2)
    slurm.do("scontrol", "update", "NodeName=node02", "State=DOWN", "Reason=test")
    slurm.ends(job)
    assert work.notes("on1") == {0: "node01", 1: "node03"}


@pytest.mark.fresh("launcher", "node")
@pytest.mark.parametrize(
    ("version", "nodes", "line", "ways"),
    [
        ("24.11", 2, "exec", [["--batch"], [], ["--full"]]),
        ("22.05", 2, "exec", [["--batch"], [], ["--full"]]),
        ("24.11", 2, "srun", [[]]),
        ("24.11", 1, "exec", [["--batch"], ["--full"]]),
    ],
)
def test_a_notice_reaches_each_rank_once_however_it_is_sent(work, make_slurm, version, nodes, line, ways):
    slurm = make_slurm(nodes, version)
    script = work.script("""
        got, pid = [], os.getpid()
        def count(*_):
            got.append(1)
            note(f"got{len(got)}" if os.getpid() == pid else "child")
        signal.signal(signal.SIGUSR1, count)
        child = os.fork() or time.sleep(999)
        note("up")
        await_file("go")
        time.sleep(2)
        note("total", len(got))
    """)
    job = slurm.batch([f"-N{nodes}"], f"{line} forgelaunch run --nproc-per-node={2 // nodes} {script}")
    slurm.until(lambda: len(work.notes("up")) == 2)
    for number, way in enumerate(ways, 1):
        time.sleep(2)  # any sooner, and it would count as a copy of the one before
        slurm.do("scancel", "--signal=USR1", *way, job)
        slurm.until(lambda number=number: len(work.notes(f"got{number}")) == 2)
    work.write("go", "")
    slurm.ends(job)
    assert (work.notes("total"), work.notes("child")) == (dict.fromkeys((0, 1), len(ways)), {})


@pytest.mark.fresh
@pytest.mark.parametrize("line", ["exec", "srun"])
def test_nothing_trains_while_the_job_is_suspended_and_it_then_finishes(work, make_slurm, line):
    slurm = make_slurm(2)
    script = work.script('note("pid", os.getpid())\n' + TRAINS_UNTIL_GO, join=True)
    limits = "--heartbeat-timeout=4 --orphan-timeout=8 --hang-timeout=6"
    job = slurm.batch(["-N2"], f"{line} forgelaunch run {limits} {script}")
    slurm.until(lambda: len(work.notes("step")) == 2)
    slurm.do("scontrol", "suspend", job)
    slurm.until(lambda: all(psutil.Process(pid).status() == "stopped" for pid in work.notes("pid").values()))
    steps = work.notes("step")
    time.sleep(12)  # longer than each of the limits
    assert work.notes("step") == steps
    slurm.do("scontrol", "resume", job)
    slurm.until(lambda: work.notes("step")[0] > steps[0] + 100)
    work.write("go", "")
    slurm.ends(job)


@pytest.mark.compiler
def test_a_time_limit_ends_in_a_checkpoint_a_requeue_and_the_same_weights(work, make_slurm):
    slurm, options = make_slurm(2), ["--steps=400", "--save-every=1000"]
    work.run(2, EXAMPLE, *options, "--checkpoint=calm.pt").ends(0)
    script = work.script("""
        import runpy
        from torch.optim.optimizer import register_optimizer_step_post_hook
        if "SLURM_RESTART_COUNT" not in os.environ:
            register_optimizer_step_post_hook(lambda *_: (note("training"), time.sleep(0.5)))
        example = runpy.run_path(sys.argv.pop(1), run_name="__main__")
    """)
    batch = [str(ROOT / "examples/requeue.sbatch"), "--backend=gloo", script, EXAMPLE, *options]
    batch += ["--checkpoint=upset.pt"]
    job = slurm.submit("--gpus-per-node=1", *batch)
    slurm.until(lambda: len(work.notes("training")) == 2)
    slurm.do("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # so SLURM's own warning is due
    slurm.until(lambda: slurm.show(job)["Restarts"] == "1")
    assert slurm.report(job)["exit_code"] == 75
    slurm.do("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    slurm.ends(job)
    assert (slurm.show(job)["Restarts"], slurm.output().count("resuming after step")) == ("1", 1)
    assert weights(work.path / "upset.pt") == weights(work.path / "calm.pt")


def test_only_the_warned_array_task_is_requeued_and_only_so_often(work, make_slurm):
    slurm = make_slurm(1)
    script = work.script("""
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0) if TASK == "1" else note("ignored"))
        TASK = os.environ["SLURM_ARRAY_TASK_ID"]
        note(f"up{TASK}-{os.environ.get('SLURM_RESTART_COUNT', 0)}")
        time.sleep(999)
    """)
    job = slurm.batch(["--array=0-1", "--requeue"], f"exec forgelaunch run --requeue --max-requeues=1 {script}")
    slurm.until(lambda: work.notes("up0-0"))
    for turn in (0, 1):
        slurm.until(lambda turn=turn: work.notes(f"up1-{turn}"))
        slurm.do("scancel", "--batch", "--signal=USR1", f"{job}_1")
    slurm.ends(f"{job}_1", "FAILED")
    assert (slurm.show(f"{job}_1")["ExitCode"], slurm.show(f"{job}_1")["Restarts"]) == ("75:0", "1")

    # Not even after a warning does scancel requeue.
    slurm.do("scancel", "--batch", "--signal=USR1", f"{job}_0")
    slurm.until(lambda: work.notes("ignored"))
    slurm.do("scancel", f"{job}_0")
    slurm.ends(f"{job}_0", "CANCELLED")
    assert (slurm.show(f"{job}_0")["Restarts"], slurm.report(f"{job}_0")["exit_code"]) == ("0", 128 + signal.SIGTERM)
    work.await_no_process()


@ON_BOTH_VERSIONS
def test_a_job_that_fails_the_health_check_is_requeued_without_the_bad_node(work, make_slurm, version):
    slurm = make_slurm(3, version)
    work.sabotage("os.uname().nodename == 'node02'", "os.abort()")
    job = slurm.batch(["-N2", "--requeue"], f"exec forgelaunch run --requeue {work.script(WHERE)}")
    slurm.ends(job)
    assert (slurm.show(job)["ExcNodeList"], [each[0] for _, each in sorted(work.notes("where").items())]) == (
        "node02",
        ["node01", "node03"],
    )
    assert "preempted" not in slurm.output()


@pytest.mark.fresh("launcher", "node")
@pytest.mark.parametrize(("line", "step", "code"), [("exec", ".0", 128 + signal.SIGKILL), ("srun", "", 143)])
def test_scancel_leaves_a_whole_report(work, make_slurm, line, step, code):
    slurm = make_slurm(2)
    script = work.script('note("up"); time.sleep(999)')
    job = slurm.batch(["-N2"], f"{line} forgelaunch run --report=r.json {script}")
    slurm.until(lambda: len(work.notes("up")) == 2)
    slurm.do("scancel", job + step)
    slurm.ends(job, "FAILED" if step else "CANCELLED")
    report = json.loads((work.path / "r.json").read_text())
    assert (report["status"], report["exit_code"], len(report["nodes"])) == ("interrupted", code, 2)


@pytest.mark.fresh("launcher", "node")
def test_a_warning_that_comes_before_the_nodes_can_catch_it_blames_none_of_them(work, make_slurm):
    slurm = make_slurm(2)
    work.customize(
        """
        import os, signal
        if "SLURM_STEP_ID" in os.environ:
            os.kill(os.getpid(), signal.SIGUSR1)
        """,
    )
    job = slurm.batch(["-N2", "--requeue"], f"exec forgelaunch run --requeue {work.script('')}")
    slurm.until(lambda: "is requeued" in slurm.output())
    assert slurm.show(job)["ExcNodeList"] == "(null)"
