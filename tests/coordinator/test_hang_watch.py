"""When a job that stands still is examined and ended, with scripted nodes."""

import pytest
from scripted import attempts

from forgelaunch.coordinator import hang_watch
from forgelaunch.protocol import orders


def test_a_node_that_is_slow_to_answer_is_not_lost_and_the_hang_is_restarted(world):
    job = world(2, hang_timeout=4, max_restarts=3).launch().trains()
    job.nodes[0].stalled, job.nodes[1].inspect_s = True, 10
    job.trains().finishes()
    assert attempts(job) == [("hung", "n0 n1"), ("ok", "n0 n1")]
    assert (job.report.attempts[0].fault.kind, job.report.attempts[0].fault.hosts) == ("hang", ("n0",))


@pytest.mark.parametrize(("pause_s", "status"), [(24, "ok"), (29, "ok"), (37, "hung")])
def test_a_very_large_job_is_examined_early_but_ended_only_at_its_limit(world, monkeypatch, pause_s, status):
    monkeypatch.setattr(hang_watch, "_EXAMINED_A_SECOND", 0.5)
    job = world(8, hang_timeout=30).launch().trains()
    job.nodes[5].stalled = True
    assert orders.Inspect(thorough=True) in job.wait(23).nodes[0].orders
    job.wait(pause_s - 23).nodes[5].stalled = False
    assert job.wait(60).finishes().outcome.status == status


@pytest.mark.parametrize(("change", "status"), [({"ticks": 999}, "ok"), ({"doing": "compiling"}, "ok"), ({}, "hung")])
def test_what_a_rank_does_between_an_early_examination_and_the_limit_counts_out_of_turn(
    world, monkeypatch, change, status
):
    monkeypatch.setattr(hang_watch, "_EXAMINED_A_SECOND", 0.5)
    job = world(8, hang_timeout=30).launch().trains()
    job.nodes[5].stalled = True
    vars(job.wait(23).nodes[5]).update(change, has_turn=False)
    vars(job.wait(14).nodes[5]).update(stalled=False, has_turn=True)
    assert job.wait(60).finishes().outcome.status == status


def test_a_job_that_moves_while_it_is_examined_is_not_ended_though_status_saw_the_move_first(world):
    job = world(2, hang_timeout=30).launch().trains()
    job.nodes[1].stalled, job.nodes[0].inspect_s = True, 2.5
    vars(job.wait(10).nodes[1]).update(ticks=999, has_turn=False)
    job.until(lambda: orders.Inspect(thorough=True) in job.nodes[0].orders)
    job.nodes[1].has_turn = True
    job.wait(1.1).job._training.hang_watch.stalls.look()
    job.wait(10).nodes[1].stalled = False
    assert job.wait(60).finishes().outcome.status == "ok"
