"""The node's side of the template and its base: starting them as the job needs them, and asking them for forks.

The base has torch alone. It is forked off the template as soon as that has imported torch, and from it come torchrun,
the gates and cold workers. So the gate runs while the template goes on to import the script's modules.
"""

import asyncio
import itertools
import socket
import time
from collections.abc import Callable, Sequence

from forgelaunch.control.orders import LONGEST_LOAD_S, NodeConfig
from forgelaunch.control.updates import TORCHRUN_RANK
from forgelaunch.diagnosis import signatures
from forgelaunch.diagnosis.fault import Fault, Faulted, FaultKind, about_host, host_fault, host_refusal, invariant
from forgelaunch.node import kept
from forgelaunch.node.children import Child, Children
from forgelaunch.node.pipes import OutputPipe
from forgelaunch.node.relay import Relay
from forgelaunch.node.server import Gone, Server
from forgelaunch.node.start_memory import StartMemory
from forgelaunch.text import ending_text, last_lines
from forgelaunch.values import frozen
from forgelaunch.waiting import wait_for
from forgelaunch.warm.prelude import TORCH
from forgelaunch.worker import title
from forgelaunch.worker.protocol import BOOT, Check, Fork, ForkWorker, ImportedTooEarly, Load, Loaded, Survey, Surveyed

# Nsight's and AMD's tools, which follow only a process that is executed, and Kineto's thread, which a fork would lose.
_PROFILERS = (
    *("CUDA_INJECTION64_PATH", "NSYS_PROFILING_SESSION_ID", "NV_COMPUTE_PROFILER_PERFWORKS_DIR"),
    *("NV_NSIGHT_INJECTION_TRANSPORT_TYPE", "ROCP_TOOL_LIBRARIES", "KINETO_USE_DAEMON"),
)
_MOST_TEMPLATES = 12  # for one attempt


@frozen()
class Listener:
    warn: Callable[[Fault], None]
    note: Callable[[str], None]
    on_death: Callable[[Fault], None]


