"""SLURM as sites have it: each way of asking for GPUs, shells, nested jobs, odd names and firewalls."""

import json
import re
import subprocess

import pytest
from lab.slurmkit import GLOO, ON_BOTH_VERSIONS, WHERE
from support import FORGELAUNCH, QUICK_PROBE

# With the GPUs of both hosts together. How SLURM spreads them depends on its version.
WAYS_TO_ASK = {
    "--gres=gpu:3": 6,
    "--gpus-per-node=2 --cpus-per-gpu=2": 4,
    "--gpus-per-socket=2 --sockets-per-node=1": 4,
    "--gres=gpu:2 --gpu-bind=single:1 --exclusive": 8,
    "--ntasks-per-node=4 --gpus-per-task=1": 8,
    "--ntasks=3 --gpus-per-task=1": 3,
    "--ntasks=4 --ntasks-per-gpu=1": 4,
    "--gpus=5 --mem-per-gpu=100": 5,
    "--gpus=8": 8,
}


def on_both(first, second):
    return {"node01": first, "node02": second}


def on_terminal(work, lab, command):
    return work.spawn(*lab.on("login"), "script", "-qec", command, "/dev/null", stdin=subprocess.PIPE)


def typed(work, lab, command, *lines):
    """Types `lines` into the shell that `command` starts."""
    launch = on_terminal(work, lab, command)
    launch.sees("@node01")
    with launch.process.stdin as keyboard:
        keyboard.write(f"{'; '.join(lines)}; exit\n".encode())
        keyboard.flush()
        return launch.ends(0)


@ON_BOTH_VERSIONS
def test_every_way_of_asking_for_gpus_gives_a_worker_for_each(work, make_slurm, version):
    slurm = make_slurm(2, version)
    ways = WAYS_TO_ASK | ({"--ntasks=4 --tres-per-task=gres/gpu:1": 4} if version == "24.11" else {})
    for number, way in enumerate(ways):
        last = slurm.batch(["-N2", "--dependency=singleton", *way.split()], f"{QUICK_PROBE} --report={number}.json")
    slurm.ends(last)
    assert {way: sum(slurm.workers(f"{number}.json").values()) for number, way in enumerate(ways)} == ways
    found = []
    for host in slurm.lab.nodes:
        salloc = ["salloc", "-N2", "--gpus=5", *QUICK_PROBE.split(), f"--hosts={host}.cluster.example"]
        work.spawn(*slurm.lab.on("login"), *salloc).ends(0)
        found.append(slurm.workers()[host])
    assert sum(found) == 5


@ON_BOTH_VERSIONS
def test_a_step_gets_the_gpus_of_both_sockets_and_shares_them_if_another_step_holds_them(work, make_slurm, version):
    slurm, through_srun = make_slurm(1, version), f"{QUICK_PROBE} --srun-arg=--quiet"
    slurm.ends(slurm.batch(["--gres=gpu:4", "-c8"], f"srun --overlap printenv CUDA_VISIBLE_DEVICES; {through_srun}"))
    assert (slurm.output().split()[0], slurm.workers()) == ("0,1", {"node01": 4})
    holds = "srun sh -c 'touch held; exec sleep 999' & until [ -e held ]; do sleep 0.1; done"
    slurm.ends(slurm.batch(["--gres=gpu:2"], f"{holds}; {through_srun}"))
    assert slurm.workers() == {"node01": 2}


def test_a_node_with_fewer_gpus_than_granted_is_a_fault_unless_that_was_asked_for(work, make_slurm):
    slurm = make_slurm(2)
    work.program("bad/srun", '#!/bin/bash\nexec /usr/bin/srun "${@/--gres=gpu:4/--gres=gpu:1}"')
    work.program("no-scontrol/scontrol", "#!/bin/sh\necho down; exit 1")
    salloc = [*slurm.lab.on("login"), "salloc", "-N2", "--ntasks-per-node=4", "--gpus-per-task=1", *QUICK_PROBE.split()]

    def with_folder(name):
        return {"PATH": f"{work.path / name}:{work.environ['PATH']}"}

    assert " has 4 GPUs from SLURM, but" in work.spawn(*salloc, env=with_folder("bad")).ends(69).err
    assert "stay idle" in work.spawn(*salloc, "--srun-arg=--gres=gpu:2").ends(0).err
    assert slurm.workers() == on_both(2, 2)
    assert "scontrol does not say" in work.spawn(*salloc, env=with_folder("no-scontrol")).ends(0).err
    assert slurm.workers() == on_both(4, 4)
    slurm.ends(
        slurm.batch(["-N2", "--ntasks-per-node=4", "--gpus-per-task=1"], f"srun -n2 --ntasks-per-node=1 {QUICK_PROBE}")
    )
    assert "The job has 4 GPUs on node01, and this step has 1" in slurm.output()
    one_task = ["salloc", "-N1", "-n4", "--gpus-per-task=1", "srun", "-n1", *QUICK_PROBE.split()]
    assert "this step has 1 of them" in work.spawn(*slurm.lab.on("login"), *one_task).ends(0).err


