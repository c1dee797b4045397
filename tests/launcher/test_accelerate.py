"""accelerate's YAML, beside the real command, and DeepSpeed's file of variables."""

import json
import socket

import pytest
from support import BIN

from forgelaunch.errors import BadInput
from forgelaunch.launcher import accelerate
from forgelaunch.settings.schema import Settings

FSDP = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: fp16
num_processes: 2
dynamo_config: {dynamo_backend: EAGER}
fsdp_config: {fsdp_version: 2, fsdp_auto_wrap_policy: SIZE_BASED_WRAP, fsdp_min_num_params: 1000}
"""
DEEPSPEED = """
distributed_type: DEEPSPEED
mixed_precision: bf16
num_machines: 2
num_processes: 16
deepspeed_config: {zero_stage: 3, gradient_accumulation_steps: 4, deepspeed_hostfile: hosts}
"""
SEEN = """
prefixes = ("ACCELERATE_", "FSDP_", "OMP_", "WORLD_SIZE", "LOCAL_")
note(sys.argv[1], {name: value for name, value in os.environ.items() if name.startswith(prefixes)})
"""


def test_the_script_sees_what_accelerate_launch_gives_it(work):
    work.write("accelerate.py", "raise ImportError('the working folder is not for accelerate to import from')")
    flags, script = (
        ["--config_file", work.write("fsdp.yaml", FSDP), "--mixed_precision=bf16"],
        work.script("import torch" + SEEN),
    )
    with socket.create_server(("", 0)) as listener:
        port = f"--main_process_port={listener.getsockname()[1]}"
    work.spawn(BIN / "accelerate", "launch", *flags, port, script, "theirs").ends(0)
    report = work.forgelaunch("run", *flags, script, "ours").ends(0).report
    assert work.notes("ours") == work.notes("theirs")
    assert {"FSDP_MIN_NUM_PARAMS": "1000", "ACCELERATE_MIXED_PRECISION": "bf16"}.items() < work.notes("ours")[1].items()
    assert report["nodes"][0]["start"] == "warm"


def test_a_deepspeed_config_gives_its_variables_and_hosts(work):
    work.write("hosts", "a slots=8\nb slots=8")
    launch = work.forgelaunch("run", "--dry-run", "--config-file", work.write("ds.yaml", DEEPSPEED), work.script(""))
    assert [(node["host"], node["workers"]) for node in launch.ends(0).report["nodes"]] == [("a", 8), ("b", 8)]
    rows = [line.split()[:2] for line in launch.out.splitlines()]
    assert ["ACCELERATE_DEEPSPEED_ZERO_STAGE", "3"] in rows
    assert ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4"] in rows


@pytest.mark.parametrize("key", ["deepspeed_exclusion_filter: b", "deepspeed_inclusion_filter: a@c"])
def test_accelerates_host_filters_apply(work, key):
    work.write("hosts", "a slots=8\nb slots=8\nc slots=8")
    config = work.write("ds.yaml", DEEPSPEED.replace("zero_stage", f"{key}, zero_stage"))
    defaults = ["--dynamo_backend=no", "--gpu_ids", "all"]
    launch = work.forgelaunch("run", "--dry-run", "--config-file", config, *defaults, work.script(""))
    assert [node["host"] for node in launch.ends(0).report["nodes"]] == ["a", "c"]


@pytest.mark.parametrize("flags", [[], ["--hostfile=hosts", "--num_processes=11"]])
def test_a_filter_of_slots_leaves_the_other_slots_in_use(work, flags):
    work.write("hosts", "a slots=4\nb slots=4\nc slots=4")
    config = work.write("ds.yaml", DEEPSPEED.replace("zero_stage", "deepspeed_exclusion_filter: 'b:0', zero_stage"))
    launch = work.forgelaunch("run", "--dry-run", "--config-file", config, *flags, work.script("")).ends(0)
    assert [node["workers"] for node in launch.report["nodes"]] == [4, 3, 4]


def test_a_filter_may_speak_of_hosts_that_the_user_has_not_named(work):
    config = work.write("ds.yaml", DEEPSPEED.replace("zero_stage", "deepspeed_exclusion_filter: b@x, zero_stage"))
    launch = work.forgelaunch("run", "--dry-run", "--config-file", config, "--hosts=a:8,b:8,c:8", work.script(""))
    assert [node["host"] for node in launch.ends(0).report["nodes"]] == ["a", "c"]


def test_a_filter_applies_to_a_host_file_that_is_a_pipe(work):
    config = work.write("ds.yaml", DEEPSPEED.replace("zero_stage", "deepspeed_exclusion_filter: b, zero_stage"))
    command = f"forgelaunch run --dry-run --config-file {config} --hostfile <(printf 'a\\nb\\nc') {work.script('')}"
    assert [node["host"] for node in work.spawn("bash", "-c", command).ends(0).report["nodes"]] == ["a", "c"]


def test_a_flag_that_spells_out_a_default_beats_the_file(work):
    work.write("hosts", "a slots=8\nb slots=8")
    defaults = ["--gradient_accumulation_steps", "1", "--fsdp_version=1", "--num_gpus", "-1", "--quiet"]
    config = work.write("ds.yaml", DEEPSPEED)
    launch = work.forgelaunch("run", "--dry-run", *defaults, "--config-file", config, work.script("")).ends(0)
    assert ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1"] in [line.split()[:2] for line in launch.out.splitlines()]


def test_a_file_that_accelerate_refuses_is_refused_in_its_words(work):
    path = work.path / work.write("bad.yaml", "distributed_type: FSDP\nnum_proceses: 2")
    with pytest.raises(BadInput, match=r"^accelerate refuses .*bad.yaml: ValueError: .*unknown keys.*num_proceses"):
        accelerate.read(Settings(config_file=str(path)))


def test_deepspeeds_variables_and_flags_are_taken(work):
    work.write("home/.deepspeed_env", "A=home\nB=home")
    work.write(".deepspeed_env", "# a comment\r\nexport B='two words'  # why\r\nC=c\r\nnonsense\r\n")
    script = work.script(
        'note("seen", [os.environ[name] for name in (*"AB", "WORLD_SIZE", "ACCELERATE_MIXED_PRECISION")])'
    )
    flags = ["--num_gpus", "2", "--num_nodes=1", "--no_local_rank", "--mixed_precision", "bf16", "--no-health"]
    launch = work.forgelaunch("run", *flags, script).ends(0)
    assert work.notes("seen")[1] == ["home", "two words", "2", "bf16"]
    assert "Setting B and C for the workers" in launch.err
    assert "at line 4" in launch.err
    assert "--config_file" in work.forgelaunch("run", "--zero_stage=3", script).ends(2).err
    shown = json.loads(work.forgelaunch("config", "--json", "--machine_rank=1").ends(0).out)
    assert (shown["node_rank"]["value"], shown["join_timeout"]["value"]) == (1, 900)
