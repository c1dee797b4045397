"""Opening torch's store, which would otherwise listen on all of a host's addresses even for a job of that one host."""

import functools
import ipaddress
import os
from typing import Any

from forgelaunch import linux


def serve_shared_store(address: str, port: int) -> Any:
    """For ranks that call `address`. torchrun finds it by its port, and shares it. Raises OSError or RuntimeError."""
    return serve_store_at(address if ipaddress.ip_address(address).is_loopback else "", port, is_shared=True)


def serve_store_at(address: str, port: int, *, is_shared: bool = False) -> Any:
    """With no `address`, on all."""
    from torch.distributed import TCPStore

    listener = linux.listen(address, port)
    port = listener.getsockname()[1]
    serve = functools.partial(
        TCPStore, address or "localhost", port, is_master=True, wait_for_workers=False, multi_tenant=is_shared
    )
    try:
        return serve(master_listen_fd=(descriptor := listener.detach()))
    except NotImplementedError:  # in older versions only the slower server takes a socket, which will do for one host
        if address:
            return serve(master_listen_fd=descriptor, use_libuv=False)
        os.close(descriptor)
        return serve()
