"""What the script's Python frames say: its stacks, and the call that it waits in.

No frame outlives a call of this module, since it would keep the script's tensors alive.
"""

import _thread
import contextlib
import dis
import functools
import gc
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from types import CodeType, FrameType
from typing import Any

from forgelaunch.diagnosis.stacks import library_of, users_library
from forgelaunch.files import is_standard
from forgelaunch.protocol.evidence import Doing, Frame, Stacks, StoreCall
from forgelaunch.protocol.local import PACKAGE
from forgelaunch.protocol.pace import Site
from forgelaunch.worker import private
from forgelaunch.worker.recorder import Transfer

_C10D = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")
# DDP's constructor issues its collectives from C++, below these.
_DDP_SETUP = ("_verify_param_shape_across_processes", "_sync_params_and_buffers")
_TRANSFERS = {"send": "dst", "isend": "dst", "recv": "src", "irecv": "src"}
_LIBRARY = PACKAGE + "dist/"
_READS_THE_GPU = {"item", "cpu", "cuda", "to", "tolist", "numpy", "synchronize", "wait", "nonzero"}
_READS_THE_GPU |= {"float", "int", "bool", "print"}
_SHORT_WAIT = timedelta(minutes=2)
_DEEPEST, _DEEPEST_IN_OTHERS = 200, 30
_MOST_THREADS = 16  # with those depths, they fit one datagram
_BATON = "torch/utils/file_baton.py"
_LOADER = "torch/utils/data/dataloader.py"
# By a part of the path, and the start of the function's name. Compiled code runs under other frames of these packages.
_SIGNS: dict[Doing, tuple[tuple[str, str], ...]] = {
    "debugger": (("/pdb.py", "interaction"), ("/pudb/", "interaction"), ("/pydevd.py", "do_wait_suspend")),
    "compiling": (
        *(("torch/_dynamo/convert_frame.py", ""), ("torch/_inductor/compile_fx.py", "compile_fx")),
        *(("torch/_inductor/async_compile.py", ""), ("torch/_inductor/runtime/triton_heuristics.py", "autotune")),
        *(("torch/__init__.py", "compile"), ("torch/_dynamo/__init__.py", "<module>")),  # the compiler's own import
        *(("/triton/compiler/", ""), ("torch/utils/cpp_extension.py", "_jit_compile")),
    ),
    "input": ((_LOADER, "__next__"), (_LOADER, "__iter__")),
}
Thread = Sequence[FrameType]  # innermost first


@dataclass(frozen=True)
class Position:
    """Where the script's main thread is."""

    stack: tuple[Frame, ...] = ()
    call: str = ""
    """The function of torch.distributed or forgelaunch.dist that the script called and is still inside."""
    awaits_every_rank: bool = False
    store_call: StoreCall | None = None
    transfer: Transfer | None = None
    in_c10d: bool = False
    in_bounded_call: bool = False
    in_standard_library: bool = False
    waits_on_work: bool = False
    may_wait_for_gpu: bool = False
    """The innermost frame is torch's, or stands at a call that reads a tensor."""
    batch: tuple[int, int] | None = None
    """Which DataLoader it waits for, and for which of its batches."""
    loader_process: int = 0
    doing: Doing = ""
    build_lock: str = ""
    new_group_size: int = 0
    joined_threads: tuple[int, ...] = ()


