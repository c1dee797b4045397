"""What Kubernetes does to launchers that start themselves, imitated in the lab."""

import signal

import pytest

STATIC = ["--nnodes=3", "--master-addr=node01"]
C10D = ["--nnodes=3", "--rdzv-backend=c10d", "--rdzv-endpoint=node01"]


@pytest.mark.fresh("launcher")
@pytest.mark.parametrize(
    ("flags", "restarted", "how"),
    [
        (STATIC, 1, "killed"),
        (STATIC, 1, "terminated"),
        (STATIC, 1, "vanished"),
        (STATIC, 0, "killed"),
        (C10D, 1, "killed"),
    ],
    ids=["killed", "terminated", "vanished", "the first", "c10d"],
)
def test_a_pod_that_restarts_during_the_join_takes_its_place_again(work, make_lab, flags, restarted, how):
    lab = make_lab(3)

    def start(rank):
        own = [f"--node-rank={rank}", f"--run-dir=run{rank}"]
        return work.forgelaunch("probe", "--quick", *flags, *own, on=lab.on(lab.nodes[rank]))

    pods = [start(0), start(1)]
    pods[0].sees(r"waiting for (node rank 2|1 node of 3)")
    pods[restarted].send({"killed": signal.SIGKILL, "terminated": signal.SIGTERM, "vanished": signal.SIGSTOP}[how])
    if how != "vanished":
        pods[restarted].process.wait()
    pods[restarted] = start(restarted)
    if restarted:
        pods[0].sees("node02 has left")
    pods.append(start(2))
    for pod in pods:
        assert sorted(node["host"] for node in pod.ends(0).report["nodes"]) == lab.nodes


def test_the_first_pod_leads_once_its_name_resolves(work, make_lab):
    lab = make_lab(2)
    flags = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=first.job:29400"]
    script = work.script("note('sum', step())", join=True)
    pods = [work.forgelaunch("run", *flags, script, on=lab.on(host)) for host in lab.nodes]
    for pod in pods:
        pod.sees("does not resolve")
    for host in lab.nodes:
        lab.run(host, "sh", "-c", "echo 10.77.0.1 first.job >>/etc/hosts")
    assert ([pod.ends(0).fault for pod in pods], work.notes("sum")) == ([None, None], {0: 2, 1: 2})
    work.await_no_process()
