"""Nodes that start themselves, with torchrun's flags."""

import json
import signal

import pytest
from support import TRAINS_UNTIL_GO, wait_for

STATIC = ["--nnodes=2", "--master-addr=node01", "--master-port=29555"]
ROUND = """
note(f"round{ATTEMPT}", step())
while not os.path.exists(f"finish{ATTEMPT}"):
    step()
    time.sleep(0.05)
"""


def on_each(work, lab, *arguments, ranks=None, **options):
    return [
        work.forgelaunch("run", *([f"--node-rank={ranks[i]}"] if ranks else []), *arguments, on=lab.on(host), **options)
        for i, host in enumerate(lab.nodes[: len(ranks) if ranks else None])
    ]


@pytest.mark.core
def test_static_flags_work_and_workers_see_the_given_port(work, make_lab):
    lab = make_lab(2)
    lab.do("loopname")
    script = work.script(
        """
        print(RANK, step(), os.environ["MASTER_PORT"])
        if (RANK, ATTEMPT) == (1, 0):
            sys.exit(1)
        step()
    """,
        join=True,
    )
    first, second = (launch.ends(0) for launch in on_each(work, lab, *STATIC, "--max-restarts=1", script, ranks=[0, 1]))
    assert (first.out, second.out) == ("0 2 29555\n" * 2, "[node02 rank 1] 1 2 29555\n" * 2)
    assert first.report["nodes"] == second.report["nodes"]


def test_every_node_gives_the_same_verdict(work, make_lab):
    lab = make_lab(2)
    script = work.script("sys.exit(9) if RANK == 1 else time.sleep(999)")
    launches = on_each(work, lab, "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node02", script)
    assert [launch.ends(9).blamed for launch in launches] == [("exit", ["node01"], [1])] * 2


def test_a_missing_node_is_named_while_waiting_and_at_the_end(work, make_lab):
    lab = make_lab(2)
    arguments = ["--nnodes=4", "--master-addr=node01", "--join-timeout=12", work.script("")]
    first, second = on_each(work, lab, *arguments, ranks=[0, 2])
    first.sees("waiting for node rank 1 and node rank 3")
    for launch in (first, second):
        assert "node rank 1, like node rank 3, did not arrive" in launch.ends(69).err


def test_a_node_without_a_first_node_says_so(work, make_lab):
    lab = make_lab(2)
    launch = work.forgelaunch(
        "probe", "--quick", *STATIC, "--node-rank=1", "--join-timeout=2", on=lab.on("node02")
    ).ends(69)
    assert launch.blamed == ("absent", ["node01"], [])


@pytest.mark.parametrize(("ranks", "claimants"), [([0, 1, 1], {"node02", "node03"}), ([0, 0], {"node01", "node02"})])
def test_two_nodes_that_claim_one_rank_are_named(work, make_lab, ranks, claimants):
    lab = make_lab(3)
    launches = on_each(work, lab, "--nnodes=3", "--master-addr=node01", work.script(""), ranks=ranks)
    assert all(set(launch.ends(2).fault["hosts"]) == claimants for launch in launches)


@pytest.mark.fresh("launcher")
def test_training_goes_on_while_either_launcher_is_stopped(work, make_lab):
    lab = make_lab(2)
    script = work.script(TRAINS_UNTIL_GO, join=True)
    launches = on_each(work, lab, *STATIC, "--heartbeat-timeout=2", script, ranks=[0, 1])
    work.await_steps(launches[0], 1)
    for launch in launches:
        launch.send(signal.SIGSTOP)
        work.await_steps(launch, 120)
        launch.send(signal.SIGCONT)
    work.write("go", "")
    assert [launch.ends(0).fault for launch in launches] == [None, None]


def test_a_follower_that_has_no_run_folder_or_that_leaves_harms_nothing(work, make_lab):
    lab = make_lab(3)
    flags = ["--nnodes=1:3", "--rdzv-backend=c10d", "--rdzv-endpoint=node01", "--rdzv-conf=last_call_timeout=0"]
    script = work.script('note(f"size{os.environ[\'WORLD_SIZE\']}-{ATTEMPT}"); await_file("go")')
    leader = work.forgelaunch("run", *flags, script, on=lab.on("node01"))
    work.await_notes(leader, "size1-0", 1)
    homeless = work.forgelaunch("run", *flags, "--run-dir=/dev/null/run", script, on=lab.on("node02"))
    work.await_notes(homeless, "size2-1", 2)
    leaving = work.forgelaunch("run", *flags, script, on=lab.on("node03"))
    work.await_notes(leaving, "size3-2", 3)
    leaving.send(signal.SIGTERM)
    leaving.ends(143)
    work.await_notes(leader, "size2-3", 2)
    assert ": running" in work.forgelaunch("status").ends(0).out
    work.write("go", "")
    assert "cannot be written" in homeless.ends(0).err
    leader.ends(0)


def test_when_the_coordinators_host_is_lost_the_rest_end_and_say_why(work, make_lab):
    lab = make_lab(2)
    script = work.script('note("up"); time.sleep(999)')
    _, second = on_each(work, lab, *STATIC, "--on-event=tee -a told", script, ranks=[0, 1])
    work.await_notes(second, "up", 2)
    lab.crash("node01")
    assert "coordinator on node01 was lost" in second.ends(69).err
    last = json.loads((work.path / "told").read_text().splitlines()[-1])
    assert (last["event"], last["run_id"], last["fault"]["kind"]) == ("ended", second.report["run_id"], "lost")
    work.await_no_process()


