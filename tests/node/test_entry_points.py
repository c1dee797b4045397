"""Console scripts, interpreters and wrappers after `run`."""

import sys

import pytest
from support import JOIN

# Otherwise a slow import on one rank would count towards --hang-timeout.
IMPORTED_BY_BOTH = """
import torch
note("imported")
await_file(f"imported.{1 - RANK}")
"""
LOOPS = """
note("up")
RANK == 1 and time.sleep(999)
step()
"""


def test_a_console_script_runs_warm_though_a_folder_has_its_name(work):
    body = "import json, sys\nAHEAD = 'torch' in sys.modules\nimport torch\nprint(json.dumps([sys.argv, AHEAD]))"
    path = work.path / work.program("bin/lm_eval", f"#!{sys.executable}\n{body}")
    work.write("lm_eval/__init__.py", "")
    launch = work.run(1, "lm_eval", "--tasks", "a", env={"PATH": f"{path.parent}:{work.environ['PATH']}"}).ends(0)
    assert launch.out == f'[["{path}", "--tasks", "a"], true]\n'


def test_a_hang_behind_a_wrapper_is_named_with_its_stack(work):
    work.customize("import os; os.environ['SITE'] = 'ran'")
    helper = "python -c 'import torch, time; time.sleep(999)' &"
    script = work.script(IMPORTED_BY_BOTH + JOIN + "assert os.environ['SITE'] == 'ran'" + LOOPS)
    wrapper = work.program("wrap.sh", f'#!/bin/bash\n[ $RANK = 1 ] && {helper}\npython "$@"\necho after')
    launch = work.run(2, "--hang-timeout=4", wrapper, script).ends(124)
    assert (launch.fault["ranks"], "time.sleep(999)" in launch.fault["detail"]) == ([1], True)
    assert "train.py" in launch.fault["detail"]
    work.await_no_process()


def test_what_a_wrapper_does_after_its_script_is_no_hang_and_the_script_can_sync_its_output(work):
    # The script never stands still, and it skips the interpreter's shutdown, which a busy machine makes long.
    script = work.script(
        IMPORTED_BY_BOTH + JOIN + "for _ in range(20):\n    step(), time.sleep(0.1), os.fsync(1)\nos._exit(0)"
    )
    launch = work.run(2, "--hang-timeout=4", "--no-python", "sh", "-c", f"python {script} && sleep 7").ends(0)
    assert [each for each in launch.report["warnings"] if each["kind"] == "watch"] == []


def test_a_script_behind_a_wrapper_that_is_stuck_in_its_shutdown_is_said_to_be_exiting(work):
    body = """
    for _ in range(20):
        step(), time.sleep(0.1)
    time.sleep(2 if RANK == 0 else 0)  # so rank 1 is last seen waiting for rank 0
    dist.barrier()
    class Stuck:
        def __del__(self, sleep=time.sleep):
            sleep(999)
    time.stuck = Stuck() if RANK == 1 else None
    """
    script = work.script(body, join=True)
    launch = work.run(2, "--hang-timeout=8", "--no-python", "sh", "-c", f"python {script}; true").ends(124)
    assert "stuck while exiting" in launch.fault["summary"]
    assert launch.fault["ranks"] == [1]
    assert "step()" not in launch.fault["detail"]


@pytest.mark.parametrize(
    ("line", "said"),
    [("sleep 999", "not watched"), ("python -I -c 'import torch, time; time.sleep(999)'", "cannot be watched")],
)
def test_ranks_that_cannot_be_watched_are_told_of(work, line, said):
    work.run(1, "--no-health", "--hang-timeout=5", "--no-python", "sh", "-c", line).sees(said)


def test_a_wrapper_that_gives_pythonpath_a_default_still_does(work):
    wrapper = work.program("wrap.sh", '#!/bin/sh\necho "${PYTHONPATH:-its own}"')
    assert work.run(1, "--no-health", wrapper, env={"PYTHONPATH": None}).ends(0).out == "its own\n"


def test_a_launch_without_run_names_it(work):
    for words in (["train.py", "--lr", "1"], ["--nproc_per_node=2", "train.py"]):
        assert f"forgelaunch run {' '.join(words)}" in work.forgelaunch(*words).ends(2).err
