"""Warnings for a model that learns nothing: its weights are not finite, or do not move."""

from collections.abc import Mapping

from forgelaunch.diagnosis.replicas import VERY_PATIENT_STEPS
from forgelaunch.protocol.fault import Fault, FaultKind, about_ranks, who
from forgelaunch.protocol.training import NotFinite, WeightCheck
from forgelaunch.text import count, ranks_text

_STILL_STEPS, _STILL_AT_THE_END = 8, 2
_STILLNESS = {
    "no-gradients": (
        "None of its parameters has a gradient. FSDP or a copy has replaced them, or zero_grad comes before the step.",
        "Make the optimizer between wrapping the model and its first forward pass. Clear gradients after the step.",
    ),
    "zero-rate": ("Its learning rate is 0.", "Set one."),
    "scheduled-zero-rate": ("Its learning rate has stayed at 0.", "Check that the scheduler is stepped."),
    "zero-gradients": ("Its gradients are all 0.", "Clear the gradients after the step, and check the loss."),
}


def not_finite(found: Mapping[int, NotFinite], hosts: Mapping[int, str]) -> Fault:
    """An all-reduce spoils every rank's weights at once. Only a loss that went first tells where it began."""
    spoilt = {rank: each for rank, each in found.items() if each.parameter}
    first = min(spoilt.values(), key=lambda each: each.step, default=None)
    since = {rank: each.loss_step for rank, each in found.items() if each.loss_step is not None}
    began = min(since.values(), default=None)
    if began is None or (first and first.step < began):
        assert first
        ranks = [rank for rank, each in spoilt.items() if each.step == first.step]
        summary = f"The weights of {ranks_text(ranks)} have been NaN or infinite since step {first.step}."
        evidence = f"`{first.parameter}` is one of them. The loss was finite, so it began in the gradients or the step."
        fix = "Look for a gradient such as that of sqrt(0), with torch.autograd.set_detect_anomaly(True)."
        return about_ranks(FaultKind.NOT_FINITE, f"{summary}\n{evidence}", fix, ranks, hosts)
    ranks = sorted(rank for rank, step in since.items() if step == began)
    site = f" ({found[ranks[0]].site})" if found[ranks[0]].site else ""
    summary = f"{who(ranks, hosts)} had a loss of NaN or infinity at step {began}{site}"
    if first:
        summary += f", and the weights have not been finite since.\n`{first.parameter}` is one of them, on "
        summary += f"{ranks_text(spoilt)}."
    else:
        summary += ", and it has stayed so."
    fix = "Look at that step's batch there, and at the learning rate. Go back to a checkpoint from before it."
    return about_ranks(FaultKind.NOT_FINITE, summary, fix, ranks, hosts)


def not_trained(checks: Mapping[int, WeightCheck], hosts: Mapping[int, str], *, is_last: bool) -> Fault | None:
    """A schedule may rest at 0 for a while, and rewards that are all equal give no gradient."""

    def has_lasted(check: WeightCheck) -> bool:
        if check.stillness in ("no-gradients", "zero-rate"):
            return check.steps >= (_STILL_AT_THE_END if is_last else _STILL_STEPS)
        return bool(check.stillness) and check.steps >= (_STILL_STEPS if is_last else VERY_PATIENT_STEPS)

    if not (still := [rank for rank, check in checks.items() if has_lasted(check)]):
        return None
    check = checks[still[0]]
    cause, fix = _STILLNESS[check.stillness]
    summary = f"The optimizer has taken {count(check.steps, 'step')} on {ranks_text(still)}, and no weight has moved."
    return about_ranks(FaultKind.NOT_TRAINED, f"{summary}\n{cause}", fix, still, hosts)
