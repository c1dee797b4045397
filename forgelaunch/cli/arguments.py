"""Where our options end and the script's arguments begin, with the flags of torchrun, accelerate and DeepSpeed."""

import os
import re
import shlex
import shutil
from dataclasses import dataclass, field
from typing import Any

from forgelaunch.errors import BadInput
from forgelaunch.settings.kinds import SWITCH
from forgelaunch.settings.schema import OPTIONS, flag
from forgelaunch.text import masked_arguments

ALIASES = {
    "num_gpus": "nproc_per_node",
    "num_accelerators": "nproc_per_node",
    "num_nodes": "nnodes",
    "num_machines": "nnodes",
    "machine_rank": "node_rank",
    "main_process_ip": "master_addr",
    "main_process_port": "master_port",
}
AS_TORCHRUN = "as-torchrun"
"""The command that `forgelaunch wrap` puts in place of torchrun."""
SHORT_ALIASES = {"-H": "hostfile", "-i": "include", "-e": "exclude"}
ALWAYS_SO = ("multi_gpu", "no_local_rank", "same_network", "no_ssh_check", "force_multi", "quiet")
"""Switches that ask for what forgelaunch does anyway."""
_ACCELERATES_DEFAULTS = {
    r"dynamo_backend": "no",
    r"dynamo_mode": "default",
    r"gpu_ids": "all",
    r"main_training_function": "main",
    r"deepspeed_multinode_launcher": "pdsh",
    r"offload_(optimizer|param)_device": "none",
    r"(megatron_lm_)?gradient_clipping": "1.0",
    r"num_cpu_threads_per_process|gradient_accumulation_steps": "1",
    r"fsdp_version|megatron_lm_[tp]p_degree|parallelism_config_\w+_size": "1",
    r"fsdp_sharding_strategy": "full_shard",
    r"fsdp_min_num_params": "100000000",
    r"fsdp_(reshard_after_forward|use_orig_params|cpu_ram_efficient_loading|sync_module_states)": "true",
    r"fsdp_(offload_params|forward_prefetch|activation_checkpointing\w*)": "false",
}
_DEFAULTS = _ACCELERATES_DEFAULTS | {r"ssh_port": "22", r"launcher": "pdsh", r"nproc_per_node|nnodes": "-1"}
"""Batch scripts often spell these out. They then ask for nothing, unless accelerate's file says otherwise."""
_ADVICE = {
    r"cpu": "use --backend gloo",
    r"debug": "use --env ACCELERATE_DEBUG_MODE=true for accelerate's checks, or --debug-rank for a debugger",
    r"gpu_ids": "use CUDA_VISIBLE_DEVICES, or --include HOST:0,1",
    r"num_cpu_threads_per_process": "use --env OMP_NUM_THREADS=N",
    r"no_ssh": "give --nnodes, --node-rank and --master-addr on each node",
    r"ssh_port": "put the port in ~/.ssh/config",
    r"launcher(_args)?": "leave it out: forgelaunch uses ssh, or srun in an allocation, and runs under mpirun",
    r"bind_cores_to_rank|enable_cpu_affinity": "use --numa-binding",
    r"(use_(fsdp|deepspeed|megatron_lm|parallelism_config)|(fsdp|deepspeed|megatron_lm|parallelism_config|dynamo|fp8"
    r"|zero3?|offload|gradient)_\w+)": "put it in accelerate's YAML, and name that with --config_file",
}

_SHORT = {option.short: name for name, option in OPTIONS.items() if option.short} | SHORT_ALIASES
_RUN_SWITCHES = {"dry_run", *(name for name, option in OPTIONS.items() if option.kind is SWITCH)}
_RUN_VALUES = {"config", *OPTIONS} - _RUN_SWITCHES
_OTHER_WORDS = {
    **dict.fromkeys(("ps", "ls", "list"), "status --list"),
    "kill": "stop",
    "cancel": "stop",
    "tail": "logs",
}
_TYPERS_VALUES = {"timeout", "write_hostfile", "print_completion"}


