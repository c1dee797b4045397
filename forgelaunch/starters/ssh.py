"""A node on another host, through the system's OpenSSH. ssh's own streams are the channel."""

import math
import os
import re
import shlex
import sys
from dataclasses import dataclass

from forgelaunch.control.channel import Channel
from forgelaunch.hosts.hostfile import Host
from forgelaunch.settings.schema import Settings
from forgelaunch.starters import ssh_variables, wrapping
from forgelaunch.starters.headstart import NODE_MODULE, node_folder
from forgelaunch.starters.process import Process
from forgelaunch.subprocesses import output_of
from forgelaunch.text import is_secret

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


@dataclass(frozen=True)
class Variables:
    """The variables for one host, by the way that they take."""

    in_command: dict[str, str]
    """Those that are needed before the node runs. No secret goes here, since `ps` shows it."""
    on_channel: dict[str, str]


def variables(host: Host, settings: Settings) -> Variables:
    """A prefix may change those in the command, so they do not go a second time."""
    sent = ssh_variables.sent(os.environ, host, settings)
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
    inner = ["env", *removals, *assignments, *wrapping.node_command(settings)]
    return ["exec", "sh", "-c", _START_PREFIX, "sh", os.getcwd(), *inner]


def _destination(host: Host) -> list[str]:
    return [*(["-l", host.user] if host.user else []), "--", host.name]
