"""Draws the README's pictures from real runs. Needs root and chromium."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
import termios
from pathlib import Path

from playwright.sync_api import sync_playwright
from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

sys.path.append(str(Path(__file__).absolute().parents[1] / "benchmarks"))
from benchkit import FORGELAUNCH, workspace
from lab.labkit import Lab

COMMAND = ["probe", "--hostfile", "hostfile"]
COLUMNS = 80
DOCS = Path(__file__).absolute().parents[1] / "docs"
SLOW_AND_LEAKY = """\
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, is_first = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer, kept = torch.optim.AdamW(model.parameters()), []
if not is_first:
    model.load_state_dict(torch.load("state.pt"))
def augment_batch():
    time.sleep(0.1)
    kept.append(torch.ones(1 << 18))
for step in range(100 if is_first else 450):
    time.sleep(0.3)
    if rank == 5 and not is_first:
        augment_batch()
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
if rank == 0:
    torch.save(model.state_dict(), "state.pt")
dist.barrier()
if is_first and rank == 2:
    raise OSError("a shard cannot be read")
dist.barrier()
dist.destroy_process_group()
"""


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


def draw_report(target: Path) -> None:
    """The HTML report of a job whose rank 5 is slow and leaks, and which has restarted once."""
    with workspace(), Lab(1) as lab:
        Path("train.py").write_text(SLOW_AND_LEAKY)
        flags = ["--name=llama", "--nproc-per-node=8", "--max-restarts=1", "--skip-check=cpus"]
        subprocess.run([*lab.on("node01"), FORGELAUNCH, "run", *flags, "train.py"], check=True)
        subprocess.run([FORGELAUNCH, "report", "--output=report.html"], check=True)
        with sync_playwright() as playwright:
            offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
            tab = browser.new_page(viewport={"width": 960, "height": 1040})
            tab.goto(Path("report.html").absolute().as_uri())
            tab.screenshot(path=target)


def draw_probe(target: Path) -> None:
    """The screen of a probe of four lab hosts, with one link cut."""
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
    draw_probe(DOCS / "verdict.svg")
    draw_report(DOCS / "report.png")
