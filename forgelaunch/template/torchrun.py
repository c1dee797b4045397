"""Stock torchrun, in a fork of the template, as the real parent of the workers.

The workers are forked first, before this process has a thread or a store, and wait. Where torchrun would execute a
worker, one of them is handed its variables and streams instead.
"""

import os
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from forgelaunch import linux
from forgelaunch.protocol import local
from forgelaunch.protocol.local import BOOT, Assignment, Calling, ForkTorchrun, TorchrunFailed
from forgelaunch.template import start
from forgelaunch.template.guardian import Guardian
from forgelaunch.worker import private


class _Fork:
    """A worker that waits for torchrun. With `poll` and `wait`, it has all that torchrun uses of a Popen."""

    def __init__(self, pid: int, connection: socket.socket) -> None:
        self.pid, self.connection, self.args = pid, connection, (BOOT,)


def run(order: ForkTorchrun, descriptors: Sequence[int]) -> Assignment:
    """Returns only in a warm worker that has been released."""
    out, err, log, listener = descriptors
    # Its loggers and C++ write to descriptor 2, and --tee to sys.stderr: only the latter is for the console.
    for number, descriptor in ((1, out), (2, log)):
        os.dup2(descriptor, number)
        os.close(descriptor)
    forks: list[_Fork] = []
    for _ in range(order.workers):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not (pid := os.fork()):
            for descriptor in (err, listener, ours.detach(), *(each.connection.detach() for each in forks)):
                os.close(descriptor)
            return _become_worker(theirs, order.workers_socket)
        theirs.close()
        forks.append(_Fork(pid, ours))
    linux.adopt_orphans()
    return _supervise(order, forks, Guardian(order, socket.socket(fileno=listener)), err)


def _become_worker(torchrun: socket.socket, node_address: str) -> Assignment:
    os.setsid()
    with torchrun:
        given, outputs = local.receive(torchrun)
    if not isinstance(given, Calling):
        os._exit(0)
    for number, descriptor in enumerate(outputs, 1):
        os.dup2(descriptor, number)
        os.close(descriptor)
    return start.await_release(node_address, given.variables, is_fork=True)


def _supervise(order: ForkTorchrun, forks: list[_Fork], guardian: Guardian, console_errors: int) -> NoReturn:
    own_errors, code = sys.stderr, 1
    try:
        guardian.start()
        # The node has read these as settings, and gives them back to the workers.
        linux.replace_environment({name: each for name, each in order.variables.items() if not name.startswith("PET_")})
        start.show_title(["torchrun", "(forgelaunch)"])
        _run_torchrun(order, forks, guardian, console_errors)
        code = 0
    except BaseException:
        traceback.print_exc(file=own_errors)
        guardian.tell_node(TorchrunFailed())
    finally:
        sys.stderr.flush()
        guardian.leave(code)


def _run_torchrun(order: ForkTorchrun, forks: list[_Fork], guardian: Guardian, console_errors: int) -> None:
    port = guardian.serve_store(order.address, order.port) if order.serves_store else order.port
    from torch.distributed import run as torchrun

    sys.stderr = open(console_errors, "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    # torchrun asks for this with every event that it logs, and a dead DNS server takes seconds each time.
    socket.getfqdn = lambda name="": name or socket.gethostname()
    command = [sys.executable, "-u", BOOT, "worker", order.workers_socket]

    def start_worker(words: Sequence[str], variables: dict[str, str], files: Any, stock: Callable[[], Any]) -> Any:
        fork = forks.pop(0)
        with fork.connection:
            if list(words) != command:  # --numa-binding has put numactl before it
                return stock()
            outputs = [file.fileno() if file else number for number, file in enumerate(files, 1)]
            local.send(fork.connection, Calling(variables, is_fork=True), outputs)
        return fork

    private.replace_worker_start(start_worker)
    _withhold_endings(guardian, forks)
    flags = [flag.replace("{port}", str(port)) for flag in order.flags]
    torchrun.run(torchrun.parse_args([*flags, "--no-python", *command]))


def _withhold_endings(guardian: Guardian, forks: list[_Fork]) -> None:
    """torchrun would end the others as soon as one worker fails, before they are examined or have saved their work."""
    stock_poll, stock_wait = subprocess.Popen.poll, subprocess.Popen.wait

    def poll(process: Any) -> Any:
        if BOOT not in str(process.args):
            return stock_poll(process)
        while forks:  # torchrun has started its workers without them
            forks.pop().connection.close()
        return guardian.status_of(process.pid)

    def wait(process: Any, timeout: float | None = None) -> Any:
        is_worker = BOOT in str(process.args)
        return guardian.await_status(process.pid, timeout) if is_worker else stock_wait(process, timeout)

    for kind in (subprocess.Popen, _Fork):
        setattr(kind, "poll", poll)  # noqa: B010
        setattr(kind, "wait", wait)  # noqa: B010
