"""A node on another host, through the system's OpenSSH. ssh's own streams are the channel."""

import fnmatch
import functools
import math
import os
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from forgelaunch.protocol.channel import Channel
from forgelaunch.settings.hostfile import Host
from forgelaunch.settings.schema import Settings
from forgelaunch.starters.headstart import NODE_MODULE, node_folder
from forgelaunch.starters.process import Process, node_command
from forgelaunch.text import is_secret
from forgelaunch.waiting import output_of

FAILED = 255
_KEEP_ALIVE_S, _KEEP_ALIVE_COUNT = 30, 1_000_000
# sshd hands its command to a shell. These are that command, and everything else is a quoted argument to it.
_START_NODE = f'cd "$1" 2>/dev/null || cd /; shift; [ -x "$1" ] || shift; exec "$1" -m {NODE_MODULE}'
_START_PREFIX = 'cd "$1" 2>/dev/null; shift; exec "$@"'  # a container takes the working folder along
_FOR_THE_INTERPRETER = ("LD_LIBRARY_PATH", "PYTHONPATH")
_FOR_THE_PREFIX = ("PATH", *_FOR_THE_INTERPRETER)
_CONTAINER_SETTINGS = ("APPTAINER_", "SINGULARITY_", "ENROOT_")
_DROPPED = re.compile(r"(kex|ssh)_exchange_identification|Connection (closed|reset) by|MaxStartups")
_LASTING = re.compile(r"open failed|forwarding failed|denied|not resolve|Host key|refused|timed out|No route")

LISTED = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHON*", "VIRTUAL_ENV", "CONDA_PREFIX", "LANG", "LC_*"),
    *("NCCL_*", "RCCL_*", "TORCH*", "PYTORCH_*", "TRITON_*", "CUDA_*", "CUBLAS_*", "CUDNN_*", "HIP_*", "HSA_*"),
    *("GLOO_*", "TP_SOCKET_IFNAME", "FI_*", "OFI_*", "UCX_*", "OMP_*", "MKL_*"),
)
DEVICES_OWN = ("*_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK", "NCCL_HOSTID", "CUDA_MPS_*")
HOSTS_OWN = (
    *("HOST", "HOSTNAME", "TMPDIR", "TMP", "TEMP", "SLURMD_*", "SLURM_*_ON_NODE", "SLURM_*_GPUS", "SLURM_NODEID"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_TASK_PID", "SLURM_STEP*", "PBS_NODENUM", "PBS_TASKNUM", "PBS_VNODENUM"),
    *("OMPI_COMM_WORLD_*", "MPI_LOCAL*", "PMI_*", "PMIX_*"),
)
LOGINS_OWN = (
    *("HOME", "USER", "LOGNAME", "SHELL", "MAIL", "SHLVL", "OLDPWD", "_", "SSH_*", "KRB5CCNAME", "GPG_*", "DISPLAY"),
    *("WAYLAND_DISPLAY", "XAUTHORITY", "XDG_RUNTIME_DIR", "XDG_SESSION_*", "DBUS_*", "TMUX*", "STY", "VSCODE_*"),
    "FORGELAUNCH_WEBHOOK",
)


@dataclass(frozen=True)
class Variables:
    """The variables for one host, by the way that they take."""

    in_command: dict[str, str]
    """Those that are needed before the node runs. No secret goes here, since `ps` shows it."""
    on_channel: dict[str, str]


def variables(host: Host, settings: Settings) -> Variables:
    """A prefix may change those in the command, so they do not go a second time."""
    sent = sent_variables(os.environ, host, settings)
    if not settings.node_prefix:
        return Variables({name: sent[name] for name in _FOR_THE_INTERPRETER if sent.get(name)}, sent)
    early = [name for name in sent if name in _FOR_THE_PREFIX or name.startswith(_CONTAINER_SETTINGS)]
    in_command = {name: sent[name] for name in early if not is_secret(name)}
    return Variables(in_command, {name: value for name, value in sent.items() if name not in in_command})


def was_dropped(errors: str) -> bool:
    """Whether a server closed the connection before the login, as sshd does past MaxStartups."""
    return bool(_DROPPED.search(errors)) and not _LASTING.search(errors)


async def start(host: Host, settings: Settings) -> tuple[Process, Channel]:
    remote = shlex.join(_remote_command(host, settings))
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
    return await Process.start_with_channel(command)


async def real_place(host: Host) -> tuple[str, int] | None:
    """The name and port behind an alias; None if ssh gets there through a proxy."""
    code, text = await output_of("ssh", "-G", *_destination(host), seconds=2)
    config = dict(line.partition(" ")[::2] for line in text.splitlines())
    if code or "proxyjump" in config or "proxycommand" in config:
        return None
    return config.get("hostname", host.name), int(config.get("port", 22))


def _remote_command(host: Host, settings: Settings) -> list[str]:
    """With no prefix, the node runs on the launcher's interpreter if the host has it, and else on the workers'."""
    sent = variables(host, settings)
    assignments = [f"{name}={value}" for name, value in sent.in_command.items()]
    if not settings.node_prefix:
        interpreters = [sys.executable, settings.interpreter()]
        return ["exec", "env", *assignments, "sh", "-c", _START_NODE, "sh", node_folder(), *interpreters]
    # With the login's own values gone, any of these that the node then finds was set by the image.
    removals = [f"--unset={name}" for name in sent.on_channel]
    inner = ["env", *removals, *assignments, *node_command(settings)]
    return ["exec", "sh", "-c", _START_PREFIX, "sh", os.getcwd(), *inner]


def _destination(host: Host) -> list[str]:
    return [*(["-l", host.user] if host.user else []), "--", host.name]


def sent_variables(environ: Mapping[str, str], host: Host, settings: Settings) -> dict[str, str]:
    sends_all = settings.ssh_env == "all" and not host.user  # another account does not get this one's secrets
    return {name: value for name, value in environ.items() if _is_sent(name, settings, sends_all=sends_all)}


def is_listed(name: str, settings: Settings) -> bool:
    return _matches(name, (*LISTED, *settings.forward_env))


def _is_sent(name: str, settings: Settings, *, sends_all: bool) -> bool:
    if name in settings.forward_env:
        return True
    if _matches(name, (*DEVICES_OWN, *settings.withhold_env)):
        return False
    return is_listed(name, settings) or (sends_all and not _matches(name, (*HOSTS_OWN, *LOGINS_OWN)))


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    """A pattern is compiled only if its plain beginning fits."""
    return any(name.startswith(plain) and fnmatch.fnmatchcase(name, each) for plain, each in _beginnings(patterns))


@functools.cache
def _beginnings(patterns: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(re.split(r"[*?[]", each)[0], each) for each in patterns]
