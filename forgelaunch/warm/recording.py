"""Importing a module while noting what it reads, and what it does that a fork would not carry over."""

import contextlib
import logging
import os
import random
import re
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from forgelaunch import linux

# torchrun and the node give these to each worker, so the template does not have them.
_RANKS_OWN = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_(RESTART_COUNT|RUN_ID|ERROR_FILE)"
    r"|(NCCL|GLOO|TP)_SOCKET_IFNAME|FORGELAUNCH_(RUN_ID|HOSTFILE)"
)
_PREFIX = re.compile(r"[A-Za-z][A-Za-z0-9]+_\w*")
_PLUMBING = ("os", "collections.abc", "_collections_abc", "posixpath", __name__)
THREAD, SEED = "leaves a thread running", "seeds a random generator"
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)  # pyarrow's allocator, which does without it in a child
_under_way = contextlib.ExitStack()


class ReadsRanksVariable(BaseException):
    """Ends an import at once, since the module would go on as if it were not part of a job."""


@dataclass
class Record:
    """What one import has depended on, and left behind."""

    read: dict[str, str] = field(default_factory=dict)
    """Variables, each with the first module to read it."""
    scanned: dict[str, str] = field(default_factory=dict)
    """Prefixes of variables, each with a module that went through all of them and had that prefix at hand."""
    sought: list[str] = field(default_factory=list)
    """The top-level modules that were looked for, whether or not they were found."""
    written: dict[str, str] = field(default_factory=dict)


@contextlib.contextmanager
def recording(*, allows_ranks_variables: bool) -> Iterator[Record]:
    record, plain, before = Record(), type(os.environ), dict(os.environ)
    copies: set[tuple[CodeType, int]] = set()  # instructions such as dict(os.environ), which ask for every name

    def refuse_ranks_variable(name: str, reader: FrameType) -> None:
        is_torchs = reader.f_globals.get("__name__", "").startswith("torch.")
        if not allows_ranks_variables and not is_torchs and _RANKS_OWN.fullmatch(name):
            raise ReadsRanksVariable(f"reads {name}, which differs between workers")

    class Recorded(plain):  # type: ignore[valid-type, misc]
        def __getitem__(self, name: str) -> Any:
            if (reader := _reader(sys._getframe(1))) and _instruction(reader) not in copies:
                record.read.setdefault(name, reader.f_globals.get("__name__", "?"))
                refuse_ranks_variable(name, reader)
            return super().__getitem__(name)

        def __iter__(self) -> Any:
            if scanner := _beyond_plumbing(sys._getframe(1)):
                record.scanned = _prefixes(scanner) | record.scanned
                copies.add(_instruction(scanner))
                for name in (each for each in scanner.f_code.co_consts if isinstance(each, str)):
                    refuse_ranks_variable(name, scanner)  # it may be looked up in the copy
            return super().__iter__()

    class Finder:
        @staticmethod
        def find_spec(name: str, path: object = None, target: object = None) -> None:
            if path is None:
                record.sought.append(name)

    def stop() -> None:
        os.environ.__class__ = plain
        sys.meta_path.remove(Finder)
        record.written = {name: value for name, value in os.environ.items() if before.get(name) != value}

    os.environ.__class__ = Recorded
    sys.meta_path.insert(0, Finder)
    _under_way.callback(stop)
    with _under_way:
        yield record


def abandon() -> None:
    """In a fork that will never return from the import that is being recorded."""
    _under_way.close()


def replace_environment(variables: dict[str, str]) -> None:
    """Only what differs is touched, since libraries keep pointers to the rest."""
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})


def what_a_fork_loses() -> dict[str, set[object]]:
    """Under each of these words, what this process now has. An import that adds to it must run in each worker."""
    handled = (*linux.STOP_SIGNALS, *linux.NOTICE_SIGNALS)
    native = {task: linux.read(f"/proc/self/task/{task}/comm") for task in os.listdir("/proc/self/task")}
    return {
        THREAD: {
            *(thread.native_id for thread in threading.enumerate()),
            *(int(task) for task, name in native.items() if name not in _FORK_SAFE_THREADS),
        },
        "leaves a file or a connection open": set(_shared_descriptors()),
        "handles a signal": {(number, signal.getsignal(number)) for number in handled},
        SEED: set(_seeds()),
        "sets up logging": set(logging.root.handlers),  # the script's own basicConfig may have come first
    }


def _seeds() -> Iterator[object]:
    """Each worker seeds them anew. NumPy's forgets its source of entropy when it is given a seed."""
    if (state := random.getstate()[1])[-1] == len(state) - 1:  # nothing has been drawn since the last seeding
        yield state
    numpys = getattr(sys.modules.get("numpy.random"), "get_bit_generator", None)
    if numpys and getattr(numpys(), "seed_seq", True) is None:
        yield "numpy"
    if torch := sys.modules.get("torch"):
        yield torch.initial_seed()


def _shared_descriptors() -> Iterator[tuple[str, str]]:
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{number}")) not in (os.devnull, "/dev/urandom"):
                yield number, target


def _reader(frame: FrameType | None) -> FrameType | None:
    """The code that asked for a variable by name. None if all of them are being copied."""
    while frame and frame.f_globals.get("__name__") in _PLUMBING:
        if frame.f_code.co_name in ("__iter__", "copy"):
            return None
        frame = frame.f_back
    return frame


def _beyond_plumbing(frame: FrameType | None) -> FrameType | None:
    while frame and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    return frame


def _instruction(frame: FrameType) -> tuple[CodeType, int]:
    return frame.f_code, frame.f_lasti


def _prefixes(frame: FrameType) -> dict[str, str]:
    """tqdm, for one, takes every variable that starts with a prefix of its own."""
    module = frame.f_globals.get("__name__", "?")
    frames = [frame, *filter(None, [frame.f_back if frame.f_code.co_name.startswith("<") else None])]
    values: list[Any] = [each for one in frames for each in (*one.f_code.co_consts, *one.f_locals.values())]
    values += [item for each in values if isinstance(each, tuple) for item in each]
    words = (each.upper() for each in values if isinstance(each, str) and _PREFIX.fullmatch(each))
    return dict.fromkeys([module.partition(".")[0].upper() + "_", *words], module)