@pytest.mark.fresh("launcher")
@ON_BOTH_VERSIONS
def test_a_pty_shell_gets_the_gpus_that_its_own_step_holds(work, make_slurm, version):
    slurm = make_slurm(2, version)
    for flags, gpus in {"-N1 --gpus=2": 2, "-N2 --gpus-per-node=2": 4, "-N2 --gpus=5": 5}.items():
        typed(work, slurm.lab, f"srun {flags} --pty bash", QUICK_PROBE)
        assert sum(slurm.workers().values()) == gpus


@pytest.mark.fresh("launcher")
def test_a_terminals_variables_do_not_make_the_job_run_twice(work, make_slurm):
    slurm = make_slurm(2)
    nested = f"srun {QUICK_PROBE} --report=nested.json --run-dir=run$RANDOM"
    submitted = f"sbatch -N2 --gpus-per-node=2 -o job-%j.out --wrap 'srun {QUICK_PROBE} --report=submitted.json'"
    shell = typed(work, slurm.lab, "salloc -N2 --gpus-per-node=2", QUICK_PROBE, nested, submitted)
    assert (slurm.workers(), slurm.workers("nested.json")) == (on_both(2, 2), on_both(2, 2))
    assert (shell.out + shell.err).count("starting the nodes") == 2
    slurm.ends(re.search(r"Submitted batch job (\d+)", shell.out)[1])
    assert (len(slurm.workers("submitted.json")), slurm.output().count("starting the nodes")) == (2, 1)

    on_terminal(work, slurm.lab, f"srun -N2 --pty {QUICK_PROBE}").ends(0)
    assert len(slurm.workers()) == 2


@ON_BOTH_VERSIONS
def test_a_job_that_is_made_from_inside_a_step_gets_all_its_nodes(work, make_slurm, version):
    slurm = make_slurm(2, version)
    of_an_mpirun = ["PMI_SIZE=4", "PMI_RANK=0", "MPI_LOCALNRANKS=4", "MPI_LOCALRANKID=0"]
    outer = ["srun", "-N1", "--mem-per-cpu=100", "env", *of_an_mpirun]
    for line in (QUICK_PROBE, f"exec {QUICK_PROBE}"):
        script = work.write("job.sh", f"#!/bin/bash\n{line}\n")
        slurm.ends(slurm.do(*outer, "sbatch", "--parsable", "-N2", "--mem=200", "--output=job-%j.out", script))
        assert len(slurm.workers()) == 2
    slurm.do(*outer[:3], "salloc", "-N2", *QUICK_PROBE.split())
    assert len(slurm.workers()) == 2
    slurm.ends(slurm.batch(["-N2"], f"srun -N1 -n1 bash -c '{QUICK_PROBE}; true'"))
    assert "Only one of the allocation's 2 nodes is used" in slurm.output()


def test_one_node_needs_no_srun_and_several_say_where_to_put_it(work, make_slurm):
    slurm = make_slurm(2)
    bare = f"PATH=/nowhere {FORGELAUNCH}"
    slurm.ends(slurm.batch(["--gpus=2"], f"{bare} run --requeue {GLOO} {work.script(WHERE)}"))
    assert work.notes("where") == {rank: ["node01", 2, rank, "0,1"] for rank in range(2)}
    assert re.search(r"cannot be requeued: scontrol fails.*healthy", slurm.output(), re.S)
    slurm.ends(slurm.batch(["--gpus=2"], f"CUDA_VISIBLE_DEVICES=1 {bare} probe --quick"))
    assert "has 2 GPUs from SLURM, but the job sees only 1" in slurm.output()
    slurm.ends(slurm.batch(["-N2"], f"{bare} probe --quick"), "FAILED")
    assert "put srun outside it" in slurm.output()


@ON_BOTH_VERSIONS
def test_the_script_sees_the_variables_of_the_users_own_srun(work, make_slurm, version):
    slurm = make_slurm(2, version)
    dump = work.program("dump", '#!/bin/bash\nenv -0 >"$1.$SLURMD_NODENAME"')
    flags = ["-N2", "--ntasks-per-node=1", "--job-name=my job", "--cpus-per-task=4", "--gpus-per-task=1", "--mem=900"]
    lines = f"srun ./{dump} theirs; forgelaunch run --backend=gloo --no-health ./{dump} ours"
    slurm.ends(slurm.batch(flags, f"export SRUN_CPUS_PER_TASK=4; {lines}"))
    theirs, ours = (
        dict(pair.partition("=")[::2] for pair in (work.path / f"{name}.node02").read_text().split("\0"))
        for name in ("theirs", "ours")
    )
    of_the_step = re.compile(r".*(STEP_?ID|_PORT|_PID|_BIND.*|DISTRIBUTION)|SRUN_.*|PYTHONPATH|SHLVL|_")
    assert {name: ours.get(name) for name in theirs if not of_the_step.fullmatch(name)} == {
        name: value for name, value in theirs.items() if not of_the_step.fullmatch(name)
    }
    assert (ours["SLURM_CPUS_PER_TASK"], ours["SLURM_JOB_NAME"]) == ("4", "my job")


