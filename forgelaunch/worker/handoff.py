"""Becoming the user's script, as `python -u SCRIPT` or `python -u -m MODULE` would run it, with the watch beside it.

Where a wrapper starts the script, forgelaunch has only the environment to start the watch by.
"""

import atexit
import builtins
import functools
import importlib
import importlib.machinery
import io
import os
import re
import runpy
import stat
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import replace
from typing import Any

from forgelaunch import linux
from forgelaunch.diagnosis.stacks import fold_frames
from forgelaunch.protocol import codec
from forgelaunch.protocol.evidence import ScriptEnded
from forgelaunch.protocol.local import PACKAGE, Assignment, Entry, WatchOrder, tell_node
from forgelaunch.worker.watch import Watch

_TELL_S = 3.0
_PARSERS = re.compile(r"argparse|optparse|(click|typer|fire)\.core|transformers\.hf_argparser|(tyro|jsonargparse)\..*")
_HYDRAS_REFUSALS = ("ConfigCompositionException", "OverrideParseException", "MissingConfigException")
_LONGEST_TRACEBACK = 10_000

_WATCH_VARIABLE = "FORGELAUNCH_WATCH"
_INJECTED = os.path.join(os.path.dirname(os.path.abspath(__file__)), "injected")
_MOST_SCRIPT_BYTES = 1 << 20
_DEFAULT_PATH = re.compile(r"""\{PYTHONPATH:?[-=][^}"']|-[znv] +"?\$?\{?PYTHONPATH|PYTHONPATH *\?=""")


class Script:
    """Making one sets the interpreter up for the script, and starts the watch."""

    def __init__(self, assignment: Assignment) -> None:
        self._entry, self._order, self._pid = assignment.entry, assignment.watch, os.getpid()
        entry, is_module = self._entry, self._entry.kind == "module"
        sys.argv = ["-m" if is_module else entry.target, *entry.arguments]
        sys.orig_argv = [sys.executable, "-u", *(["-m"] if is_module else []), entry.target, *entry.arguments]
        self._watch = Watch(self._order)
        self._watch.start()
        importlib.invalidate_caches()
        if folder := first_on_path(entry):
            forget_hidden(folder)
            sys.path.insert(0, folder)
        treat_output_as_files()
        self._own_handlers = atexit._ncallbacks()

    def run(self, import_error: BaseException | None = None) -> None:
        """`import_error` is what an import of the script's has raised that was begun ahead of it."""
        try:
            if import_error:
                raise import_error
            _execute(self._entry)
        except SystemExit as request:
            code = request.code & 0xFF if isinstance(request.code, int) else int(request.code is not None)
            self._leave(code, request if code else None)
            raise
        except BaseException as error:
            _drop_our_frames(error)
            self._leave(130 if isinstance(error, KeyboardInterrupt) else 1, error)
            sys.excepthook(type(error), error, error.__traceback__)
            sys.excepthook = lambda *_: None  # it has been shown; Python is left to choose the exit status
            raise
        self._leave(0, None)

    def _leave(self, code: int, error: BaseException | None) -> None:
        if os.getpid() == self._pid:  # and not a child that the script forked
            with self._watch.reporting_errors():
                ending = _ending(self._order.rank, code, error, self._watch)
                has_work, peak = _has_exit_work(self._own_handlers), linux.memory_of(self._pid).peak
                tell_node(self._order.inbox, replace(ending, has_exit_work=has_work, peak_memory_bytes=peak), _TELL_S)


