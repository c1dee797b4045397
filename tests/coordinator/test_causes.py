"""Which of several faults is the cause of an ending, with scripted nodes."""

import pytest
from scripted import NEVER, attempts, blamed

from forgelaunch.diagnosis import failures, hangs


@pytest.mark.parametrize("error", ["RuntimeError: cannot fetch shard from n0", "Connection closed by peer"])
@pytest.mark.parametrize("spares", [0, 1])
def test_a_lost_host_is_the_cause_whatever_its_peers_then_raise(world, error, spares):
    job = world(2 + spares, spares=spares, max_restarts=3).launch().trains()
    job.nodes[0].goes_dark()
    job.nodes[1].raises(error)
    job.trains().finishes() if spares else job.ends()
    assert attempts(job) == [("unhealthy", "n0 n1"), *[("ok", "n2 n1")] * spares]
    assert (job.report.attempts[0].fault.kind, job.report.attempts[0].fault.hosts) == ("lost", ("n0",))


def test_a_host_that_is_lost_after_a_crash_does_not_erase_it(world):
    job = world(2).launch().trains()
    job.nodes[0].stop_s = 20
    job.nodes[1].raises()
    job.wait(5).nodes[0].is_killed()
    decision = job.ends()
    assert (decision.outcome.exit_code, blamed(decision)) == (1, [("error", ("n1",)), ("lost", ("n0",))])


def test_a_failing_ranks_peers_are_left_alone_while_its_exit_handlers_run(world):
    job = world(2).launch().trains()
    job.nodes[1].raises(exit_after_s=20)
    assert job.wait(19).nodes[0].running
    assert not job.wait(2).nodes[0].running
    assert blamed(job.ends()) == [("error", ("n1",))]


def test_an_exit_handler_that_overrules_the_status_saves_the_job(world):
    job = world(2).launch().trains()
    job.nodes[1].raises(exit_after_s=NEVER)
    job.wait(5).nodes[1].exits(0)
    assert job.wait(60).finishes().outcome.exit_code == 0


def test_a_host_whose_ranks_have_finished_is_not_missed(world):
    job = world(2).launch().trains()
    job.nodes[1].exits(0)
    job.wait(1).nodes[1].is_killed()
    assert job.wait(10).finishes().outcome.exit_code == 0
    assert [(each.kind, each.hosts) for each in job.report.warnings] == [("lost", ("n1",))]


@pytest.mark.internal_error
def test_an_error_in_a_diagnosis_costs_only_that(world, monkeypatch):
    monkeypatch.setattr(hangs, "blame", lambda *_: 1 / 0)
    monkeypatch.setattr(failures, "blame", lambda *_: 1 / 0)
    job = world(2, hang_warning=5, max_restarts=1).launch().trains()
    job.nodes[0].stalled = True
    assert len(job.wait(30).training) == 2
    job.nodes[1].raises()
    job.trains()
    assert job.report.attempts[0].fault.ranks == (1,)
    assert {each.kind for each in job.report.warnings} == {"internal"}
