"""The processes that fork on request: the template, and its base. Neither ever touches CUDA."""

import contextlib
import os
import select
import signal
import socket
import traceback
from collections.abc import Sequence

from forgelaunch import linux
from forgelaunch.warm import recording
from forgelaunch.worker import protocol, survey, title
from forgelaunch.worker.preload import Imported, Preloaded
from forgelaunch.worker.protocol import Check, Ended, Fork, ForkStore, ForkWorker, Load, Started, Survey, tell_node

WarmWorker = tuple[ForkWorker, list[Imported]]


def serve(role: str, descriptor: int) -> WarmWorker:
    """Take orders until the node goes. Returns only in a warm worker, which can then exit as Python does."""
    node = socket.socket(fileno=descriptor)
    node.set_inheritable(False)
    del os.environ[title.ROOM]
    # A scheduler may signal every process of a job. The node decides when this one ends.
    for number in (*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS):
        signal.signal(number, signal.SIG_IGN)
    load, descriptors = _next_order(node)
    assert isinstance(load, Load)
    if role == "base":
        return _take_orders(node, load.inbox, None, is_forkable=True)
    if role == "keeper":
        from forgelaunch.worker.keeper import Keeper, Launch

        assert load.keep
        tell_node(load.inbox, Started(load.keep.name, os.getpid()))  # until it has a copy, it is the node's to end
        preloaded = Preloaded(load, lambda: None)
        launch = Keeper(Launch(node, load, descriptors), preloaded).serve()
        return _take_orders(launch.control, launch.load.inbox, preloaded, is_forkable=not preloaded.unforkable)
    variables = dict(os.environ)
    preloaded = Preloaded(load, lambda: _fork_base(node, load, descriptors, variables))
    _close(descriptors)  # if torch was never imported, this tells the node to start a base itself
    return _take_orders(node, load.inbox, preloaded, is_forkable=not preloaded.unforkable)


def _fork_base(node: socket.socket, load: Load, descriptors: list[int], variables: dict[str, str]) -> None:
    """Called as soon as torch is imported, perhaps from inside another import, to which the base never returns."""
    if not descriptors:
        return
    control, is_forkable = socket.socket(fileno=descriptors.pop()), not survey.has_touched_cuda()
    if child := os.fork():
        control.close()
        os.waitpid(child, 0)
        return
    try:
        if not os.fork():  # twice, so that the base is the node's child, and outlives this template
            node.close()
            os.setsid()
            tell_node(load.inbox, Started(load.base_name, os.getpid()))
            recording.abandon()
            recording.replace_environment(variables)
            _take_orders(control, load.inbox, None, is_forkable=is_forkable)
    finally:
        os._exit(0)


def _take_orders(node: socket.socket, inbox: str, preloaded: Preloaded | None, *, is_forkable: bool) -> WarmWorker:
    linux.adopt_orphans()
    wakeup, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    on_child = signal.signal(signal.SIGCHLD, lambda *_: None)
    facts = None if preloaded else survey.take()
    is_forkable = is_forkable and not survey.has_touched_cuda()
    names: dict[int, str] = {}
    while True:
        readable, _, _ = select.select([node.fileno(), wakeup], [], [])
        with contextlib.suppress(BlockingIOError):
            os.read(wakeup, 4096)
        for pid, code in linux.reap():
            if pid in names:
                tell_node(inbox, Ended(names.pop(pid), code))
        if node.fileno() not in readable:
            continue
        order, descriptors = _next_order(node)
        if isinstance(order, Survey):
            protocol.answer(node, facts := facts or survey.take())
        elif isinstance(order, Check) and preloaded:
            protocol.answer(node, preloaded.check(reads_again=order.reads_again))
        elif isinstance(order, Fork) and (pid := os.fork()):
            names[pid] = order.name
            _close(descriptors)
        elif isinstance(order, Fork):
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, on_child)
            _close([node.detach(), wakeup, waker])
            return _in_child(order, descriptors, inbox, is_forkable), preloaded.ahead if preloaded else []


def _in_child(order: Fork, descriptors: list[int], inbox: str, is_forkable: bool) -> ForkWorker:
    try:
        from forgelaunch.worker import start, store, torchrun

        os.setsid()
        if isinstance(order, ForkWorker):
            return start.become_worker(order, descriptors, forkable=is_forkable)
        tell_node(inbox, Started(order.name, os.getpid()))
        if isinstance(order, ForkStore):
            store.serve(order, *descriptors)
        torchrun.run(order, descriptors, inbox)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _next_order(node: socket.socket) -> tuple[object, list[int]]:
    order, descriptors = protocol.receive_order(node)
    if order is None:  # the node is dead, so nobody else will clean up
        linux.kill_all()
        os._exit(0)
    return order, descriptors


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
