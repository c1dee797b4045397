"""A launcher for distributed PyTorch. Training code wants `forgelaunch.dist`."""

from forgelaunch.errors import JobFailed

__all__ = ["JobFailed", "launch"]
__version__ = "0.1.0"

TYPE_CHECKING = False  # importing typing would cost more than all the rest
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any


def launch(function: "Callable[..., Any]", args: "Iterable[Any]" = (), **settings: "Any") -> "list[Any]":
    """Call `function(*args)` on every worker, and return each rank's value, in the order of the ranks.

    `settings` are those of `forgelaunch run`, such as `nproc_per_node=2`. Raises JobFailed.
    """
    from forgelaunch.cli import function as command

    return command.launch(function, tuple(args), settings)
