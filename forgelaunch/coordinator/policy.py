"""What an ending means, and what happens next. Pure; docs/architecture.md has the state diagram."""

import enum
from dataclasses import dataclass, replace

from forgelaunch.coordinator.ending import Cause, Ending
from forgelaunch.diagnosis import failures
from forgelaunch.diagnosis.goodput import Stretch
from forgelaunch.protocol.fault import Fault, FaultKind, Scope, unique
from forgelaunch.protocol.report import PREEMPTED, Status
from forgelaunch.text import count

NOT_IN_SLURM = Fault(FaultKind.REQUEUE, "The job cannot be requeued: this is not a SLURM job.")
_HARDWARE = (FaultKind.GPU, FaultKind.INFINIBAND)
_STATUSES = {
    Cause.FINISHED: Status.OK,
    Cause.FAILED: Status.FAILED,
    Cause.HUNG: Status.HUNG,
    Cause.UNHEALTHY: Status.UNHEALTHY,
    Cause.NEW_NODE: Status.INTERRUPTED,
    Cause.INTERRUPTED: Status.INTERRUPTED,
}


class Preemption(enum.Enum):
    NONE = enum.auto()
    SIGNALLED = enum.auto()
    """SIGUSR1 or SIGUSR2 came outside a scheduler, where scripts use them for other things."""
    WARNED = enum.auto()
    """One came under a scheduler, or with --requeue."""
    OUT_OF_TIME = enum.auto()
    """After that warning, the scheduler's time limit has struck a job that has --requeue."""


@dataclass(frozen=True, kw_only=True)
class Members:
    least: int
    most: int
    active: frozenset[str]
    """The nodes that had the attempt's ranks; none if there were too few for an attempt."""
    lost: frozenset[str] = frozenset()
    """Those of them that can take no part in another."""
    spares: int = 0
    """How many other nodes are usable."""
    newcomers: frozenset[str] = frozenset()
    """Those of `active` that an elastic job has just taken in, and on which the script has yet to start."""
    more_may_come: bool = False
    hosts: frozenset[str] = frozenset()
    """All that the job has had, whether or not they took part."""


@dataclass(frozen=True, kw_only=True)
class Budget:
    max_restarts: int = 0
    restarts: int = 0
    give_up_after: int | None = None
    futile_attempts: int = 0
    """How many in a row got no further than those before them."""
    furthest_step: int = 0
    last_steps: int = 0
    last_error: str = ""
    """The `lasting_error` of the attempt before."""
    script_starts: int = 0
    requeue: bool = False
    max_requeues: int = 0
    requeues: int | None = None
    """None outside a scheduler."""
    requeued_for: tuple[Fault, ...] = ()
    """The faults of the job's last run, if that was requeued before its script had started."""


@dataclass(frozen=True)
class Outcome:
    status: Status
    exit_code: int
    faults: tuple[Fault, ...] = ()


@dataclass(frozen=True)
class Finish:
    outcome: Outcome
    note: str = ""
    warning: Fault | None = None


@dataclass(frozen=True)
class Requeue:
    outcome: Outcome
    exclude: tuple[str, ...] = ()


@dataclass(frozen=True)
class Restart:
    """The same nodes try again, which uses up a restart."""


@dataclass(frozen=True)
class Replace:
    """Go on without the nodes that `faults` rule out."""

    faults: tuple[Fault, ...]
    uses_restart: bool = False


@dataclass(frozen=True)
class Regroup:
    """Start again with a node that has come."""


Decision = Finish | Requeue | Restart | Replace | Regroup


def outcome_of(ending: Ending, budget: Budget, preemption: Preemption) -> Outcome:
    if _is_preempted(ending, budget, preemption):
        return Outcome(Status.PREEMPTED, PREEMPTED)
    if ending.cause is Cause.FINISHED and ending.exit_code:
        return Outcome(Status.UNHEALTHY, ending.exit_code, ending.faults)
    return Outcome(_STATUSES[ending.cause], ending.exit_code, ending.faults)


def decide(ending: Ending, members: Members, budget: Budget, preemption: Preemption) -> Decision:
    outcome = outcome_of(ending, budget, preemption)
    if outcome.status is Status.PREEMPTED:
        cancelled = ending.stop_signal and preemption is not Preemption.OUT_OF_TIME
        return _requeue(outcome, budget) if budget.requeue and not cancelled else Finish(outcome)
    if ending.cause is Cause.FINISHED or ending.stop_signal:
        return Finish(outcome)
    if ending.cause is Cause.NEW_NODE:
        return Regroup()

    has_restart = budget.script_starts > 0 and budget.restarts < budget.max_restarts and bool(members.active)
    if without_newcomers := _without_newcomers(ending, members):
        return without_newcomers
    if ending.unhealable:
        return Finish(outcome, "not restarting: a restart would fail in the same way" if has_restart else "")
    if ending.lasting_error and ending.lasting_error == budget.last_error:
        return Finish(outcome, "not restarting: the same error has come twice" if has_restart else "")
    if preemption is Preemption.WARNED:
        return _give_up(outcome, members, budget, "not restarting: the job is being preempted" if has_restart else "")

    node_faults = tuple(fault for fault in ending.faults if fault.scope is Scope.NODE)
    bad_nodes = members.lost | members.active.intersection(_excluded(node_faults))
    enough_remain = len(members.active - bad_nodes) + members.spares >= members.least
    is_elastic = members.least < members.most
    if bad_nodes and enough_remain:
        return Replace(node_faults)
    # A restart would run on the same broken hardware.
    if any(fault.kind in _HARDWARE for fault in node_faults) and budget.script_starts:
        elsewhere = _give_up(outcome, members, budget)
        if isinstance(elsewhere, Requeue):
            return elsewhere
    if has_restart and not members.lost:
        return _restart_unless_futile(outcome, budget)
    if bad_nodes and members.more_may_come and (is_elastic or has_restart):
        return Replace(node_faults, uses_restart=not is_elastic)
    return _give_up(outcome, members, budget)


