"""`forgelaunch.launch`: a launcher in a new process, whose script calls the user's function.

The function and its values pass through a folder that is the user's alone.
"""

import codecs
import contextlib
import difflib
import json
import linecache
import marshal
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from forgelaunch import files, linux
from forgelaunch.errors import JobFailed
from forgelaunch.protocol import report
from forgelaunch.protocol.local import FUNCTION_SCRIPT, PACKAGE
from forgelaunch.settings.schema import OPTIONS, Settings
from forgelaunch.text import last_lines, ranks_text

_NOT_FOR_A_FUNCTION = ("detach", "module", "no_python", "run_path")
_LAUNCHER = "import sys; sys.path[:] = sys.argv[3:]; from forgelaunch.cli import function; function.become_launcher()"
_LEFT_BEHIND_S = 30 * 86400
_LOOK_S, _LAST_WORDS = 0.2, 4000


def launch(function: Callable[..., Any], arguments: tuple[Any, ...], settings: Mapping[str, Any]) -> list[Any]:
    if not callable(function):
        raise TypeError(f"launch needs a function, not {type(function).__name__}")
    flags = _flags(settings)
    if re.fullmatch(r"[A-Za-z]\w{0,40}", name := getattr(function, "__name__", ""), re.A):
        flags.setdefault("name", name)
    with _private_folder() as folder:
        report_path = Path(flags.setdefault("report", str(folder / "report.json"))).expanduser()
        with open(folder / "call", "wb") as file:
            _CallPickler(file).dump((function, arguments))
        (folder / "caller.json").write_text(json.dumps({"path": _own_path(), "cells": _cells(), "flags": flags}))
        began, (code, last_words) = time.time(), _run_launcher(folder)
        ended = report.read(report_path)
        if ended is None or (ended.started or began) < began:
            raise JobFailed(last_lines(last_words, 10) or f"the launcher has exited with status {code}", {})
        size = sum(node.workers or 0 for node in ended.nodes if node.role == "active")
        values = [folder / f"value-{rank}" for rank in range(size)]
        os.listdir(folder)  # makes NFS look again
        missing = [rank for rank, path in enumerate(values) if not path.exists()]
        if code or missing:
            raise JobFailed(_verdict(ended, code, missing), json.loads(report.to_json(ended)))
        return [cloudpickle.loads(path.read_bytes()) for path in values]


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle would drop the names of the code's files, without which a verdict has no lines."""

    def reducer_override(self, value: object) -> object:
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def become_launcher() -> NoReturn:
    """In the new process. Its settings are not on its command line, where other users could read them."""
    from forgelaunch.cli import main, run

    folder, caller = sys.argv[1], int(sys.argv[2])
    linux.end_with_parent(caller)
    with main.refusing_bad_input():
        sys.exit(run.run(json.loads(Path(folder, "caller.json").read_text())["flags"], None, [FUNCTION_SCRIPT, folder]))


def _flags(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As the command line would have given them."""
    flags: dict[str, Any] = dict.fromkeys(_NOT_FOR_A_FUNCTION, False)
    for name, value in settings.items():
        if name not in OPTIONS or name in _NOT_FOR_A_FUNCTION:
            close = difflib.get_close_matches(name, OPTIONS.keys() - _NOT_FOR_A_FUNCTION, 1)
            raise TypeError(f"launch has no setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        items = [str(each) for each in (value if isinstance(value, list | tuple) else [value])]
        if value is None or isinstance(getattr(Settings, name, None), bool):
            flags[name] = value
        elif isinstance(value, Mapping):
            flags[name] = [f"{key}={each}" for key, each in value.items()]
        elif OPTIONS[name].kind.many or OPTIONS[name].table:
            flags[name] = items
        else:
            flags[name] = (":" if name in ("nnodes", "launcher_port") else ",").join(items)
    return {name: value for name, value in flags.items() if value is not None}


@contextlib.contextmanager
def _private_folder() -> Iterator[Path]:
    """Beside the runs, which the other hosts usually see. A caller that is killed leaves its folder behind."""
    (root := files.user_folder("STATE") / "calls-1").mkdir(mode=0o700, parents=True, exist_ok=True)
    for old in root.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - old.stat().st_mtime > _LEFT_BEHIND_S:
                shutil.rmtree(old)
    with tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _own_path() -> list[str]:
    """Where the function's module may be. The workers' interpreter has its own library and packages."""
    folders = [os.path.abspath(each) for each in sys.path]
    return [each for each in folders if not (files.is_installed(each) or files.is_standard(each + os.sep))]


def _cells() -> dict[str, list[str]]:
    """The text of a notebook's cells, for tracebacks. They have no file, and so no time of change."""
    return {name: each[2] for name, each in list(linecache.cache.items()) if len(each) == 4 and each[1] is None}


def _run_launcher(folder: Path) -> tuple[int, str]:
    """Its status and its last words. An interrupt stops the job, and is raised once that has ended."""
    command = [sys.executable, "-c", _LAUNCHER, str(folder), str(os.getpid()), os.path.dirname(PACKAGE[:-1])]
    command += [each for each in sys.path if os.path.abspath(each) not in _own_path()]
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, start_new_session=True) as launcher:
        relay, interrupt = _OutputCopy(launcher), None
        while True:
            try:
                relay.run_to_the_end()
                break
            except KeyboardInterrupt as error:
                interrupt = error
                launcher.send_signal(signal.SIGINT)
            except BaseException:
                launcher.terminate()
                raise
    if interrupt:
        raise interrupt
    return launcher.returncode, relay.last_words


class _OutputCopy:
    """A notebook shows what is written to sys.stdout in its cell, and not what goes to the descriptor."""

    def __init__(self, launcher: "subprocess.Popen[bytes]") -> None:
        assert launcher.stdout and launcher.stderr
        decoder = codecs.getincrementaldecoder("utf-8")
        self._launcher = launcher
        self._pipes = {
            launcher.stdout.fileno(): (sys.stdout, decoder("replace")),
            launcher.stderr.fileno(): (sys.stderr, decoder("replace")),
        }
        self.last_words = ""

    def run_to_the_end(self) -> None:
        while self._pipes:
            has_ended, waiting = self._launcher.poll() is not None, select.poll()
            for pipe in self._pipes:
                waiting.register(pipe, select.POLLIN)
            ready = waiting.poll(0 if has_ended else 1000 * _LOOK_S)
            if has_ended and not ready:  # a hook may have left something running that holds the pipe
                break
            for pipe, _ in ready:
                self._copy(pipe)
        self._launcher.wait()

    def _copy(self, pipe: int) -> None:
        stream, decoder = self._pipes[pipe]
        if not (data := os.read(pipe, 1 << 16)):
            del self._pipes[pipe]
        print(text := decoder.decode(data, not data), end="", file=stream, flush=True)
        self.last_words = (self.last_words + text)[-_LAST_WORDS:]


def _verdict(ended: report.Report, code: int, missing: list[int]) -> str:
    if not code:
        return f"The function has not returned on {ranks_text(missing)}, which exited with status 0 instead."
    if fault := ended.fault:
        return "\n".join(filter(None, [fault.summary, fault.detail, fault.fix]))
    return f"The job has ended as {ended.status}, with exit status {code}."
