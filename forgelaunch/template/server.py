"""The template: it makes the script's first imports once, and forks the health checks and each attempt's torchrun.

It is only a cache. Nothing that it has forked depends on it, and it never touches CUDA.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterable
from dataclasses import replace

from forgelaunch import linux
from forgelaunch.protocol import local
from forgelaunch.protocol.fault import internal_error
from forgelaunch.protocol.local import (
    AskAboutTorch,
    AskIfOutdated,
    Describe,
    Description,
    Fork,
    ForkHealthCheck,
    ForkStore,
    ForkTorchrun,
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
from forgelaunch.template import ahead, fork_safety, opening, start, torch_facts, torchrun, validity
from forgelaunch.template.ahead import ImportsAhead, ImportState
from forgelaunch.template.opening import TORCH, Opening
from forgelaunch.worker import handoff

_LOOK_S = 0.25


def run(descriptor: int, shown: str) -> None:
    """Returns only in a warm worker, once its script has ended, so that the worker can exit as Python does."""
    # A scheduler may signal every process of a job. The node decides when this one ends.
    signal.pthread_sigmask(signal.SIG_BLOCK, (*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS))
    linux.adopt_orphans()
    start.show_title(["template", shown, "(forgelaunch)"])
    node = socket.socket(fileno=descriptor)
    node.set_inheritable(False)
    local.send(node, ProcessStarted(os.getpid()))
    load, _ = local.receive(node)
    if isinstance(load, Load):
        TemplateServer(node, load).run()


class Keeping:
    def __init__(self, load: Load, imports: ImportsAhead) -> None:
        self._load, self._imports = load, imports
        self._seconds, self._idle_since = load.keep_s, time.monotonic()
        self._folder = os.getcwd()
        self._circumstances = validity.circumstances(os.getpid())
        # Without cgroups SLURM would not find this process at the end of the job, so it looks out for that itself.
        task = load.variables.get("SLURM_TASK_PID", "")
        self._task = int(task) if task.isdecimal() and linux.process_status(int(task)) else 0
        self._callers: list[socket.socket] = []
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + load.address)
        self._listener.listen()
        self._is_retired = False
        linux.discard_output()  # its streams are the first launch's

    @property
    def sockets(self) -> list[socket.socket]:
        return self._callers if self._is_retired else [self._listener, *self._callers]

    def is_wanted(self, *, is_in_use: bool) -> bool:
        """By launches that have yet to come."""
        if is_in_use:
            self._idle_since = time.monotonic()
        is_told_to_end = signal.sigtimedwait([signal.SIGTERM], 0) is not None
        if is_told_to_end or self._left_s() < 0 or (self._task and not linux.process_status(self._task)):
            self._retire()
        return not self._is_retired

    def take_call(self, source: socket.socket) -> LocalMessage | None:
        """A caller's first message, once that has come. Its connection is then no longer among the `sockets`."""
        if source is self._listener:
            with contextlib.suppress(OSError):
                caller, _ = source.accept()
                self._callers += [caller] if linux.own_peer(caller) is not None else []
            return None
        self._callers.remove(source)
        with contextlib.suppress(ValueError):  # another version of forgelaunch
            return local.receive(source)[0]
        return None

    def extend(self, seconds: float) -> None:
        self._seconds = seconds or self._seconds

    def why_unfit(self, load: Load, node: socket.socket) -> str:
        """Empty if that launch would have made its template in just the same circumstances."""
        try:
            theirs = validity.circumstances(linux.own_peer(node) or 0)
            is_same_folder = os.path.samefile(".", self._folder)
        except OSError:
            return "the launch or its folder cannot be looked at"
        if differing := [name for name, ours in self._circumstances.items() if theirs[name] != ours]:
            return f"this launch differs in its {differing[0]}"
        if not is_same_folder:
            return "the working folder has been replaced"
        name = validity.changed_variable(self._load.variables, load.variables, self._imports.record.variables)
        if name == "OMP_NUM_THREADS" and {self._load.variables.get(name), load.variables.get(name)} == {None, "1"}:
            return f"one worker has no {name}, and several have it set to 1"
        return f"{name} has changed" if name else ""

    def describe(self, launches: int, *, stop: bool) -> Description:
        if stop:
            self._retire()
        target = self._load.entry.target if self._load.entry else ""
        return Description(os.getpid(), target, self._folder, sys.executable, launches, self._left_s())

    def _left_s(self) -> float:
        return self._seconds - (time.monotonic() - self._idle_since)

    def _retire(self) -> None:
        self._is_retired = True
        self._listener.close()


