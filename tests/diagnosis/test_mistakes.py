"""Which differences between ranks are a mistake, and which have an innocent explanation."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgelaunch.diagnosis import checkpoints, data, learning, replicas
from forgelaunch.diagnosis.mistakes import Divergence, Judge
from forgelaunch.protocol.training import Epoch, Habits, NotFinite, Observation, Outset, Part, Trained, WeightCheck
from forgelaunch.worker.training.losses import Losses
from forgelaunch.worker.training.weights import LONGEST_PERIOD, is_due

HOSTS = dict.fromkeys(range(4), "node01")
APART = [1, 2, 3, 4]


def checks(basis, steps=1, *, weights=APART, gradients=APART, losses=APART, moved=(1,) * 4, habits=None, **more):
    """Of four ranks that began equal."""
    part = Part("key", basis, 0, previous=9, start=9, copies=4, may_be_own=more.pop("may_be_own", False))
    return {
        rank: WeightCheck(
            optimizer="a:1",
            steps=steps,
            step=steps,
            parts=(replace(part, weights=weights[rank], gradients=gradients[rank], moved=moved[rank]),),
            habits=Habits(losses[rank], **habits or {}),
            **more,
        )
        for rank in HOSTS
    }


def findings(judge, by_rank, **options):
    for rank, check in by_rank.items():
        judge.take(Observation(rank, check=check), 0)
    return judge.findings(0, **options)


@given(st.lists(st.integers(1, 3), min_size=4, max_size=4))
def test_under_ddp_the_ranks_outside_the_one_largest_side_are_named(weights):
    found = replicas.splits(checks("ddp", weights=weights, gradients=[7] * 4))
    largest = [each for each in set(weights) if weights.count(each) == max(map(weights.count, weights))]
    odd = [rank for rank in HOSTS if [weights[rank]] != largest]
    assert [split.odd_ranks() for split in found] == ([odd] if odd else [])


@pytest.mark.parametrize(
    "innocent",
    [
        {"may_be_own": True},
        {"losses": [5, 5, 6, 6]},
        {"losses": [0, 0, 0, 4]},
        {"in_world": False},
        {"habits": {"splits_model": True}},
        {"habits": {"rewrites_weights": True}},
    ],
)
def test_parameters_that_no_wrapper_holds_may_part_for_a_reason(innocent):
    assert replicas.splits(checks("single"))
    assert not replicas.splits(checks("single", **innocent))


def test_gpus_that_work_out_one_gradient_may_round_it_differently():
    redundant = {"gradients": [7] * 4, "losses": [5] * 4, "on_gpu": True}
    assert not replicas.splits(checks("mesh", **redundant, moved=(1, 1, 1, 1.001)))
    assert replicas.splits(checks("mesh", **redundant, moved=(1, 1, 1, 1.1)))
    assert replicas.splits(checks("mesh", **redundant | {"losses": APART}))


@pytest.mark.parametrize(("habits", "step"), [({}, 16), ({"may_average_weights": True}, 1152)])
def test_ranks_that_step_apart_get_time_to_average_their_weights(habits, step):
    judge, due = Judge(HOSTS, None), (each for each in range(1, 2000) if is_due(each, is_small=False))
    assert next(each for each in due if findings(judge, checks("ddp", each, habits=habits))) == step


def test_a_suspicion_that_lasts_to_the_end_is_told_once():
    judge = Judge(HOSTS, None)
    assert findings(judge, checks("ddp")) == []
    assert [type(each) for each in judge.findings(math.inf, has_finished=True)] == [Divergence]
    assert findings(judge, checks("ddp", 50), has_finished=True) == []


def test_weights_that_are_nan_explain_why_they_differ():
    judge = Judge(HOSTS, None)
    judge.take(Observation(1, not_finite=NotFinite(3, 3, parameter="w")), 0)
    assert findings(judge, checks("ddp", gradients=[7] * 4)) == []  # the other ranks may yet speak
    assert [each.kind for each in judge.findings(math.inf, has_finished=True)] == ["not-finite"]


@given(st.integers(0, 10**7))
def test_checks_are_never_far_apart_and_a_small_model_has_those_of_a_large_one(step):
    assert any(is_due(each, is_small=False) for each in range(step, step + LONGEST_PERIOD))
    assert is_due(step, is_small=True) >= is_due(step, is_small=False)


@pytest.mark.parametrize(
    ("losses", "is_told"),
    [([1.0, *[math.inf] * 20, 1.0], False), ([math.nan, 1.0] * 40, False), ([1.0, *[math.nan] * 16], True)],
)
def test_a_loss_is_told_of_only_if_it_stays_so(losses, is_told):
    told = []
    watch = Losses(told.append)
    for step, loss in enumerate(losses, 1):
        watch.take(loss, step, "train.py:7")
    assert told == [NotFinite(17, 2, "train.py:7")] * is_told


def test_the_rank_whose_loss_went_first_is_the_culprit():
    found = {rank: NotFinite(7, 6 if rank == 2 else 7, parameter="w") for rank in HOSTS}
    assert learning.not_finite(found, HOSTS).ranks == (2,)


@pytest.mark.parametrize(
    ("stillness", "is_told"), [("no-gradients", True), ("scheduled-zero-rate", False), ("", False)]
)
def test_a_schedule_may_rest_at_zero(stillness, is_told):
    assert bool(learning.not_trained(checks("ddp", 16, stillness=stillness), HOSTS, is_last=False)) == is_told


@pytest.mark.parametrize(
    ("shards", "seeds", "overlap"), [(4, [0, 0, 0, 1], True), (2, [0, 0, 1, 1], False), (2, [0, 1, 2, 3], True)]
)
def test_groups_of_ranks_may_shuffle_with_seeds_of_their_own(shards, seeds, overlap):
    first = Epoch(loader="a", number=1, order=1, shards=shards)
    epochs = {rank: replace(first, shard=rank % shards, seed=seeds[rank]) for rank in HOSTS}
    assert bool(data.overlapping_shards(epochs, HOSTS)) == overlap


def test_a_trial_pass_may_have_the_first_epochs_order():
    epoch = Epoch(loader="a", number=1, order=1)
    assert not data.same_order({0: [epoch, epoch]}, HOSTS, is_last=True)
    assert data.same_order({0: [epoch, epoch, epoch]}, HOSTS, is_last=False)


@pytest.mark.parametrize("has_saved", [False, True])
def test_a_job_that_had_resumed_begins_at_the_same_place_until_it_saves(has_saved):
    outset = Outset(weights=5, writes=2, has_loaded=True, resumed_from=100)
    earlier = Trained(outsets=(outset,), has_trained=True, has_saved=has_saved)
    assert bool(checkpoints.began_again(earlier, {0: outset}, HOSTS)) == has_saved


@pytest.mark.parametrize(("weights", "step", "is_told"), [(5, 100, True), (6, 100, False), (5, 1, False)])
def test_an_optimizer_that_resumes_without_its_weights_is_named(weights, step, is_told):
    earlier = Trained(outsets=(Outset(5, 2, False, 0),), has_trained=True, has_saved=True)
    found = checkpoints.began_again(earlier, {0: Outset(weights, 2, True, step)}, HOSTS)
    assert bool(found and "but not its weights" in found.summary) == is_told
