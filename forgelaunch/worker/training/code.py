"""What the user's loaded code says: the line that is running, and what its loop may do later. No file is read."""

import collections
import dis
import itertools
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType

from forgelaunch.worker.modules import is_users, users_modules

Lines = dict[int, list[str]]
"""The variables and attributes on each line, in the order of their use."""
_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_EXCHANGES = {"all_reduce", "all_reduce_coalesced", "reduce", "broadcast", "broadcast_object_list"}
_EXCHANGES |= {"all_gather", "all_gather_into_tensor", "all_gather_object", "gather_object"}
_GRADIENTS = re.compile(r"(?<!zero)(?<!no)(^|_)grad(ient)?s?$")
_WEIGHTS = re.compile(r"param|weight|state_dict|delta")
_METRICS = re.compile(r"loss|metric|correct|accura|count", re.I)
_AVERAGING = re.compile(r"local_?sgd|diloco|fed_?avg|averager|(averag|avg|sync)[a-z]*_?(param|weight|model)", re.I)
_AVERAGING_CONTEXTS = {"LocalSGD", "DiLoCo"}
_NEARBY_LINES, _MOST_FUNCTIONS = 4, 300


@dataclass
class Hints:
    """They are guesses, so they only ever delay a warning, or back up other evidence."""

    averages_weights: bool = False
    averages_gradients: bool = False
    sets_epoch: bool = False


def site() -> str:
    """The innermost line of the user's in this thread, as `train.py:41`."""
    return _site(next(_users_frames(), None))


def bypass() -> tuple[str, str]:
    """The line that has called a module inside DDP, and the variable whose `.module` it uses, if any."""
    frames = list(_users_frames())
    for frame in frames:
        for before, name in itertools.pairwise(_lines(frame.f_code)[frame.f_lineno]):
            if name == "module" and before != "self":
                return _site(frame), before
    return _site(next((each for each in frames if each.f_code.co_name != "forward"), None)), ""


def calls_dropout(kind: type) -> bool:
    """Whether the forward method of this kind of module seems to call torch's function of that name."""
    names = getattr(getattr(getattr(kind, "forward", None), "__code__", None), "co_names", ())
    return any(each.startswith("dropout") for each in names) and not {"F", "functional"}.isdisjoint(names)


def hints() -> Hints:
    """During a step."""
    found = Hints(averages_weights=any(_AVERAGING_CONTEXTS & set(each.f_code.co_names) for each in _users_frames()))
    for lines in itertools.islice(_training_loop(), _MOST_FUNCTIONS):
        names = set(itertools.chain(*lines.values()))
        found.averages_weights |= bool(_AVERAGING.search(" ".join(names)))
        found.sets_epoch |= "set_epoch" in names
        for line in [line for line, own in lines.items() if _EXCHANGES & set(own)]:
            before = [name for near in range(line - _NEARBY_LINES, line + 1) for name in lines[near]]
            after = [name for near in range(line + 1, line + _NEARBY_LINES) for name in lines[near]]
            if any(map(_METRICS.search, lines[line])):
                continue
            if any(map(_GRADIENTS.search, before)):
                found.averages_gradients = True
            elif any(map(_WEIGHTS.search, before + after)):
                found.averages_weights = True
    return found


def _site(frame: FrameType | None) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def _training_loop() -> Iterator[Lines]:
    """The outermost loop that this step is in, and the user's functions that it may call.

    Where the loop is a framework's, that may call any of them.
    """
    frames, functions = list(_users_frames()), _functions()
    loops = [(depth, span) for depth, frame in enumerate(frames) if (span := _loop_around(frame))]
    if not loops:
        codes = (code for alike in functions.values() for code in alike)
        yield from (_lines(code) for code in codes if _EXCHANGES & set(code.co_names))
        return
    depth, span = loops[-1]
    waiting = [_lines(frames[depth].f_code, span), *(_lines(each.f_code) for each in frames[:depth])]
    for lines in waiting:
        called = (functions.pop(name, ()) for name in list(itertools.chain(*lines.values())))
        waiting += map(_lines, itertools.chain(*called)) if len(waiting) < _MOST_FUNCTIONS else ()
        yield lines


def _loop_around(frame: FrameType) -> range | None:
    """The offsets of the outermost loop in which `frame` stands."""
    jumps = (each for each in dis.get_instructions(frame.f_code) if each.opcode in (*dis.hasjrel, *dis.hasjabs))
    spans = [range(each.argval, each.offset) for each in jumps if each.argval <= frame.f_lasti <= each.offset]
    return max(spans, key=len, default=None)


def _lines(code: CodeType, span: range | None = None) -> Lines:
    line_at = {offset: line or 0 for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    lines: Lines = collections.defaultdict(list)
    for each in dis.get_instructions(code):
        if each.opcode in _NAMING and (span is None or each.offset in span):
            lines[line_at.get(each.offset, 0)] += each.argval if isinstance(each.argval, tuple) else [each.argval]
    return lines


def _users_frames() -> Iterator[FrameType]:
    """The innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _functions() -> dict[str, set[CodeType]]:
    """By name: the functions and methods of the user's modules, and all that is defined inside those."""
    values = [value for namespace in users_modules().values() for value in list(namespace.values())]
    values += [member for value in values if issubclass(type(value), type) for member in list(vars(value).values())]
    values += [each.__func__ for each in values if type(each) in (staticmethod, classmethod)]
    values += [vars(each).get("__wrapped__") for each in values if type(each) is FunctionType]
    codes = [each.__code__ for each in values if type(each) is FunctionType]
    codes += [frame.f_code for frame in _users_frames()]
    found: dict[str, set[CodeType]] = collections.defaultdict(set)
    for code in codes:
        if is_users(code.co_filename) and code not in found[code.co_name]:
            found[code.co_name].add(code)
            codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return found
