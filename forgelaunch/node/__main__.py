"""`python -m forgelaunch.node [DESCRIPTOR | dial]`: meet the coordinator, then supervise this host.

The channel is the socket DESCRIPTOR (a local node), or standard input and output (ssh, a prefix), or a TCP
connection to where standard input says (a scheduler).
"""

import asyncio
import contextlib
import functools
import os
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from forgelaunch import __version__, linux
from forgelaunch.node import template
from forgelaunch.node.supervisor import Supervisor
from forgelaunch.protocol import tcp
from forgelaunch.protocol.channel import MAX_MESSAGE_BYTES, Channel, ChannelClosed, decode
from forgelaunch.protocol.handshake import PROTOCOL, Dial, Hello
from forgelaunch.protocol.local import Sponsor
from forgelaunch.protocol.orders import DescribeKept, NodeConfig
from forgelaunch.protocol.tcp import Tokens
from forgelaunch.protocol.updates import Kept
from forgelaunch.settings.schema import Settings
from forgelaunch.waiting import wait_for

_PASSED_ON = (*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS, signal.SIGTSTP, signal.SIGCONT)
_MOST_NODES = 100

_SUCCESSORS_DIAL_S = 10.0


class SignalPipe:
    """Under a scheduler, the node runs apart from the task that was started, and gets the task's signals through this.

    With proctrack/linuxproc, SLURM signals every descendant of a task. Workers would then get SIGUSR1 twice, and their
    DataLoaders would die of it. This way only the task gets it. The node stays in the job's cgroup. If it dies, the
    task starts another.
    """

    def __init__(self, connection: socket.socket, task: int, *, is_successor: bool) -> None:
        self._connection, self.task, self.is_successor = connection, task, is_successor

    def say_goodbye(self) -> None:
        """This node is ending of its own accord, so the task is not to replace it."""
        with contextlib.suppress(OSError):
            self._connection.send(b"\0")

    def listen(
        self,
        on_signal: Callable[[int], None],
        on_task_killed: Callable[[], None],
        suspended: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """SLURM announces a suspension with SIGTSTP. Until it resumes the task, the node's loop stands still too."""
        loop = asyncio.get_running_loop()

        def read() -> None:
            number = self._next_signal()
            if number == signal.SIGTSTP:
                with suspended():
                    while number == signal.SIGTSTP:
                        number = self._next_signal()
            if number == signal.SIGKILL:
                loop.remove_reader(self._connection)
                linux.discard_output()  # SLURM tells of a task's end only once its streams have closed
                on_task_killed()
            elif number != signal.SIGCONT:
                on_signal(number)

        loop.add_reader(self._connection, read)

    def _next_signal(self) -> int:
        said = self._connection.recv(1)
        return said[0] if said else signal.SIGKILL


def daemonize(*, replaces_node: bool) -> SignalPipe:
    """Returns in an orphaned grandchild. The process that called it stays, as the task."""
    task = os.getpid()
    for started in range(_MOST_NODES if replaces_node else 1):
        task_end, node_end = socket.socketpair()
        if not (child := os.fork()):
            if os.fork():
                os._exit(0)
            os.setsid()
            task_end.close()
            for number in _PASSED_ON:
                signal.signal(number, signal.SIG_DFL)
            return SignalPipe(node_end, task, is_successor=bool(started))
        node_end.close()
        for number in _PASSED_ON:
            signal.signal(number, functools.partial(_pass_on, task_end))
        os.waitpid(child, 0)
        with task_end, contextlib.suppress(OSError):
            if task_end.recv(1):
                break
    os._exit(0)


def _pass_on(node: socket.socket, number: int, _: object) -> None:
    with contextlib.suppress(OSError):
        node.send(bytes([number]))


def main() -> None:
    way, slurm_name = sys.argv[1] if len(sys.argv) > 1 else "", os.environ.get("SLURMD_NODENAME", "")
    ticket = decode(sys.stdin.buffer.readline()).message if way == "dial" else None
    pipe = daemonize(replaces_node=bool(ticket)) if slurm_name else None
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
            channel.send(Kept(tuple(template.describe_kept(stop=config.stop))))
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
