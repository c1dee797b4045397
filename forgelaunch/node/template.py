"""The node's side of the template: starting it as the job needs it, and asking it for forks."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace

from forgelaunch.control.messages import TORCHRUN_RANK, Job, Ready, Trouble, Warn
from forgelaunch.diagnosis import gpus, signatures
from forgelaunch.diagnosis.evidence import Nvml, Software
from forgelaunch.diagnosis.fault import Fault, host_fault
from forgelaunch.errors import Faulted
from forgelaunch.node import devices, gpu_query, inventory, script_variables
from forgelaunch.node.children import Child, Children
from forgelaunch.node.environment import IFNAME, Environment
from forgelaunch.node.script_variables import ScriptVariables
from forgelaunch.node.streams import Relay, Tap
from forgelaunch.text import ending_text, last_lines
from forgelaunch.worker import import_order
from forgelaunch.worker.protocol import BOOT, ForkTorchrun, ForkWorker, Load, Survey, Surveyed, order_file

_UNLISTED_GPUS_S = 10.0  # where no GPU is listed, a slow import of torch is the first hint of a wedged driver


class Template:
    def __init__(
        self, job: Job, environment: Environment, children: Children, relay: Relay, send: Callable[[object], None]
    ) -> None:
        self._job, self._environment, self._children, self._relay, self._send = job, environment, children, relay, send
        self._taps = (Tap(relay, (0, TORCHRUN_RANK, "out")), Tap(relay, (0, TORCHRUN_RANK, "err")))
        self._child: Child | None = None
        self._recipe: tuple[dict[str, str], Load] | None = None
        self._answer: asyncio.Future[Surveyed] | None = None
        self._unforkable = ""
        self.script = ScriptVariables()
        self.workers = devices.worker_count(job, len(environment.gpus.entries)) or 1

    @property
    def pid(self) -> int:
        return self._child.pid if self._child else 0

    def warm_up(self) -> str:
        """Have a template importing what the job now needs. Returns why it will start cold, if it will."""
        job, entry = self._job, self._job.entry
        reason = self._unforkable
        if entry and entry.kind != "program" and job.start == "auto":
            sources = inventory.entry_sources(entry, job.folder, self._environment.variables)
            reason = next(
                (f"{entry.target} {why}" for why in map(import_order.reason_for_cold, sources) if why), reason
            )
        warm = entry is not None and entry.kind != "program" and job.start != "cold" and not reason
        search_path = import_order.search_path(entry, job.folder) if entry else job.folder
        load = Load(self._children.inbox_path, warm, job.preload, search_path)
        recipe = (self._environment.for_workers(self.workers), load)
        if recipe != self._recipe:
            self.discard()
            self._start(*recipe)
        return reason

    async def prepare(self, workers: int) -> Ready:
        """Called before each attempt, so that each runs the code that is then on disk."""
        job = self._job = replace(self._job, workers=str(workers)) if workers else self._job
        inventory.check_present(job, self._environment.variables)
        self.script = self._read_script()
        self.warm_up()
        nvml = await self._survey_gpus()
        while True:
            reason = self.warm_up()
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
        if load.warm and found.shadowed and job.start == "auto":
            reason = f"{found.shadowed} has the name of a module that torch imports"
        if reason:
            self._send(Warn(Fault("start", f"Starting cold, because {reason}.")))
        for flag in (each.partition("=")[0] for each in job.torchrun_flags):
            if flag not in found.torchrun_flags:
                summary = f"{job.host} has torch {found.torch}, whose torchrun does not know {flag}."
                raise Faulted(Fault("input", summary, "Leave the flag out, or upgrade torch.", hosts=(job.host,)))
        software = self._software(found, nvml, backend)
        return Ready(self.workers, backend, load.warm and not reason, software, self.script.uncertain)

    def fork(self, order: ForkTorchrun | ForkWorker, streams: Sequence[int], on_end: Callable[[int], None]) -> Child:
        child = self._children.expect(order.name, on_end)
        if not self._order(order, streams):
            asyncio.get_running_loop().call_soon(self._children.forget_unborn)
        return child

    def take(self, answer: Surveyed) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(answer)

    def discard(self) -> None:
        child, self._child, self._recipe = self._child, None, None
        if child:
            child.on_end = lambda code: None
            child.signal(signal.SIGKILL, group=True)
            self._control.close()

    def _read_script(self) -> ScriptVariables:
        job, environment = self._job, self._environment
        if job.entry is None or job.entry.kind == "program":
            return ScriptVariables()
        sources = inventory.entry_sources(job.entry, job.folder, environment.variables)
        helpers = inventory.helper_sources(sources, import_order.search_path(job.entry, job.folder))
        request = environment.request
        exported = {IFNAME: request.value} if request and not request.read_by_nccl and request.value != "none" else {}
        return script_variables.read(sources, helpers, environment.variables | exported)

    def _listing(self) -> devices.Listing:
        chosen = self.script.device_list()
        return devices.listing(chosen) if chosen else self._environment.gpus

    async def _survey_gpus(self) -> Nvml:
        """NVML is asked while torch is imported, since torch counts the GPUs through it with no deadline."""
        job, listed = self._job, self._listing()
        if "nvml" in job.skipped_checks or (not listed.entries and listed.source != devices.DEVICE_FILES):
            return Nvml()
        torch = asyncio.ensure_future(self._survey())
        try:
            if not listed.entries:
                await asyncio.wait([torch], timeout=_UNLISTED_GPUS_S)
                if torch.done() and not torch.result().devices.get("gpu"):
                    return Nvml()
            variables = self._environment.variables
            nvml = await gpu_query.ask(self._children, self._relay, variables, listed.entries, job.nvml_timeout)
            if nvml.timed_out_s is not None and not torch.done() and devices.wants_gpus(job):
                raise Faulted(*(finding.fault() for finding in gpus.of_driver(job.host, nvml)))
            await torch
            return nvml
        finally:
            torch.cancel()

    def _settle(self, found: Surveyed, nvml: Nvml, variables: dict[str, str]) -> tuple[int, str]:
        """The number of workers and the gate's backend."""
        if not (self.script.device_list() and found.devices.get("gpu")):
            return devices.settle(self._job, self._environment.gpus, found.devices, variables)
        own = devices.existing(self._listing(), nvml.total)
        # A count that was asked for means what it does to torchrun, which knows nothing of the script's list.
        seen = found.devices | ({"gpu": len(own.entries)} if own.entries and self._job.workers is None else {})
        workers, _ = devices.settle(replace(self._job, backend="gloo"), own, seen, variables)
        # A script that leaves its workers no GPU each does not mean to use NCCL, and its gate must not take others'.
        return workers, "nccl" if workers <= len(own.entries) and devices.wants_gpus(self._job) else "gloo"

    def _software(self, found: Surveyed, nvml: Nvml, backend: str) -> Software:
        listed = self._listing()
        present = max(len(listed.entries), nvml.total or 0) if listed.source == devices.DEVICE_FILES else 0
        # A probe on gloo uses no GPU, and is asked about the host's.
        if self._job.entry or backend == "nccl":
            nvml = replace(nvml, gpus=nvml.gpus[: self.workers])
        gpu_count = found.devices.get("gpu", 0)
        return Software(found.torch, found.nccl, gpu_count, present if gpu_count else 0, nvml)

    def _start(self, variables: dict[str, str], load: Load) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        title = [self._job.entry.target] if self._job.entry else []  # only so that ps shows what the workers run
        with theirs:
            self._child = self._children.spawn(
                [self._job.python, "-u", BOOT, "template", str(theirs.fileno()), *title],
                folder=self._job.folder,
                variables=variables,
                output=(self._taps[0].descriptor, self._taps[1].descriptor),
                keep=[theirs.fileno()],
                on_end=self._died,
            )
        self._recipe = variables, load
        self._order(load)

    def _order(self, order: object, descriptors: Sequence[int] = ()) -> bool:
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
            host, last = self._job.host, last_lines(found.error, 1)
            if found.torch:
                raise Faulted(Fault("input", f"{host} cannot import a --preload module: {last}", "", found.error))
            known = signatures.explain(found.error) or "Check the interpreter (--python) and its packages there."
            raise Faulted(host_fault("host", host, f"{host} cannot import torch: {last}", known, found.error))
        return found

    def _died(self, code: int) -> None:
        host = self._job.host
        self.discard()
        summary = (
            f"{host} lost forgelaunch's template, the process that the workers are forked from: it {ending_text(code)}."
        )
        fix = "Find what ended it: the kernel's log shows a kill for lack of memory."
        fault = Fault("template", summary, fix, last_lines(self._taps[1].text(), 20), hosts=(host,))
        if self._answer and not self._answer.done():
            self._answer.set_exception(Faulted(fault))
        else:
            self._send(Trouble(fault))
        self._children.forget_unborn()
