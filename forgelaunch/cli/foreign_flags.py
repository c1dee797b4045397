"""The flags of `accelerate launch` and `deepspeed` that are not settings of ours."""

import re

ALIASES = {
    "num_gpus": "nproc_per_node",
    "num_accelerators": "nproc_per_node",
    "num_nodes": "nnodes",
    "num_machines": "nnodes",
    "machine_rank": "node_rank",
    "main_process_ip": "master_addr",
    "main_process_port": "master_port",
}
SHORT_ALIASES = {"-H": "hostfile", "-i": "include", "-e": "exclude"}
ALWAYS_SO = ("multi_gpu", "no_local_rank", "same_network", "no_ssh_check", "force_multi")
"""Switches that ask for what forgelaunch does anyway."""
AT_DEFAULT = {
    "dynamo_backend": "no",
    "dynamo_mode": "default",
    "gpu_ids": "all",
    "num_cpu_threads_per_process": "1",
    "deepspeed_multinode_launcher": "pdsh",
    "gradient_accumulation_steps": "1",
    "gradient_clipping": "1.0",
    "offload_optimizer_device": "none",
    "offload_param_device": "none",
    "ssh_port": "22",
    "launcher": "pdsh",
}
"""Flags that ask for nothing when they have these values. Batch scripts often spell them out."""
_ADVICE = {
    r"cpu": "use --backend gloo",
    r"gpu_ids": "use CUDA_VISIBLE_DEVICES, or --include HOST:0,1",
    r"num_cpu_threads_per_process": "use --env OMP_NUM_THREADS=N",
    r"no_ssh": "give --nnodes, --node-rank and --master-addr on each node",
    r"ssh_port": "put the port in ~/.ssh/config",
    r"launcher(_args)?": "leave it out: forgelaunch uses ssh, or srun in an allocation, and runs under mpirun",
    r"bind_cores_to_rank|enable_cpu_affinity": "use --numa-binding",
    r"(use_(fsdp|deepspeed|megatron_lm|parallelism_config)|(fsdp|deepspeed|megatron_lm|parallelism_config|dynamo|fp8"
    r"|zero3?|offload|gradient)_\w+)": "put it in accelerate's YAML, and name that with --config_file",
}


def advice(name: str) -> str:
    """What to do instead of giving the flag `name`. Empty if it is none of theirs."""
    return next((text for pattern, text in _ADVICE.items() if re.fullmatch(pattern, name)), "")
