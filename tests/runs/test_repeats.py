"""Holding back the events that would flood a channel."""

from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.protocol.report import Status
from forgelaunch.runs import events
from forgelaunch.runs.hooks import Repeats


def passed(repeats, event, at):
    return repeats.lets_pass(events.Record(time=at, run_id="run", event=event))


def warning(text, host="a"):
    return events.Warned(Fault(FaultKind.GPU, text, hosts=(host,)))


def test_a_warning_that_differs_only_in_its_numbers_waits_ten_minutes():
    repeats = Repeats()
    assert [passed(repeats, warning(f"{at} errors"), at) for at in (0, 1, 599, 601)] == [True, False, False, True]
    assert passed(repeats, warning("1 errors", "b"), 602)


def test_a_flood_of_warnings_hides_neither_a_restart_nor_the_end():
    repeats, restart = Repeats(), events.Restarted("failure", 1, 99, Fault(FaultKind.ERROR, "the same"))
    assert sum(passed(repeats, warning("hot", f"n{host}"), 0) for host in range(1000)) == 10
    assert sum(passed(repeats, restart, at) for at in range(50)) == 3
    assert passed(repeats, events.Ended(status=Status.FAILED, exit_code=1), 50)
    assert repeats.held_back == 990 + 47