def position(main: int, rank: int, world_size: int) -> Position:
    """`main` is the main thread's identifier. `rank` and `world_size` are those that the job gave."""
    with _collector_paused():
        frames = _outwards(sys._current_frames().get(main))
    if not frames:
        return Position()
    path = frames[0].f_code.co_filename
    names = _names_on_line(frames[0].f_code, frames[0].f_lineno)
    bounded = any(each.f_code.co_filename == _LIBRARY + "bounded.py" for each in frames)
    call = _call(frames, bounded=bounded)
    in_standard_library = is_standard(path)
    loader = _awaited_loader(frames)
    return Position(
        stack=_stack(frames, _DEEPEST),
        call=call,
        awaits_every_rank=call == "init_process_group" and _awaits_every_rank(frames, rank, world_size),
        store_call=_store_call(frames[0]),
        transfer=_transfer(frames[0]),
        in_c10d=path.endswith(_C10D),
        in_bounded_call=bounded,
        in_standard_library=in_standard_library,
        waits_on_work="wait" in names,  # Work.wait has no frame of its own, unlike the standard library's waits
        may_wait_for_gpu=_may_wait_for_gpu(frames[0]),
        batch=None if loader is None else (id(loader), getattr(loader, "_num_yielded", 0)),
        loader_process=private.awaited_loader_process(loader),
        doing=_doing(frames),
        build_lock=_build_lock(frames),
        new_group_size=_new_group_size(frames[0]) if call == "new_group" else 0,
        joined_threads=() if bounded else _joined_threads(frames),
    )


def site(main: int) -> Site | None:
    """For a profile."""
    with _collector_paused():
        frames = _outwards(sys._current_frames().get(main))
    frames = [each for each in frames if not each.f_code.co_filename.startswith(PACKAGE)]
    if not frames:
        return None
    libraries = [library_of(each.f_code.co_filename) for each in frames]
    depth = libraries.index(users_library(libraries[::-1]))
    own, called = frames[depth], f"{libraries[0]}'s {frames[0].f_code.co_name}" if depth else ""
    return Site(own.f_code.co_filename, own.f_lineno or 0, own.f_code.co_name, called, _may_wait_for_gpu(frames[0]))


def all_stacks(main: int) -> Stacks:
    watch = _thread.get_ident()
    with _collector_paused():
        # This thread's own frame would form a cycle with `threads`, which would keep all the others alive.
        threads = {thread: _outwards(frame) for thread, frame in sys._current_frames().items() if thread != watch}
        handled: Any = sys._current_exceptions().get(main)
    own = _stack(threads.pop(main, ()), _DEEPEST)
    distinct = {_stack(frames, _DEEPEST_IN_OTHERS) for frames in threads.values()} - {()}
    others = tuple(sorted(distinct, key=repr)[:_MOST_THREADS])
    # A rank that stalls in `except` or `finally` has not yet shown the error that led there.
    error = handled[1] if isinstance(handled, tuple) else handled
    if not isinstance(error, Exception):
        return Stacks(own, others=others)
    message = f"{type(error).__name__}: {error}"[:300]
    return Stacks(own, message, _listing(traceback.walk_tb(error.__traceback__), 3), others)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """In Python 3.11, making the frame objects of other threads can start the garbage collector.

    Under the lock of the thread list that deadlocks, and elsewhere the other thread may meanwhile leave the frame.
    The threshold is used rather than gc.disable, so that the script's own use of that switch is never undone.
    """
    threshold = gc.get_threshold()[0]
    gc.set_threshold(0)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == 0:
            gc.set_threshold(threshold)


