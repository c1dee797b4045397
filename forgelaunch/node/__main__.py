"""`python -m forgelaunch.node [DESCRIPTOR | dial]`: meet the coordinator, then supervise this host.

The channel is the socket DESCRIPTOR (a local node), or standard input and output (ssh, a prefix), or a TCP
connection to where standard input says (a scheduler).
"""

import asyncio
import contextlib
import os
import socket
import sys
import time

from forgelaunch import __version__, linux
from forgelaunch.control import envelope, tcp
from forgelaunch.control.channel import MAX_MESSAGE_BYTES, Channel, ChannelClosed
from forgelaunch.control.handshake import PROTOCOL, Dial, Hello
from forgelaunch.control.orders import NodeConfig
from forgelaunch.node import signal_pipe
from forgelaunch.node.signal_pipe import SignalPipe
from forgelaunch.node.supervisor import Supervisor
from forgelaunch.settings.schema import Settings
from forgelaunch.waiting import wait_for


def main() -> None:
    slurm_name = os.environ.get("SLURMD_NODENAME", "")
    pipe = signal_pipe.daemonize() if slurm_name else None
    hello = Hello(PROTOCOL, __version__, socket.gethostname(), slurm_name)
    # Not asyncio.run, which would wait for a thread that is stuck in DNS. Nothing is left to tidy by then.
    with contextlib.suppress(ChannelClosed, TimeoutError):
        asyncio.new_event_loop().run_until_complete(_serve(sys.argv[1] if len(sys.argv) > 1 else "", hello, pipe))
    os._exit(0)


async def _serve(way: str, hello: Hello, pipe: SignalPipe | None) -> None:
    channel = await _connect(way)
    channel.send(hello)
    while not isinstance(config := (await wait_for(channel.receive(), Settings.orphan_timeout)).message, NodeConfig):
        pass
    supervisor = Supervisor(channel, config)
    for number in (*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS):
        asyncio.get_running_loop().add_signal_handler(number, supervisor.on_signal, number)
    if pipe:
        pipe.listen(supervisor.on_signal, supervisor.suspended)
    await supervisor.serve()


async def _connect(way: str) -> Channel:
    if way == "dial":
        return await _dial()
    if way:
        return await Channel.over(socket.socket(fileno=int(way)))
    return await _standard_streams()


async def _standard_streams() -> Channel:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(limit=MAX_MESSAGE_BYTES)
    is_one_socket = os.path.sameopenfile(0, 1)
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not land in the channel
    if is_one_socket:
        return await Channel.over(socket.socket(fileno=os.dup(0)))
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), incoming)
    transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), outgoing
    )
    return Channel(reader, asyncio.StreamWriter(transport, protocol, reader, loop))


async def _dial() -> Channel:
    ticket = envelope.decode(sys.stdin.buffer.readline()).message
    assert isinstance(ticket, Dial)
    deadline = time.monotonic() + ticket.seconds
    while True:
        try:
            return await tcp.dial([(address, ticket.port) for address in ticket.addresses], ticket.token)
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"{socket.gethostname()} cannot reach the launcher on port {ticket.port}: {error}")
            await asyncio.sleep(0.5)


if __name__ == "__main__":
    main()
