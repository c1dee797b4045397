"""`forgelaunch wrap`."""

import sys

import pytest
from support import BIN, FORGELAUNCH

SEES = 'note("seen", [os.environ["WORLD_SIZE"], sys.argv[1:], "FORGELAUNCH_HOSTFILE" in os.environ])'
CALLS = {
    "as torchtitan does": (
        'torchrun --nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint="localhost:0" --local-ranks-filter 0 '
        '--role rank --tee 3 -m train "$@"'
    ),
    "after activating an environment": f'PATH={BIN}:$PATH\nexec torchrun --nproc-per-node 2 train.py "$@"',
    "with a path of its own": 'PYTHONPATH=$OWN torchrun --standalone --nproc-per-node 2 train.py "$@"',
    "as a module": 'python -u -m torch.distributed.run --nproc-per-node 2 train.py "$@"',
    "from Python": """python -c 'import subprocess, sys; subprocess.run(["torchrun", *sys.argv[1:]], check=True)' \\
        --nproc-per-node 2 train.py "$@\"""",
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_way_of_calling_torchrun_becomes_a_run(work, call):
    work.script(SEES)
    variables = {"FORGELAUNCH_NAME": "wrapped", "OWN": work.environ["PYTHONPATH"]}
    launch = work.forgelaunch(
        "wrap", "./" + work.program("run.sh", f"#!/bin/bash\n{call}\n"), "a b", "--help", env=variables
    )
    assert launch.ends(0).report["name"] == "wrapped"
    assert work.notes("seen") == {rank: ["2", ["a b", "--help"], True] for rank in (0, 1)}


def test_a_torchrun_that_a_worker_calls_is_stock_and_the_status_passes_through(work):
    work.write("inner.py", "import os; print('inner', 'FORGELAUNCH_WRAP' in os.environ, os.getppid())")
    script = work.script("""
        os.system("env -u TORCHELASTIC_USE_AGENT_STORE torchrun --standalone inner.py")
        note("paths", [os.environ["PATH"], os.environ["PYTHONPATH"]])
        sys.exit(7)
    """)
    launch = work.forgelaunch("wrap", "sh", "-c", f"torchrun {script}").ends(7)
    assert (launch.err.count("healthy"), "inner False" in launch.out) == (1, True)
    assert work.notes("paths") == {0: [work.environ["PATH"], work.environ["PYTHONPATH"]]}


def test_in_an_allocation_it_has_torchruns_one_node_and_one_worker(work, make_slurm):
    slurm = make_slurm(2)
    line = f"FORGELAUNCH_BACKEND=gloo {FORGELAUNCH} wrap torchrun {work.script(SEES)}"
    slurm.ends(slurm.batch(["-N2", "--gpus-per-node=2"], line))
    assert work.notes("seen") == {0: ["1", [], True]}


def test_other_interpreters_are_left_as_they_were_and_a_missing_command_is_refused(work):
    code = "import sys, sitecustomize; print(sitecustomize.__file__, sys.path)"
    assert (
        work.forgelaunch("wrap", sys.executable, "-c", code).ends(0).out
        == work.spawn(sys.executable, "-c", code).ends(0).out
    )
    assert "there is no program ./absent.sh" in work.forgelaunch("wrap", "./absent.sh").ends(2).err
