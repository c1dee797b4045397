"""Getting a node ready for an attempt: its folders, the site's checks, its script, its GPUs and its size."""

import asyncio
import contextlib
import os
import shlex
import signal
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from forgelaunch import linux
from forgelaunch.diagnosis import machines
from forgelaunch.host import devices
from forgelaunch.host.environment import Environment
from forgelaunch.node import hardware_watch, script
from forgelaunch.node.children import Children
from forgelaunch.node.relay import OutputPipe, Relay
from forgelaunch.node.script_variables import ScriptVariables
from forgelaunch.node.template import TemplateClient
from forgelaunch.protocol.evidence import Gpu, Nvml, Software
from forgelaunch.protocol.fault import Fault, Faulted, FaultKind, Finding, about_host, host_fault, host_refusal
from forgelaunch.protocol.local import TorchFacts
from forgelaunch.protocol.orders import FOLDER_S, NodeConfig
from forgelaunch.protocol.updates import Ready
from forgelaunch.text import ending_text, last_lines, masked_arguments
from forgelaunch.waiting import in_thread, wait_event

_QUICK_QUERY_S = 5.0
_UNLISTED_GPUS_S = 10.0  # where no GPU is listed, a slow import of torch is the first hint of a wedged driver

_LAST_LINES = 10

Warn = Callable[[Fault], None]
_LITTLE_BYTES = 64 << 20


class Preparation:
    def __init__(
        self,
        config: NodeConfig,
        environment: Environment,
        template: TemplateClient,
        children: Children,
        relay: Relay,
        warn: Callable[[Fault], None],
    ) -> None:
        self._config, self._environment, self._template = config, environment, template
        self._children, self._relay, self._warn = children, relay, warn
        self._is_first = True
        self.script = ScriptVariables()
        self.workers = devices.worker_count(config, len(environment.gpus.entries)) or 1

    def start_importing(self) -> dict[str, str]:
        """Returns the variables that the imports see."""
        variables = self._environment.for_workers(self.workers)
        self._template.start(variables)
        return variables

    async def prepare(self, workers: int) -> Ready:
        """Called before each attempt, so that each runs the code that is then on disk."""
        config = self._config = replace(self._config, workers=str(workers)) if workers else self._config
        await in_thread(lambda: script.check_present(config, self._environment.variables))
        self.script, code = await in_thread(lambda: script.read_variables_and_digests(config, self._environment))
        if not self._is_first:
            await self._template.replace_if_outdated()
        self._is_first = False
        self.start_importing()
        nvml = await self._read_gpus()
        while True:
            variables, found = self.start_importing(), await self._template.torch_facts()
            share = self._settle(found, nvml, variables)
            self.workers, backend = share.workers, share.backend
            if variables == self._environment.for_workers(self.workers):
                break
        for flag in found.unknown_flags:
            said = f"has torch {found.torch}, whose torchrun does not know {flag}."
            raise Faulted(host_refusal(config.host, said, "Leave the flag out, or upgrade torch."))
        for warning in devices.ungranted(config, self._listing(), backend, self._environment.variables):
            self._warn(warning)
        software = self._software(found, nvml, backend)
        is_warm, uncertain = self._template.is_meant_warm, self.script.uncertain
        return Ready(self.workers, backend, is_warm, software, uncertain, share.suspicion, code)

    def gpu_entries(self, gpus: Sequence[Gpu]) -> list[str]:
        """The names by which NVML finds these of the job's GPUs again."""
        return list(self._listing().entries[: len(gpus)]) or [str(gpu.index) for gpu in gpus]

    async def ask_gpus(self) -> Nvml:
        """While the script runs, when an answer is wanted soon or not at all."""
        if "nvml" in self._config.skipped_checks:
            return Nvml()
        entries, variables = self._listing().entries, self._environment.variables
        return await hardware_watch.ask_nvml(self._children, self._relay, variables, entries, _QUICK_QUERY_S)

    def _listing(self) -> devices.Listing:
        chosen = self.script.device_list()
        return devices.listing(chosen) if chosen else self._environment.gpus

    async def _read_gpus(self) -> Nvml:
        """NVML is asked while torch is imported, since torch counts the GPUs through it with no deadline."""
        config, listed = self._config, self._listing()
        if "nvml" in config.skipped_checks or (not listed.entries and listed.source != devices.DEVICE_FILES):
            return Nvml()
        torch = asyncio.ensure_future(self._template.torch_facts())
        try:
            if not listed.entries:
                await asyncio.wait([torch], timeout=_UNLISTED_GPUS_S)
                if torch.done() and not torch.result().devices.get("gpu"):
                    return Nvml()
            variables = self._environment.variables
            nvml = await hardware_watch.ask_nvml(
                self._children, self._relay, variables, listed.entries, config.nvml_timeout
            )
            if nvml.timed_out_s is not None and not torch.done() and devices.wants_gpus(config):
                raise Faulted(*(finding.fault() for finding in machines.driver_findings(config.host, nvml)))
            await torch
            return nvml
        finally:
            torch.cancel()

    def _settle(self, found: TorchFacts, nvml: Nvml, variables: dict[str, str]) -> devices.Share:
        if not (self.script.device_list() and found.devices.get("gpu")):
            return devices.settle(self._config, self._environment.gpus, found.devices, variables)
        own = devices.existing(self._listing(), nvml.total)
        # A count that was asked for means what it does to torchrun, which knows nothing of the script's list.
        seen = found.devices | ({"gpu": len(own.entries)} if own.entries and self._config.workers is None else {})
        workers = devices.settle(replace(self._config, backend="gloo"), own, seen, variables).workers
        # A script that leaves its workers no GPU each does not mean to use NCCL, and our check must not take others'.
        return devices.Share(workers, devices.backend_for(self._config, workers, len(own.entries)))

    def _software(self, found: TorchFacts, nvml: Nvml, backend: str) -> Software:
        listed = self._listing()
        present = max(len(listed.entries), nvml.total or 0) if listed.source == devices.DEVICE_FILES else 0
        # A probe on gloo uses no GPU, and is asked about the host's.
        if self._config.entry or backend == "nccl":
            nvml = replace(nvml, gpus=nvml.gpus[: self.workers])
        gpu_count = found.devices.get("gpu", 0)
        return Software(found.torch, found.nccl, gpu_count, present if gpu_count else 0, nvml)


