"""Signals and notices beside other events, with scripted nodes."""

import signal

import pytest
from scripted import SCHEDULER, blamed

from forgelaunch.protocol import updates


@pytest.mark.parametrize("after_s", [0.01, 0.5, 5])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_after_a_crash_keeps_the_cause_and_starts_no_restart(world, number, after_s):
    job = world(2, max_restarts=3).launch().trains()
    job.nodes[0].stop_s = 20
    job.nodes[1].raises()
    job.wait(after_s).signal(number)
    assert (blamed(job.ends()), len(job.report.attempts)) == ([("error", ("n1",))], 1)


def test_ranks_that_die_of_the_schedulers_own_signal_are_not_blamed(world):
    job = world(2).launch().trains()
    job.nodes[1].exits(-signal.SIGTERM)
    job.wait(0.05)
    for node in job.nodes:
        node.send(updates.Signalled(signal.SIGTERM))
    outcome = job.ends().outcome
    assert (outcome.status, outcome.exit_code, outcome.faults, job.report.warnings) == ("interrupted", 143, (), ())


def test_a_notice_that_reached_no_rank_is_no_preemption(world):
    job = world(1, max_restarts=1, scheduler=SCHEDULER).launch()
    job.notice(signal.SIGUSR1)
    job.trains().nodes[0].raises()
    assert job.trains().finishes().outcome.exit_code == 0


@pytest.mark.parametrize(("scheduler", "statuses"), [(None, ["failed", "ok"]), (SCHEDULER, ["failed"])])
def test_a_notice_is_a_preemption_only_under_a_scheduler(world, scheduler, statuses):
    job = world(1, max_restarts=1, scheduler=scheduler).launch().trains()
    job.notice(signal.SIGUSR1)
    job.wait(5).nodes[0].raises()
    job.wait(10).finishes()
    assert [each.status for each in job.report.attempts] == statuses


def test_ctrl_c_during_a_restarts_checks_keeps_the_cause(world):
    job = world(1, max_restarts=1).launch().trains()
    job.nodes[0].prepare_s = 20
    job.nodes[0].raises()
    job.wait(10).signal(signal.SIGINT)
    assert (job.ends().outcome.exit_code, blamed(job.ends())) == (130, [("error", ("n0",))])
