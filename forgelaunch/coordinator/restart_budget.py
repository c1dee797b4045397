"""What an attempt's progress does to the budget of restarts. Pure."""

from dataclasses import replace

from forgelaunch.coordinator.policy import Budget
from forgelaunch.pace.goodput import Stretch


def after_attempt(budget: Budget, stretch: Stretch | None, renew_after_s: float | None) -> Budget:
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
