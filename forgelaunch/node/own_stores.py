"""Scripts that set their own MASTER_ADDR, MASTER_PORT or tcp:// address.

Under torchrun every rank is a client of the launcher's store, rank 0 too. So nobody listens at any other port, and
such a script would wait for half an hour. Here it gets a store of its own, as it would without a launcher.
"""

import errno
from collections.abc import Callable

from forgelaunch import linux
from forgelaunch.diagnosis.evidence import StoreCall
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.network import interfaces
from forgelaunch.worker.protocol import ServeStore


class OwnStores:
    def __init__(
        self, send: Callable[[ServeStore], object], warn: Callable[[Fault], None], *, is_one_host: bool
    ) -> None:
        self._send, self._warn, self._is_one_host = send, warn, is_one_host
        self._asked: set[tuple[str, int]] = set()

    async def serve(self, call: StoreCall) -> None:
        """For the call of a group's rank 0, since while that waits it cannot be about to open the store itself."""
        if (call.host, call.port) in self._asked:
            return
        self._asked.add((call.host, call.port))
        own = interfaces.own_names(await interfaces.resolve_within(call.host, 5))
        # On one host the launcher's store may have that port, on loopback alone.
        addresses = own if self._is_one_host else [""]
        if not own or not all(_is_free(address, call.port) for address in addresses):
            return
        self._send(ServeStore(call.port, min(addresses, key=lambda address: ":" in address)))
        summary = f"The script has set its own address for the store, {call.address}, so one was opened there."
        fix = "It starts sooner if it leaves MASTER_ADDR and MASTER_PORT as they are, and gives no tcp:// address."
        self._warn(Fault(FaultKind.ENVIRONMENT, summary, fix))


def _is_free(address: str, port: int) -> bool:
    try:
        linux.listen(address, port).close()
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True
