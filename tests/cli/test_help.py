"""What the command line says of itself."""

import pytest

from forgelaunch.cli import arguments
from forgelaunch.settings.schema import OPTIONS, flag


def test_runs_help_fits_a_screen_with_three_examples_and_help_all_has_every_setting(work):
    brief, whole = (work.forgelaunch("run", word).ends(0).out for word in ("--help", "--help-all"))
    assert len(brief.splitlines()) <= 45
    assert brief.count("  forgelaunch run ") == 3
    assert "--help-all" in brief
    assert [name for name in OPTIONS if f"{flag(name)} " not in whole] == []


@pytest.mark.parametrize("name", OPTIONS)
def test_every_setting_has_a_flag(name):
    line = arguments.split([flag(name), "1", "train.py"])
    assert (line.understood, list(line.flags)) == (True, [name])


TAKES_STEPS = """
import time, torch
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
for _ in range(100):
    time.sleep(0.02)
    optimizer.step()
"""


@pytest.mark.compiler
def test_a_short_healthy_run_prints_one_line(work):
    launch = work.run(1, work.write("train.py", TAKES_STEPS)).ends(0)
    assert launch.report["performance"]["steps"]
    (line,) = launch.err.splitlines()
    assert line.startswith("forgelaunch: healthy: gloo all-reduce")


def test_the_one_line_also_says_why_a_start_is_cold(work):
    (line,) = work.run(1, work.write("train.py", "print('hello')")).ends(0).err.splitlines()
    assert line.startswith("forgelaunch: healthy: ")
    assert "; starting cold, because line 1 of train.py" in line
