"""The node's side of the template: starting it as the job needs it, and asking it for forks."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from forgelaunch import wire
from forgelaunch.control.messages import TORCHRUN_RANK, Job, Ready, Trouble, Warn
from forgelaunch.diagnosis import signatures
from forgelaunch.diagnosis.evidence import Software
from forgelaunch.diagnosis.fault import Fault, host_fault
from forgelaunch.errors import Faulted
from forgelaunch.node import devices, inventory, nvml
from forgelaunch.node.children import Child, Children
from forgelaunch.node.environment import Environment
from forgelaunch.node.streams import Relay, Tap
from forgelaunch.text import ending_text, last_lines
from forgelaunch.waiting import happens
from forgelaunch.worker import import_order
from forgelaunch.worker.protocol import BOOT, ForkTorchrun, ForkWorker, Load, Survey, Surveyed, order_file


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
        self._gpu_health: Software | None = None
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
        while True:
            reason = self.warm_up()
            assert self._recipe
            variables, load = self._recipe
            found = await self._survey()
            self.workers, backend = devices.settle(job, self._environment.gpus, found.devices, variables)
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
        gpus = found.devices.get("gpu", 0)
        self._gpu_health = self._gpu_health or await self._ask_nvml(found.uuids or self._environment.gpus.entries)
        software = replace(self._gpu_health, torch=found.torch, nccl=found.nccl, gpu_count=gpus)
        return Ready(self.workers, backend, load.warm and not reason, software)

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

    async def _ask_nvml(self, entries: Sequence[str]) -> Software:
        if not entries:
            return Software()
        answer = Tap(self._relay, None)
        child = self._children.spawn(
            [sys.executable, "-m", nvml.__name__, *entries],
            folder="/",
            variables=self._environment.variables,
            output=(answer.descriptor, subprocess.DEVNULL),
        )
        try:
            if not await happens(child.ended, nvml.DEADLINE_S):
                child.signal(signal.SIGKILL, group=True)
                return Software(nvml_error=f"no answer in {nvml.DEADLINE_S} s")
            return wire.load(Software, wire.parse(answer.text().encode()))
        except wire.WireError:
            return Software(nvml_error=f"the query {ending_text(child.code or 0)}")
        finally:
            answer.close()
