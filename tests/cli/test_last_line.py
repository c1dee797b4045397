"""What is said of the pace when a run has ended."""

import pytest

from forgelaunch.cli import verdict
from forgelaunch.protocol.report import Performance, Report, Status

PERFORMANCE = Performance(steps=12, step_seconds=0.5, goodput=0.9, lost_seconds={"start": 17, "input": 2})


@pytest.mark.parametrize(
    ("status", "seconds", "text"),
    [
        (Status.OK, 30, ""),
        (Status.FAILED, 30, "12 steps of 0.5 s"),
        (Status.OK, 600, "12 steps of 0.5 s, goodput 90%; time lost: 17 s before the first step"),
    ],
)
def test_the_pace_is_told_unless_the_run_was_short_and_went_well(status, seconds, text):
    report = Report(status=status, started=1000, ended=1000 + seconds, performance=PERFORMANCE)
    assert (verdict.pace_text(report) if verdict.pace_line(report) else "") == text
