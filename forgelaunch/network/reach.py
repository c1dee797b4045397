"""A check of the path to one of the job's hosts when no node of ours is running there to answer.

A kernel answers a datagram for a closed port with an ICMP error. That serves as a ping of any
size, and needs no privilege.
"""

import asyncio
import socket

from forgelaunch.network.outcomes import LinkOutcome
from forgelaunch.waiting import wait_for

_CLOSED_PORT = 33434  # traceroute's
_WAIT_S = 0.6
_IP_MTU, _IPV6_MTU = 14, 24


async def reach(address: str, tcp_port: int) -> LinkOutcome:
    """`tcp_port` is where the host's sshd or slurmd listens, for firewalls that drop all datagrams."""
    if await _echo(address, large=True):
        return "ok"
    small, connects = await asyncio.gather(_echo(address, large=False), _connects(address, tcp_port))
    if not small:
        return "ok" if connects else "dropped"
    # Twice, since kernels limit the rate of these errors.
    if await _echo(address, large=True) or not await _echo(address, large=False):
        return "ok"
    return "small-only"


async def _echo(address: str, *, large: bool) -> bool:
    v6 = ":" in address
    try:
        with socket.socket(socket.AF_INET6 if v6 else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.setblocking(False)
            probe.connect((address, _CLOSED_PORT))
            mtu = probe.getsockopt(*((socket.IPPROTO_IPV6, _IPV6_MTU) if v6 else (socket.IPPROTO_IP, _IP_MTU)))
            probe.send(bytes(min(mtu, 65_000) - (48 if v6 else 28) if large else 8))
            await wait_for(asyncio.get_running_loop().sock_recv(probe, 1), _WAIT_S)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True


async def _connects(address: str, port: int) -> bool:
    try:
        _, writer = await wait_for(asyncio.open_connection(address, port), _WAIT_S)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return True
