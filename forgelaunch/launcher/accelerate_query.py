"""Asks accelerate what `accelerate launch ARGUMENTS` would give a script, and prints that as one line of JSON.

The job's interpreter gets this file as text, so it imports nothing of forgelaunch's.
"""

import json
import os
import sys
from argparse import Namespace
from typing import Any

if __name__ == "__main__" and sys.path[:1] == [""]:
    del sys.path[0]  # the user's folder, whose modules `accelerate launch` would not see

_LAYOUT = ("num_processes", "num_machines", "machine_rank", "main_process_ip", "main_process_port", "rdzv_backend")


def main() -> None:
    from accelerate.commands import launch
    from accelerate.commands.config.config_args import load_config_from_file

    arguments = launch.launch_command_parser().parse_args([*sys.argv[1:], "script.py"])
    config = load_config_from_file(arguments.config_file)
    if config.compute_environment != "LOCAL_MACHINE" or config.distributed_type == "XLA":
        raise ValueError("it is for SageMaker or a TPU, where forgelaunch cannot start a job")
    layout = {name: getattr(config, name) for name in _LAYOUT}
    if config.num_processes == -1 and arguments.num_processes is None:  # accelerate demands a number, and we do not
        arguments.num_processes, layout["num_processes"] = config.num_machines, None
    arguments, _, precision_is_from_file = launch._validate_launch_command(arguments)
    fields = [*config.deepspeed_config, *["mixed_precision"] * precision_is_from_file]
    arguments.deepspeed_fields_from_accelerate_config = ",".join(fields)
    hostfile = arguments.deepspeed_hostfile or getattr(arguments, "mpirun_hostfile", None)
    layout |= {"include": arguments.deepspeed_inclusion_filter, "exclude": arguments.deepspeed_exclusion_filter}
    answer = {**layout, "hostfile": hostfile, "use_cpu": bool(config.use_cpu), "variables": _variables(arguments)}
    print("\n" + json.dumps(answer))


def _variables(arguments: Namespace) -> dict[str, str]:
    from accelerate import utils

    # The ports and hosts are ours to handle, and accelerate would test them.
    arguments.num_machines, arguments.main_process_port, arguments.mpirun_hostfile = 1, 0, None
    before = dict(os.environ)
    prepared: Any
    if arguments.use_deepspeed:
        _, prepared = utils.prepare_deepspeed_cmd_env(arguments)
    elif arguments.multi_gpu or arguments.use_fsdp or arguments.use_megatron_lm:
        prepared = utils.prepare_multi_gpu_env(arguments)
    else:
        _, prepared = utils.prepare_simple_launcher_cmd_env(arguments)
    if not utils.check_cuda_p2p_ib_support():
        prepared = {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1", **prepared}
    changed = {name: value for name, value in prepared.items() if before.get(name) != value}
    return {name: value for name, value in changed.items() if name not in ("MASTER_ADDR", "MASTER_PORT")}


if __name__ == "__main__":
    main()
