import pytest

from forgelaunch.starters import slurm, slurm_environment
from forgelaunch.starters.slurm import Grant
from forgelaunch.starters.slurm_environment import Place, SlurmTask

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_TASKS_PER_NODE": "1(x2)"}
BATCH = JOB | {"SLURMD_NODENAME": "n1", "SLURM_PROCID": "0"}
STEP = BATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "n[1-2]", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
STALE = STEP | {"SLURM_STEP_NODELIST": "n1", "SLURM_STEP_TASKS_PER_NODE": "1"}
PTY = {"SLURM_PTY_PORT": "4000"}


@pytest.mark.parametrize(
    ("environ", "task", "place"),
    [
        (JOB, None, Place.OUTSIDE),
        (BATCH, SlurmTask(), Place.BATCH_SCRIPT),
        (BATCH | {"SLURM_STEP_ID": "-5"}, SlurmTask(), Place.BATCH_SCRIPT),
        (STEP, None, Place.TASK),
        (STEP, SlurmTask(), Place.TASK),
        (STEP, SlurmTask(job="7", step="0", has_job_control=True), Place.TASK),
        (STEP | PTY, SlurmTask(job="7", step="0"), Place.TASK),
        (STEP | PTY, SlurmTask(job="7", step="0", has_job_control=True), Place.PTY_SHELL),
        (STEP | PTY, SlurmTask(has_job_control=True), Place.PTY_SHELL),
        (STALE | PTY | {"SLURM_STEP_ID": "4294967290"}, SlurmTask(job="7", step="interactive"), Place.INTERACTIVE_STEP),
        (STEP | PTY, SlurmTask(job="7", step="batch"), Place.BATCH_SCRIPT),
        (STEP, SlurmTask(runs_batch_script=True), Place.BATCH_SCRIPT),
        (STALE, SlurmTask(), Place.BATCH_SCRIPT),
        (STEP | {"SLURM_STEP_NODELIST": "old[1-2]"}, SlurmTask(), Place.BATCH_SCRIPT),
        (STALE, SlurmTask(job="7", step="0"), Place.TASK),
        (STALE | {"SLURM_PROCID": "1"}, SlurmTask(), Place.TASK),
        (STALE, SlurmTask(job="6", step="0"), Place.OUTSIDE),
    ],
)
def test_the_kernel_overrules_inherited_variables(environ, task, place):
    assert slurm_environment.decide_place(environ, task) is place


@pytest.mark.parametrize("spelling", ["gres/gpu:a100:2,gres/scratch:10G", "gres:gpu:a100:2,gres:scratch:10G"])
def test_a_grant_is_read_in_each_versions_spelling(spelling):
    shown = f"  Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=gpu:a100:4(IDX:0,1-3),scratch(CNT:10)\n  TresPerNode={spelling}\n"
    grant = slurm.read_grant(shown)
    assert grant == Grant({"n1": 4, "n2": 4}, ("gpu:a100:2", "scratch:10G"))
    assert slurm.claim_gpus(grant, ["n1", "n2"]) == ["--gres=gpu:4,scratch:10G", "--overlap"]


@pytest.mark.parametrize(
    ("environ", "flag"),
    [
        ({"SLURM_GPUS": "a100:5"}, "--gpus=5"),
        ({"SLURM_NTASKS": "4", "SLURM_GPUS_PER_TASK": "2"}, "--gpus=8"),
        ({"SLURM_NTASKS": "4", "SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=2"}, "--gpus=8"),
        ({"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_GPU": "2"}, "--gpus=2"),
        ({"SLURM_NTASKS": "4", "SLURM_TRES_PER_TASK": "cpu=4"}, "--overlap"),
    ],
)
def test_without_scontrol_the_variables_give_the_claim(environ, flag):
    assert slurm.claim_by_variables(environ) == [flag]


def test_only_flags_that_choose_gpus_take_the_place_of_our_claim():
    flags = [
        "--gres=gpu:1",
        "--gres=none",
        "-G2",
        "--gpus-per-node=1",
        "--gres-flags=allow-task-sharing",
        "--gpu-bind=none",
    ]
    assert [slurm.chooses_gpus([flag]) for flag in flags] == [True] * 4 + [False] * 2
