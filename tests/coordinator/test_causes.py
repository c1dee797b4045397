"""Combinations of faults, signals and newcomers, with scripted nodes."""

import signal
from types import SimpleNamespace

import pytest
from scripted import NEVER

from forgelaunch.control import orders, updates
from forgelaunch.coordinator import stalls
from forgelaunch.coordinator.policy import Requeue
from forgelaunch.diagnosis import failures, hangs
from forgelaunch.diagnosis.fault import FaultKind, about_host, has, host_fault, host_refusal

SCHEDULER = SimpleNamespace(requeues=0)


def attempts(world):
    return [(each.status, " ".join(each.hosts)) for each in world.report.attempts]


def blamed(decision):
    return [(fault.kind, fault.hosts) for fault in decision.outcome.faults]


def no_script(name):
    return host_refusal(name, has("no script train.py."))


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


def test_measuring_is_no_attempt_of_its_own_and_an_early_notice_does_not_end_it(world):
    job = world(2, min_bandwidth=1.0).launch()
    job.notice(signal.SIGUSR1)
    job.trains().finishes()
    assert (attempts(job), job.measured) == ([("ok", "n0 n1")], {"n0", "n1"})


def test_a_spare_is_measured_and_asked_about_its_gpus_when_it_comes_in(world):
    job = world(3, spares=1, min_bandwidth=1.0).launch().trains()
    assert job.measured == {"n0", "n1"}
    job.nodes[0].is_killed()
    job.trains().finishes()
    assert (attempts(job)[-1], job.measured) == (("ok", "n2 n1"), {"n0", "n1", "n2"})
    assert job.nodes[2].orders.count(orders.Prepare()) == 2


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


def test_a_torchrun_that_starts_no_workers_is_named(world):
    job = world(2)
    job.nodes[1].starts_workers = False
    assert blamed(job.launch().ends()) == [("torchrun", ("n1",))]


def test_a_node_that_is_slow_to_answer_is_not_lost_and_the_hang_is_restarted(world):
    job = world(2, hang_timeout=4, max_restarts=3).launch().trains()
    job.nodes[0].stalled, job.nodes[1].inspect_s = True, 10
    job.trains().finishes()
    assert attempts(job) == [("hung", "n0 n1"), ("ok", "n0 n1")]
    assert (job.report.attempts[0].fault.kind, job.report.attempts[0].fault.hosts) == ("hang", ("n0",))


@pytest.mark.parametrize(("pause_s", "status"), [(24, "ok"), (29, "ok"), (37, "hung")])
def test_a_very_large_job_is_examined_early_but_ended_only_at_its_limit(world, monkeypatch, pause_s, status):
    monkeypatch.setattr(stalls, "_RANKS_A_LOOK", 1)
    job = world(8, hang_timeout=30).launch().trains()
    job.nodes[5].stalled = True
    assert orders.Inspect(thorough=True) in job.wait(23).nodes[0].orders
    job.wait(pause_s - 23).nodes[5].stalled = False
    assert job.wait(60).finishes().outcome.status == status


@pytest.mark.parametrize(("change", "status"), [({"ticks": 999}, "ok"), ({"doing": "compiling"}, "ok"), ({}, "hung")])
def test_what_a_rank_does_between_an_early_examination_and_the_limit_counts_out_of_turn(
    world, monkeypatch, change, status
):
    monkeypatch.setattr(stalls, "_RANKS_A_LOOK", 1)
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


def test_answers_that_keep_coming_are_awaited_past_the_deadline_and_a_straggler_is_not(world):
    job, answers = world(6).launch().trains(), {}
    for node, delay in zip(job.nodes, (0, 2.5, 3.2, 3.9, 4.6, 9), strict=True):
        node.inspect_s = delay

    async def ask():
        asked = dict.fromkeys(job.cluster.roster.nodes, orders.Inspect(False))
        answers.update(await job.cluster.connections.ask(asked, 3, wait_for_silent=False))

    job.keep(ask())
    job.wait(7)
    assert [node.name for node in answers] == ["n0", "n1", "n2", "n3", "n4"]


def test_a_late_reply_does_not_answer_the_next_request(world):
    job = world(1).launch().trains()
    node, answers = job.nodes[0], []

    async def ask_twice():
        for delay in (4, 2):
            node.inspect_s, node.ticks = delay, 100 * delay
            asked = {job.cluster.roster.nodes[0]: orders.Inspect(False)}
            answers.append(await job.cluster.connections.ask(asked, 3, wait_for_silent=False))

    job.keep(ask_twice())
    job.wait(10)
    assert answers[0] == {}
    assert [reply.snapshots[0].progress.ticks for reply in answers[1].values()] == [201]