def _look_up(name: str, by_pattern: dict[str, str]) -> str:
    """Empty if no pattern fits the flag `name`."""
    return next((text for pattern, text in by_pattern.items() if re.fullmatch(pattern, name)), "")


@dataclass
class Line:
    options: list[str] = field(default_factory=list)
    """Each in its usual spelling."""
    flags: dict[str, Any] = field(default_factory=dict)
    understood: bool = True
    """Whether `flags` holds all of `options`."""
    rest: list[str] = field(default_factory=list)
    """The script and its arguments."""


def split(words: list[str]) -> Line:
    line, for_accelerate = Line(rest=list(words)), []
    while line.rest and line.rest[0].startswith("-") and line.rest[0] != "-":
        word = line.rest.pop(0)
        if word == "--":
            break
        spelling, equals, value = word.partition("=")
        name = _name(spelling)
        if name in ALWAYS_SO:
            continue
        given = value if equals or not line.rest else line.rest[0]
        if given and given.lower() == _look_up(name, _DEFAULTS):
            line.rest = line.rest if equals else line.rest[1:]
            for_accelerate += [f"--{name}={given}"] if _look_up(name, _ACCELERATES_DEFAULTS) else []
            continue
        if name not in OPTIONS and (advice := _look_up(name, _ADVICE)):
            raise BadInput(f"forgelaunch has no {spelling}; {advice}")
        if name in _RUN_VALUES | _TYPERS_VALUES and not equals and line.rest:
            equals, value = "=", line.rest.pop(0)
        line.options.append(flag(name) + equals + value if name else word)
        if name in _RUN_SWITCHES and not equals:
            line.flags[name] = True
        elif name in _RUN_VALUES and equals:
            repeatable = name in OPTIONS and (OPTIONS[name].kind.many or OPTIONS[name].table)
            line.flags[name] = [*line.flags.get(name, []), value] if repeatable else value
        else:
            line.understood = False
    has_file = "config_file" in line.flags or os.environ.get("FORGELAUNCH_CONFIG_FILE")
    for each in for_accelerate if has_file else ():
        line.options.append(f"--accelerate-arg={each}")
        line.flags.setdefault("accelerate_arg", []).append(each)
    if line.rest[1:2] == ["--"]:  # torchrun's parser takes this one for its own
        del line.rest[1]
    return line


def refuse_without_command(words: list[str]) -> None:
    if words and words[0] in _OTHER_WORDS and not os.path.exists(words[0]):
        raise BadInput(f"there is no command {words[0]}; did you mean `forgelaunch {_OTHER_WORDS[words[0]]}`?")
    if _lacks_command(words):
        meant = shlex.join(masked_arguments(words[1:] if words[0] == "launch" else words))
        raise BadInput(f"a command comes first; to start a job, type: forgelaunch run {meant}")


def _lacks_command(words: list[str]) -> bool:
    """Whether `words` are those of a launch, with `run` left out."""
    if not words or words[0] in (
        "run",
        "probe",
        "status",
        "logs",
        "stop",
        "hosts",
        "config",
        "warm",
        "wait",
        "report",
        "explain",
        "wrap",
    ):
        return False
    if words[0].startswith("-"):
        name = _name(words[0].partition("=")[0])
        return name in (*OPTIONS, *ALWAYS_SO) or bool(_look_up(name, _DEFAULTS))
    return (
        words[0] == "launch"
        or "/" in words[0]
        or "." in words[0]
        or os.path.exists(words[0])
        or bool(shutil.which(words[0]))
    )


def _name(spelling: str) -> str:
    """As argparse does for torchrun: either spelling, or any start that fits only one of its flags."""
    if not spelling.startswith("--"):
        return _SHORT.get(spelling, "")
    name = spelling[2:].replace("-", "_")
    name = ALIASES.get(name, name)
    fitting = [each for each, option in OPTIONS.items() if option.torchrun and each.startswith(name)]
    if name in OPTIONS or not fitting:
        return name
    if len(fitting) > 1:
        raise BadInput(f"{spelling} could be any of {', '.join(map(flag, fitting))}")
    return fitting[0]
