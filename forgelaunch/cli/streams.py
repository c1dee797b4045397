"""The launcher's own standard streams, by descriptor."""

import contextlib
import os
import select
import shutil

_NO_WRAP = 100_000  # in a file, a message stays on one line, where grep can find it


def supports_color(descriptor: int) -> bool:
    """Whether colour and a changing line are welcome there."""
    return os.isatty(descriptor) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def width(descriptor: int) -> int:
    if not os.isatty(descriptor):
        return _NO_WRAP
    return os.get_terminal_size(descriptor).columns or shutil.get_terminal_size().columns


def has_lost_its_reader(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLERR)
    return bool(poll.poll(0))


def write(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
        stream.write(data)