@pytest.mark.core
def test_an_elastic_job_takes_nodes_in_and_lets_them_go_despite_strangers(work, make_lab):
    lab = make_lab(3)
    script = work.script(ROUND, join=True)
    flags = [
        "--nnodes=1:3",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=node01:29444",
        "--rdzv-id=7",
        "--rdzv-conf=last_call_timeout=0",
    ]

    def start(host, token="right"):
        return work.forgelaunch("run", *flags, script, on=lab.on(host), env={"FORGELAUNCH_TOKEN": token})

    first = start("node01")
    assert work.await_notes(first, "round0", 1) == {0: 1}
    assert "FORGELAUNCH_TOKEN differs" in start("node03", "wrong").ends(2).err
    strangers = """
import os, socket, time
silent = [socket.create_connection(("node01", 29444)) for _ in range(20)]
for junk in (os.urandom(100_000), b"GET / HTTP/1.1\\r\\n\\r\\n", b'["Close",{}]\\n' * 9):
    with socket.create_connection(("node01", 29444)) as connection:
        connection.send(junk)
print("sent", flush=True)
time.sleep(999)
"""
    work.spawn(*lab.on("node03"), "python", "-c", strangers).sees("sent")
    second = start("node02")
    assert work.await_notes(first, "round1", 2) == {0: 2, 1: 2}
    second.send(signal.SIGTERM)
    second.ends(143)
    assert work.await_notes(first, "round2", 1) == {0: 1}
    work.write("finish2", "")
    assert [len(each["hosts"]) for each in first.ends(0).report["attempts"]] == [1, 2, 1]
    assert first.err.count("healthy: gloo") == 3


@pytest.mark.internal_error
def test_an_error_in_showing_output_costs_neither_launcher_its_job(work, make_lab):
    work.customize("from forgelaunch.launcher.console import Console\ndel Console.take")
    script = work.script('print("x" * (32 << 20)); note("done")')
    for launch in on_each(work, make_lab(2), *STATIC, "--no-health", script, ranks=[0, 1]):
        assert "no attribute 'take'" in launch.ends(0).err
    assert len(work.notes("done")) == 2


@pytest.mark.parametrize("strays_host", ["node01", "node02"])
def test_a_stray_second_node_0_is_refused_and_the_job_goes_on(work, make_lab, strays_host):
    lab, script = make_lab(2), work.script("step()", join=True)

    def node(host, rank):
        return work.run(1, "--nnodes=2", f"--node-rank={rank}", "--master-addr=10.77.0.1", script, on=lab.on(host))

    first = node("node01", 0)
    wait_for(lambda: ":29500" in work.spawn(*lab.on("node01"), "ss", "-ltn").ends(0).out)
    assert "both claim node rank 0" in node(strays_host, 0).ends(2).err
    node("node02", 1).ends(0)
    first.ends(0)


def test_a_job_whose_nodes_all_have_rank_0_ends_with_their_names(work, make_lab):
    flags = ["--nnodes=2", "--node-rank=0", "--master-addr=10.77.0.1", work.script("")]
    for launch in on_each(work, make_lab(2), *flags):
        assert launch.ends(2).fault["summary"] == "node01 and node02 both claim node rank 0."


def test_two_jobs_share_one_c10d_endpoint(work, make_lab):
    lab, script = make_lab(2), work.script('note(sys.argv[1], os.environ["WORLD_SIZE"]); await_file("go")')
    launches = []
    for job in "ab":
        flags = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node01", f"--rdzv-id={job}", "--no-health"]
        launches += on_each(work, lab, *flags, script, job, env={"FORGELAUNCH_TOKEN": "the same"})
        assert work.await_notes(launches[-1], job, 2) == {0: "2", 1: "2"}
    work.write("go", "")
    assert len({launch.ends(0).report["run_id"] for launch in launches}) == 2


def test_hosts_that_share_a_home_keep_a_stranger_out_and_those_that_share_none_still_meet(work, make_lab):
    lab, script = make_lab(3), work.script('note(sys.argv[1], os.environ["WORLD_SIZE"]); await_file("go")')
    flags = ["--nnodes=2:3", "--rdzv-backend=c10d", "--rdzv-conf=last_call_timeout=0", "--no-health"]

    def start(job, host, home):
        endpoint, variables = f"--rdzv-endpoint=node01:{job}", {"HOME": str(work.path / home)}
        return work.forgelaunch("run", *flags, endpoint, script, job, on=lab.on(host), env=variables)

    sharing = [start("29401", host, "home") for host in ("node01", "node02")]
    work.await_notes(sharing[0], "29401", 2)
    assert "shares no home folder" in start("29401", "node03", "stranger").ends(2).err
    assert (work.path / "home/.local/state/forgelaunch/token-1").stat().st_mode & 0o777 == 0o600
    apart = [start("29402", host, f"home of {host}") for host in ("node01", "node02")]
    work.await_notes(apart[0], "29402", 2)
    work.write("go", "")
    assert [len(launch.ends(0).report["attempts"]) for launch in (*sharing, *apart)] == [1] * 4


@pytest.mark.parametrize("meeting", [["--master-addr=node01"], []], ids=["watched", "left to torchrun"])
def test_nodes_meet_through_etcd(work, make_lab, meeting):
    lab, url = make_lab(2), "http://10.77.0.254:2379"
    etcd = ["etcd", "--enable-v2", f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
    work.spawn(*lab.on("login"), *etcd).sees("serving insecure client requests")
    flags = ["--nnodes=2", "--rdzv-backend=etcd", "--rdzv-endpoint=login:2379", "--rdzv-id=7", *meeting]
    script = work.script('note("sum", step()); dist.barrier(); dist.destroy_process_group()', join=True)
    first, second = (launch.ends(0) for launch in on_each(work, lab, *flags, script))
    assert (work.notes("sum"), "healthy" in first.err, "unwatched" in second.err) == (
        {0: 2, 1: 2},
        bool(meeting),
        not meeting,
    )
