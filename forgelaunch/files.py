"""Where files are, and how one is replaced. Standard library only."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_XDG_DEFAULTS = {"CONFIG": "~/.config", "CACHE": "~/.cache", "STATE": "~/.local/state"}


def user_folder(kind: Literal["CONFIG", "CACHE", "STATE"], environ: Mapping[str, str] = os.environ) -> Path:
    """forgelaunch's own, within the XDG folder of that kind. The standard says to ignore a relative path."""
    chosen = environ.get(f"XDG_{kind}_HOME", "")
    return Path(chosen if os.path.isabs(chosen) else os.path.expanduser(_XDG_DEFAULTS[kind])) / "forgelaunch"


def is_installed(path: str) -> bool:
    """Whether it is, or is within, a site-packages or a dist-packages folder."""
    return "-packages/" in f"{path}/"


def is_standard(path: str) -> bool:
    """Whether it is in the standard library, whose folder may hold site-packages too."""
    return path.startswith(_STANDARD_LIBRARY) and not is_installed(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` in one step, so that no reader sees half of it."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
