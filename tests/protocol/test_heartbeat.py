import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgelaunch.protocol.channel import CounterSchedule, counters_every

POSITIONS = st.lists(st.integers(0, 2), max_size=60)


def due_beats(schedule, positions):
    return [beat for beat, position in enumerate(positions) if schedule.is_due(position)]


@given(POSITIONS)
def test_every_beat_of_a_small_job_carries_the_counters(positions):
    assert due_beats(CounterSchedule(counters_every(1024)), positions) == list(range(len(positions)))


def test_the_nodes_of_a_large_job_that_moves_take_turns():
    every = counters_every(4096 * 8)
    turns = [due_beats(CounterSchedule(every, turn), range(every)) for turn in range(every)]
    assert sorted(turns) == [[beat] for beat in range(32)]


@given(POSITIONS, st.integers(1, 64), st.integers(0, 64))
def test_ranks_that_moved_at_every_beat_are_reported_as_soon_as_they_rest(before, every, turn):
    schedule = CounterSchedule(every, turn)
    due_beats(schedule, [*before, *range(3, 12)])
    assert due_beats(schedule, ["at rest"] * 2)


def test_ranks_that_stay_at_rest_are_reported_only_in_turn_again():
    assert due_beats(CounterSchedule(16), ["at rest"] * 32) == [1, 15, 31]


@pytest.mark.parametrize("step_s", [1.5, 3, 3.3, 7.9])
def test_long_steps_are_reported_in_turn_and_a_hang_among_them_after_one_more_step(step_s):
    schedule = CounterSchedule(1000)
    positions = [int(beat / step_s) for beat in range(400)]
    due_beats(schedule, positions[:100])
    assert due_beats(schedule, positions[100:]) == []
    (reported,) = due_beats(schedule, ["hung"] * 100)
    assert reported <= step_s + 1
