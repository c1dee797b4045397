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
from collections.abc import Awaitable
from dataclasses import replace

from forgelaunch import __version__, linux
from forgelaunch.control import envelope, tcp
from forgelaunch.control.channel import MAX_MESSAGE_BYTES, Channel, ChannelClosed
from forgelaunch.control.handshake import PROTOCOL, Dial, Hello
from forgelaunch.control.orders import DescribeKept, NodeConfig
from forgelaunch.control.tokens import Tokens
from forgelaunch.control.updates import Kept
from forgelaunch.node import kept, signal_pipe
from forgelaunch.node.signal_pipe import SignalPipe
from forgelaunch.node.supervisor import Supervisor
from forgelaunch.settings.schema import Settings
from forgelaunch.waiting import wait_for
from forgelaunch.worker.protocol import Sponsor

_SUCCESSORS_DIAL_S = 10.0


def main() -> None:
    way, slurm_name = sys.argv[1] if len(sys.argv) > 1 else "", os.environ.get("SLURMD_NODENAME", "")
    ticket = envelope.decode(sys.stdin.buffer.readline()).message if way == "dial" else None
    pipe = signal_pipe.daemonize(replaces_node=bool(ticket)) if slurm_name else None
    if isinstance(ticket, Dial):
        connecting = _dial(replace(ticket, seconds=_SUCCESSORS_DIAL_S) if pipe and pipe.is_successor else ticket)
    else:
        connecting = Channel.over(socket.socket(fileno=int(way))) if way else _standard_streams()
    hello = Hello(PROTOCOL, __version__, socket.gethostname(), slurm_name)
    try:
        # Not asyncio.run, which would wait for a thread that is stuck in DNS. Nothing is left to tidy by then.
        with contextlib.suppress(ChannelClosed, TimeoutError):
            asyncio.new_event_loop().run_until_complete(_serve(connecting, hello, pipe))
    finally:
        if pipe:
            pipe.say_goodbye()
    os._exit(0)


async def _serve(connecting: Awaitable[Channel], hello: Hello, pipe: SignalPipe | None) -> None:
    channel = await connecting
    channel.send(hello)
    while not isinstance(config := (await wait_for(channel.receive(), Settings.orphan_timeout)).message, NodeConfig):
        if isinstance(config, DescribeKept):
            channel.send(Kept(tuple(kept.describe_all(stop=config.stop))))
            await channel.close()
            return
    supervisor = Supervisor(channel, replace(config, sponsor=_sponsor(config.sponsor, pipe)))
    for number in (*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS):
        asyncio.get_running_loop().add_signal_handler(number, supervisor.on_signal, number)
    if pipe:
        pipe.listen(supervisor.on_signal, supervisor.on_task_killed, supervisor.suspended)
    await supervisor.serve()


def _sponsor(given: Sponsor, pipe: SignalPipe | None) -> Sponsor:
    """Only this host knows the launcher's address, and the scheduler's task."""
    if given.port:
        return replace(given, address=os.environ.get("SSH_CONNECTION", "").partition(" ")[0])
    return Sponsor.of_process(pipe.task) if pipe and not given.pid else given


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


async def _dial(ticket: Dial) -> Channel:
    deadline = time.monotonic() + ticket.seconds
    while True:
        try:
            return await tcp.dial([(address, ticket.port) for address in ticket.addresses], Tokens(ticket.token))
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"{socket.gethostname()} cannot reach the launcher on port {ticket.port}: {error}")
            await asyncio.sleep(0.5)


if __name__ == "__main__":
    main()
