"""The node's side of the template: finding or starting one, and asking it for forks.

A template is only a cache. Whatever goes wrong with one, another is started with torch alone, and the start is cold.
"""

import asyncio
import collections
import contextlib
import enum
import hashlib
import os
import signal
import socket
from collections.abc import Callable, Sequence

from forgelaunch import linux
from forgelaunch.diagnosis import signatures
from forgelaunch.node import sockets
from forgelaunch.node.children import Child, Children
from forgelaunch.node.relay import OutputPipe, Relay
from forgelaunch.protocol import local
from forgelaunch.protocol.fault import Fault, Faulted, FaultKind, host_fault, host_refusal, own_process, was_woken
from forgelaunch.protocol.local import (
    BOOT,
    AskAboutTorch,
    AskIfOutdated,
    Describe,
    Description,
    Fork,
    Load,
    Loaded,
    LocalMessage,
    Outdated,
    ProcessEnded,
    ProcessStarted,
    ResumeImports,
    TorchFacts,
    Woken,
)
from forgelaunch.protocol.orders import LONGEST_LOAD_S, NodeConfig
from forgelaunch.text import last_lines
from forgelaunch.waiting import wait_for

# Nsight's and AMD's tools, which follow only a process that is executed, and Kineto's thread, which a fork would lose.
_PROFILERS = (
    *("CUDA_INJECTION64_PATH", "NSYS_PROFILING_SESSION_ID", "NV_COMPUTE_PROFILER_PERFWORKS_DIR"),
    *("NV_NSIGHT_INJECTION_TRANSPORT_TYPE", "ROCP_TOOL_LIBRARIES", "KINETO_USE_DAEMON"),
)
_MOST_TEMPLATES = 3  # for one question
_KEPT_ANSWER_S = 10.0


class TemplateState(enum.Enum):
    IMPORTING = enum.auto()
    LOADED = enum.auto()
    """It has imported all that it will."""
    GONE = enum.auto()
    """It has died, or this node has let go of it."""


class _TemplateProcess:
    """The connection to one template. It answers in order, and None stands for an answer that will never come."""

    def __init__(
        self, control: socket.socket, load: Load, children: Children, client: "TemplateClient", *, is_kept: bool = False
    ) -> None:
        self.load, self._children, self._client, self._is_kept = load, children, client, is_kept
        self.state = TemplateState.IMPORTING
        self._answers: collections.deque[asyncio.Future[LocalMessage | None]] = collections.deque()
        self._announced: set[int] = set()
        self.connection = sockets.Connection(control, self._take)
        self.loaded: asyncio.Future[Loaded | None] = asyncio.get_running_loop().create_future()
        self.greeting = self.ask(load)

    @property
    def pid(self) -> int:
        greeting = self.greeting.result() if self.greeting.done() else None
        return greeting.pid if isinstance(greeting, ProcessStarted) and self.state is not TemplateState.GONE else 0

    def ask(self, question: LocalMessage, descriptors: Sequence[int] = ()) -> "asyncio.Future[LocalMessage | None]":
        answer: asyncio.Future[LocalMessage | None] = asyncio.get_running_loop().create_future()
        self._answers.append(answer)
        if self.state is TemplateState.GONE:
            answer.set_result(None)
        self.connection.send(question, descriptors)
        return answer

    def close(self) -> None:
        """One that is kept is only left."""
        if self.pid and not self._is_kept:
            linux.send(self.pid, signal.SIGKILL)
        self.state = TemplateState.GONE
        self.connection.close()
        if not self.loaded.done():
            self.loaded.set_result(None)
        for answer in self._answers:
            if not answer.done():
                answer.set_result(None)

    def _take(self, message: LocalMessage | None, descriptors: list[int]) -> None:
        match message:
            case None:
                last_state, self.state = self.state, TemplateState.GONE
                self._client.take_death(self, last_state)
                self.close()
            case ProcessEnded(pid, code):
                self._children.note_end(pid, code)
            case ProcessStarted(pid) if pid in self._announced:  # by a fork itself, and by the template
                self._announced.remove(pid)
            case Woken():
                self._client.take_waking(self)
            case Loaded():
                self.state = TemplateState.LOADED
                self._is_kept |= message.is_warm and bool(self.load.keep_s) and not message.spoils_torch
                self.loaded.set_result(message)
                self._client.take_loaded(self, message)
            case _:
                if isinstance(message, ProcessStarted):
                    self._announced.add(message.pid)
                if not (answer := self._answers.popleft()).done():
                    answer.set_result(message)


