"""Scripts that set their own MASTER_PORT or tcp:// address.

Under torchrun every rank is a client of the launcher's store, rank 0 too. So nobody listens at any other address, and
such a script would wait for half an hour. Here it gets a store of its own, as it would without a launcher.
"""

import signal
import socket
from collections.abc import Callable, Sequence

from forgelaunch.diagnosis.evidence import StoreCall
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.network import interfaces
from forgelaunch.node.children import Child
from forgelaunch.node.template import Template
from forgelaunch.worker.protocol import ForkStore


class OwnStores:
    def __init__(self, template: Template, attempt: int, log: int, warn: Callable[[Fault], None]) -> None:
        self._template, self._attempt, self._log, self._warn = template, attempt, log, warn
        self._asked: set[tuple[str, int]] = set()
        self._stores: list[Child] = []
        self._is_closed = False

    @property
    def pids(self) -> Sequence[int]:
        return [store.pid for store in self._stores]

    async def serve(self, call: StoreCall) -> None:
        """For the call of a group's rank 0, since while that waits it cannot be about to open the store itself."""
        if (call.host, call.port) in self._asked:
            return
        self._asked.add((call.host, call.port))
        if not await interfaces.is_own_host(call.host, 5) or not _is_free(call.port) or self._is_closed:
            return
        order = ForkStore(f"store-{self._attempt}-{len(self._stores)}", call.port)
        self._stores.append(self._template.fork(order, [self._log], lambda code: None))
        summary = f"The script has set its own address for the store, {call.address}, so one was opened there."
        fix = "It starts sooner if it leaves MASTER_ADDR and MASTER_PORT as they are, and gives no tcp:// address."
        self._warn(Fault(FaultKind.ENVIRONMENT, summary, fix))

    def close(self) -> None:
        self._is_closed = True
        for store in self._stores:
            store.signal(signal.SIGKILL, group=True)


def _is_free(port: int) -> bool:
    try:
        listener: socket.socket = interfaces.listen_everywhere(port)
    except OSError:
        return False
    listener.close()
    return True
