"""NCCL jobs over ssh on two lab hosts, with emulated GPUs."""

import pytest
from support import EXAMPLE, FAULTY_JOB

pytestmark = pytest.mark.emulated


@pytest.fixture
def lab(make_lab):
    return make_lab(2)


@pytest.fixture
def run(work, emulated, lab):
    flags = ["--hosts=node[01-02]:2", "--forward-env=LD_PRELOAD", "--forward-env=FAKEGPU_*"]
    return lambda *arguments, **options: work.forgelaunch("run", *flags, *arguments, on=lab.on("login"), **options)


@pytest.mark.compiler
def test_the_example_trains_past_decoys_and_sockets_beside_rdma_are_warned_of(lab, run):
    lab.do("decoy")
    port = "/sys/class/infiniband/mlx5_0/ports/1"
    lab.run("node02", "sh", "-ec", f"mount -t tmpfs class /sys/class; mkdir -p {port}; echo '4: ACTIVE' >{port}/state")
    launch = run(EXAMPLE, "--steps=100").ends(0)
    first, *_, last = (float(line.split()[-1]) for line in launch.out.splitlines() if " loss " in line)
    assert last < first / 4
    assert "(4 ranks on 2 nodes, fab0, over Socket and P2P)" in launch.err
    assert [each["hosts"] for each in launch.report["warnings"] if each["kind"] == "transport"] == [["node02"]]


def test_a_cut_link_is_named_when_torchs_watchdog_fires_first(work, lab, run):
    endless = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "9999000"}
    launch = run(FAULTY_JOB, "mark", "--rank=0", "--step=2", "--steps=99999999", "--timeout=8", env=endless)
    launch.until(lambda: (work.path / "struck.0").exists())
    lab.do("cut", "node01", "node02")
    assert launch.ends(69).blamed == ("link", ["node01", "node02"], [])


def test_a_rank_that_leaves_is_named_and_not_the_peers_that_lose_it(run):
    launch = run(FAULTY_JOB, "leave", "--rank=3")
    launch.until(lambda: launch.process.poll())
    assert launch.blamed == ("early-exit", ["node02"], [3])