class TemplateClient:
    """The node's template, whichever process that is at the moment."""

    def __init__(
        self,
        config: NodeConfig,
        children: Children,
        relay: Relay,
        warn: Callable[[Fault], None],
        note: Callable[[str], None],
    ) -> None:
        self._config, self._children, self._warn, self._note = config, children, warn, note
        self._log = OutputPipe(relay, None)
        self.variables: dict[str, str] = {}
        self._finding: asyncio.Task[_TemplateProcess] | None = None
        self._process: _TemplateProcess | None = None
        self._cold_reason = self._preload_error = ""
        self._is_closed = False

    @property
    def pid(self) -> int:
        """0 if there is none."""
        return self._process.pid if self._process else 0

    @property
    def is_meant_warm(self) -> bool:
        entry = self._config.entry
        return entry is not None and entry.kind != "program" and self._config.start != "cold" and not self._cold_reason

    def start(self, variables: dict[str, str]) -> None:
        """Start importing with these variables, unless that is under way."""
        if variables != self.variables:
            self.discard()
            self.variables = variables
            self._cold_reason = _profiler(variables) if self._config.start == "auto" else ""
        if self._finding is None and not self._is_closed:
            self._finding = asyncio.create_task(self._find())

    async def replace_if_outdated(self) -> None:
        """For the next attempt, which runs the code that is then on disk."""
        answer = await self._process.ask(AskIfOutdated()) if self._process else None
        if isinstance(answer, Outdated) and answer.reason:
            self.discard()

    async def torch_facts(self) -> TorchFacts:
        """Raises Faulted."""
        while True:
            was_meant_warm, found = self.is_meant_warm, await self._ask(AskAboutTorch(self._config.torchrun_flags))
            assert isinstance(found, TorchFacts)
            if not found.error:
                return found
            if not (was_meant_warm and self.is_meant_warm):
                fix = signatures.explain(found.error) or "Check the interpreter (--python) and its packages there."
                said = f"cannot import torch: {last_lines(found.error, 1)}"
                raise Faulted(host_fault(FaultKind.HOST, self._config.host, said, fix, found.error))
            self._go_cold("torch cannot be imported after the script's first imports")

    def import_rest(self) -> None:
        if self._process:
            self._process.connection.send(ResumeImports())

    async def await_imports(self) -> Loaded:
        """Raises Faulted."""
        loaded = await self._loaded()
        if self._preload_error:
            said = f"cannot import a --preload module: {last_lines(self._preload_error, 1)}"
            raise Faulted(host_refusal(self._config.host, said, "", self._preload_error))
        reason = "" if loaded.is_warm else self._cold_reason or loaded.end
        if self._config.entry and self._config.keep_warm and not loaded.is_warm:
            self._note("nothing is kept warm, because the start is cold")
        return Loaded(end=reason, seconds=loaded.seconds) if reason else loaded

    async def fork(self, order: Fork, descriptors: Sequence[int], on_end: Callable[[int], None]) -> Child:
        """Raises Faulted."""
        started = await self._ask(order, descriptors)
        assert isinstance(started, ProcessStarted)
        return self._children.follow(started.pid, on_end)

    def discard(self) -> None:
        if self._finding:
            self._finding.cancel()
        if self._process:
            self._process.close()
        self._finding = self._process = None

    def close(self) -> None:
        """The node is leaving, so no other is to be started."""
        self._is_closed = True
        self.discard()

    def take_loaded(self, process: _TemplateProcess, loaded: Loaded) -> None:
        if loaded.warning:
            self._warn(loaded.warning)
        if process is self._process:
            self._preload_error = self._preload_error or loaded.preload_error
            if loaded.spoils_torch:
                self._go_cold(loaded.end)

    def take_death(self, process: _TemplateProcess, last_state: TemplateState) -> None:
        if process is not self._process:  # a kept one that was only being asked
            return
        host = self._config.host
        if last_state is TemplateState.LOADED:
            fix = "The job goes on. A restart would have to make the imports again."
            self._warn(own_process(FaultKind.TEMPLATE, host, "template has died", fix))
        elif process.load.entry:  # the script's imports may be what killed it
            log = last_lines(self._log.text(), 20)
            self._warn(own_process(FaultKind.TEMPLATE, host, "template has died during the imports", detail=log))
            self._cold_reason = "the template has died"
        self.discard()

    def take_waking(self, process: _TemplateProcess) -> None:
        if process is self._process:
            self._warn(was_woken(self._config.host, "node process"))

    async def _current(self) -> _TemplateProcess:
        while self._process is None:
            if self._is_closed:
                raise asyncio.CancelledError
            self.start(self.variables)
            assert self._finding
            await asyncio.wait([finding := self._finding])
            if not finding.cancelled():
                finding.result()
        return self._process

    async def _ask(self, question: LocalMessage, descriptors: Sequence[int] = ()) -> LocalMessage:
        for _ in range(_MOST_TEMPLATES):
            if answer := await (await self._current()).ask(question, descriptors):
                return answer
        raise Faulted(self._keeps_dying())

    async def _loaded(self) -> Loaded:
        for _ in range(_MOST_TEMPLATES):
            process = await self._current()
            self.import_rest()
            try:
                loaded = await wait_for(asyncio.shield(process.loaded), LONGEST_LOAD_S)
            except TimeoutError:
                self._go_cold(f"importing the script's modules ahead took over {LONGEST_LOAD_S:g} s")
                continue
            if loaded and process is self._process:
                return loaded
        raise Faulted(self._keeps_dying())

    async def _find(self) -> _TemplateProcess:
        config = self._config
        preload = ("torch", *config.preload) if config.start == "warm" else config.preload
        load = Load(entry=None, variables=self.variables)
        if self.is_meant_warm:
            address = sockets.new_name(kept_prefix(config))
            load = Load(
                entry=config.entry, preload=preload, variables=self.variables, keep_s=config.keep_warm, address=address
            )
        self._process = (await self._find_kept(load) if load.entry else None) or self._spawn(load)
        return self._process

    async def _find_kept(self, load: Load) -> _TemplateProcess | None:
        """One that does not fit is left as it is, for the launches that it does fit."""
        reason = ""
        for control in filter(None, map(sockets.call, sockets.listening(kept_prefix(self._config)))):
            is_stopped = linux.is_stopped(linux.own_peer(control) or 0)
            process = _TemplateProcess(control, load, self._children, self, is_kept=True)
            greeting = None
            with contextlib.suppress(TimeoutError):
                greeting = None if is_stopped else await wait_for(asyncio.shield(process.greeting), _KEPT_ANSWER_S)
            if isinstance(greeting, ProcessStarted):
                return process
            process.close()
            reason = greeting.reason if isinstance(greeting, Outdated) else "it does not answer"
        if reason:
            self._note(f"the kept template is not used, because {reason}")
        return None

    def _spawn(self, load: Load) -> _TemplateProcess:
        config, (ours, theirs) = self._config, socket.socketpair(type=socket.SOCK_SEQPACKET)
        shown = config.entry.target if config.entry else "probe"  # only so that ps shows what it is for
        with theirs:
            (self._children.spawn_detached if load.keep_s else self._children.spawn)(
                [config.python, "-u", BOOT, "template", str(theirs.fileno()), shown, local.TITLE_ROOM],
                folder=config.folder,
                variables=self.variables,
                output=(self._log.descriptor, self._log.descriptor),
                keep=[theirs.fileno()],
            )
        return _TemplateProcess(ours, load, self._children, self)

    def _go_cold(self, reason: str) -> None:
        self._cold_reason = reason
        self.discard()

    def _keeps_dying(self) -> Fault:
        log = last_lines(self._log.text(), 20)
        fix = signatures.explain(log) or "Check that the interpreter (--python) can import torch there."
        return own_process(FaultKind.TEMPLATE, self._config.host, "process that imports torch keeps dying", fix, log)


