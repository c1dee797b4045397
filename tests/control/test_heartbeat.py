from hypothesis import given
from hypothesis import strategies as st

from forgelaunch.control.heartbeat import CounterSchedule, counters_every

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
def test_ranks_that_come_to_rest_are_reported_at_the_next_beat(before, every, turn):
    schedule = CounterSchedule(every, turn)
    due_beats(schedule, before)
    assert due_beats(schedule, ["at rest"] * 2)


def test_ranks_that_stay_at_rest_are_reported_only_in_turn_again():
    assert due_beats(CounterSchedule(16), ["at rest"] * 32) == [1, 15, 31]
