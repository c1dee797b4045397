"""From a fork of the template to a gate, or to a worker that has been released."""

import atexit
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Sequence
from typing import NoReturn

import torch

from forgelaunch import linux
from forgelaunch.warm import recording
from forgelaunch.worker import gate, title, wrapped
from forgelaunch.worker.protocol import BOOT, ForkWorker, Started, order_file, tell_node


def become_worker(order: ForkWorker, descriptors: Sequence[int], *, forkable: bool) -> ForkWorker:
    """Returns only for a warm start. A cold one replaces the process."""
    *streams, release, gate_output = descriptors
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    recording.replace_environment(order.environment)
    title.show(_shown(order), order.rank)
    os.sched_setaffinity(0, order.cpus)
    for number in linux.STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    tell_node(order.inbox, Started(order.name, os.getpid()))

    if order.place:
        _become_gate(order, release, gate_output, forkable)
    is_released = bool(os.read(release, 1))
    os.close(release)
    os.close(gate_output)
    if not is_released or order.entry is None:
        os._exit(1)
    for number in linux.NOTICE_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    if order.entry.kind == "program":
        wrapped.inject(order.for_watch(), order.entry, os.environ)
        _execute(order.entry.target, *order.entry.arguments)
    if not order.warm:
        _boot("cold", order)
    _forget_the_template()
    return order


def _become_gate(order: ForkWorker, release: int, output: int, forkable: bool) -> NoReturn:
    """A process of its own does the all-reduce, so that the script finds CUDA and NCCL untouched."""
    assert order.place
    os.dup2(output, 1)
    os.dup2(output, 2)
    for name, value in order.place.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if forkable:
        gate.run(order, release)
    _boot("gate", order, release)


def _shown(order: ForkWorker) -> str:
    return order.entry.target if order.entry else "gate"


def _boot(role: str, order: ForkWorker, *more: int) -> NoReturn:
    descriptors = (order_file(order), *more)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    shown = title.words(_shown(order), order.rank)
    _execute(sys.executable, "-u", BOOT, role, *map(str, descriptors), *shown)


def _execute(*command: str) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot execute {command[0]}: {error.strerror}", file=sys.stderr)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _forget_the_template() -> None:
    """Make what a fresh interpreter would have made anew."""
    torch.default_generator.seed()  # the CPU's only: torch.seed() would reach for CUDA
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    tempfile.tempdir = None  # so that it follows a TMPDIR that the script sets
    multiprocessing.current_process().authkey = os.urandom(32)
    vars(threading.main_thread())["_native_id"] = os.getpid()
    # nanobind, which Triton uses, reports what is still frozen at exit as a leak. Thawing makes the exit slower.
    if any(kind.__module__ == "nanobind" for kind in type.__subclasses__(type)):
        atexit.register(gc.unfreeze)
    encoding, errors = sys.stdin.encoding, sys.stdin.errors
    stdin = open(0, encoding=encoding, errors=errors, newline="\n", closefd=False)  # noqa: SIM115
    stdin.reconfigure(write_through=True)
    stdin.buffer.raw.name = "<stdin>"  # type: ignore[attr-defined]
    sys.stdin = sys.__stdin__ = stdin  # type: ignore[misc]