def treat_output_as_files() -> None:
    """Under torchrun the streams may be a batch job's log file. Ours are pipes, which cannot sync or tell."""
    pipes = [about for about in map(os.fstat, (1, 2)) if stat.S_ISFIFO(about.st_mode)]

    def lenient(sync: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(sync, assigned=("__name__", "__qualname__", "__doc__"))
        def call(fd: Any) -> None:
            about = os.fstat(fd.fileno() if hasattr(fd, "fileno") else fd)
            if not any(os.path.samestat(about, each) for each in pipes):
                sync(fd)

        call.__module__ = "os"
        return call

    os.fsync, os.fdatasync = lenient(os.fsync), lenient(os.fdatasync)  # type: ignore[assignment]
    for number, stream in enumerate((sys.stdout, sys.stderr), 1):
        # A fork's stream still believes that it is on the template's pipe, even if --redirects has given it a file.
        # The size is that file's position, and 0 for a pipe.
        if isinstance(stream, io.TextIOWrapper) and not stream.seekable():
            vars(stream)["tell"] = lambda descriptor=number: os.fstat(descriptor).st_size


def install_main(entry: Entry) -> None:
    """Before any import, since packages such as dill keep the `__main__` that they first see.

    It is a real module that lives until the interpreter ends. runpy.run_path would drop the script's globals before
    that, and DDP's destructor can then deadlock with gloo.
    """
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    if "__mp_main__" in sys.modules:  # multiprocessing's alias
        sys.modules["__mp_main__"] = main
    if entry.kind == "module" or _is_archive(path := _path_of(entry)):
        return
    loader = importlib.machinery.SourcelessFileLoader if path.endswith(".pyc") else importlib.machinery.SourceFileLoader
    vars(main).update(__file__=path, __loader__=loader("__main__", path))
    if sys.version_info < (3, 15):
        vars(main)["__cached__"] = None


def first_on_path(entry: Entry) -> str:
    """What Python puts first in sys.path for it. Empty if nothing."""
    if entry.kind != "module" and _is_archive(path := _path_of(entry)):
        return path
    return "" if getattr(sys.flags, "safe_path", False) else entry.search_path(os.getcwd())


def _path_of(entry: Entry) -> str:
    return os.path.join(os.getcwd(), entry.target)


def _is_archive(path: str) -> bool:
    """Or a folder. Python runs the `__main__` in it."""
    return os.path.isdir(path) or path.endswith((".zip", ".pyz"))


def _execute(entry: Entry) -> None:
    main = vars(sys.modules["__main__"])
    if (path := main.get("__file__")) is None:
        # What the interpreter itself calls for -m: it runs in the existing __main__.
        run_as_main: Any = vars(runpy)["_run_module_as_main"]
        run_as_main(entry.target if entry.kind == "module" else "__main__", entry.kind == "module")
    elif path.endswith(".pyc"):
        exec(main["__loader__"].get_code("__main__"), main)
    else:
        exec(compile(main["__loader__"].get_data(path), path, "exec", dont_inherit=True), main)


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
            if not step.tb_frame.f_code.co_filename.startswith((PACKAGE + "worker", PACKAGE + "template")):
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
        text = _clipped(fold_frames(text), _LONGEST_TRACEBACK)
    return ScriptEnded(rank, code, messages, text, watch.last_progress(error), _seldom_passes(chain))


def _has_exit_work(own_handlers: int) -> bool:
    threads = [each for each in threading.enumerate() if not each.daemon]
    multiprocessing = sys.modules.get("multiprocessing")
    children = [each for each in multiprocessing.active_children() if not each.daemon] if multiprocessing else []
    return atexit._ncallbacks() > own_handlers or len(threads) > 1 or bool(children)


def _seldom_passes(chain: list[BaseException]) -> bool:
    error = chain[-1]
    if any(type(each).__name__ in _HYDRAS_REFUSALS for each in chain):
        return True
    if isinstance(error, SyntaxError):  # parsing data can raise one too
        return os.path.isfile(error.filename or "")
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_refusal = isinstance(error, ValueError) or getattr(error, "code", None) == 2
    # argparse may call an error method of the script's. Most of the others also run the script itself.
    is_parsers = "argparse" in modules or any(map(_PARSERS.fullmatch, modules[-1:]))
    return isinstance(error, ImportError) or (is_refusal and is_parsers)


def _clipped(text: str, most: int) -> str:
    """Short enough for one datagram, even if every character needs an escape."""
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"


def inject_watch(order: WatchOrder, entry: Entry, environ: MutableMapping[str, str]) -> None:
    """Before the wrapper is executed."""
    if not environ.get("PYTHONPATH") and gives_a_default_path([entry.target, *entry.arguments]):
        return
    environ[_WATCH_VARIABLE] = codec.dumps(order)
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_INJECTED, environ.get("PYTHONPATH")]))


def start_injected_watch() -> None:
    """In each Python process that imports torch. The node works out which of them is the rank."""
    is_helper = "--multiprocessing-fork" in sys.orig_argv  # such as a DataLoader's process
    if not is_helper and threading.current_thread() is threading.main_thread():
        order = codec.load(WatchOrder, codec.parse(os.environ[_WATCH_VARIABLE].encode()))
        Watch(order, is_behind_wrapper=True).start()
        treat_output_as_files()


def gives_a_default_path(words: list[str]) -> bool:
    """Whether the wrapper sets PYTHONPATH only if it is empty. Ours would then cost the script its modules."""
    scripts = [word for word in words[:3] if os.path.isfile(word) and os.path.getsize(word) < _MOST_SCRIPT_BYTES]
    return any(map(_DEFAULT_PATH.search, [*words, *map(linux.read, scripts)]))


def loaded_since_our_start() -> set[str]:
    """The top-level modules that a fresh interpreter would have yet to look for on its search path."""
    names = list(sys.modules)
    later = (name for name in names[names.index("forgelaunch") + 1 :] if "." not in name)
    return {name for name in later if getattr(getattr(sys.modules[name], "__spec__", None), "has_location", False)}


def hidden_by(folder: str, names: Iterable[str]) -> dict[str, str]:
    """Of these loaded modules, those in whose place a script in `folder` would get a file of the user's."""
    found = {name: importlib.machinery.PathFinder.find_spec(name, [folder]) for name in names if folder}
    paths = {name: spec.origin for name, spec in found.items() if spec and spec.origin}
    return {name: path for name, path in paths.items() if path != sys.modules[name].__file__}


def forget_hidden(folder: str) -> None:
    """So that the script gets its own secrets.py, say, though we have imported Python's."""
    hidden = hidden_by(folder, loaded_since_our_start())
    for name in [name for name in sys.modules if name.partition(".")[0] in hidden] if hidden else ():
        del sys.modules[name]