async def run_site_checks(config: NodeConfig, children: Children, relay: Relay, variables: Mapping[str, str]) -> None:
    """One after the other, since they may each want the GPUs. Raises Faulted at the first that fails."""
    for command in config.checks:
        words, pipe = shlex.split(command), OutputPipe(relay, None)
        shown = shlex.join(masked_arguments(words))[:200]
        try:
            child = children.spawn(words, folder=config.folder, variables=variables, output=(pipe.descriptor,) * 2)
        except OSError as error:
            pipe.close()
            said = f"cannot run the check `{shown}`: {error.strerror}."
            raise Faulted(host_fault(FaultKind.HOST, config.host, said, "It must be on every host.")) from None
        try:
            has_ended = await wait_event(child.ended, config.check_timeout)
        finally:
            linux.send(-child.pid, signal.SIGKILL)
            output = pipe.text()
            pipe.close()
        if not has_ended or child.code:
            how = ending_text(child.code or 0) if has_ended else f"did not end in {config.check_timeout:g} s"
            fix = "Have the host looked at, or leave it out." if has_ended else "--check-timeout sets that limit."
            said = f"failed the check `{shown}`, which {how}."
            raise Faulted(host_fault(FaultKind.CHECK, config.host, said, fix, last_lines(output, _LAST_LINES)))


async def check_working_folder(config: NodeConfig, warn: Warn) -> None:
    """Raises Faulted in a probe."""
    if "folder" in config.skipped_checks:
        return
    try:
        await in_thread(partial(_look_into, config.folder), FOLDER_S)
    except TimeoutError:
        _tell_of_stall(config, "folder", "working folder", config.folder, warn)


async def check_room(config: NodeConfig, warn: Warn) -> None:
    """A lack of room is only a warning, since the job may write nothing there. Raises Faulted in a probe."""
    if "space" in config.skipped_checks:
        return
    temp = os.environ.get("TMPDIR") or tempfile.gettempdir()
    for what, path in (("working folder", config.folder), ("temp folder", temp)):
        try:
            lack = await in_thread(partial(_lack_of_room, path), FOLDER_S)
        except TimeoutError:
            _tell_of_stall(config, "space", what, path, warn)
            continue
        if lack:
            warn(about_host(FaultKind.SPACE, config.host, f"has {lack} in the {what}, {path}.", "Clear some space."))


def _tell_of_stall(config: NodeConfig, check: str, what: str, path: str, warn: Warn) -> None:
    said = f"has a {what} that gives no answer in {FOLDER_S:g} s: {path}."
    finding = Finding(check, FaultKind.HOST, config.host, said, "Check that file system there.")
    if config.entry is None:
        raise Faulted(finding.fault()) from None
    warn(finding.warning())


def _lack_of_room(path: str) -> str:
    try:
        disk = os.statvfs(path)
    except OSError:
        return ""
    if disk.f_flag & os.ST_RDONLY or not disk.f_blocks:  # some file systems give no size
        return ""
    if (free := disk.f_bavail * disk.f_frsize) < _LITTLE_BYTES:
        return f"only {free >> 20} MiB free"
    return "no room for more files" if disk.f_files and not disk.f_favail else ""


def _look_into(folder: str) -> None:
    """A folder that is missing is refused elsewhere."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        next(entries, None)
