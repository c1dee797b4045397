"""Draws docs/verdict.svg: the screen of a real run on four lab hosts, with one link cut. Needs root."""

import contextlib
import io
import os
import subprocess
import sys
import termios
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

sys.path.append(str(Path(__file__).absolute().parents[1] / "benchmarks"))
from benchkit import FORGELAUNCH, workspace
from lab.labkit import Lab

COMMAND = ["probe", "--hostfile", "hostfile"]
COLUMNS = 80


def screen_of(command: list[str]) -> str:
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (40, COLUMNS))
    environ = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs, env=environ):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    # Of a line that was redrawn, only the last state stays on the screen.
    return "\n".join(line.rpartition("\r\x1b[K")[2] for line in shown.decode().split("\r\n")).rstrip()


def main() -> None:
    target = Path(__file__).absolute().parents[1] / "docs/verdict.svg"
    with workspace(), Lab(4) as lab:
        Path("hostfile").write_text("node[01-04]\n")
        lab.do("cut", "node02", "node03")
        screen = screen_of([*lab.on("login"), FORGELAUNCH, *COMMAND])
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text(f"$ forgelaunch {' '.join(COMMAND)}", "bold"), Text.from_ansi(screen), sep="\n")
    start, end = CONSOLE_SVG_FORMAT.index("@font-face"), CONSOLE_SVG_FORMAT.index(".{unique_id}-matrix")
    without_web_fonts = CONSOLE_SVG_FORMAT[:start] + CONSOLE_SVG_FORMAT[end:]
    console.save_svg(
        str(target), title="", code_format=without_web_fonts.replace("<svg ", '<svg xml:space="preserve" ')
    )


if __name__ == "__main__":
    main()
