"""What `ps` shows of the template and its forks. The job's interpreter may lack setproctitle, and then shows none."""

import contextlib
import os
import sys

from forgelaunch import linux

ROOM = " " * 1024
"""The template's last argument. A title can be only as long as the arguments that it is written over."""


def of_rank(what: str, rank: int) -> list[str]:
    return [what, f"(forgelaunch rank {rank})"]


def show(words: list[str]) -> None:
    """The template makes the first call, while its variables are unchanged: setproctitle finds its way by them."""
    with contextlib.suppress(ImportError):
        import setproctitle

        name, given = setproctitle.getthreadtitle(), os.environ.get("SPT_NOENV")
        os.environ["SPT_NOENV"] = "1"  # or /proc would no longer show the variables
        setproctitle.setproctitle(" ".join([sys.executable, "-u", *words]))
        setproctitle.setthreadtitle(name)  # by which pgrep and top still know it as Python
        linux.set_variable("SPT_NOENV", given)
