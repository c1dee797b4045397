"""The budget of restarts and the limit on a stall, where they know of progress."""

import pytest

from forgelaunch.coordinator import policy
from forgelaunch.coordinator.hang_watch import HangLimit
from forgelaunch.coordinator.policy import Budget
from forgelaunch.diagnosis.goodput import Stretch
from forgelaunch.settings.schema import Settings


def stretch(steps, resumed_from=None, seconds=10):
    return Stretch(steps=steps, step_s=1, began=0, ended=seconds, resumed_from=resumed_from)


@pytest.mark.parametrize(
    ("attempts", "futile"),
    [
        ([None, None], 2),
        ([stretch(50), stretch(50), stretch(50)], 2),
        ([stretch(50), stretch(10), stretch(10)], 1),
        ([stretch(50, 0), stretch(50, 50), stretch(50, 100)], 0),
        ([stretch(57, 0), stretch(7, 50), stretch(3, 50)], 2),
        ([None, None, stretch(1)], 0),
        ([stretch(500, 0), stretch(300, 0), stretch(200, 0)], 0),
        ([stretch(5, 0), stretch(5, 0)], 1),
    ],
    ids=[
        "no step",
        "from scratch",
        "resumed, unknown whence",
        "onward",
        "from one checkpoint",
        "at last",
        "from weights alone",
        "from scratch, with Adam",
    ],
)
def test_attempts_that_get_no_further_are_counted_in_a_row(attempts, futile):
    budget = Budget()
    for each in attempts:
        budget = policy.budget_after(budget, each, None)
    assert budget.futile_attempts == futile


@pytest.mark.parametrize(("seconds", "renew_after", "used"), [(3600, None, 3), (3599, 3600, 3), (3600, 3600, 0)])
def test_a_healthy_stretch_renews_the_budget_only_on_request(seconds, renew_after, used):
    budget = Budget(max_restarts=3, restarts=3)
    assert policy.budget_after(budget, stretch(9, seconds=seconds), renew_after).restarts == used


def test_the_automatic_limit_grows_with_the_pauses_that_have_ended():
    limit = HangLimit(Settings(hang_timeout="auto"))
    assert (limit.seconds(has_stepped=False), limit.seconds(has_stepped=True)) == (None, 600)
    limit.note_pause(400)
    assert limit.seconds(has_stepped=True) == 600
    limit.note_pause(0)
    assert limit.seconds(has_stepped=True) == 2000
