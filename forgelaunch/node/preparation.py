"""Getting a node ready for an attempt: its script, its GPUs, and so its number of workers and its backend."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from forgelaunch.control.orders import NodeConfig
from forgelaunch.control.updates import Ready
from forgelaunch.diagnosis import gpus
from forgelaunch.diagnosis.evidence import Gpu, Nvml, Software
from forgelaunch.diagnosis.fault import Fault, Faulted, host_refusal
from forgelaunch.node import devices, gpu_query, script
from forgelaunch.node.children import Children
from forgelaunch.node.environment import Environment
from forgelaunch.node.relay import Relay
from forgelaunch.node.script_variables import ScriptVariables
from forgelaunch.node.template import Template
from forgelaunch.waiting import in_thread
from forgelaunch.worker.protocol import Surveyed

_QUICK_QUERY_S = 5.0
_UNLISTED_GPUS_S = 10.0  # where no GPU is listed, a slow import of torch is the first hint of a wedged driver


class Preparation:
    def __init__(
        self,
        config: NodeConfig,
        environment: Environment,
        template: Template,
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
        self.script, code = await in_thread(lambda: script.read(config, self._environment))
        if not self._is_first:
            await self._template.replace_if_outdated()
        self._is_first = False
        self.start_importing()
        nvml = await self._survey_gpus()
        while True:
            variables, found = self.start_importing(), await self._template.survey()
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
        return await gpu_query.ask(self._children, self._relay, variables, entries, _QUICK_QUERY_S)

    def _listing(self) -> devices.Listing:
        chosen = self.script.device_list()
        return devices.listing(chosen) if chosen else self._environment.gpus

    async def _survey_gpus(self) -> Nvml:
        """NVML is asked while torch is imported, since torch counts the GPUs through it with no deadline."""
        config, listed = self._config, self._listing()
        if "nvml" in config.skipped_checks or (not listed.entries and listed.source != devices.DEVICE_FILES):
            return Nvml()
        torch = asyncio.ensure_future(self._template.survey())
        try:
            if not listed.entries:
                await asyncio.wait([torch], timeout=_UNLISTED_GPUS_S)
                if torch.done() and not torch.result().devices.get("gpu"):
                    return Nvml()
            variables = self._environment.variables
            nvml = await gpu_query.ask(self._children, self._relay, variables, listed.entries, config.nvml_timeout)
            if nvml.timed_out_s is not None and not torch.done() and devices.wants_gpus(config):
                raise Faulted(*(finding.fault() for finding in gpus.of_driver(config.host, nvml)))
            await torch
            return nvml
        finally:
            torch.cancel()

    def _settle(self, found: Surveyed, nvml: Nvml, variables: dict[str, str]) -> devices.Share:
        if not (self.script.device_list() and found.devices.get("gpu")):
            return devices.settle(self._config, self._environment.gpus, found.devices, variables)
        own = devices.existing(self._listing(), nvml.total)
        # A count that was asked for means what it does to torchrun, which knows nothing of the script's list.
        seen = found.devices | ({"gpu": len(own.entries)} if own.entries and self._config.workers is None else {})
        workers = devices.settle(replace(self._config, backend="gloo"), own, seen, variables).workers
        # A script that leaves its workers no GPU each does not mean to use NCCL, and its gate must not take others'.
        fits_nccl = workers <= len(own.entries) and devices.wants_gpus(self._config)
        return devices.Share(workers, "nccl" if fits_nccl else "gloo")

    def _software(self, found: Surveyed, nvml: Nvml, backend: str) -> Software:
        listed = self._listing()
        present = max(len(listed.entries), nvml.total or 0) if listed.source == devices.DEVICE_FILES else 0
        # A probe on gloo uses no GPU, and is asked about the host's.
        if self._config.entry or backend == "nccl":
            nvml = replace(nvml, gpus=nvml.gpus[: self.workers])
        gpu_count = found.devices.get("gpu", 0)
        return Software(found.torch, found.nccl, gpu_count, present if gpu_count else 0, nvml)
