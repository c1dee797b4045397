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
from forgelaunch.node.script_variables import ScriptVariables
from forgelaunch.node.start_memory import StartMemory
from forgelaunch.text import ending_text, last_lines
from forgelaunch.waiting import in_thread
from forgelaunch.warm.prelude import TORCH
from forgelaunch.worker import title
from forgelaunch.worker.protocol import BOOT, Fork, ImportedTooEarly, Load, Survey, Surveyed, order_file

# Nsight's and AMD's tools, which follow only a process that is executed, and Kineto's thread, which a fork would lose.
_PROFILERS = (
    *("CUDA_INJECTION64_PATH", "NSYS_PROFILING_SESSION_ID", "NV_COMPUTE_PROFILER_PERFWORKS_DIR"),
    *("NV_NSIGHT_INJECTION_TRANSPORT_TYPE", "ROCP_TOOL_LIBRARIES", "KINETO_USE_DAEMON"),
)
_UNLISTED_GPUS_S = 10.0  # where no GPU is listed, a slow import of torch is the first hint of a wedged driver


class Template:
    def __init__(
        self,
        config: NodeConfig,
        environment: Environment,
        memory: StartMemory,
        children: Children,
        relay: Relay,
        warn: Callable[[Fault], None],
        note: Callable[[str], None],
        on_death: Callable[[Fault], None],
    ) -> None:
        self._config, self._environment, self._children, self._relay = config, environment, children, relay
        self._warn, self._note, self._on_death = warn, note, on_death
        self._pipes = (OutputPipe(relay, (0, TORCHRUN_RANK, "out")), OutputPipe(relay, (0, TORCHRUN_RANK, "err")))
        self._child: Child | None = None
        self._control: socket.socket | None = None
        self._recipe: tuple[dict[str, str], Load] | None = None
        self._answer: asyncio.Future[Surveyed] | None = None
        self._memory = memory
        self._cold_reason = _profiler(environment.variables) if config.start == "auto" else ""
        self._has_served = False
        self.script = ScriptVariables()
        self.workers = devices.worker_count(config, len(environment.gpus.entries)) or 1

    @property
    def pid(self) -> int:
        return self._child.pid if self._child else 0

    def warm_up(self) -> None:
        """Start a template with what the job now needs, unless one runs."""
        config = self._config
        entry = config.entry if self._is_meant_warm() else None
        load = Load(self._children.inbox_name, entry, config.preload, insists=config.start == "warm")
        recipe = (self._environment.for_workers(self.workers), load)
        if recipe != self._recipe:
            self.discard()
            self._start(*recipe)

    async def prepare(self, workers: int) -> Ready:
        """Called before each attempt, so that each runs the code that is then on disk."""
        config = self._config = replace(self._config, workers=str(workers)) if workers else self._config
        await in_thread(lambda: script.check_present(config, self._environment.variables))
        self.script = await in_thread(lambda: script.variables(config, self._environment))
        nvml = await self._survey_gpus()
        while True:
            variables = self._environment.for_workers(self.workers)
            found = await self._survey(reads_again=self._has_served)
            self.workers, backend = self._settle(found, nvml, variables)
            if found.unforkable and self._is_meant_warm():
                self._cold_reason = found.unforkable
            elif variables == self._environment.for_workers(self.workers):
                break
        self._has_served = True
        is_warm = self._tell_how_warm(found)
        for flag in (each.partition("=")[0] for each in config.torchrun_flags):
            if flag not in found.torchrun_flags:
                said = has(f"torch {found.torch}, whose torchrun does not know {flag}.")
                raise Faulted(host_refusal(config.host, said, "Leave the flag out, or upgrade torch."))
        for warning in devices.ungranted(config, self._listing(), backend, self._environment.variables):
            self._warn(warning)
        software = self._software(found, nvml, backend)
        return Ready(self.workers, backend, is_warm, software, self.script.uncertain)

    def fork(self, order: Fork, streams: Sequence[int], on_end: Callable[[int], None]) -> Child:
        child = self._children.expect(order.name, on_end)
        if not self._order(order, streams):
            asyncio.get_running_loop().call_soon(self._children.fail_pending_forks)
        return child

    def take(self, answer: Surveyed) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(answer)

    def learn_too_late(self, report: ImportedTooEarly) -> None:
        fix = "The next start will allow for that. To be sure of it now, use --start cold."
        self._warn(Fault(FaultKind.START, f"A variable has had no effect: {report.reason}, ahead of the script.", fix))
        self._memory.leave_out(report.step, report.reason)
        self._recipe = None  # so that the next attempt gets another template

    def learn_to_start_cold(self, reason: str) -> None:
        self._memory.leave_out(TORCH, reason)
        self._recipe = None

    def discard(self) -> None:
        child, self._child, self._recipe = self._child, None, None
        if child:
            child.on_end = lambda code: None
            child.signal(signal.SIGKILL, group=True)
        if self._control:
            self._control.close()
        self._control = None

    def _is_meant_warm(self) -> bool:
        entry = self._config.entry
        return entry is not None and entry.kind != "program" and self._config.start != "cold" and not self._cold_reason

    def _tell_how_warm(self, found: Surveyed) -> bool:
        """Returns whether the workers are forks."""
        learnt = found.lessons.cold_reason if self._config.start == "auto" else ""
        if reason := self._cold_reason or learnt:
            self._warn(Fault(FaultKind.START, f"Starting cold, because {reason}."))
            return False
        left_out = found.lessons.left_out
        for why in filter(None, dict.fromkeys(left_out.values())):
            modules = " and ".join(dict.fromkeys(step.split()[0] for step in left_out if left_out[step] == why))
            self._note(f"each worker imports {modules} itself, because {why}")
        return self._is_meant_warm()

    def _listing(self) -> devices.Listing:
        chosen = self.script.device_list()
        return devices.listing(chosen) if chosen else self._environment.gpus

    async def _survey_gpus(self) -> Nvml:
        """NVML is asked while torch is imported, since torch counts the GPUs through it with no deadline."""
        config, listed = self._config, self._listing()
        if "nvml" in config.skipped_checks or (not listed.entries and listed.source != devices.DEVICE_FILES):
            return Nvml()
        torch = asyncio.ensure_future(self._survey(reads_again=self._has_served))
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
        shown = [self._config.entry.target] if self._config.entry else []  # only so that ps shows what the workers run
        with theirs:
            self._child = self._children.spawn(
                [self._config.python, "-u", BOOT, "template", str(theirs.fileno()), *shown],
                folder=self._config.folder,
                variables=variables | {title.ROOM: title.ROOM_VALUE},
                output=(self._pipes[0].descriptor, self._pipes[1].descriptor),
                keep=[theirs.fileno()],
                on_end=self._died,
            )
        self._recipe = variables, load
        self._order(replace(load, lessons=self._memory.lessons))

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

    async def _survey(self, *, reads_again: bool = False) -> Surveyed:
        """Of a template that has what the job now needs, and nothing that its script must not find."""
        while True:
            self.warm_up()
            self._answer = asyncio.get_running_loop().create_future()
            self._order(Survey(reads_again))
            found = await self._answer
            if found.lessons.digest and self._is_meant_warm():
                self._memory.learn(found.lessons)
            if not found.stale:
                break
            self.discard()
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
        if self._answer and not self._answer.done() and self._is_meant_warm() and not self._has_served:
            self._cold_reason = f"the process that imports the script's modules ahead {ending_text(code)}"
            self._answer.set_result(Surveyed(stale=True))
        elif self._answer and not self._answer.done():
            self._answer.set_exception(Faulted(fault))
        else:
            self._on_death(fault)
        self._children.fail_pending_forks()


def _profiler(variables: dict[str, str]) -> str:
    """Why a profiler needs a cold start. Empty if there is none."""
    found = [name for name in _PROFILERS if variables.get(name)]
    found += ["LD_PRELOAD"] if "ToolsInjection" in variables.get("LD_PRELOAD", "") else []
    return f"{found[0]} shows a profiler, which follows only processes that are executed" if found else ""
