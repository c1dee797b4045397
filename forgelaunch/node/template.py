"""The node's side of the template: starting it as the job needs it, and asking it for forks."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace

from forgelaunch.control.orders import NodeConfig
from forgelaunch.control.updates import TORCHRUN_RANK, Ready
from forgelaunch.diagnosis import gpus, signatures
from forgelaunch.diagnosis.evidence import Nvml, Software
from forgelaunch.diagnosis.fault import Fault, Faulted, FaultKind, about_host, has, host_fault, host_refusal, invariant
from forgelaunch.node import devices, gpu_query, script
from forgelaunch.node.children import Child, Children
from forgelaunch.node.environment import Environment
from forgelaunch.node.pipes import OutputPipe
from forgelaunch.node.relay import Relay
from forgelaunch.node.script import Startup
from forgelaunch.node.script_variables import ScriptVariables
from forgelaunch.text import ending_text, last_lines
from forgelaunch.waiting import in_thread
from forgelaunch.worker.protocol import BOOT, Fork, Load, Survey, Surveyed, order_file

_UNLISTED_GPUS_S = 10.0  # where no GPU is listed, a slow import of torch is the first hint of a wedged driver


class Template:
    def __init__(
        self,
        config: NodeConfig,
        environment: Environment,
        children: Children,
        relay: Relay,
        warn: Callable[[Fault], None],
        on_death: Callable[[Fault], None],
    ) -> None:
        self._config, self._environment, self._children, self._relay = config, environment, children, relay
        self._warn, self._on_death = warn, on_death
        self._pipes = (OutputPipe(relay, (0, TORCHRUN_RANK, "out")), OutputPipe(relay, (0, TORCHRUN_RANK, "err")))
        self._child: Child | None = None
        self._control: socket.socket | None = None
        self._recipe: tuple[dict[str, str], Load] | None = None
        self._answer: asyncio.Future[Surveyed] | None = None
        self._unforkable = ""
        self.script = ScriptVariables()
        self.workers = devices.worker_count(config, len(environment.gpus.entries)) or 1

    @property
    def pid(self) -> int:
        return self._child.pid if self._child else 0

    def warm_up(self, startup: Startup) -> str:
        """Start a template with what the job now needs, unless one runs. Returns why the start will be cold, if so."""
        config, entry = self._config, self._config.entry
        reason = startup.cold_reason or self._unforkable
        warm = entry is not None and entry.kind != "program" and config.start != "cold" and not reason
        load = Load(self._children.inbox_name, warm, config.preload, startup.search_path)
        recipe = (self._environment.for_workers(self.workers), load)
        if recipe != self._recipe:
            self.discard()
            self._start(*recipe)
        return reason

    async def prepare(self, workers: int) -> Ready:
        """Called before each attempt, so that each runs the code that is then on disk."""
        config = self._config = replace(self._config, workers=str(workers)) if workers else self._config
        startup = await in_thread(lambda: script.startup(config, self._environment))
        self.script = await in_thread(lambda: script.variables(config, self._environment))
        self.warm_up(startup)
        nvml = await self._survey_gpus()
        while True:
            reason = self.warm_up(startup)
            assert self._recipe
            variables, load = self._recipe
            found = await self._survey()
            self.workers, backend = self._settle(found, nvml, variables)
            if found.stale:
                self.discard()
            elif found.unforkable and load.warm:
                self._unforkable = found.unforkable
            elif variables == self._environment.for_workers(self.workers):
                break
        if load.warm and found.shadowed and config.start == "auto":
            reason = f"{found.shadowed} has the name of a module that torch imports"
        if reason:
            self._warn(Fault(FaultKind.START, f"Starting cold, because {reason}."))
        for flag in (each.partition("=")[0] for each in config.torchrun_flags):
            if flag not in found.torchrun_flags:
                said = has(f"torch {found.torch}, whose torchrun does not know {flag}.")
                raise Faulted(host_refusal(config.host, said, "Leave the flag out, or upgrade torch."))
        for warning in devices.ungranted(config, self._listing(), backend, self._environment.variables):
            self._warn(warning)
        software = self._software(found, nvml, backend)
        return Ready(self.workers, backend, load.warm and not reason, software, self.script.uncertain)

    def fork(self, order: Fork, streams: Sequence[int], on_end: Callable[[int], None]) -> Child:
        child = self._children.expect(order.name, on_end)
        if not self._order(order, streams):
            asyncio.get_running_loop().call_soon(self._children.fail_pending_forks)
        return child

    def take(self, answer: Surveyed) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(answer)

    def discard(self) -> None:
        child, self._child, self._recipe = self._child, None, None
        if child:
            child.on_end = lambda code: None
            child.signal(signal.SIGKILL, group=True)
        if self._control:
            self._control.close()
        self._control = None

    def _listing(self) -> devices.Listing:
        chosen = self.script.device_list()
        return devices.listing(chosen) if chosen else self._environment.gpus

    async def _survey_gpus(self) -> Nvml:
        """NVML is asked while torch is imported, since torch counts the GPUs through it with no deadline."""
        config, listed = self._config, self._listing()
        if "nvml" in config.skipped_checks or (not listed.entries and listed.source != devices.DEVICE_FILES):
            return Nvml()
        torch = asyncio.ensure_future(self._survey())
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

    def _settle(self, found: Surveyed, nvml: Nvml, variables: dict[str, str]) -> tuple[int, str]:
        """The number of workers and the gate's backend."""
        if not (self.script.device_list() and found.devices.get("gpu")):
            return devices.settle(self._config, self._environment.gpus, found.devices, variables)
        own = devices.existing(self._listing(), nvml.total)
        # A count that was asked for means what it does to torchrun, which knows nothing of the script's list.
        seen = found.devices | ({"gpu": len(own.entries)} if own.entries and self._config.workers is None else {})
        workers, _ = devices.settle(replace(self._config, backend="gloo"), own, seen, variables)
        # A script that leaves its workers no GPU each does not mean to use NCCL, and its gate must not take others'.
        return workers, "nccl" if workers <= len(own.entries) and devices.wants_gpus(self._config) else "gloo"

    def _software(self, found: Surveyed, nvml: Nvml, backend: str) -> Software:
        listed = self._listing()
        present = max(len(listed.entries), nvml.total or 0) if listed.source == devices.DEVICE_FILES else 0
        # A probe on gloo uses no GPU, and is asked about the host's.
        if self._config.entry or backend == "nccl":
            nvml = replace(nvml, gpus=nvml.gpus[: self.workers])
        gpu_count = found.devices.get("gpu", 0)
        return Software(found.torch, found.nccl, gpu_count, present if gpu_count else 0, nvml)

    def _start(self, variables: dict[str, str], load: Load) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        title = [self._config.entry.target] if self._config.entry else []  # only so that ps shows what the workers run
        with theirs:
            self._child = self._children.spawn(
                [self._config.python, "-u", BOOT, "template", str(theirs.fileno()), *title],
                folder=self._config.folder,
                variables=variables,
                output=(self._pipes[0].descriptor, self._pipes[1].descriptor),
                keep=[theirs.fileno()],
                on_end=self._died,
            )
        self._recipe = variables, load
        self._order(load)

    def _order(self, order: object, descriptors: Sequence[int] = ()) -> bool:
        if self._control is None:
            return False
        file = order_file(order)
        try:
            socket.send_fds(self._control, [b"\0"], [file, *descriptors])
        except OSError:
            return False  # its death is reported when it is reaped
        finally:
            os.close(file)
        return True

    async def _survey(self) -> Surveyed:
        self._answer = asyncio.get_running_loop().create_future()
        self._order(Survey())
        found = await self._answer
        if found.error:
            host, last = self._config.host, last_lines(found.error, 1)
            if found.torch:
                raise Faulted(
                    host_refusal(host, invariant(f" cannot import a --preload module: {last}"), "", found.error)
                )
            known = signatures.explain(found.error) or "Check the interpreter (--python) and its packages there."
            raise Faulted(
                host_fault(FaultKind.HOST, host, invariant(f" cannot import torch: {last}"), known, found.error)
            )
        return found

    def _died(self, code: int) -> None:
        host = self._config.host
        self.discard()
        said = invariant(
            f" lost forgelaunch's template, the process that the workers are forked from: it {ending_text(code)}."
        )
        fix = "Find what ended it: the kernel's log shows a kill for lack of memory."
        fault = about_host(FaultKind.TEMPLATE, host, said, fix, last_lines(self._pipes[1].text(), 20))
        if self._answer and not self._answer.done():
            self._answer.set_exception(Faulted(fault))
        else:
            self._on_death(fault)
        self._children.fail_pending_forks()
