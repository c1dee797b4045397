"""Handing a job over to stock torchrun, where only that can bring its nodes together."""

import os
from typing import NoReturn

from forgelaunch.node import devices
from forgelaunch.settings.layers import Resolved
from forgelaunch.settings.schema import OPTIONS, Settings, flag
from forgelaunch.worker.protocol import Entry

_NEED_OUR_NODES = (
    "config_file",
    "num_processes",
    "mixed_precision",
    "node_prefix",
    "interface",
    "interfaces",
    "detach",
)


def can_run(settings: Settings) -> bool:
    """Whether the workers would be the same."""
    return not any(getattr(settings, name) for name in _NEED_OUR_NODES)


def command(resolved: Resolved, entry: Entry) -> list[str]:
    """With those of torchrun's flags that were given, in whatever way."""
    settings, flags = resolved.settings, []
    for name in (name for name, option in OPTIONS.items() if option.torchrun and name in resolved.origins):
        value = getattr(settings, name)
        if isinstance(value, bool):
            flags += [flag(name)] * value
        elif value is not None:
            flags.append(f"{flag(name)}={_text(value)}")
    if not settings.nproc_per_node and (gpus := devices.listing({**os.environ, **settings.env}).entries):
        flags.append(f"--nproc-per-node={len(gpus)}")
    return [settings.interpreter(), "-m", "torch.distributed.run", *flags, entry.target, *entry.arguments]


def become(resolved: Resolved, entry: Entry) -> NoReturn:
    settings, words = resolved.settings, command(resolved, entry)
    variables = {**os.environ, **settings.env}
    if settings.library_path:
        folders = (*settings.library_path, variables.get("LD_LIBRARY_PATH", ""))
        variables["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    os.execvpe(words[0], words, variables)


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return ":".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
