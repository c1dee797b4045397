"""The checks before an attempt, with scripted nodes."""

import signal

import pytest
from scripted import attempts, blamed

from forgelaunch.protocol.fault import FaultKind, about_host


def test_measuring_is_no_attempt_of_its_own_and_an_early_notice_does_not_end_it(world):
    job = world(2, min_bandwidth=1.0).launch()
    job.notice(signal.SIGUSR1)
    job.trains().finishes()
    assert (attempts(job), job.measured) == ([("ok", "n0 n1")], {"n0", "n1"})


def test_a_torchrun_that_starts_no_workers_is_named(world):
    job = world(2)
    job.nodes[1].starts_workers = False
    assert blamed(job.launch().ends()) == [("torchrun", ("n1",))]


@pytest.mark.parametrize("no_health", [False, True])
def test_a_failed_link_check_ends_a_job_soon_but_only_if_the_all_reduce_fails_too(world, no_health):
    cut, spurious = world(3, no_health=no_health), world(3, no_health=no_health)
    cut.nodes[1].link = spurious.nodes[1].link = "dropped"
    began = cut.now
    assert [each.hosts for each in cut.launch().ends().outcome.faults] == [("n1",)]
    assert cut.now - began < 6
    spurious.gates_pass_bad_links = True
    assert spurious.launch().trains().finishes().outcome.exit_code == 0
    assert (attempts(spurious), [each.hosts for each in spurious.report.warnings]) == ([("ok", "n0 n1 n2")], [("n1",)])


def test_a_restart_whose_health_check_fails_uses_the_next_restart(world):
    job = world(2, max_restarts=2).launch().trains()
    job.nodes[0].gate_failures = 2
    job.nodes[1].raises()
    job.trains().finishes()
    assert [each.status for each in job.report.attempts] == ["failed", "unhealthy", "ok"]
    assert [each.restarts for each in job.events_named("restart")] == [1, 2]


def test_a_template_that_dies_before_a_restart_is_started_once_more(world):
    job = world(1, max_restarts=1).launch().trains()
    job.nodes[0].refusal = about_host(FaultKind.TEMPLATE, "n0", "has no template.")
    job.nodes[0].raises()
    assert job.trains().finishes().outcome.exit_code == 0
