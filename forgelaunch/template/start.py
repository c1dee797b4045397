"""From a fork of the template to a health check, and from a child of torchrun to a worker that has been released.

Each gets a title for `ps` on the way, if the job's interpreter has setproctitle.
"""

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import NoReturn

from forgelaunch import linux
from forgelaunch.protocol import local
from forgelaunch.protocol.local import BOOT, Assignment, Calling, ForkHealthCheck, ForkStore, LocalMessage
from forgelaunch.text import printable
from forgelaunch.worker import handoff


def become_helper(order: ForkHealthCheck | ForkStore, descriptors: Sequence[int], *, is_intact: bool) -> NoReturn:
    """A process of its own does the all-reduce, so that the script finds CUDA and NCCL untouched."""
    from forgelaunch.template import health_check

    os.dup2(descriptors[0], 1)
    os.dup2(descriptors[0], 2)
    if isinstance(order, ForkStore):
        show_title(["store", "(forgelaunch)"])
        health_check.serve_store(order)
    linux.replace_environment(order.variables)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, linux.STOP_SIGNALS)
    shown = rank_title("health-check", order.rank)
    if not is_intact:
        _boot("health-check", order, descriptors[1:], shown)
    show_title(shown)
    health_check.run(order, descriptors[1])


def await_release(node_address: str, variables: dict[str, str], *, is_fork: bool) -> Assignment:
    """In a child of torchrun, which has given it `variables`. Returns only for a warm start."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as node:
        node.connect("\0" + node_address)
        local.send(node, Calling(variables, is_fork), [1, 2])
        assignment, streams = local.receive(node)
        if not isinstance(assignment, Assignment):
            os._exit(1)
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
            os.close(descriptor)
        linux.replace_environment(assignment.variables)
        entry, shown = assignment.entry, rank_title(assignment.entry.target, assignment.watch.rank)
        show_title(shown)
        if not node.recv(1):
            os._exit(1)
    while signal.sigtimedwait(linux.NOTICE_SIGNALS, 0):  # one that came before the script is not for it
        pass
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    if entry.kind == "program":
        handoff.inject_watch(assignment.watch, entry, os.environ)
        _execute(entry.target, *entry.arguments)
    if not assignment.warm:
        _boot("cold", assignment, (), shown)
    return assignment


def call_from_new_process(node_address: str) -> None:
    """Where torchrun has executed the worker itself. Python's own start-up may have added to os.environ."""
    pairs = (os.fsdecode(pair).partition("=") for pair in linux.read_bytes("/proc/self/environ").split(b"\0") if pair)
    await_release(node_address, {name: value for name, _, value in pairs}, is_fork=False)


def run_cold(descriptor: str) -> None:
    assignment = local.read_message(int(descriptor))
    assert isinstance(assignment, Assignment)
    handoff.install_main(assignment.entry)
    handoff.Script(assignment).run()


def _boot(role: str, order: LocalMessage, more: Sequence[int], shown: Sequence[str]) -> NoReturn:
    descriptors = (local.message_file(order), *more)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    _execute(sys.executable, "-u", BOOT, role, *map(str, descriptors), *shown)


def _execute(*command: str) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot execute {command[0]}: {error.strerror}", file=sys.stderr)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def rank_title(what: str, rank: int) -> list[str]:
    return [what, f"(forgelaunch rank {rank})"]


def show_title(words: list[str]) -> None:
    """The template makes the first call, while its variables are unchanged: setproctitle finds its way by them."""
    with contextlib.suppress(ImportError):
        import setproctitle

        name, given = setproctitle.getthreadtitle(), os.environ.get("SPT_NOENV")
        os.environ["SPT_NOENV"] = "1"  # or /proc would no longer show the variables
        setproctitle.setproctitle(printable(" ".join([sys.executable, "-u", *words])))
        setproctitle.setthreadtitle(name)  # by which pgrep and top still know it as Python
        linux.set_variable("SPT_NOENV", given)
