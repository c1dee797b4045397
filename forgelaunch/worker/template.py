"""The template: it makes the script's first imports once, and forks the gates and each attempt's torchrun.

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
from forgelaunch.warm import ahead, forking, opening
from forgelaunch.warm.ahead import ImportsAhead, State
from forgelaunch.warm.opening import TORCH, Opening
from forgelaunch.worker import handoff, protocol, start, survey, title, torchrun
from forgelaunch.worker.keeping import Keeping
from forgelaunch.worker.protocol import (
    Check,
    Describe,
    Ended,
    Fork,
    ForkGate,
    ForkStore,
    ForkTorchrun,
    ImportRest,
    Load,
    Loaded,
    Outdated,
    Started,
    Survey,
    Surveyed,
    Woken,
)

_LOOK_S = 0.25


def run(descriptor: int, shown: str) -> None:
    """Returns only in a warm worker, once its script has ended, so that the worker can exit as Python does."""
    # A scheduler may signal every process of a job. The node decides when this one ends.
    signal.pthread_sigmask(signal.SIG_BLOCK, (*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS))
    linux.adopt_orphans()
    title.show(["template", shown, "(forgelaunch)"])
    node = socket.socket(fileno=descriptor)
    node.set_inheritable(False)
    protocol.send(node, Started(os.getpid()))
    load, _ = protocol.receive(node)
    if isinstance(load, Load):
        Template(node, load).run()


class Template:
    def __init__(self, node: socket.socket, load: Load) -> None:
        self._load = load
        self._launches = {node: load}
        self._surveys: dict[socket.socket, Surveyed] = {}
        self._helpers: dict[int, socket.socket] = {}  # the gates and their stores, each with its node
        self._torchruns: dict[int, socket.socket] = {}
        self._waker = linux.Waker()
        self._keeping: Keeping | None = None
        self._script: handoff.Script | None = None
        self._began, self._waited_s = time.monotonic(), 0.0
        self._loaded = Loaded()
        self._is_intact = True  # whether a mere fork can be a gate
        folder = handoff.first_on_path(load.entry) if load.entry else ""
        preload = load.preload if load.entry else ()
        self._ahead = ImportsAhead(_read(load), folder, preload, after_torch=self._serve_gates, serve=self._serve)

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

    def _serve_gates(self) -> None:
        """So that the health check runs while the rest is imported."""
        began = time.monotonic()
        self._take_orders(until=ImportRest)
        self._waited_s = time.monotonic() - began

    def _serve(self) -> None:
        """Returns only in a warm worker."""
        imports, load = self._ahead, self._load
        is_warm = imports.state is State.WARM
        self._loaded = Loaded(
            is_warm=is_warm,
            imported=tuple(dict.fromkeys(imports.imported)),
            end=imports.end if load.entry else "",
            variables_read=tuple(imports.record.variables),
            seconds=time.monotonic() - self._began - self._waited_s,
            preload_error=imports.error if imports.has_preload_failed else "",
            spoils_torch=_spoils_torch(has_failed=bool(imports.error)),
        )
        self._is_intact = _is_intact()
        if not is_warm:
            linux.replace_environment(load.variables)
        if is_warm and load.keep_s and not self._loaded.spoils_torch:
            self._keeping = Keeping(load, imports)
        for node in self._launches:
            protocol.send(node, self._loaded)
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
                    elif type(self._obey(source, ends)) is until or self._ahead.state is State.IN_WORKER:
                        return
        os._exit(0)

    def _wake_nodes(self) -> None:
        """While there is a torchrun, that does it."""
        for node in self._launches.keys() - self._torchruns.values():
            if self._waker.wake_if_left_stopped(linux.own_peer(node) or 0):
                protocol.send(node, Woken())

    def _is_needed(self) -> bool:
        if self._keeping:
            return self._keeping.is_wanted(is_in_use=bool(self._launches or self._torchruns)) or bool(self._launches)
        return bool(self._launches)

    def _take_call(self, source: socket.socket, keeping: Keeping) -> None:
        match order := keeping.take_call(source):
            case Describe(stop):
                protocol.send(source, keeping.describe(len(self._launches), stop=stop))
            case Load() if reason := keeping.why_unfit(order, source) or self._ahead.why_outdated(_read(order)):
                protocol.send(source, Outdated(reason))
            case Load():
                self._launches[source] = order
                keeping.extend(order.keep_s)
                protocol.send(source, Started(os.getpid()))
                protocol.send(source, replace(self._loaded, seconds=0.0))
                return
        if order:
            source.close()

    def _obey(self, node: socket.socket, ends: "_ChildEnds") -> object:
        order, descriptors = protocol.receive(node)
        match order:
            case None:
                self._drop(node)
            case Survey(flags):
                if node not in self._surveys:
                    self._surveys[node] = survey.take(flags, self._launches[node].variables)
                    self._is_intact = _is_intact()
                protocol.send(node, self._surveys[node])
            case Check():
                is_warm = self._ahead.state is State.WARM
                protocol.send(node, Outdated(self._ahead.why_outdated(_read(self._load)) if is_warm else ""))
            case ForkGate() | ForkStore() | ForkTorchrun():
                self._fork(order, descriptors, node, ends)
        return order

    def _drop(self, node: socket.socket) -> None:
        """A torchrun looks after itself when its node has gone."""
        for pid in [pid for pid, owner in self._helpers.items() if owner is node]:
            linux.send(pid, signal.SIGKILL)
        del self._launches[node]
        self._surveys.pop(node, None)
        node.close()

    def _reap(self, wakeup: socket.socket) -> None:
        with contextlib.suppress(BlockingIOError):
            wakeup.recv(4096)
        for pid, code in linux.reap():
            self._helpers.pop(pid, None)
            self._torchruns.pop(pid, None)
            for node in self._launches:
                protocol.send(node, Ended(pid, code))

    def _fork(self, order: Fork, descriptors: list[int], node: socket.socket, ends: "_ChildEnds") -> None:
        if pid := os.fork():
            (self._torchruns if isinstance(order, ForkTorchrun) else self._helpers)[pid] = node
            protocol.send(node, Started(pid))
            _close(descriptors)
            return
        try:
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


def _read(load: Load) -> Opening:
    if (entry := load.entry) is None:
        return Opening()
    try:
        folder = handoff.first_on_path(entry)
        return opening.read(entry.target, folder, is_module=entry.kind == "module", vouched_for=load.preload)
    except Exception as error:
        return Opening(end=f"something that forgelaunch could not read ({type(error).__name__})")


def _spoils_torch(*, has_failed: bool) -> bool:
    """Whether an import has ended halfway through something that torchrun may need."""
    halves = ahead.half_imported()
    if TORCH not in sys.modules:
        return has_failed or bool(halves)
    needed = (*sys.stdlib_module_names, "torch.distributed.elastic", "torch.distributed.launcher")
    return any(name in needed or name.partition(".")[0] in needed for name in halves)


def _is_intact() -> bool:
    return not (forking.has_touched_cuda() or any(name.startswith("torch.") for name in ahead.half_imported()))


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
