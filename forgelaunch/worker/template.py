"""The process that imports torch once, and forks torchrun and the workers. It never touches CUDA."""

import contextlib
import os
import select
import signal
import socket
import traceback
from collections.abc import Sequence

from forgelaunch import linux
from forgelaunch.worker import protocol, title
from forgelaunch.worker.preload import Imported, Preloaded
from forgelaunch.worker.protocol import (
    Ended,
    Fork,
    ForkStore,
    ForkWorker,
    Load,
    Started,
    Survey,
    tell_node,
)


def serve(descriptor: int) -> tuple[ForkWorker, list[Imported]]:
    """Take orders until the node goes. Returns only in a warm worker, which can then exit as Python does."""
    node = socket.socket(fileno=descriptor)
    node.set_inheritable(False)
    del os.environ[title.ROOM]
    linux.adopt_orphans()
    # A scheduler may signal every process of a job. The node decides when this one ends.
    for number in (*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS):
        signal.signal(number, signal.SIG_IGN)
    load, _ = _next_order(node)
    assert isinstance(load, Load)
    preloaded = Preloaded(load)

    wakeup, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    on_child = signal.signal(signal.SIGCHLD, lambda *_: None)
    names: dict[int, str] = {}
    while True:
        readable, _, _ = select.select([node.fileno(), wakeup], [], [])
        with contextlib.suppress(BlockingIOError):
            os.read(wakeup, 4096)
        for pid, code in linux.reap():
            if pid in names:
                tell_node(load.inbox, Ended(names.pop(pid), code))
        if node.fileno() not in readable:
            continue
        order, descriptors = _next_order(node)
        if isinstance(order, Survey):
            tell_node(load.inbox, preloaded.survey(reads_again=order.reads_again))
            continue
        assert isinstance(order, Fork)
        if pid := os.fork():
            names[pid] = order.name
            _close(descriptors)
            continue
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, on_child)
        _close([node.detach(), wakeup, waker])
        return _in_child(order, descriptors, load.inbox, preloaded), preloaded.ahead


def _in_child(order: Fork, descriptors: list[int], inbox: str, preloaded: Preloaded) -> ForkWorker:
    try:
        from forgelaunch.worker import start, store, torchrun

        os.setsid()
        if isinstance(order, ForkWorker):
            return start.become_worker(order, descriptors, forkable=not preloaded.unforkable)
        tell_node(inbox, Started(order.name, os.getpid()))
        if isinstance(order, ForkStore):
            store.serve(order, *descriptors)
        torchrun.run(order, descriptors, inbox)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _next_order(node: socket.socket) -> tuple[object, list[int]]:
    try:
        _, descriptors, _, _ = socket.recv_fds(node, 1, 8)
    except OSError:
        descriptors = []
    if not descriptors:  # the node is dead, so nobody else will clean up
        linux.kill_descendants()
        os._exit(0)
    return protocol.read_order(descriptors[0]), descriptors[1:]


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
