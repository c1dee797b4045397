"""`python -m forgelaunch.node [DESCRIPTOR | dial]`: meet the coordinator, then supervise this host.

The channel is the socket DESCRIPTOR (a local node), or standard input and output (ssh), or a TCP
connection to where standard input says (srun).
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import time

from forgelaunch import __version__, linux
from forgelaunch.control import tcp
from forgelaunch.control.channel import MAX_MESSAGE_BYTES, Channel, ChannelClosed
from forgelaunch.control.messages import CODEC, PROTOCOL, Dial, Hello, Job
from forgelaunch.hosts import slurm
from forgelaunch.node.supervisor import Supervisor
from forgelaunch.waiting import patiently

_JOB_S = 120


def main() -> None:
    tether = _step_aside() if slurm.in_step(os.environ) else None
    # Not asyncio.run, which would wait for a thread that is stuck in DNS. Nothing is left to tidy by then.
    with contextlib.suppress(ChannelClosed, TimeoutError):
        asyncio.new_event_loop().run_until_complete(_serve(sys.argv[1] if len(sys.argv) > 1 else "", tether))
    os._exit(0)


async def _serve(way: str, tether: socket.socket | None) -> None:
    if way == "dial":
        channel = await _dial()
    else:
        channel = await (Channel.over(socket.socket(fileno=int(way))) if way else _standard_streams())
    channel.send(Hello(PROTOCOL, __version__, socket.gethostname(), os.environ.get("SLURMD_NODENAME", "")))
    while not isinstance(job := await patiently(channel.receive(), _JOB_S), Job):
        pass
    supervisor, loop = Supervisor(channel, job), asyncio.get_running_loop()
    for number in (*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS):
        loop.add_signal_handler(number, supervisor.on_signal, number)

    def pulled(tether: socket.socket) -> None:
        if not (said := tether.recv(1)):
            loop.remove_reader(tether)
        supervisor.on_signal(said[0] if said else signal.SIGKILL)

    if tether:
        loop.add_reader(tether, pulled, tether)
    await supervisor.serve()


async def _standard_streams() -> Channel:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(limit=MAX_MESSAGE_BYTES)
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not land in the channel
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), incoming)
    transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), outgoing
    )
    return Channel(reader, asyncio.StreamWriter(transport, protocol, reader, loop))


async def _dial() -> Channel:
    ticket = CODEC.decode(sys.stdin.buffer.readline())
    assert isinstance(ticket, Dial)
    deadline = time.monotonic() + ticket.seconds
    while True:
        try:
            return await tcp.dial([(address, ticket.port) for address in ticket.addresses], ticket.token)
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"{socket.gethostname()} cannot reach the launcher on port {ticket.port}: {error}")
            await asyncio.sleep(0.5)


def _step_aside() -> socket.socket:
    """Carry on as an orphan, tethered to the process that srun started.

    With proctrack/linuxproc, SLURM signals every descendant of a task. Workers would then get
    SIGUSR1 twice, and their DataLoaders would die of it. This way only the task gets it, and passes
    it on. The node stays in the job's cgroup, and kills everything when the task is killed.
    """
    task_end, node_end = socket.socketpair()
    if not (child := os.fork()):
        if os.fork():
            os._exit(0)
        os.setsid()
        task_end.close()
        return node_end
    node_end.close()
    for number in (*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS):
        signal.signal(number, lambda received, _: task_end.send(bytes([received])))
    os.waitpid(child, 0)
    with contextlib.suppress(OSError):
        task_end.recv(1)
    os._exit(0)


if __name__ == "__main__":
    main()
