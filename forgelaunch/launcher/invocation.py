"""What the user asked for, and each host's share of it."""

import difflib
import functools
import os
import shutil
from dataclasses import dataclass
from typing import Literal

from forgelaunch.coordinator.probe import Bound
from forgelaunch.errors import BadInput
from forgelaunch.launcher import accelerate, plan, stdin
from forgelaunch.launcher.plan import Plan
from forgelaunch.protocol.fault import MISTAKES, Fault, FaultKind
from forgelaunch.protocol.local import FUNCTION_SCRIPT, Entry, Sponsor
from forgelaunch.protocol.orders import NodeConfig, Terminal
from forgelaunch.protocol.updates import Stream
from forgelaunch.runs.secrets import Secrets
from forgelaunch.settings import nodelist
from forgelaunch.settings.hostfile import Host
from forgelaunch.settings.layers import Resolved
from forgelaunch.settings.schema import Origin, Settings
from forgelaunch.starters import ssh, surroundings
from forgelaunch.starters.starter import StartMethod
from forgelaunch.text import masked_arguments

_STREAMS: dict[Stream, int] = {"out": 1, "err": 2}
_MOST_HOSTS_WITH_INTERFACES = 10 * nodelist.MAX_HOSTS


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

    @property
    def is_detached(self) -> bool:
        return self.settings.detach and self.entry is not None

    def notes(self) -> tuple[Fault, ...]:
        notes = [*self.plan.notes, *(Fault(FaultKind.ENVIRONMENT, note) for note in self.resolved.notes)]
        if self.entry and self.settings.keep_warm and self._ends_with_its_step():
            notes.append(Fault(FaultKind.START, "Nothing is kept warm, because SLURM's step ends with this launch."))
        if self.entry and not self.settings.max_restarts:
            notes += self._idle_limits_on_restarts()
        return tuple(notes)

    def _idle_limits_on_restarts(self) -> list[Fault]:
        """A settings file may hold them for all of its jobs, with restarts or without."""
        return [
            Fault(FaultKind.ENVIRONMENT, f"--{name.replace('_', '-')} has no effect without --max-restarts.")
            for name in ("give_up_after", "renew_restarts_after")
            if getattr(self.settings, name) and not self.resolved.from_file(name)
        ]

    def secrets(self) -> Secrets:
        settings = self.settings
        own = {name: getattr(settings, name) or "" for name in ("webhook", "on_event", "node_prefix")}
        return Secrets({**os.environ, **settings.env, **own}, self.entry.arguments if self.entry else ())

    def command(self) -> tuple[str, ...]:
        """Fit to be shown."""
        if self.entry is None:
            return ()
        if self.entry.target == FUNCTION_SCRIPT:
            return ("forgelaunch.launch", self.settings.name or "function")
        return (*["-m"] * (self.entry.kind == "module"), self.entry.target, *masked_arguments(self.entry.arguments))

    def node_config(self, host: Host, way: StartMethod) -> NodeConfig:
        settings, plan = self.settings, self.plan
        interface, origin = self._interface(host.name)
        forwarded, defaults = self._sent_variables(host, way)
        may_be_in_image = bool(settings.node_prefix or (settings.srun_arg and way == "srun"))
        return NodeConfig(
            host=host.name,
            folder=os.getcwd(),
            python=settings.interpreter(),
            launchers_path=os.environ.get("PATH", "") if may_be_in_image and not settings.python else None,
            entry=self.entry,
            forwarded=forwarded,
            defaults=defaults,
            variables=settings.env,
            origins={**self._origins_for_nodes, "interface": origin},
            library_path=settings.library_path,
            interface=interface,
            local_addr=settings.local_addr or (settings.master_addr if plan.is_one_host else None),
            has_links=not plan.is_one_host,
            backend=settings.backend,
            workers=self.workers_on(host),
            devices=host.devices,
            skipped_devices=host.skipped_devices,
            task_variables=plan.task_variables,
            start=settings.start,
            preload=settings.preload,
            keep_warm=0 if self._ends_with_its_step() else settings.keep_warm,
            compile_cache=settings.compile_cache if self.entry else None,
            torchrun_flags=settings.torchrun_flags(),
            shutdown_timeout=settings.shutdown_timeout,
            orphan_timeout=settings.orphan_timeout,
            has_hang_timeout=settings.hang_timeout is not None,
            terminal=Terminal(is_one_file=True) if self.is_detached else terminal(),
            raw_console=settings.console == "raw",
            debug_rank=settings.debug_rank,
            measures_pace=not settings.no_performance,
            fails_on_not_finite=FaultKind.NOT_FINITE in settings.fail_on,
            stdin=_stdin(settings, inherits=way == "local" and not settings.node_prefix),
            without_torch=self.quick,
            skipped_checks=settings.skip_check,
            nvml_timeout=settings.nvml_timeout,
            checks=settings.check,
            check_timeout=settings.check_timeout,
            sponsor=Sponsor.of_process(os.getpid()) if way == "local" else Sponsor(),
        )

    def _sent_variables(self, host: Host, way: StartMethod) -> tuple[dict[str, str], dict[str, str]]:
        """Those that beat the node's own, and those that do not."""
        folder = {"PWD": os.environ["PWD"]} if "PWD" in os.environ else {}  # a node starts in another
        sent = ssh.variables(host, self.settings).on_channel if way == "ssh" else {}
        return (folder, sent) if self.settings.node_prefix else (sent | folder, {})

    def _ends_with_its_step(self) -> bool:
        return self.plan.way == "srun" or os.environ.get("SLURM_TASK_PID") == str(os.getpid())

    def workers_on(self, host: Host) -> str | None:
        if self.plan.one_worker:
            return "1"
        # Slots that were picked one by one are not overruled by a count for all hosts.
        if host.slots and (host.devices or not self.settings.nproc_per_node):
            return str(host.slots)
        return self.settings.nproc_per_node

    @functools.cached_property
    def _interface_keys(self) -> dict[str, str]:
        """By host, the last key of [interfaces] that names it."""
        return {host: key for key in self.settings.interfaces for host in nodelist.expand(key)}

    @functools.cached_property
    def _origins_for_nodes(self) -> dict[str, Origin]:
        return {name: each for name, each in self.resolved.origins.items() if not name.startswith("interfaces.")}

    def _interface(self, host: str) -> tuple[str | None, Origin]:
        """A value for this host beats one for all hosts, except that a file does not beat a flag or a variable."""
        settings, origins = self.settings, self.resolved.origins
        is_open = settings.interface is None or self.resolved.from_file("interface")
        key = self._interface_keys.get(host)
        if key and (is_open or not self.resolved.from_file(f"interfaces.{key}")):
            return settings.interfaces[key], origins[f"interfaces.{key}"]
        return settings.interface, origins.get("interface", Origin("--interface"))


