"""Stock torchrun, in a fork of the template."""

import os
import socket
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from torch.distributed import TCPStore
from torch.distributed import run as torchrun

from forgelaunch.worker.protocol import STAND_IN, ForkTorchrun, Serving, tell_node


def run(order: ForkTorchrun, descriptors: Sequence[int], inbox: str) -> NoReturn:
    out, err, log = descriptors
    os.dup2(out, 1)
    # Its loggers and C++ write to descriptor 2, and --tee to sys.stderr: only the latter is for the console.
    os.dup2(log, 2)
    own_errors, sys.stderr = sys.stderr, open(err, "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    for name in [name for name in os.environ if name.startswith("PET_")]:
        del os.environ[name]  # already read as settings
    # torchrun asks for this with every event that it logs, and a dead DNS server takes seconds each time.
    socket.getfqdn = lambda name="": name or socket.gethostname()

    code = 1
    try:
        store = _serve_store(order, inbox) if order.serves_store else None
        flags = [flag.replace("{port}", str(store.port if store else order.port)) for flag in order.flags]
        command = ["--no-python", sys.executable, "-IS", STAND_IN, order.stand_in_socket]
        arguments = torchrun.parse_args([*flags, *command])
        arguments.shutdown_timeout = 1_000_000  # the node times the workers' shutdown, and the store must outlast it
        torchrun.run(arguments)
        code = 0
    except BaseException:
        traceback.print_exc(file=own_errors)
    finally:
        sys.stderr.flush()
        os._exit(code)


def _serve_store(order: ForkTorchrun, inbox: str) -> TCPStore:
    """Open the store that torchrun will share. So the port is ours from the start, and no node dials too early."""
    try:
        store = TCPStore(order.address, order.port, is_master=True, wait_for_workers=False, multi_tenant=True)
    except RuntimeError as error:
        tell_node(inbox, Serving(order.port, str(error).partition("\n")[0]))
        raise
    tell_node(inbox, Serving(store.port))
    return store
