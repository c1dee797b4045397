"""The entry point. It imports late, so that the node is under way before anything else loads."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from forgelaunch.errors import BadInput
from forgelaunch.starters import headstart


def main() -> None:
    for descriptor in (0, 1, 2):  # if one is closed, the next file to be opened would take its place
        if not os.path.lexists(f"/proc/self/fd/{descriptor}"):
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    words = sys.argv[1:]
    if words[:1] in (["run"], ["probe"]) and {"-h", "--help", "--help-all", "--dry-run", "--detach"}.isdisjoint(words):
        headstart.begin()
    with refusing_bad_input():
        _dispatch(words)


@contextlib.contextmanager
def refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        from forgelaunch.cli import drawing

        drawing.refuse(str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        headstart.discard()


def _dispatch(words: list[str]) -> None:
    from forgelaunch.cli import arguments

    if words[:1] == [arguments.AS_TORCHRUN] or (words[:1] == ["wrap"] and words[1:2] not in ([], ["-h"], ["--help"])):
        from forgelaunch.cli import wrap

        (wrap.wrap if words[0] == "wrap" else wrap.run_as_torchrun)(words[1:])
    arguments.refuse_without_command(words)
    script: list[str] = []
    if words[:1] in (["run"], ["probe"], ["config"]):
        line = arguments.split(words[1:])
        # Loading Typer takes a tenth of a warm start, so it is left out where it would have nothing to say.
        if words[0] == "run" and line.understood:
            from forgelaunch.cli import run

            config, dry_run = line.flags.pop("config", None), line.flags.pop("dry_run", False)
            sys.exit(run.run(line.flags, config, line.rest, dry_run=dry_run))
        script = line.rest if words[0] == "run" else []
        words = [words[0], *line.options, *([] if script else line.rest)]
    from forgelaunch.cli.app import app

    app(words, prog_name="forgelaunch", obj=script)
