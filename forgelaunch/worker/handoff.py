"""Becoming the user's script, as `python -u SCRIPT` or `python -u -m MODULE` would run it."""

import atexit
import builtins
import contextlib
import importlib
import importlib.machinery
import os
import runpy
import sys
import threading
import traceback
import types
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from forgelaunch.diagnosis.evidence import ScriptEnded
from forgelaunch.diagnosis.folding import folded
from forgelaunch.worker.protocol import PACKAGE, Entry, ForkWorker, tell_node
from forgelaunch.worker.watch import Watch

if TYPE_CHECKING:  # a cold worker does not load it
    from forgelaunch.worker.import_guard import ImportGuard

_TELL_S = 3.0
_LONGEST_TRACEBACK = 10_000


def run(order: ForkWorker, guard: "ImportGuard | None") -> None:
    """A warm worker has a `guard`."""
    entry, pid, watch = order.entry, os.getpid(), Watch(order.for_watch())
    assert entry
    # A real module that lives until the interpreter ends. runpy.run_path would drop the script's
    # globals before that, and DDP's destructor can then deadlock with gloo.
    main = _new_main()
    importlib.invalidate_caches()
    watch.start()
    if guard:
        guard.install()
    own_handlers = atexit._ncallbacks()

    def leave(code: int, error: BaseException | None) -> None:
        if os.getpid() == pid:  # and not a child that the script forked
            with contextlib.suppress(Exception):
                ending = replace(_ending(order.rank, code, error, watch), has_exit_work=_has_exit_work(own_handlers))
                tell_node(order.inbox, ending, _TELL_S)

    try:
        _execute(entry, main)
    except SystemExit as request:
        code = request.code & 0xFF if isinstance(request.code, int) else int(request.code is not None)
        leave(code, request if code else None)
        raise
    except BaseException as error:
        if guard:
            guard.leave_if_cold_may_help(error)
        _drop_our_frames(error)
        leave(130 if isinstance(error, KeyboardInterrupt) else 1, error)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.excepthook = lambda *_: None  # it has been shown; Python is left to choose the exit status
        raise
    leave(0, None)


def _new_main() -> types.ModuleType:
    main = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # multiprocessing's alias, made when torch imported it
        sys.modules["__mp_main__"] = main
    return main


def _execute(entry: Entry, main: types.ModuleType) -> None:
    is_module = entry.kind == "module"
    sys.argv = ["-m" if is_module else entry.target, *entry.arguments]
    sys.orig_argv = [sys.executable, "-u", *(["-m"] if is_module else []), entry.target, *entry.arguments]
    path = os.path.join(os.getcwd(), entry.target)
    is_package = not is_module and (os.path.isdir(path) or path.endswith((".zip", ".pyz")))
    if is_package or not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, path if is_package else entry.search_path(os.getcwd()))
    if is_module or is_package:
        # What the interpreter itself calls for -m: it runs in the existing __main__.
        run_as_main: Any = vars(runpy)["_run_module_as_main"]
        run_as_main(entry.target if is_module else "__main__", is_module)
        return
    compiled = path.endswith(".pyc")
    loader = (importlib.machinery.SourcelessFileLoader if compiled else importlib.machinery.SourceFileLoader)(
        "__main__", path
    )
    vars(main).update(__file__=path, __loader__=loader)
    if sys.version_info < (3, 15):
        vars(main)["__cached__"] = None
    code = loader.get_code("__main__") if compiled else compile(loader.get_data(path), path, "exec", dont_inherit=True)
    assert code
    exec(code, vars(main))


def _chain(error: BaseException | None) -> list[BaseException]:
    """An exception after its causes."""
    found: list[BaseException] = []
    while error is not None and not any(error is each for each in found):
        found.insert(0, error)
        error = error.__cause__ or error.__context__
    return found


def _drop_our_frames(error: BaseException) -> None:
    for each in _chain(error):
        kept, step = [], each.__traceback__
        while step is not None:
            if not step.tb_frame.f_code.co_filename.startswith(PACKAGE + "worker"):
                kept.append(step)
            step = step.tb_next
        for earlier, later in zip(kept, [*kept[1:], None], strict=False):
            earlier.tb_next = later
        each.__traceback__ = kept[0] if kept else None


def _ending(rank: int, code: int, error: BaseException | None, watch: Watch) -> ScriptEnded:
    if error is None:
        return ScriptEnded(rank, code, progress=watch.last_progress(None))
    chain = _chain(error)
    if isinstance(error, SystemExit):
        _drop_our_frames(error)
    messages = tuple(_clipped("".join(traceback.format_exception_only(each)), 1000) for each in chain[-4:])
    text = "".join(traceback.format_exception(error))
    if len(text) > _LONGEST_TRACEBACK:
        text = _clipped(folded(text), _LONGEST_TRACEBACK)
    return ScriptEnded(rank, code, messages, text, watch.last_progress(error), _is_in_the_code(chain[-1]))


def _has_exit_work(own_handlers: int) -> bool:
    threads = [each for each in threading.enumerate() if not each.daemon]
    multiprocessing = sys.modules.get("multiprocessing")
    children = [each for each in multiprocessing.active_children() if not each.daemon] if multiprocessing else []
    return atexit._ncallbacks() > own_handlers or len(threads) > 1 or bool(children)


def _is_in_the_code(error: BaseException) -> bool:
    """Parsing data can raise a SyntaxError too, and that may pass."""
    return isinstance(error, ImportError) or (isinstance(error, SyntaxError) and os.path.isfile(error.filename or ""))


def _clipped(text: str, most: int) -> str:
    """Short enough for one datagram, even if every character needs an escape."""
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"