def _outwards(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _stack(frames: Thread, most: int) -> tuple[Frame, ...]:
    return _listing(((each, each.f_lineno) for each in reversed(frames)), most)


def _listing(calls: Iterable[tuple[FrameType, int]], most: int) -> tuple[Frame, ...]:
    """The innermost of `calls`, which come outermost first, and the user's among the rest."""
    found = [Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in calls]
    found = [each for each in found if not each.path.startswith(PACKAGE)]
    users_outer = [each for each in found[:-most] if not library_of(each.path)]
    return (*users_outer[:most], *found[-most:])


def _may_wait_for_gpu(frame: FrameType) -> bool:
    names = _names_on_line(frame.f_code, frame.f_lineno)
    return "/torch/" in frame.f_code.co_filename or not _READS_THE_GPU.isdisjoint(names)


def _doing(frames: Thread) -> Doing:
    codes = [each.f_code for each in frames]
    for doing, signs in _SIGNS.items():
        if any(path in code.co_filename and code.co_name.startswith(name) for path, name in signs for code in codes):
            return doing
    return ""


@functools.lru_cache(maxsize=256)
def _names_on_line(code: CodeType, line: int) -> frozenset[str]:
    """From the bytecode, since the source may be on a disk that stalls."""
    offsets = {offset for start, end, number in code.co_lines() if number == line for offset in range(start, end)}
    loads = (each for each in dis.get_instructions(code) if each.offset in offsets and each.opcode in dis.hasname)
    return frozenset(each.argval for each in loads)


def _call(frames: Thread, *, bounded: bool) -> str:
    name = ""
    for code in (each.f_code for each in frames):
        if code.co_filename.endswith(_C10D) or (bounded and code.co_filename.startswith(_LIBRARY)):
            name = code.co_name
        elif code.co_name in _DDP_SETUP:
            name = "DistributedDataParallel"
    return {"<module>": "", "destroy_process_group": "", "dist_init": "init_process_group"}.get(name, name)


def _awaits_every_rank(frames: Thread, rank: int, world_size: int) -> bool:
    """Whether the script called init_process_group with the job's own rank and size, and means to wait."""
    calls = (each for each in frames if each.f_code.co_name == "init_process_group")
    arguments = next((each.f_locals for each in calls if each.f_code.co_filename.endswith(_C10D)), {})
    # An address can hold the two numbers itself.
    if "?" in str(arguments.get("init_method")) and arguments.get("world_size") == -1:
        return False
    timeout = arguments.get("timeout")
    if isinstance(timeout, timedelta) and timeout <= _SHORT_WAIT:  # the script may catch that, and go on alone
        return False

    def asked(name: str) -> object:
        given, text = arguments.get(name, -1), os.environ.get(name.upper(), "")
        return int(text) if given == -1 and text.isdecimal() else given

    return (asked("rank"), asked("world_size")) == (rank, world_size)


def _store_call(frame: FrameType) -> StoreCall | None:
    """The store that the script is connecting to, while torch takes it that the launcher serves that."""
    if frame.f_code.co_name != "_create_c10d_store" or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    arguments = frame.f_locals
    return StoreCall(str(arguments["hostname"]), *(int(arguments[name]) for name in ("port", "rank", "world_size")))


def _transfer(frame: FrameType) -> Transfer | None:
    """The send or receive that the script is inside, if its peer is known."""
    if not frame.f_code.co_filename.endswith(_C10D) or frame.f_code.co_name not in _TRANSFERS:
        return None
    end, arguments = _TRANSFERS[frame.f_code.co_name], frame.f_locals
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    group = arguments.get("group") or c10d.GroupMember.WORLD
    place = arguments.get(f"group_{end}")
    if place is None and arguments.get(end) is not None:
        place = c10d.get_group_rank(group, arguments[end])
    return None if place is None else Transfer(group.group_name, "send" if end == "dst" else "recv", int(place))


def _awaited_loader(frames: Thread) -> Any:
    waits = (
        each for each in frames if each.f_code.co_name == "_get_data" and each.f_code.co_filename.endswith(_LOADER)
    )
    return next((each.f_locals.get("self") for each in waits), None)


def _new_group_size(frame: FrameType) -> int:
    return int(frame.f_locals.get("group_size", 0)) if frame.f_code.co_filename.endswith(_C10D) else 0


def _build_lock(frames: Thread) -> str:
    waits = (each for each in frames if each.f_code.co_name == "wait" and each.f_code.co_filename.endswith(_BATON))
    return next((str(each.f_locals["self"].lock_file_path) for each in waits), "")


def _joined_threads(frames: Thread) -> tuple[int, ...]:
    joins = (each for each in frames if each.f_code is threading.Thread.join.__code__)
    return tuple(each.f_locals["self"].native_id for each in joins)
