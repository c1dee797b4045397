import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgelaunch.diagnosis import goodput
from forgelaunch.protocol.pace import RankPace, Shares
from forgelaunch.worker import periods
from forgelaunch.worker.periods import Collective, GroupUse


def issued(kinds_of_step):
    return [Collective(kind, step + n / 1000) for step in range(30) for n, kind in enumerate(kinds_of_step(step))]


@pytest.mark.parametrize(
    ("kinds_of_step", "collectives"),
    [
        (lambda step: "a", 1),
        (lambda step: "abc", 3),
        (lambda step: "a" * 8, 8),
        (lambda step: "ab" * 12 + "c", 25),
        (lambda step: "a" + "L" * (step % 10 == 9), 1.1),
    ],
    ids=["one", "three", "identical layers", "layers and a loss", "logging"],
)
def test_a_step_is_found_in_the_collectives(kinds_of_step, collectives):
    assert periods.find_period(issued(kinds_of_step)).collectives == pytest.approx(collectives)


def test_collectives_that_never_repeat_have_no_period():
    assert periods.find_period(issued(lambda step: [step])) is None
    assert periods.find_period([]) is None


def test_only_a_steps_longest_collective_counts_as_its_wait():
    timed = [Collective("a", step + at, seconds) for step in range(5) for at, seconds in ((0.5, 0.2), (0.7, 0.15))]
    assert periods.gpu_wait_share(timed, range(6)) == 0.2
    assert periods.gpu_wait_share(issued(lambda step: "a"), range(6)) is None


WORLD, COPIES, STAGES = GroupUse("0", 8, 100, False), GroupUse("1/0+2", 2, 100, False), GroupUse("2/0+4", 4, 400, True)


@pytest.mark.parametrize(
    ("groups", "on_gpu", "role"),
    [
        ([WORLD, COPIES], False, "0:2"),
        ([GroupUse("0", 8, 3, False), COPIES], True, "1/0+2:2"),
        ([WORLD, STAGES], False, ""),
        ([WORLD, STAGES, COPIES], False, "1/0+2:2"),
        ([WORLD, STAGES, COPIES], True, ""),
    ],
)
def test_a_pipelines_stages_have_different_roles(groups, on_gpu, role):
    assert periods.role_of(groups, 100, 2, on_gpu=on_gpu) == role


def test_the_time_of_all_attempts_is_accounted_for():
    pace = RankPace(rank=0, steps=100, step_s=0.2, stepping_s=29.8, since_last_step_s=1, overall=Shares(input=0.1))
    stretches = [goodput.stretch([pace], 36), goodput.stretch([pace], 80)]
    assert goodput.goodput(stretches, 80) == 0.5
    losses = {"start": 5, "restarts": 14, "input": 5.96, "waiting": 0, "pauses": 20, "end": 1}
    assert goodput.losses(stretches, 80) == pytest.approx(losses)


@given(st.floats(0.01, 10), st.lists(st.floats(0.04, 0.12), min_size=2, max_size=64), st.booleans())
def test_ranks_read_their_recorders_at_the_same_steps_however_their_costs_differ(step_s, costs, is_timed):
    steps, reads = round(7200 / step_s), {}
    for cost_s in costs:
        step = 4
        while step <= steps:
            reads[step] = max(reads.get(step, 0), cost_s)
            step = periods.next_read(step, step_s, cost_s, is_timed=is_timed)
    assert len(reads) > 1
    assert sum(reads.values()) / 7200 < 0.001 * max(costs) / min(costs) + 0.0001


def test_time_at_a_breakpoint_is_no_long_step():
    lost = goodput.losses([goodput.Stretch(steps=10, step_s=1, began=5, ended=45)], 45, debugging_s=23)
    assert (lost["debugger"], lost["pauses"]) == (23, 7)
