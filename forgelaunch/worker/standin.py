"""What torchrun starts as each worker, under `python -IS`. It costs a few milliseconds.

The node takes this process's environment and streams for the real worker, and later says which
status to exit with. A signal from torchrun is passed on to the node. If the node dies, this
process ends the worker and torchrun, since the template may have died too.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys


def main() -> None:
    node = _socket.socket(_socket.AF_UNIX)
    node.connect("\0" + sys.argv[1])
    # Python's own start-up may add to os.environ, so take it as torchrun gave it.
    environment = os.open("/proc/self/environ", os.O_RDONLY)
    descriptors = b"".join(number.to_bytes(4, sys.byteorder) for number in (environment, 1, 2))
    node.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    for number in (_signal.SIGTERM, _signal.SIGINT, _signal.SIGHUP, _signal.SIGQUIT):
        _signal.signal(number, lambda received, _: node.send(bytes([received])))
    torchrun, worker = os.getppid(), 0
    # The node sends the id of each worker that it forks, 0 when that one has ended, and last `-1 - status`.
    while data := _receive(node):
        number = int.from_bytes(data, sys.byteorder, signed=True)
        if number < 0:
            os._exit(-1 - number)
        worker = number
    try:
        if worker:
            os.killpg(worker, _signal.SIGKILL)
    finally:
        if os.getppid() == torchrun:
            os.kill(torchrun, _signal.SIGKILL)
        os._exit(1)


def _receive(node: _socket.socket) -> bytes:
    try:
        return node.recv(4, _socket.MSG_WAITALL)
    except OSError:
        return b""


if __name__ == "__main__":
    main()
