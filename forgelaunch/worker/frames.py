"""What the script's Python frames say: its stacks, and the call that it waits in."""

import gc
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from forgelaunch.worker.protocol import PACKAGE
from forgelaunch.worker.recorder import Transfer

_C10D = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")
# DDP's constructor issues its collectives from C++, below these.
_DDP_SETUP = ("_verify_param_shape_across_processes", "_sync_params_and_buffers")
_TRANSFERS = {"send": "dst", "isend": "dst", "recv": "src", "irecv": "src"}
_LIBRARY = PACKAGE + "dist/"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_READS_THE_GPU = re.compile(r"\.(item|cpu|cuda|to|tolist|numpy|synchronize|wait|nonzero)\(|\b(float|int|bool|print)\(")
_DEEPEST = 60


def of_all_threads() -> dict[int, FrameType]:
    """The collector is held off, since before Python 3.12 it can run under the thread list's lock, and deadlock."""
    if not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def stack(frame: FrameType | None) -> str:
    return _listing([(each, each.f_lineno) for each in outwards(frame)][::-1], _DEEPEST)


def being_handled(thread: int) -> str:
    """A rank that stalls in `except` or `finally` has not yet shown the error that led there."""
    found: Any = sys._current_exceptions().get(thread)
    error = found[1] if isinstance(found, tuple) else found
    if not isinstance(error, Exception):
        return ""
    message = traceback.format_exception_only(error)[-1].strip()[:300]
    return f"\nIt is handling {message}\n{_listing(traceback.walk_tb(error.__traceback__), 3)}".rstrip()


def waiting_in(frame: FrameType | None) -> str:
    """The function of torch.distributed or forgelaunch.dist that the script called and is still inside."""
    library = _LIBRARY if in_bounded_call(frame) else None
    name = ""
    for code in (each.f_code for each in outwards(frame)):
        if code.co_filename.endswith(_C10D) or (library and code.co_filename.startswith(library)):
            name = code.co_name
        elif code.co_name in _DDP_SETUP:
            name = "DistributedDataParallel"
    return {"<module>": "", "destroy_process_group": "", "dist_init": "init_process_group"}.get(name, name)


def in_bounded_call(frame: FrameType | None) -> bool:
    return any(each.f_code.co_filename == _LIBRARY + "bounded.py" for each in outwards(frame))


def in_c10d(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_filename.endswith(_C10D)


def in_standard_library(frame: FrameType | None) -> bool:
    path = frame.f_code.co_filename if frame else ""
    return path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path


def waits_on_work(frame: FrameType | None) -> bool:
    """Work.wait has no frame of its own, unlike the waits of the standard library."""
    if frame is None or "wait" not in frame.f_code.co_names:
        return False
    return ".wait(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def may_wait_for_gpu(frame: FrameType | None) -> bool:
    """Whether the innermost frame is torch's, or stands at a call that reads a tensor."""
    if frame is None:
        return False
    path = frame.f_code.co_filename
    return "/torch/" in path or bool(_READS_THE_GPU.search(linecache.getline(path, frame.f_lineno)))


def transfer(frame: FrameType | None) -> Transfer | None:
    """The send or receive that the script is inside, if its peer is known."""
    if frame is None or not in_c10d(frame) or frame.f_code.co_name not in _TRANSFERS:
        return None
    end, arguments = _TRANSFERS[frame.f_code.co_name], frame.f_locals
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    group = arguments.get("group") or c10d.GroupMember.WORLD
    place = arguments.get(f"group_{end}")
    if place is None and arguments.get(end) is not None:
        place = c10d.get_group_rank(group, arguments[end])
    return None if place is None else Transfer(group.group_name, "send" if end == "dst" else "recv", int(place))


def loader_position(frame: FrameType | None) -> tuple[int, int] | None:
    """Which batch of which DataLoader the script is waiting for, if it is."""
    for each in outwards(frame):
        if each.f_code.co_name == "_get_data" and each.f_code.co_filename.endswith("torch/utils/data/dataloader.py"):
            loader = each.f_locals.get("self")
            return id(loader), getattr(loader, "_num_yielded", 0)
    return None


def _listing(calls: Iterable[tuple[FrameType, int]], most: int) -> str:
    """The innermost of `calls`, which come outermost first, without our own. The node adds the source lines."""
    theirs = [(frame.f_code, line) for frame, line in calls if not frame.f_code.co_filename.startswith(PACKAGE)]
    return "\n".join(f'  File "{code.co_filename}", line {line}, in {code.co_name}' for code, line in theirs[-most:])
