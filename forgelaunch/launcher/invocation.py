"""What the user asked for, and each host's share of it."""

import os
import shutil
import sys
from dataclasses import dataclass
from typing import Literal

from forgelaunch.control.orders import NodeConfig, Terminal
from forgelaunch.control.updates import Stream
from forgelaunch.coordinator.probe import Bound
from forgelaunch.errors import BadInput
from forgelaunch.hosts import nodelist
from forgelaunch.hosts.hostfile import Host
from forgelaunch.launcher.plan import Plan
from forgelaunch.settings.layers import Resolved
from forgelaunch.settings.origin import Origin
from forgelaunch.settings.schema import Settings
from forgelaunch.starters import ssh
from forgelaunch.starters.protocol import Way
from forgelaunch.text import masked_arguments
from forgelaunch.worker.protocol import Entry

_STREAMS: dict[Stream, int] = {"out": 1, "err": 2}


@dataclass(frozen=True)
class Invocation:
    resolved: Resolved
    plan: Plan
    entry: Entry | None
    """None for a probe."""
    quick: bool = False
    bound: Bound | None = None
    """A probe's."""

    @property
    def settings(self) -> Settings:
        return self.resolved.settings

    def command(self) -> tuple[str, ...]:
        """Fit to be shown."""
        if self.entry is None:
            return ()
        return (*["-m"] * (self.entry.kind == "module"), self.entry.target, *masked_arguments(self.entry.arguments))

    def node_config(self, host: Host, way: Way) -> NodeConfig:
        settings, plan = self.settings, self.plan
        interface, origin = self._interface(host.name)
        python = os.path.expanduser(settings.python or sys.executable)
        return NodeConfig(
            host=host.name,
            folder=os.getcwd(),
            python=os.path.abspath(python) if "/" in python else python,
            entry=self.entry,
            forwarded=ssh.forwarded(os.environ, settings.forward_env) if way == "ssh" else {},
            variables=settings.env,
            origins={**self.resolved.origins, "interface": origin},
            library_path=settings.library_path,
            interface=interface,
            local_addr=settings.local_addr,
            backend=settings.backend,
            workers=self._workers(host),
            devices=host.devices,
            skipped_devices=host.skipped_devices,
            task_variables=plan.task_variables,
            start=settings.start,
            preload=settings.preload,
            torchrun_flags=settings.torchrun_flags(),
            shutdown_timeout=settings.shutdown_timeout,
            orphan_timeout=settings.orphan_timeout,
            terminal=terminal(),
            raw_console=settings.console == "raw",
            stdin=_stdin(way),
            without_torch=self.quick,
            skipped_checks=settings.skip_check,
            nvml_timeout=settings.nvml_timeout,
        )

    def _workers(self, host: Host) -> str | None:
        if self.plan.one_worker:
            return "1"
        # Slots that were picked one by one are not overruled by a count for all hosts.
        if host.slots and (host.devices or not self.settings.nproc_per_node):
            return str(host.slots)
        return self.settings.nproc_per_node

    def _interface(self, host: str) -> tuple[str | None, Origin]:
        """A value for this host beats one for all hosts, but not a flag or a variable."""
        settings, origins = self.settings, self.resolved.origins
        if settings.interface is None or self.resolved.from_file("interface"):
            for hosts, value in reversed(settings.interfaces.items()):
                if host in nodelist.expand(hosts):
                    return value, origins[f"interfaces.{hosts}"]
        return settings.interface, origins.get("interface", Origin("--interface"))


def entry(settings: Settings, words: list[str]) -> Entry:
    if not words or not words[0]:
        raise BadInput("there is nothing to run: give a script, as in `forgelaunch run train.py`")
    if settings.module and settings.no_python and not settings.run_path:
        raise BadInput("--no-python and --module do not go together")
    if settings.run_path or not (settings.module or settings.no_python):
        return Entry("script", words[0], tuple(words[1:]))
    return Entry("module" if settings.module else "program", words[0], tuple(words[1:]))


def _stdin(way: Way) -> Literal["inherited", "relayed", "none"]:
    if way == "local":
        return "inherited"
    return "relayed" if os.isatty(0) else "none"


def terminal() -> Terminal:
    streams = tuple(stream for stream, descriptor in _STREAMS.items() if os.isatty(descriptor))
    columns, rows = os.get_terminal_size(_STREAMS[streams[0]]) if streams else shutil.get_terminal_size()
    return Terminal(streams, rows, columns)