def make(resolved: Resolved, entry: Entry | None, *, quick: bool = False, bound: Bound | None = None) -> Invocation:
    """Raises BadInput."""
    if sum(map(nodelist.size, resolved.settings.interfaces)) > _MOST_HOSTS_WITH_INTERFACES:
        raise BadInput(f"the keys of [interfaces] stand for more than {_MOST_HOSTS_WITH_INTERFACES:,} hosts")
    if entry and resolved.settings.no_performance and (option := _needs_steps(resolved.settings)):
        raise BadInput(f"{option} counts on the script's steps, which --no-performance leaves uncounted")
    for kind in set(resolved.settings.fail_on).difference(FaultKind):
        close = difflib.get_close_matches(kind[:40], list(FaultKind), 1) or MISTAKES
        raise BadInput(f"--fail-on: no warning has the kind {kind[:40]!r}; did you mean {', '.join(close)}?")
    around, config = surroundings.detect(os.environ), accelerate.read(resolved.settings) if entry else None
    resolved = accelerate.with_config(resolved, config, around)
    resolved, chosen = accelerate.with_workers(resolved, config, plan.make(resolved.settings, around, os.environ))
    asked = Invocation(resolved, chosen, entry, quick, bound)
    is_task = bool(chosen.meeting and chosen.meeting.started_by)
    if asked.is_detached and (is_task or (around.scheduler and around.scheduler.in_batch_script)):
        raise BadInput("--detach would end the job, since the scheduler ends it when this command returns")
    return asked


def _needs_steps(settings: Settings) -> str:
    if settings.give_up_after:
        return "--give-up-after"
    if settings.renew_restarts_after:
        return "--renew-restarts-after"
    return "--hang-timeout auto" if settings.hang_timeout == "auto" else ""


def entry(settings: Settings, words: list[str]) -> Entry:
    if not words or not words[0]:
        raise BadInput("there is nothing to run: give a script, as in `forgelaunch run train.py`")
    if settings.module and settings.no_python and not settings.run_path:
        raise BadInput("--no-python and --module do not go together")
    if settings.run_path or not (settings.module or settings.no_python):
        return Entry("script", words[0], tuple(words[1:]))
    return Entry("module" if settings.module else "program", words[0], tuple(words[1:]))


def relays_typing(settings: Settings) -> bool:
    return os.isatty(0) or settings.debug_rank is not None


def _stdin(settings: Settings, *, inherits: bool) -> Literal["inherited", "relayed", "piped", "none"]:
    if inherits:
        return "inherited"
    return "relayed" if relays_typing(settings) else "piped" if stdin.is_piped() else "none"


def terminal() -> Terminal:
    streams = tuple(stream for stream, descriptor in _STREAMS.items() if os.isatty(descriptor))
    columns, rows = os.get_terminal_size(_STREAMS[streams[0]]) if streams else shutil.get_terminal_size()
    return Terminal(streams, rows, columns, os.path.sameopenfile(1, 2))
