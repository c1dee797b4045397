"""What the benchmarks share."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).absolute().parents[1] / "tests"))  # the benchmarks borrow the tests' `lab`

BIN = Path(sys.executable).parent
FORGELAUNCH, TORCHRUN = str(BIN / "forgelaunch"), str(BIN / "torchrun")


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """A folder to run in, which also takes the runs' logs and temporary files."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        undo.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        os.environ.update(
            XDG_STATE_HOME=folder, XDG_CACHE_HOME=folder, TMPDIR=folder, PATH=f"{BIN}:{os.environ['PATH']}"
        )
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        yield Path(folder)


def start(*command: str, **options) -> subprocess.Popen:
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, **{**quiet, **options})


def family(process: subprocess.Popen) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def kill(process: subprocess.Popen) -> None:
    for each in family(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


def stamps(name: str, count: int, processes: Sequence[subprocess.Popen], seconds: float = 300) -> list[float]:
    """The times that `count` ranks have written to the files `name.RANK`, which are then removed."""
    deadline = time.monotonic() + seconds
    while len(paths := [path for path in Path().glob(f"{name}.[0-9]*") if path.stat().st_size]) < count:
        if time.monotonic() > deadline or any(process.poll() for process in processes):
            raise RuntimeError(f"{processes[0].args} did not get as far as {name}")
        time.sleep(0.05)
    times = [float(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    return times


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