def _profiler(variables: dict[str, str]) -> str:
    """Why a profiler needs a cold start. Empty if there is none."""
    found = [name for name in _PROFILERS if variables.get(name)]
    found += ["LD_PRELOAD"] if "ToolsInjection" in variables.get("LD_PRELOAD", "") else []
    return f"{found[0]} shows a profiler, which follows only processes that are executed" if found else ""


def kept_prefix(config: NodeConfig | None = None) -> str:
    """Of this user's templates, or of those for one interpreter, folder and script."""
    own = f"forgelaunch-warm-{os.getuid()}-"
    if config is None or config.entry is None:
        return own
    identity = (config.python, config.folder, config.entry.kind, config.entry.target, config.start, *config.preload)
    return f"{own}{hashlib.sha256(ascii(identity).encode()).hexdigest()[:24]}-"


def describe_kept(*, stop: bool) -> list[Description]:
    """With `stop`, each ends once no launch uses it. This blocks."""
    found = []
    for connection in filter(None, map(sockets.call, sockets.listening(kept_prefix()))):
        with connection, contextlib.suppress(ValueError):  # another version of forgelaunch
            connection.settimeout(_KEPT_ANSWER_S)
            if not linux.is_stopped(linux.own_peer(connection) or 0) and local.send(connection, Describe(stop)):
                found.append(local.receive(connection)[0])
    return [each for each in found if isinstance(each, Description)]
