"""Nodes that come to an elastic job, with scripted nodes."""

import signal

import pytest
from scripted import NEVER, SCHEDULER, attempts, no_script

from forgelaunch.protocol import orders


def test_a_notice_and_then_a_newcomer_do_not_end_an_unfinished_job_with_0(world):
    job = world(1, least=1, most=2, elastic=True).launch().trains()
    job.notice(signal.SIGUSR2)
    job.wait(1).newcomer()
    assert job.trains().finishes().outcome.exit_code == 0
    assert job.finished[1] == {"n0", "n1"}


def test_a_job_that_is_being_preempted_is_not_stopped_for_a_newcomer(world):
    job = world(1, least=1, most=2, elastic=True, scheduler=SCHEDULER).launch().trains()
    job.notice(signal.SIGUSR1)
    job.wait(1).newcomer()
    job.wait(30).finishes()
    assert attempts(job) == [("ok", "n0")]


@pytest.mark.parametrize(
    "script", [{"refusal": no_script("n1")}, {"link": "dropped"}, {"prepare_s": NEVER}], ids=["script", "link", "torch"]
)
def test_a_bad_newcomer_neither_stops_an_elastic_job_nor_keeps_a_good_one_out(world, script):
    job = world(1, least=1, most=3, elastic=True).launch().trains()
    bad = job.newcomer(**script)
    assert job.wait(30).report.attempts == ()
    assert any(isinstance(order, orders.Leave) for order in bad.orders) == ("prepare_s" not in script)
    job.newcomer()
    job.trains().finishes()
    assert attempts(job) == [("interrupted", "n0"), ("ok", "n0 n2")]


def test_an_elastic_job_goes_on_without_a_newcomer_whose_torchrun_fails(world):
    job = world(1, least=1, most=2, elastic=True).launch().trains()
    job.newcomer(starts_workers=False)
    job.trains().finishes()
    assert attempts(job) == [("interrupted", "n0"), ("unhealthy", "n0 n1"), ("ok", "n0")]


def test_a_host_that_was_dropped_for_its_links_does_not_excuse_a_later_newcomers(world):
    job = world(3, least=2, most=4, elastic=True)
    job.nodes[1].link = "dropped"
    job.launch().trains()
    before = attempts(job)
    job.newcomer(link="dropped")
    assert attempts(job.wait(30)) == before


def test_a_node_that_comes_during_the_link_check_is_checked_too(world):
    job = world(2, least=2, most=3, elastic=True)
    job.nodes[0].link_s = 2
    job.launch().wait(1).newcomer()
    job.until(lambda: len(job.training) == 3)
    assert job.wait(2).finishes().outcome.exit_code == 0


@pytest.mark.parametrize("least", [1, 2])
def test_a_host_that_comes_back_at_once_does_not_inherit_its_predecessors_fault(world, least):
    job = world(2, least=least, most=2, elastic=True).launch().trains()
    job.until(lambda: len(job.training) == 2)
    job.nodes[0].stop_s = 10
    job.nodes[1].is_killed()
    job.wait(2).newcomer(name="n1")
    job.trains().finishes()
    assert attempts(job)[-1] == ("ok", "n0 n1")