class Template:
    def __init__(
        self, config: NodeConfig, memory: StartMemory, children: Children, relay: Relay, listener: Listener
    ) -> None:
        self._config, self.memory, self._children, self._listener = config, memory, children, listener
        self._pipes = (OutputPipe(relay, (0, TORCHRUN_RANK, "out")), OutputPipe(relay, (0, TORCHRUN_RANK, "err")))
        self._numbers = itertools.count()
        self._variables: dict[str, str] | None = None
        self._base: Server | None = None
        self._warm: Server | None = None
        """A kept template is its own base."""
        self._base_is_a_fork = self._is_outdated = False
        self._loading: asyncio.Task[bool] | None = None
        self._cold_reason = ""
        self.import_seconds = 0.0

    @property
    def pids(self) -> set[int]:
        return {server.child.pid for server in (self._base, self._warm) if server}

    @property
    def is_meant_warm(self) -> bool:
        entry = self._config.entry
        return entry is not None and entry.kind != "program" and self._config.start != "cold" and not self._cold_reason

    def start(self, variables: dict[str, str]) -> None:
        """Start importing with these variables, unless that is under way. A template that is there checks itself."""
        if variables != self._variables:
            self.discard()
            self._variables = variables
            self._cold_reason = _profiler(variables) if self._config.start == "auto" else ""
        if self._loading is None:
            if self.is_meant_warm and self._warm is None:
                self._start_warm()
            self._loading = asyncio.create_task(self._load())
        if self._base is None:
            self._start_base()

    def check_again(self) -> None:
        """For the next attempt, which runs the code that is then on disk."""
        if self._loading and self._loading.done():
            self._loading = None
        if self._is_outdated:
            self._discard_warm()

    async def survey(self) -> Surveyed:
        """Raises Faulted."""
        while True:
            if self._base and self._base is self._warm and self._loading:  # it may yet turn out to be stale
                await asyncio.wait([self._loading])
            base = self._base or self._start_base()
            may_be_replaced = self._base_is_a_fork or base.has_answered
            try:
                found = await base.ask(Survey())
            except Gone:
                if may_be_replaced:
                    continue
                raise Faulted(self._death(base)) from None
            assert isinstance(found, Surveyed)
            if found.error:
                fix = signatures.explain(found.error) or "Check the interpreter (--python) and its packages there."
                said = invariant(f" cannot import torch: {last_lines(found.error, 1)}")
                raise Faulted(host_fault(FaultKind.HOST, self._config.host, said, fix, found.error))
            return found

    async def await_imports(self) -> bool:
        """Whether the workers can be forks of the template. Raises Faulted."""
        assert self._loading
        return await asyncio.shield(self._loading)

    def fork(self, order: Fork, streams: Sequence[int], on_end: Callable[[int], None]) -> Child:
        child = self._children.expect(order.name, on_end)
        server = self._warm if isinstance(order, ForkWorker) and order.warm else self._base
        if not (server and server.order(order, streams)):
            asyncio.get_running_loop().call_soon(self._children.fail_pending_forks)
        return child

    def learn_too_late(self, report: ImportedTooEarly) -> None:
        summary = f"A variable has had no effect: {report.reason}, ahead of the script."
        fix = "The next start will allow for that. To be sure of it now, use --start cold."
        self._listener.warn(Fault(FaultKind.START, summary, fix))
        self.memory.leave_out(report.step, report.reason)
        self._is_outdated = True

    def learn_to_start_cold(self, reason: str) -> None:
        self.memory.leave_out(TORCH, reason)
        self._is_outdated = True

    def discard(self) -> None:
        if self._loading:
            self._loading.cancel()
        self._discard_warm()
        if self._base:
            self._base.discard()
        self._base = self._loading = self._variables = None

    async def _load(self) -> bool:
        began, loaded = time.monotonic(), None
        for _ in range(_MOST_TEMPLATES):
            if not self.is_meant_warm:
                break
            loaded = await self._check()
            if loaded and not loaded.stale:
                break
            self._discard_warm()
        else:
            self._cold_reason = "the files that were imported keep changing"
        self.import_seconds = time.monotonic() - began
        if loaded and loaded.error:
            said = invariant(f" cannot import a --preload module: {last_lines(loaded.error, 1)}")
            raise Faulted(host_refusal(self._config.host, said, "", loaded.error))
        return self._tell_how_warm(loaded or Loaded())

    async def _check(self) -> Loaded | None:
        """None if the template is of no use."""
        server = self._warm or self._start_warm()
        has_served = server.has_answered
        try:
            loaded = await wait_for(server.ask(Check(reads_again=has_served)), LONGEST_LOAD_S)
        except TimeoutError:
            self._cold_reason = f"importing the script's modules ahead took over {LONGEST_LOAD_S:g} s"
            return None
        except Gone:
            if not has_served and server.child.code is not None:
                self._cold_reason = (
                    f"the process that imports the script's modules ahead {ending_text(server.child.code)}"
                )
            return None
        assert isinstance(loaded, Loaded)
        if loaded.not_reused:
            self._listener.note(f"the kept template is not used, because {loaded.not_reused}")
        else:
            self.memory.take(loaded.lessons)
        return loaded

    def _tell_how_warm(self, loaded: Loaded) -> bool:
        learnt = loaded.lessons.cold_reason if self._config.start == "auto" else ""
        if reason := self._cold_reason or loaded.unforkable or learnt:
            self._listener.warn(Fault(FaultKind.START, f"Starting cold, because {reason}."))
        is_warm = self.is_meant_warm and not reason
        why_not_kept = loaded.not_kept if is_warm else "the start is cold"
        if self._config.entry and self._config.keep_warm and why_not_kept:
            self._listener.note(f"nothing is kept warm, because {why_not_kept}")
        left_out = loaded.lessons.left_out if is_warm else {}
        for why in filter(None, dict.fromkeys(left_out.values())):
            modules = " and ".join(dict.fromkeys(step.split()[0] for step in left_out if left_out[step] == why))
            self._listener.note(f"each worker imports {modules} itself, because {why}")
        if not is_warm and self._warm is not self._base:
            self._discard_warm()
        return is_warm

    def _start_warm(self) -> Server:
        config, variables = self._config, self._variables or {}
        # A base that is there may have a torchrun by now, and a kept template could not take that over.
        keep = kept.terms(config, variables, next(self._numbers)) if self._base is None else None
        load = Load(
            self._children.inbox_name, config.entry, config.preload, self.memory.lessons, config.start == "warm", keep
        )
        if keep and (control := kept.connect(keep.address) or self._start_keeper(keep.seconds)):
            self._warm = self._base = Server(control, self._children.expect_foreign(keep.name), self._died)
            self._base_is_a_fork = True
            self._warm.order(load, [pipe.descriptor for pipe in self._pipes])
            return self._warm
        self._warm = self._spawn("template")
        if self._base:
            self._warm.order(load)
            return self._warm
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._warm.order(load, [theirs.fileno()])
        self._base = Server(ours, self._children.expect(load.base_name, _ignore), self._died)
        self._base_is_a_fork = True
        return self._warm

    def _start_base(self) -> Server:
        self._base, self._base_is_a_fork = self._spawn("base"), False
        self._base.order(Load(self._children.inbox_name, None))
        return self._base

    def _start_keeper(self, seconds: float) -> socket.socket | None:
        if not seconds:
            return None
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._run("keeper", theirs, self._children.spawn_detached)
        return ours

    def _spawn(self, role: str) -> Server:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            return Server(ours, self._run(role, theirs, self._children.spawn), self._died)

    def _run(self, role: str, control: socket.socket, spawn: Callable[..., Child]) -> Child:
        shown = self._config.entry.target if self._config.entry else "probe"  # only so that ps shows what it is for
        return spawn(
            [self._config.python, "-u", BOOT, role, str(control.fileno()), shown],
            folder=self._config.folder,
            variables={**(self._variables or {}), title.ROOM: title.ROOM_VALUE},
            output=(self._pipes[0].descriptor, self._pipes[1].descriptor),
            keep=[control.fileno()],
        )

    def _discard_warm(self) -> None:
        if self._warm:
            self._warm.discard()
        self._base = None if self._base is self._warm else self._base
        self._warm, self._is_outdated = None, False

    def _died(self, server: Server) -> None:
        if server.has_answered:
            self._listener.on_death(self._death(server))
            self._children.fail_pending_forks()
            if self._base is self._warm:  # its forks do not pass to the node, so nobody would tell of their ends
                self._children.kill_forks()
        self._base = None if server is self._base else self._base
        self._warm = None if server is self._warm else self._warm

    def _death(self, server: Server) -> Fault:
        how = "has gone" if server.child.code is None else ending_text(server.child.code)
        said = invariant(f" lost forgelaunch's template, the process that the workers are forked from: it {how}.")
        fix = "Find what ended it: the kernel's log shows a kill for lack of memory."
        return about_host(FaultKind.TEMPLATE, self._config.host, said, fix, last_lines(self._pipes[1].text(), 20))


def _ignore(code: int) -> None:
    pass


def _profiler(variables: dict[str, str]) -> str:
    """Why a profiler needs a cold start. Empty if there is none."""
    found = [name for name in _PROFILERS if variables.get(name)]
    found += ["LD_PRELOAD"] if "ToolsInjection" in variables.get("LD_PRELOAD", "") else []
    return f"{found[0]} shows a profiler, which follows only processes that are executed" if found else ""