@pytest.mark.parametrize(
    "script", [{"refusal": no_script("n1")}, {"link": "dropped"}, {"prepare_s": NEVER}], ids=["script", "link", "torch"]
)
def test_a_bad_newcomer_neither_stops_an_elastic_job_nor_keeps_a_good_one_out(world, script):
    job = world(1, least=1, most=3, elastic=True).launch().trains()
    bad = job.newcomer(**script)
    assert job.wait(30).report.attempts == ()
    assert any(isinstance(order, orders.Finish) for order in bad.orders) == ("prepare_s" not in script)
    job.newcomer()
    job.trains().finishes()
    assert attempts(job) == [("interrupted", "n0"), ("ok", "n0 n2")]


def test_an_elastic_job_goes_on_without_a_newcomer_whose_torchrun_fails(world):
    job = world(1, least=1, most=2, elastic=True).launch().trains()
    job.newcomer(starts_workers=False)
    job.trains().finishes()
    assert attempts(job) == [("interrupted", "n0"), ("unhealthy", "n0 n1"), ("ok", "n0")]


@pytest.mark.parametrize(
    "script",
    [
        {"prepare_s": NEVER},
        {"refusal": no_script("n1")},
        {"refusal": about_host(FaultKind.TEMPLATE, "n1", has("no template."))},
        {"link": "dropped"},
        {"down": True},
    ],
    ids=["torch", "script", "template", "link", "absent"],
)
def test_a_bad_spare_neither_holds_the_job_up_nor_ends_it(world, script):
    job = world(2, spares=1)
    vars(job.nodes[1]).update(script)
    began = job.now
    job.launch().trains()
    assert job.now - began < 15
    assert job.finishes().outcome.exit_code == 0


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


def test_a_host_that_was_dropped_for_its_links_does_not_excuse_a_later_newcomers(world):
    job = world(3, least=2, most=4, elastic=True)
    job.nodes[1].link = "dropped"
    job.launch().trains()
    before = attempts(job)
    job.newcomer(link="dropped")
    assert attempts(job.wait(30)) == before


def test_a_spare_replaces_a_host_whose_links_are_really_cut(world):
    job = world(4, spares=1)
    job.nodes[1].link = "dropped"
    job.launch().trains().finishes()
    assert attempts(job)[-1] == ("ok", "n0 n3 n2")


@pytest.mark.parametrize(
    ("error", "last"), [("RuntimeError: No CUDA GPUs are available", "n0 n2"), ("CUDA out of memory", "n0 n1")]
)
def test_gpus_that_torch_cannot_see_are_held_against_a_host_once_the_script_misses_them(world, error, last):
    job = world(3, spares=1)
    job.nodes[1].suspicion = host_fault(FaultKind.GPU, "n1", has("no GPU that torch sees."))
    job.launch().trains().nodes[1].raises(error)
    job.wait(20).finishes()
    assert (attempts(job)[-1][1], job.report.warnings[0].hosts) == (last, ("n1",))


def test_a_notice_that_reached_no_rank_is_no_preemption(world):
    job = world(1, max_restarts=1, scheduler=SCHEDULER).launch()
    job.notice(signal.SIGUSR1)
    job.trains().nodes[0].raises()
    assert job.trains().finishes().outcome.exit_code == 0


def test_a_restart_whose_gate_fails_uses_the_next_restart(world):
    job = world(2, max_restarts=2).launch().trains()
    job.nodes[0].gate_failures = 2
    job.nodes[1].raises()
    job.trains().finishes()
    assert [each.status for each in job.report.attempts] == ["failed", "unhealthy", "ok"]
    assert [each.restarts for each in job.events_named("restart")] == [1, 2]


@pytest.mark.parametrize(("scheduler", "statuses"), [(None, ["failed", "ok"]), (SCHEDULER, ["failed"])])
def test_a_notice_is_a_preemption_only_under_a_scheduler(world, scheduler, statuses):
    job = world(1, max_restarts=1, scheduler=scheduler).launch().trains()
    job.notice(signal.SIGUSR1)
    job.wait(5).nodes[0].raises()
    job.wait(10).finishes()
    assert [each.status for each in job.report.attempts] == statuses


def test_a_lost_host_with_no_spare_is_left_out_of_the_requeued_job(world):
    job = world(2, requeue=True, scheduler=SCHEDULER).launch().trains()
    job.nodes[0].is_killed()
    job.wait(0.01).nodes[1].raises("OSError: no shard")
    decision = job.ends()
    assert (type(decision), decision.exclude, decision.outcome.exit_code) == (Requeue, ("n0",), 75)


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


def test_a_template_that_dies_before_a_restart_is_started_once_more(world):
    job = world(1, max_restarts=1).launch().trains()
    job.nodes[0].refusal = about_host(FaultKind.TEMPLATE, "n0", has("no template."))
    job.nodes[0].raises()
    assert job.trains().finishes().outcome.exit_code == 0


def test_ctrl_c_during_a_restarts_checks_keeps_the_cause(world):
    job = world(1, max_restarts=1).launch().trains()
    job.nodes[0].prepare_s = 20
    job.nodes[0].raises()
    job.wait(10).signal(signal.SIGINT)
    assert (job.ends().outcome.exit_code, blamed(job.ends())) == (130, [("error", ("n0",))])