class TemplateServer:
    def __init__(self, node: socket.socket, load: Load) -> None:
        self._load = load
        self._launches = {node: load}
        self._torch_facts: dict[socket.socket, TorchFacts] = {}
        self._helpers: dict[int, socket.socket] = {}  # the health checks and their stores, each with its node
        self._torchruns: dict[int, socket.socket] = {}
        self._waker = linux.Waker()
        self._keeping: Keeping | None = None
        self._script: handoff.Script | None = None
        self._began, self._waited_s = time.monotonic(), 0.0
        self._loaded = Loaded()
        self._is_intact = True  # whether a mere fork can take part in a health check
        folder = handoff.first_on_path(load.entry) if load.entry else ""
        preload = load.preload if load.entry else ()
        found = _read_opening(load)
        self._warning = internal_error("in reading the script", found.own_error) if found.own_error else None
        self._ahead = ImportsAhead(found, folder, preload, after_torch=self._serve_health_checks, serve=self._serve)

    def run(self) -> None:
        if self._load.entry:
            handoff.install_main(self._load.entry)
        import_error = None
        try:
            self._ahead.run()
        except BaseException as error:
            if self._script is None:
                raise
            import_error = error
        assert self._script
        self._script.run(import_error)

    def _serve_health_checks(self) -> None:
        """So that the health check runs while the rest is imported."""
        began = time.monotonic()
        self._take_orders(until=ResumeImports)
        self._waited_s = time.monotonic() - began

    def _serve(self) -> None:
        """Returns only in a warm worker."""
        imports, load = self._ahead, self._load
        is_warm = imports.state is ImportState.WARM
        self._loaded = Loaded(
            is_warm=is_warm,
            imported=tuple(dict.fromkeys(imports.imported)),
            end=imports.end if load.entry else "",
            variables_read=tuple(imports.record.variables),
            seconds=time.monotonic() - self._began - self._waited_s,
            preload_error=imports.error if imports.has_preload_failed else "",
            spoils_torch=_spoils_torch(has_failed=bool(imports.error)),
            warning=self._warning,
        )
        self._is_intact = _is_intact()
        if not is_warm:
            linux.replace_environment(load.variables)
        if is_warm and load.keep_s and not self._loaded.spoils_torch:
            self._keeping = Keeping(load, imports)
        for node in self._launches:
            local.send(node, self._loaded)
        self._take_orders()

    def _take_orders(self, until: type | None = None) -> None:
        with contextlib.closing(_ChildEnds()) as ends:
            while self._is_needed():
                self._wake_nodes()
                calling = self._keeping.sockets if self._keeping else []
                sources = [ends.socket, *self._launches, *calling]
                for source in select.select(sources, [], [], _LOOK_S if self._keeping else 4 * _LOOK_S)[0]:
                    if source is ends.socket:
                        self._reap(source)
                    elif self._keeping and source in calling:
                        self._take_call(source, self._keeping)
                    elif type(self._obey(source, ends)) is until or self._ahead.state is ImportState.IN_WORKER:
                        return
        os._exit(0)

    def _wake_nodes(self) -> None:
        """While there is a torchrun that is not stopped too, that does it."""
        tended = (node for pid, node in self._torchruns.items() if not linux.is_stopped(pid))
        for node in self._launches.keys() - tended:
            if self._waker.wake_if_left_stopped(linux.own_peer(node) or 0):
                local.send(node, Woken())

    def _is_needed(self) -> bool:
        if self._keeping:
            return self._keeping.is_wanted(is_in_use=bool(self._launches or self._torchruns)) or bool(self._launches)
        return bool(self._launches)

    def _take_call(self, source: socket.socket, keeping: Keeping) -> None:
        match order := keeping.take_call(source):
            case Describe(stop):
                local.send(source, keeping.describe(len(self._launches), stop=stop))
            case Load() if reason := keeping.why_unfit(order, source) or self._ahead.why_outdated(_read_opening(order)):
                local.send(source, Outdated(reason))
            case Load():
                self._launches[source] = order
                keeping.extend(order.keep_s)
                local.send(source, ProcessStarted(os.getpid()))
                local.send(source, replace(self._loaded, seconds=0.0))
                return
        if order:
            source.close()

    def _obey(self, node: socket.socket, ends: "_ChildEnds") -> object:
        order, descriptors = local.receive(node)
        match order:
            case None:
                self._drop(node)
            case AskAboutTorch(flags):
                if node not in self._torch_facts:
                    self._torch_facts[node] = torch_facts.gather(flags, self._launches[node].variables)
                    self._is_intact = _is_intact()
                local.send(node, self._torch_facts[node])
            case AskIfOutdated():
                is_warm = self._ahead.state is ImportState.WARM
                local.send(node, Outdated(self._ahead.why_outdated(_read_opening(self._load)) if is_warm else ""))
            case ForkHealthCheck() | ForkStore() | ForkTorchrun():
                self._fork(order, descriptors, node, ends)
        return order

    def _drop(self, node: socket.socket) -> None:
        """A torchrun looks after itself when its node has gone."""
        for pid in [pid for pid, owner in self._helpers.items() if owner is node]:
            linux.send(pid, signal.SIGKILL)
        del self._launches[node]
        self._torch_facts.pop(node, None)
        node.close()

    def _reap(self, wakeup: socket.socket) -> None:
        with contextlib.suppress(BlockingIOError):
            wakeup.recv(4096)
        for pid, code in linux.reap():
            self._helpers.pop(pid, None)
            self._torchruns.pop(pid, None)
            for node in self._launches:
                local.send(node, ProcessEnded(pid, code))

    def _fork(self, order: Fork, descriptors: list[int], node: socket.socket, ends: "_ChildEnds") -> None:
        if pid := os.fork():
            (self._torchruns if isinstance(order, ForkTorchrun) else self._helpers)[pid] = node
            local.send(node, ProcessStarted(pid))
            _close(descriptors)
            return
        try:
            local.send(node, ProcessStarted(os.getpid()))  # in case the template is killed before it can say so
            os.setsid()
            ends.close()
            for connection in (*self._launches, *(self._keeping.sockets if self._keeping else ())):
                connection.close()
            if isinstance(order, ForkTorchrun):
                assignment = torchrun.run(order, descriptors)
            else:
                start.become_helper(order, descriptors, is_intact=self._is_intact)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        self._ahead.enter_worker()
        self._script = handoff.Script(assignment)


