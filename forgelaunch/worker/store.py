"""A further store, for a script that looks for one where torchrun has none."""

import os
import signal
from typing import NoReturn

from torch.distributed import TCPStore

from forgelaunch.worker.protocol import ForkStore


def serve(order: ForkStore, log: int) -> NoReturn:
    """Until the node kills this process. It exits at once if the port is taken."""
    os.dup2(log, 2)
    try:
        _store = TCPStore("localhost", order.port, is_master=True, wait_for_workers=False)
        while True:
            signal.pause()
    finally:
        os._exit(1)
