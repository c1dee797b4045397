"""What `ps` and /proc show of a forked worker.

The kernel shows the memory in which the template got its arguments and variables, so that is written over. The number
of arguments and the place of each unchanged variable are kept, because setproctitle finds its way by them.
"""

import contextlib
import ctypes
import os

from forgelaunch import linux

ROOM = "FORGELAUNCH_ROOM"
"""The template's last variable. It is only there to be written over."""
ROOM_VALUE = " " * 4096


def words(target: str, rank: int) -> list[str]:
    return [target, f"(forgelaunch rank {rank})"]


def show(shown: list[str]) -> None:
    """Once os.environ is the fork's own. `shown` are two words, which come after the interpreter."""
    with contextlib.suppress(ValueError):  # an emulated kernel may not give the addresses
        first_argument, _, first_variable, _ = map(int, linux.read("/proc/self/stat").rpartition(")")[2].split()[45:49])
        if first_argument and first_variable:
            arguments, variables = (linux.read_bytes(f"/proc/self/{name}") for name in ("cmdline", "environ"))
            _write_over(first_argument, arguments, _arguments(arguments, shown))
            _write_over(first_variable, variables, _variables(variables))


def _write_over(address: int, old: bytes, new: bytes) -> None:
    if len(new) == len(old) and ctypes.string_at(address, len(old)) == old:
        ctypes.memmove(address, new, len(new))


def _arguments(old: bytes, shown: list[str]) -> bytes:
    count = old.count(b"\0")
    new = [old.partition(b"\0")[0], b"-u", *map(os.fsencode, shown)]
    return b"\0".join([*new, *[b""] * (count - len(new))]).ljust(len(old) - 1) + b"\0"


def _variables(old: bytes) -> bytes:
    *entries, room = old.removesuffix(b"\0").split(b"\0")
    if not room.startswith(ROOM.encode()):
        return old
    current = {name + b"=" + value: None for name, value in os.environb.items()}
    kept = [entry if entry in current else b"_" * len(entry) for entry in entries]
    added = b""
    for entry in sorted(current.keys() - set(entries), key=len):
        added += entry + b"\0" if len(added) + len(entry) < len(room) else b""
    return (b"\0".join(kept) + b"\0" + added).ljust(len(old), b"\0")
