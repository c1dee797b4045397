"""Which of the launcher's variables go to a node over ssh. Pure."""

import fnmatch
import functools
import re
from collections.abc import Mapping

from forgelaunch.hosts.hostfile import Host
from forgelaunch.settings.schema import Settings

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


def sent(environ: Mapping[str, str], host: Host, settings: Settings) -> dict[str, str]:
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
