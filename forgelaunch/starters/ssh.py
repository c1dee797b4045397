"""A node on another host, through the system's OpenSSH. ssh's own streams are the channel."""

import fnmatch
import math
import os
import shlex
import socket
import sys
from collections.abc import Mapping, Sequence

from forgelaunch.control.channel import Channel
from forgelaunch.hosts.hostfile import Host
from forgelaunch.settings.schema import Settings
from forgelaunch.starters.headstart import NODE_MODULE, node_folder
from forgelaunch.starters.process import Process
from forgelaunch.subprocesses import output_of

FORWARDED = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHON*", "VIRTUAL_ENV", "CONDA_PREFIX", "LANG", "LC_*"),
    *("NCCL_*", "RCCL_*", "TORCH*", "PYTORCH_*", "TRITON_*", "CUDA_*", "CUBLAS_*", "CUDNN_*", "HIP_*", "HSA_*"),
    *("GLOO_*", "TP_SOCKET_IFNAME", "FI_*", "OFI_*", "UCX_*", "OMP_*", "MKL_*"),
)
HOSTS_OWN = ("*_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "NCCL_HOSTID", "CUDA_MPS_*")
_KEEP_ALIVE_S, _KEEP_ALIVE_COUNT = 30, 1_000_000
# sshd hands its command to a shell. This is that command, and everything else is a quoted argument to it.
_REMOTE = f'cd "$1" 2>/dev/null || cd /; shift; [ -x "$1" ] || shift; exec "$1" -m {NODE_MODULE}'


def forwarded(environ: Mapping[str, str], more: Sequence[str]) -> dict[str, str]:
    """A host's own variables are sent only if `more` names them exactly."""

    def matches(name: str, patterns: Sequence[str]) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    return {
        name: value
        for name, value in environ.items()
        if name in more or (matches(name, (*FORWARDED, *more)) and not matches(name, HOSTS_OWN))
    }


async def start(host: Host, python: str, settings: Settings) -> tuple[Process, Channel]:
    """The node runs on the launcher's interpreter if the host has it, and else on the workers'."""
    # The interpreter itself may need these two. Nothing else is put in a command line.
    paths = [f"{name}={os.environ[name]}" for name in ("LD_LIBRARY_PATH", "PYTHONPATH") if os.environ.get(name)]
    remote = shlex.join(["exec", "env", *paths, "sh", "-c", _REMOTE, "sh", node_folder(), sys.executable, python])
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": math.ceil(settings.connect_timeout),
        # The heartbeat decides when a host is lost, so the user's own values must not end the connection sooner.
        "ServerAliveInterval": _KEEP_ALIVE_S,
        "ServerAliveCountMax": _KEEP_ALIVE_COUNT,
        "ClearAllForwardings": "yes",
        "RemoteCommand": "none",
    }
    command = ["ssh", "-T", "-x", *(f"-o{key}={value}" for key, value in options.items()), *_destination(host), remote]
    ours, theirs = socket.socketpair()
    with theirs:
        process = Process.start(command, stdin=theirs.fileno(), stdout=theirs.fileno())
    return process, await Channel.over(ours)


async def real_place(host: Host) -> tuple[str, int] | None:
    """The name and port behind an alias; None if ssh gets there through a proxy."""
    code, text = await output_of("ssh", "-G", *_destination(host), seconds=2)
    config = dict(line.partition(" ")[::2] for line in text.splitlines())
    if code or "proxyjump" in config or "proxycommand" in config:
        return None
    return config.get("hostname", host.name), int(config.get("port", 22))


def _destination(host: Host) -> list[str]:
    return [*(["-l", host.user] if host.user else []), "--", host.name]
