"""Real Open MPI and MPICH. PBS, LSF and Grid Engine are imitated by their variables."""

import shutil

import pytest
from support import FORGELAUNCH, QUICK_PROBE

OPEN_MPI = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
OPEN_MPI += [word for name in ("PATH", "PYTHONPATH", "HOME", "FORGELAUNCH_REPORT") for word in ("-x", name)]
PLACE = """
names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
note("place", [os.uname().nodename, step(), *(int(os.environ[name]) for name in names)])
"""


@pytest.fixture(params=[OPEN_MPI, ["mpirun.mpich"]], ids=["Open MPI", "MPICH"])
def mpirun(request):
    if not shutil.which(request.param[0]):
        pytest.skip(f"it needs {request.param[0]}")
    return request.param


@pytest.mark.fresh("launcher")
def test_uneven_tasks_form_one_job_of_one_worker_each(work, make_lab, mpirun):
    lab = make_lab(2)
    # node02's only task would have a worker for each GPU, and leads though it is not rank 0.
    run = ["env", "CUDA_VISIBLE_DEVICES=0,1", FORGELAUNCH, "run", "--backend=gloo", "--master-addr=node02"]
    script = work.script(PLACE + "sys.exit(7 if RANK == 1 else 0)", join=True)
    launch = work.spawn(*lab.on("login"), *mpirun, "-n", "3", "-host", "node01:2,node02:1", *run, script).ends(7)
    assert work.notes("place") == {
        0: ["node01", 3, 0, 2, 0, 2],
        1: ["node01", 3, 1, 2, 0, 2],
        2: ["node02", 3, 0, 1, 1, 2],
    }
    # A slow stop names the cause once more, before the verdict.
    assert (launch.err.count("healthy:"), launch.err.count("failed: Rank 1 on node01 exited with status 7")) == (1, 1)
    work.await_no_process()


@pytest.mark.fresh("launcher")
def test_tasks_meet_at_the_schedulers_first_host_and_are_refused_with_no_address(work, make_slurm, mpirun):
    slurm = make_slurm(2)
    (work.path / "no-ssh/ssh").unlink()
    two = [*mpirun, "-n", "2", "-host", "node01,node02"]
    slurm.ends(
        slurm.batch(["-N2", "--gpus-per-node=2"], " ".join([*two, QUICK_PROBE]).replace("-x FORGELAUNCH_REPORT", ""))
    )
    assert (list(slurm.workers()), slurm.output().count("starting the nodes")) == (["node01", "node02"], 1)

    node01 = slurm.lab.on("node01")
    for flags, said in (([], "give --master-addr"), (["--master-addr=node01", "--nnodes=3"], "contradicts mpirun")):
        assert said in work.spawn(*node01, *two, *QUICK_PROBE.split(), *flags).ends(2).err

    # PBS keeps its file on the first host alone.
    work.write("pbs/nodes", "node01\nnode01\nnode02\nnode02\n")
    slurm.lab.run("node02", "mount", "-t", "tmpfs", "own", str(work.path / "pbs"))
    work.spawn(*node01, *two, "env", f"PBS_NODEFILE={work.path}/pbs/nodes", *QUICK_PROBE.split()).ends(0)
    assert list(slurm.workers()) == ["node01", "node02"]


def test_an_allocations_hosts_are_used_once_each(work, make_lab):
    lab = make_lab(2)
    allocations = [
        {"PBS_NODEFILE": work.write("pbs", "node01\n" * 32 + "node02\n" * 32)},
        {"LSB_MCPU_HOSTS": "node01 32 node02 32 "},
        {"PE_HOSTFILE": work.write("pe", "node01 32 all.q@node01 UNDEFINED\nnode02 32 all.q@node02 UNDEFINED\n")},
    ]
    for env in allocations:
        nodes = work.forgelaunch("probe", "--quick", on=lab.on("node01"), env=env).ends(0).report["nodes"]
        assert [(node["host"], node["workers"]) for node in nodes] == [("node01", 1), ("node02", 1)]
