"""The policy alone, over every combination of ending, members, budget and preemption."""

import itertools

from forgelaunch.coordinator import policy
from forgelaunch.coordinator.ending import Cause, Ending
from forgelaunch.coordinator.policy import Budget, Finish, Members, Preemption, Replace, Requeue, Restart
from forgelaunch.protocol.fault import Fault, FaultKind, host_fault, lost

ERROR = Fault(FaultKind.ERROR, "Rank 1 on b raised ValueError", hosts=("b",), ranks=(1,))
EXIT = Fault(FaultKind.EXIT, "Rank 1 on b exited with status 75.", hosts=("b",), ranks=(1,))
LOST = lost("a", "the connection closed")
ENDINGS = [
    {"cause": Cause.FINISHED},
    {"cause": Cause.NEW_NODE},
    {"cause": Cause.FAILED, "exit_code": 1, "faults": (ERROR,)},
    {"cause": Cause.FAILED, "exit_code": 1, "faults": (ERROR,), "unhealable": True},
    {"cause": Cause.FAILED, "exit_code": 1, "faults": (ERROR, LOST)},
    {"cause": Cause.FAILED, "exit_code": 75, "faults": (EXIT,)},
    {"cause": Cause.HUNG, "exit_code": 124, "faults": (Fault(FaultKind.HANG, "It stands still."),)},
    {"cause": Cause.UNHEALTHY, "exit_code": 69, "faults": (LOST,)},
]


def situations():
    endings = [Ending(**each) for each in ENDINGS]
    endings += [Ending(**each, stop_signal=15) for each in ENDINGS if each["cause"] is not Cause.NEW_NODE]
    endings.append(Ending(cause=Cause.INTERRUPTED, exit_code=143, stop_signal=15))
    for ending, spares, restarts, requeue, requeues, preemption in itertools.product(
        endings, [0, 1], [0, 2], [False, True], [None, 0, 10], Preemption
    ):
        if preemption is not Preemption.OUT_OF_TIME or (ending.stop_signal and requeue):
            gone = frozenset("a" if LOST in ending.faults else "")
            members = Members(least=2, most=2, active=frozenset("ab"), lost=gone, spares=spares)
            budget = Budget(
                max_restarts=2, restarts=restarts, script_starts=1, requeue=requeue, max_requeues=10, requeues=requeues
            )
            yield ending, members, budget, preemption, policy.decide(ending, members, budget, preemption)


def test_the_status_is_0_only_if_every_rank_finished():
    for ending, *_, decision in situations():
        if isinstance(decision, Finish | Requeue) and decision.outcome.exit_code == 0:
            assert ending.cause is Cause.FINISHED


def test_a_job_that_was_told_to_stop_is_never_started_again_unless_its_time_ran_out():
    for ending, _, _, preemption, decision in situations():
        if ending.stop_signal and preemption is not Preemption.OUT_OF_TIME:
            assert isinstance(decision, Finish)


def test_a_spare_or_a_restart_is_used_whenever_it_would_help_and_only_then():
    for ending, members, budget, preemption, decision in situations():
        curable = ending.faults and not ending.unhealable and not ending.stop_signal
        wanted = preemption is Preemption.NONE or (preemption is Preemption.SIGNALLED and not budget.requeue)
        if curable and wanted and (preemption is Preemption.NONE or ending.exit_code != 75):
            if LOST in ending.faults:
                assert isinstance(decision, Replace) == bool(members.spares)
            else:
                assert isinstance(decision, Restart) == (budget.restarts < budget.max_restarts)


def test_a_requeue_needs_the_flag_a_scheduler_and_no_bug():
    requeued = [each for each in situations() if isinstance(each[-1], Requeue)]
    assert {(budget.requeue, budget.requeues) for _, _, budget, _, _ in requeued} == {(True, 0)}
    assert not any(ERROR in ending.faults for ending, *_ in requeued)
    assert {decision.exclude for *_, decision in requeued} == {(), ("a",)}


def test_the_first_cause_is_kept_unless_the_job_was_preempted():
    for ending, *_, decision in situations():
        if isinstance(decision, Finish) and decision.outcome.status != "preempted":
            assert decision.outcome.faults == ending.faults


def test_nodes_are_not_excluded_for_a_fault_that_others_would_have_too():
    def decide(hosts, faults, before=()):
        members = Members(least=len(hosts), most=len(hosts), active=frozenset(), hosts=frozenset(hosts))
        budget = Budget(requeue=True, max_requeues=10, requeues=1, requeued_for=before)
        ending = Ending(cause=Cause.UNHEALTHY, exit_code=69, faults=faults)
        return type(policy.decide(ending, members, budget, Preemption.NONE))

    def fault(kind, host):
        return host_fault(kind, host, "is unfit.")

    gpu_a, gpu_b, gpu_c = (fault(FaultKind.GPU, host) for host in "abc")
    assert decide("ab", (gpu_a, fault(FaultKind.LOST, "b"))) is Requeue
    assert decide("abc", (gpu_b, gpu_c), (gpu_a,)) is Finish
    absent_b, absent_c = (fault(FaultKind.ABSENT, host) for host in "bc")
    assert [decide("ab", (gpu_a, gpu_b)), decide("a", (gpu_a,), (gpu_c,)), decide("ab", (absent_b,), (absent_c,))] == [
        Finish
    ] * 3
    assert [decide("a", (gpu_a,)), decide("a", (gpu_a,), (absent_c,)), decide("ab", (gpu_a,), (gpu_c,))] == [
        Requeue
    ] * 3
