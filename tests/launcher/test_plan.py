"""Where a job runs, for each mix of flags and surroundings."""

from dataclasses import replace

import pytest

from forgelaunch.cli import arguments
from forgelaunch.errors import BadInput
from forgelaunch.launcher import accelerate, launch, plan
from forgelaunch.protocol.local import Entry
from forgelaunch.settings import hostfile, layers
from forgelaunch.settings.hostfile import Host
from forgelaunch.starters import surroundings

ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "SLURMD_NODENAME": "n1"}
ONE_NODE = ALLOCATION | {"SLURM_JOB_NODELIST": "n1"}
TWO_MACHINES = accelerate.AccelerateConfig({"A": "1"}, 8, 2, 1, "first", 1234, "static", None, False)


def step(tasks, hosts="n[1-2]"):
    names = {"STEP_ID": "0", "STEP_NODELIST": hosts, "STEP_TASKS_PER_NODE": tasks, "NODEID": "0", "LOCALID": "0"}
    return ALLOCATION | {f"SLURM_{name}": value for name, value in names.items()}


def mpi(size, local_size):
    names = {"SIZE": size, "RANK": 0, "LOCAL_SIZE": local_size, "LOCAL_RANK": 0}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in names.items()}


def make(flags, environ, config=None):
    around = surroundings.detect(environ)
    resolved = layers.resolve(arguments.split(flags.split()).flags, None, environ)
    resolved = accelerate.with_config(resolved, config, around)
    resolved, chosen = accelerate.with_workers(resolved, config, plan.make(resolved.settings, around, environ))
    return resolved.settings, chosen


