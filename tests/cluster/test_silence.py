"""When a silent node is lost, and when it is not. The time-outs are the defaults."""

import signal

import pytest

from forgelaunch.protocol import updates


def warned(job):
    return [(each.kind, each.hosts) for each in job.report.warnings]


@pytest.mark.parametrize("hang_timeout", [None, 2])
def test_a_frozen_supervisor_is_named_after_15_seconds_and_the_job_goes_on(world, hang_timeout):
    job = world(2, hang_timeout=hang_timeout, orphan_timeout=100).launch().trains()
    job.nodes[1].freezes()
    assert warned(job.wait(13)) == []
    assert warned(job.wait(3)) == [("silent", ("n1",))]
    job.wait(200).nodes[1].thaws()
    assert job.finishes().outcome.exit_code == 0


def test_a_host_is_lost_once_it_is_silent_and_the_job_has_stood_still_for_a_minute(world):
    job = world(2).launch().trains()
    job.nodes[1].goes_dark()
    assert not job.wait(58).is_over
    assert job.wait(8).is_over
    assert [(fault.kind, fault.hosts) for fault in job.ends().outcome.faults] == [("lost", ("n1",))]


def test_a_blip_of_40_seconds_passes(world):
    job = world(2).launch().trains()
    job.nodes[1].goes_dark()
    job.wait(40).nodes[1].down = False
    job.nodes[1].thaws()
    assert job.wait(100).finishes().outcome.exit_code == 0


@pytest.mark.parametrize(("resumes_after_s", "code"), [(100, 0), (300, 69)])
def test_a_host_that_can_be_reached_again_gets_the_time_that_tcp_needs(world, resumes_after_s, code):
    job = world(2).launch().trains()
    node = job.nodes[1]
    node.goes_dark()
    job.wait(50)
    node.down, node.stalled, node.echoes = False, True, True
    job.wait(resumes_after_s - 50)
    node.stalled = False
    node.thaws()
    assert job.wait(5).finishes().outcome.exit_code == code


@pytest.mark.parametrize("size", [1, 3])
def test_a_launcher_that_hears_no_node_waits_and_then_blames_none(world, size):
    job = world(size, hang_timeout=2, orphan_timeout=300).launch().trains()
    for node in job.nodes:
        node.freezes()
    assert not job.wait(295).is_over
    assert job.wait(10).is_over
    assert [(fault.kind, fault.hosts, fault.exclude) for fault in job.ends().outcome.faults] == [("launcher", (), ())]


def test_a_node_that_gave_up_on_the_launcher_is_not_blamed(world):
    job = world(2).launch().trains()
    job.nodes[1].send(updates.Orphaned())
    job.nodes[1].exits(-signal.SIGTERM, stopped=True)
    assert [(fault.kind, fault.hosts) for fault in job.ends().outcome.faults] == [("launcher", ())]


def test_suspended_nodes_are_waited_for_however_long_it_takes(world):
    job = world(2, orphan_timeout=30).launch().trains()
    for node in job.nodes:
        node.send(updates.Suspended())
        node.freezes()
    job.wait(200)
    for node in job.nodes:
        node.thaws()
    assert (job.finishes().outcome.exit_code, warned(job)) == (0, [])


def test_silence_during_the_checks_runs_no_deadline_down(world):
    job = world(2, init_timeout=5, join_timeout=5)
    job.nodes[1].prepare_s = 1
    job.launch().wait(0.5).nodes[1].freezes()
    job.wait(45).nodes[1].thaws()
    assert job.trains().finishes().outcome.exit_code == 0


def test_ctrl_c_does_not_wait_for_silent_nodes(world):
    job = world(2).launch().trains()
    for node in job.nodes:
        node.freezes()
    job.signal(signal.SIGINT)
    assert job.wait(8).is_over
    assert (job.ends().outcome.exit_code, job.ends().outcome.faults) == (130, ())


def test_a_reader_that_pauses_is_no_hang(world):
    job = world(2, hang_timeout=3).launch().trains()
    job.nodes[0].stalled = job.nodes[0].reader_paused = True
    assert (job.wait(200).is_over, warned(job)) == (False, [])
    job.nodes[0].reader_paused = False
    assert job.ends().outcome.status == "hung"


def test_a_silence_that_the_job_outlived_does_not_displace_a_later_crash(world):
    job = world(2).launch().trains()
    job.nodes[1].freezes()
    job.wait(100).nodes[0].raises()
    outcome = job.ends().outcome
    assert (outcome.exit_code, [fault.kind for fault in outcome.faults]) == (1, ["error", "lost"])


def test_a_checkpoint_on_a_host_that_is_heard_is_not_held_against_a_silent_one(world):
    job = world(3).launch().trains()
    job.nodes[2].freezes()
    job.nodes[0].stalled = True
    job.wait(100).nodes[0].stalled = False
    job.nodes[2].thaws()
    assert job.finishes().outcome.exit_code == 0


@pytest.mark.parametrize(("dark", "kind", "host"), [(False, "hang", "n0"), (True, "lost", "n2")])
def test_at_the_hang_timeout_a_silent_node_is_named_only_if_nothing_else_explains_it(world, dark, kind, host):
    job = world(3, hang_timeout=5).launch().trains()
    job.nodes[2].freezes()
    job.nodes[2].down, job.nodes[0].stalled = dark, not dark
    job.wait(15).nodes[2].thaws()
    assert [(fault.kind, fault.hosts) for fault in job.ends().outcome.faults] == [(kind, (host,))]
