"""On other hosts too, the script outlives a node, its ssh and its scheduler's task."""

import signal

import pytest
from support import TRAINS_UNTIL_GO, own_processes

GLOO = "--backend=gloo"


@pytest.fixture
def over_ssh(work, make_lab):
    lab = make_lab(2)
    script = work.script(TRAINS_UNTIL_GO, join=True)
    launch = work.forgelaunch("run", "--hosts=node01,node02", "--shutdown-timeout=2", script, on=lab.on("login"))
    work.await_steps(launch, 3)
    return lab, launch


def ssh_to(work, host):
    return next(each for each in work.processes(f"-- {host}") if each.name() == "ssh")


@pytest.mark.fresh("launcher", "node")
def test_an_ssh_or_a_node_that_is_killed_or_stopped_costs_a_warning_and_no_line(work, over_ssh):
    _, launch = over_ssh
    blows = [
        lambda: ssh_to(work, "node01").kill(),
        lambda: ssh_to(work, "node02").suspend(),
        lambda: own_processes(work, 1)["node"].kill(),
    ]
    for count, blow in enumerate(blows, 1):
        blow()
        launch.until(lambda count=count: launch.err.count("warning:") == count)
        work.await_steps(launch, 5)
    work.finishes(launch, warnings=len(blows))


def test_a_host_that_cannot_be_dialled_again_for_a_while_goes_on_unwatched(work, over_ssh):
    lab, launch = over_ssh
    lab.run("node02", "nft", "add table ip f; add chain ip f i { type filter hook input priority 0; }")
    lab.run("node02", "nft", "add rule ip f i tcp dport 22 tcp flags == syn reject with tcp reset")
    ssh_to(work, "node02").kill()
    launch.until(lambda: any(path.stat().st_size for path in work.path.glob("home/**/unwatched-rank-1.log")))
    lab.run("node02", "nft", "delete table ip f")
    launch.sees("has started its node on node02")
    work.write("go", "")
    assert "unwatched-rank-1.log" in launch.ends(0).err
    work.await_no_process()


@pytest.mark.fresh("launcher")
@pytest.mark.parametrize("with_ssh", [False, True], ids=["alone", "with its ssh"])
def test_a_killed_launcher_leaves_no_orphan(work, over_ssh, with_ssh):
    _, launch = over_ssh
    clients = [ssh_to(work, host) for host in ("node01", "node02")] if with_ssh else []
    launch.send(signal.SIGSTOP)
    for process in (*clients, launch.process):
        process.kill()
    work.await_no_process()


@pytest.mark.fresh("launcher", "node")
@pytest.mark.parametrize("before", [[], ["srun"]], ids=["we call srun", "srun calls us"])
def test_under_slurm_a_node_and_then_its_task_may_die(work, make_slurm, before):
    lab = make_slurm(2).lab
    script = work.script(TRAINS_UNTIL_GO, join=True)
    launch = work.forgelaunch(
        "run", GLOO, "--nproc-per-node=1", script, on=[*lab.on("login"), "salloc", "-N2", *before]
    )
    work.await_steps(launch, 3)
    node = own_processes(work, 1)["node"]
    node.kill()
    launch.sees("has started its node on node02")
    on_host = set(lab.pids("node02"))
    min(
        (each for each in work.processes("forgelaunch.node") if each.pid in on_host), key=lambda each: each.num_fds()
    ).kill()
    launch.sees("task has been killed")
    work.await_steps(launch, 5)
    work.finishes(launch, warnings=2)