@pytest.mark.parametrize(
    ("flags", "environ", "way", "nodes"),
    [
        ("", ALLOCATION, "srun", 2),
        ("", ONE_NODE, "local", 1),
        ("--nnodes=1", ALLOCATION, "local", 1),
        ("--exclude=n1", ALLOCATION, "srun", 1),
        ("--srun-arg=--container-image=x", ONE_NODE, "srun", 1),
        ("", {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1"}, "srun", 1),
        ("--hosts=N1.site,n2", ALLOCATION, "srun", 2),
        ("--hosts=n1,other", ALLOCATION, "ssh", 2),
        ("", step("2(x2)"), "self", 4),
        ("--standalone --nproc-per-node=4", step("2", "n1"), "local", 1),
        ("--nnodes=2 --node-rank=1 --master-addr=n1", step("1(x2)") | {"SLURM_HET_SIZE": "2"}, "self", 2),
        ("--nnodes=1 --node-rank=1 --rdzv-backend=c10d", {}, "local", 1),
        ("--nproc-per-node=npu", {}, "local", 1),
        ("", step("1(x2)") | mpi(8, 4), "self", 8),
        ("", step("1(x2)") | {"PMI_RANK": "0", "PMI_SIZE": "2"}, "self", 2),
        ("--master-addr=a --nnodes=1", mpi(2, 1), "self", 2),
        ("", mpi(1, 1), "local", 1),
        ("--nnodes=2 --node-rank=1 --master-addr=a --nproc-per-node=8", mpi(16, 8), "self", 2),
        ("--nnodes=1:4 --rdzv-backend=c10d --rdzv-endpoint=a", mpi(2, 1), "self", 4),
        ("--nnodes=1", {"PBS_NODEFILE": "/nowhere", "PBS_NODENUM": "1"}, "local", 1),
        ("--nnodes=1", step("1(x2)") | {"SLURM_HET_SIZE": "2"}, "local", 1),
        ("", {"LSB_HOSTS": "a a a b b b"}, "ssh", 2),
        ("", {"LSB_MCPU_HOSTS": "localhost 8"}, "local", 1),
        ("--standalone", {"PBS_NODEFILE": "/nowhere"}, "local", 1),
        ("--nnodes=2 --rdzv-backend=etcd --rdzv-endpoint=etcd:2379 --master-addr=a", {}, "self", 2),
    ],
)
def test_the_way_and_the_size(flags, environ, way, nodes):
    _, chosen = make(flags, environ)
    assert (chosen.way, chosen.most) == (way, nodes)


@pytest.mark.parametrize(
    ("flags", "environ", "said"),
    [
        ("", mpi(4, 2), "give --master-addr"),
        ("", {"LSB_HOSTS": "a b", "LSF_PM_TASKID": "1"}, "each task would start"),
        ("--nnodes=1 --node-rank=0", mpi(2, 1), "give --master-addr"),
        ("--master-addr=localhost", mpi(4, 2), "several hosts"),
        ("--hosts=a,b", mpi(2, 1), "under mpirun"),
        ("--master-addr=a --nproc-per-node=8", mpi(4, 2), "contradicts mpirun's 2 tasks"),
        ("", mpi(2, 3), "do not fit together"),
        ("", {"PBS_NODEFILE": "/nowhere"}, "gives no hosts"),
        (
            "",
            {"PET_NNODES": "1:64", "PET_RDZV_BACKEND": "etcd", "PET_RDZV_ENDPOINT": "etcd:2379"},
            "Use --rdzv-backend c10d",
        ),
        ("--num_processes=3", ALLOCATION, "cannot be spread over 2 nodes"),
        ("--num_processes=8", step("2(x2)"), "of 1 each"),
        ("--gpu_ids=0,1", {}, "use CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_would_run_twice_or_too_small_is_refused(flags, environ, said):
    with pytest.raises(BadInput, match=said):
        make(flags, environ)


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        ("", 300),
        ("--hosts=a,b --master-addr=a", 300),
        ("--nnodes=2 --master-addr=a", 900),
        ("--nnodes=2 --master-addr=a --rdzv-conf=timeout=60", 60),
        ("--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=a --rdzv-conf=timeout=60", 900),
        ("--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=a --rdzv-conf=join_timeout=60", 60),
    ],
)
def test_nodes_are_waited_for_as_long_as_by_torchrun(flags, seconds):
    assert make(flags, {})[0].join_timeout == seconds


def test_localhost_names_the_one_host_of_a_local_job():
    (host,) = hostfile.select([Host("Node01")], "localhost:0,1", None, is_local=True)
    assert (host.name, host.devices) == ("Node01", (0, 1))


def test_srun_arguments_keep_their_order_repeats_and_commas():
    settings, _ = make("--srun-arg -p --srun-arg b", ALLOCATION | {"FORGELAUNCH_SRUN_ARG": "--mounts=a,b -p 'x y'"})
    assert settings.srun_arg == ("--mounts=a,b", "-p", "x y", "-p", "b")


def test_accelerates_machines_count_only_where_nothing_else_places_the_job():
    settings, chosen = make("", {}, TWO_MACHINES)
    meeting = chosen.meeting
    assert (settings.nproc_per_node, meeting.rank, meeting.address, meeting.ports) == ("4", 1, "first", (1234,))
    assert make("--machine_rank=0 --env=A=2", step("1(x2)"), TWO_MACHINES)[0].env == {"A": "2"}
    assert make("", step("1(x2)"), TWO_MACHINES)[1].meeting.rank == 0
    assert make("--num_processes=4", ALLOCATION, TWO_MACHINES)[0].nproc_per_node == "2"

    settings, chosen = make("", ALLOCATION, replace(TWO_MACHINES, num_machines=1))
    assert (chosen.way, chosen.most, settings.nproc_per_node) == ("srun", 2, "8")
    assert "and so 16 workers" in chosen.notes[0].summary


def test_stock_torchrun_gets_the_flags_that_were_given_and_no_job_that_needs_more(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4")
    resolved = layers.resolve({"nnodes": "2:3", "rdzv_backend": "etcd"}, None, {})
    words = launch._torchrun_command(resolved, Entry("script", "train.py", ("--lr", "1")))
    assert words[3:] == ["--nnodes=2:3", "--rdzv-backend=etcd", "--nproc-per-node=2", "train.py", "--lr", "1"]
    assert launch.can_hand_over(resolved.settings)
    assert not launch.can_hand_over(layers.resolve({"mixed_precision": "bf16"}, None, {}).settings)