def test_tasks_meet_though_slurms_names_do_not_resolve(work, make_slurm):
    slurm = make_slurm(2)
    for host in slurm.lab.nodes:
        slurm.lab.run(host, "sh", "-c", "echo 127.0.0.1 localhost >/etc/hosts")
    login, bare = slurm.lab.on("login"), f"env PATH=/nowhere {FORGELAUNCH} probe --quick".split()
    torchtitans = ["--nnodes=2", "--rdzv_backend=c10d", "--rdzv_endpoint=10.77.0.1:29500"]
    for command in (["srun", "-N2", *bare, *torchtitans], ["salloc", "-N2", FORGELAUNCH, "probe", "--quick"]):
        assert len(work.spawn(*login, *command).ends(0).report["nodes"]) == 2
    slurm.ends(slurm.batch(["-N2"], f"srun {' '.join(bare)}"))  # the address that srun runs on
    job = work.spawn(*login, "srun", "-N2", FORGELAUNCH, "run", GLOO, work.script("note('sum', step())", join=True))
    assert (job.ends(0).fault, work.notes("sum")) == (None, {0: 2, 1: 2})


def test_a_login_node_is_called_on_a_port_that_its_firewall_allows(work, make_slurm):
    slurm = make_slurm(2)
    slurm.lab.run("login", "sh", "-c", "echo SrunPortRange=61000-61100 >>/etc/slurm/slurm.conf")
    slurm.do("scontrol", "reconfigure")
    slurm.until(lambda: "61000" in slurm.do("sh", "-c", "scontrol show config || true"))
    rules = "add table ip f; add chain ip f i { type filter hook input priority 0; }; add rule ip f i iif fab0 "
    slurm.lab.run("login", "nft", rules + "tcp flags == syn tcp dport != { 6817, 7000, 61000-61100 } drop")
    for flags in ([], ["--launcher-port=7000"]):
        work.spawn(*slurm.lab.on("login"), "salloc", "-N2", *QUICK_PROBE.split(), *flags).ends(0)
        assert len(slurm.workers()) == 2


def test_a_step_that_has_to_wait_says_what_srun_says(work, make_slurm):
    slurm = make_slurm(2)
    work.program("slow/srun", "#!/bin/sh\necho 'srun: Requested nodes are busy' >&2; exec sleep 999")
    slurm.ends(slurm.batch(["-N2"], f"PATH=slow:$PATH {QUICK_PROBE} --join-timeout=4"), "FAILED")
    assert re.search(r"waiting for node01 and node02.*nodes are busy", slurm.output())
    assert "nodes are busy" in json.loads((work.path / "r.json").read_text())["fault"]["detail"]


@pytest.mark.parametrize(("nodes", "restarts", "why"), [(2, "0", "every node has"), (1, "1", "same way on other")])
def test_a_fault_that_all_nodes_share_does_not_exclude_them_all(work, make_slurm, nodes, restarts, why):
    slurm = make_slurm(2)
    line = f"exec forgelaunch run --requeue --backend=nccl {work.script('')}"  # on GPUs, with a torch that sees none
    job = slurm.batch([f"-N{nodes}", "--gpus-per-node=1", "--requeue"], line)
    slurm.ends(job, "FAILED")
    assert (slurm.show(job)["Restarts"], slurm.show(job)["ExitCode"]) == (restarts, "69:0")
    assert why in slurm.output()


def test_a_job_that_cannot_be_requeued_is_told_while_it_runs(work, make_slurm):
    slurm = make_slurm(1)
    job = slurm.batch(["--no-requeue"], "exec forgelaunch run --requeue --no-health --no-python sleep 999")
    slurm.until(lambda: f"scontrol update JobId={job} Requeue=1" in slurm.output())
    assert slurm.show(job)["JobState"] == "RUNNING"


@pytest.mark.parametrize("flags", [[], ["--no-kill"]], ids=["plain", "no-kill"])
def test_when_the_batch_host_dies_the_workers_end_and_slurm_requeues_unless_told_not_to_kill(work, make_slurm, flags):
    slurm = make_slurm(4)  # one to spare, in case SLURM drains the node that has the orphaned step
    script = work.script("""
        note(f"run{os.environ.get('SLURM_RESTART_COUNT', 0)}", os.uname().nodename)
        "SLURM_RESTART_COUNT" in os.environ or time.sleep(999)
    """)
    job = slurm.batch(["-N2", "--requeue", *flags], f"exec forgelaunch run --no-health {script}")
    slurm.until(lambda: len(work.notes("run0")) == 2)
    slurm.lab.crash("node01")
    work.await_no_process()
    slurm.do("scontrol", "update", "NodeName=node01", "State=DOWN", "Reason=test")
    if flags:
        assert (slurm.show(job)["JobState"], slurm.show(job)["NodeList"]) == ("RUNNING", "node02")
    else:
        slurm.ends(job)
        assert len(set(work.notes("run1").values()) - {"node01"}) == 2