def _restart_unless_futile(outcome: Outcome, budget: Budget) -> Restart | Finish:
    if budget.give_up_after and budget.futile_attempts >= budget.give_up_after:
        return Finish(outcome, f"not restarting: {count(budget.futile_attempts, 'attempt')} in a row got no further")
    return Restart()


def _is_preempted(ending: Ending, budget: Budget, preemption: Preemption) -> bool:
    if ending.cause is Cause.NOTICE:
        return True
    if preemption is Preemption.NONE or any(map(failures.is_bug, ending.faults)):
        return False
    if ending.cause is Cause.INTERRUPTED:  # scancel also interrupts, and is no preemption
        return preemption is Preemption.OUT_OF_TIME
    if not budget.script_starts:
        return False
    script_says_so = ending.exit_code == PREEMPTED
    return script_says_so or budget.requeue


def _without_newcomers(ending: Ending, members: Members) -> Replace | None:
    """The job ran without them, so a check that fails with them and rules out nobody must not end it."""
    earlier = members.active - members.lost - members.newcomers
    unexplained = [fault for fault in ending.faults if fault.scope is not Scope.NODE]
    if not (members.newcomers and unexplained and len(earlier) >= members.least):
        return None
    return Replace(tuple(fault.avoided_without(sorted(members.newcomers)) for fault in unexplained))


def _give_up(outcome: Outcome, members: Members, budget: Budget, note: str = "") -> Finish | Requeue:
    """Another allocation may have better nodes."""
    exclude = _excluded(outcome.faults)
    others = (fault for fault in outcome.faults if fault.hosts and not fault.exclude)
    if not (budget.requeue and outcome.status in (Status.UNHEALTHY, Status.FAILED) and exclude) or any(others):
        return Finish(outcome, note)
    unaffected = members.hosts.difference(exclude)
    is_one_fault = len(_likeness(outcome.faults)) == 1
    if len(members.hosts) > 1 and not unaffected and is_one_fault:
        return _not_requeued(outcome, "every node has the fault, so other nodes would have it too")
    # What only the launcher's host can reach spares that one, and a job of one node has no other to compare with.
    all_absent = all(fault.kind == FaultKind.ABSENT for fault in outcome.faults)
    is_general = not unaffected or (len(unaffected) == 1 and (len(exclude) > 1 or all_absent))
    if is_general and not budget.script_starts and _likeness(outcome.faults) == _likeness(budget.requeued_for):
        return _not_requeued(outcome, "it failed in the same way on other nodes")
    return _requeue(outcome, budget, exclude)


def _likeness(faults: tuple[Fault, ...]) -> set[tuple[str, str]]:
    """Equal for the same faults on other hosts, however many."""
    return {(fault.kind, fault.fix) for fault in faults}


def _requeue(outcome: Outcome, budget: Budget, exclude: tuple[str, ...] = ()) -> Finish | Requeue:
    if budget.requeues is None:
        return Finish(outcome, warning=NOT_IN_SLURM)
    if budget.requeues >= budget.max_requeues:
        why = f"it has been requeued {budget.requeues} times, and --max-requeues is {budget.max_requeues}"
        return _not_requeued(outcome, why)
    return Requeue(Outcome(Status.PREEMPTED, PREEMPTED, outcome.faults), exclude)


def _not_requeued(outcome: Outcome, why: str) -> Finish:
    return Finish(outcome, warning=Fault(FaultKind.REQUEUE, f"The job is not requeued: {why}."))


def _excluded(faults: tuple[Fault, ...]) -> tuple[str, ...]:
    return unique(host for fault in faults for host in fault.exclude)


def budget_after(budget: Budget, stretch: Stretch | None, renew_after_s: float | None) -> Budget:
    """`stretch` is None if the script took no step."""
    is_futile = stretch is None or not _got_further(stretch, budget)
    budget = replace(budget, futile_attempts=budget.futile_attempts + 1 if is_futile else 0)
    if stretch is None:
        return budget
    was_healthy = renew_after_s is not None and stretch.ended - stretch.began >= renew_after_s and not is_futile
    return replace(
        budget,
        restarts=0 if was_healthy else budget.restarts,
        last_steps=stretch.steps,
        furthest_step=max(budget.furthest_step, _reached(stretch)),
    )


def _got_further(stretch: Stretch, budget: Budget) -> bool:
    """Without a count that the optimizer has restored, only failing after as many steps as before is a standstill.

    A count that begins at 0 says nothing, since a checkpoint may hold only the weights.
    """
    if stretch.resumed_from:
        return _reached(stretch) > budget.furthest_step
    return stretch.steps != budget.last_steps


def _reached(stretch: Stretch) -> int:
    return (stretch.resumed_from or 0) + stretch.steps
