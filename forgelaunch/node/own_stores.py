"""Scripts that set their own MASTER_PORT or tcp:// address.

Under torchrun every rank is a client of the launcher's store, rank 0 too. So nobody listens at any other address, and
such a script would wait for half an hour. Here it gets a store of its own, as it would without a launcher.
"""

import socket
from collections.abc import Callable

from forgelaunch.diagnosis.evidence import StoreCall
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.network import interfaces


class OwnStores:
    def __init__(self, open_store: Callable[[int], object], warn: Callable[[Fault], None]) -> None:
        """`open_store` gets a port."""
        self._open_store, self._warn = open_store, warn
        self._asked: set[tuple[str, int]] = set()

    async def serve(self, call: StoreCall) -> None:
        """For the call of a group's rank 0, since while that waits it cannot be about to open the store itself."""
        if (call.host, call.port) in self._asked:
            return
        self._asked.add((call.host, call.port))
        if not await interfaces.is_own_host(call.host, 5) or not _is_free(call.port):
            return
        self._open_store(call.port)
        summary = f"The script has set its own address for the store, {call.address}, so one was opened there."
        fix = "It starts sooner if it leaves MASTER_ADDR and MASTER_PORT as they are, and gives no tcp:// address."
        self._warn(Fault(FaultKind.ENVIRONMENT, summary, fix))


def _is_free(port: int) -> bool:
    try:
        listener: socket.socket = interfaces.listen_everywhere(port)
    except OSError:
        return False
    listener.close()
    return True
