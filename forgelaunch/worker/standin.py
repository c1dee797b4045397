"""What torchrun starts as each worker, under `python -IS`. It costs a few milliseconds.

The node takes this process's environment and streams for the real worker, and later says which
status to exit with. A signal from torchrun is passed on to the node.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys


def main() -> None:
    node = _socket.socket(_socket.AF_UNIX)
    node.connect(sys.argv[1])
    # Python's own start-up may add to os.environ, so take it as torchrun gave it.
    environment = os.open("/proc/self/environ", os.O_RDONLY)
    descriptors = b"".join(number.to_bytes(4, sys.byteorder) for number in (environment, 1, 2))
    node.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    for number in (_signal.SIGTERM, _signal.SIGINT, _signal.SIGHUP, _signal.SIGQUIT):
        _signal.signal(number, lambda received, _: node.send(bytes([received])))
    os._exit((node.recv(1) or b"\1")[0])


if __name__ == "__main__":
    main()