def _read_opening(load: Load) -> Opening:
    if (entry := load.entry) is None:
        return Opening()
    try:
        folder = handoff.first_on_path(entry)
        return opening.read(entry.target, folder, is_module=entry.kind == "module", vouched_for=load.preload)
    except Exception as error:
        is_scripts = isinstance(error, OSError | ImportError | RecursionError | ValueError)
        end = f"something that forgelaunch could not read ({type(error).__name__})"
        return Opening(end=end, own_error=None if is_scripts else error)


def _spoils_torch(*, has_failed: bool) -> bool:
    """Whether an import has ended halfway through something that torchrun may need."""
    halves = ahead.half_imported()
    if TORCH not in sys.modules:
        return has_failed or bool(halves)
    needed = (*sys.stdlib_module_names, "torch.distributed.elastic", "torch.distributed.launcher")
    return any(name in needed or name.partition(".")[0] in needed for name in halves)


def _is_intact() -> bool:
    return not (fork_safety.has_touched_cuda() or any(name.startswith("torch.") for name in ahead.half_imported()))


class _ChildEnds:
    """Readable when a child has ended."""

    def __init__(self) -> None:
        self.socket, self._waker = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._wakeup = signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        self._handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        self._waker.send(b"\0")  # for those that ended before

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            signal.set_wakeup_fd(self._wakeup)
            signal.signal(signal.SIGCHLD, self._handler)
            self.socket.close()
            self._waker.close()


def _close(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
