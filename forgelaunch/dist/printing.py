"""`print` on one rank, or on all."""

import builtins
import contextlib
import os
import sys
from typing import Any

import torch
import torch.distributed as dist


class _Suppressed:
    """Stands in for `print`."""

    def __init__(self) -> None:
        self.original = builtins.print
        self.__name__ = "print"

    def __call__(self, *values: object, force: bool = False, **options: Any) -> None:
        if force or _rank() == 0:
            self.original(*values, **options)


def suppress_output() -> contextlib.ExitStack:
    """Silence `print` on ranks other than 0, except with `force=True`.

    It takes effect at once, and lasts until `restore_output()` or the end of a `with` around it.
    """
    undo = contextlib.ExitStack()
    if not isinstance(builtins.print, _Suppressed):
        builtins.print = _Suppressed()
        undo.callback(restore_output)
    return undo


def restore_output() -> None:
    if isinstance(current := builtins.print, _Suppressed):
        builtins.print = current.original


def force_print(
    *values: object,
    sep: str | None = " ",
    end: str | None = "\n",
    file: Any = None,
    flush: bool = True,
    force: bool = True,
) -> None:
    """Print on every rank, tagged with the rank and its GPU. `force` is taken only so that it can replace `print`."""
    device = f" cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else ""
    text = (" " if sep is None else sep).join(map(str, values))
    stream = file or sys.stdout
    stream.write(f"[rank {_rank()}{device}] {text}" + ("\n" if end is None else end))  # one write, so ranks don't mix
    if flush:
        stream.flush()


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else int(os.environ.get("RANK", 0))
