"""Each warning about the pace, and what it must not be taken for."""

import random
from dataclasses import replace

import pytest
from simulated_ranks import HOSTS, Job

from forgelaunch.diagnosis import slowdown, straggler
from forgelaunch.protocol.pace import PARTS


def only(*ranks, seconds=0.04):
    return lambda rank, step: seconds * (rank in ranks)


def in_turn(seconds):
    return lambda rank, step: seconds * (rank == random.Random(step).randrange(4))


def named(job, profiles=None):
    return straggler.warning(job.paces, profiles or job.profiles, HOSTS)


@pytest.mark.parametrize("size", [2, 4, 16])
@pytest.mark.parametrize("step_s", [0.06, 0.2, 1.0])
def test_a_rank_that_is_a_fifth_slower_is_named_with_its_line(size, step_s):
    found = named(Job(size).run(56, only(1, seconds=step_s / 5), step_s=step_s, transfer_s=0.001))
    assert (found.kind, found.ranks, found.hosts, found.exclude) == ("straggler", (1,), ("node01",), ())
    assert found.summary.startswith("Rank 1 on node01 holds the job back by ")
    assert 16 <= int(found.summary.partition("by ")[2][:2]) <= 24
    assert "it spends the extra time in augment_batch (train.py:41)." in found.summary


def test_all_ranks_of_a_slow_host_are_named():
    assert named(Job().run(55, only(2, 3))).ranks == (2, 3)


@pytest.mark.parametrize(
    "scenario",
    [
        lambda job: job.run(120),
        lambda job: job.run(120, only(1, seconds=0.012)),
        lambda job: job.run(120, in_turn(0.1)),
        lambda job: job.run(120, transfer_s=0.2),
        lambda job: job.run(40, only(1)),
        lambda job: job.run(30).run(30, only(1, seconds=0.1)),
        lambda job: job.run(120, lambda rank, step: 2 * (rank == 0 and step % 15 == 0)),
        lambda job: job.run(120, only(1), starved=[0.2, 0.35, 0.2, 0.2]),
    ],
    ids=["jitter", "6%", "uneven data", "slow link", "too soon", "a spell", "checkpoints", "loaded cores"],
)
def test_these_are_no_straggler(scenario):
    assert named(scenario(Job())) is None


def test_only_ranks_of_one_role_are_compared():
    assert named(Job(roles=["a", "b", "a", "b"]).run(55, only(1, 3))) is None
    assert named(Job(roles=[""] * 4).run(55, only(1))) is None
    assert named(Job(roles=["a", "b", "a", "b"]).run(55, only(3))).ranks == (3,)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"state": "input"}, "waiting for its DataLoader"),
        ({"state": "collecting"}, "collecting garbage"),
        ({"starved": [0, 0.16, 0, 0]}, "waiting for a free CPU"),
    ],
)
def test_the_cause_is_told(options, words):
    assert words in named(Job().run(55, only(1), **options)).summary


def test_a_throttled_gpu_is_told_from_the_script():
    job = Job(on_gpu=True).run(55, only(1))
    profiles = job.profiles | {1: replace(job.profiles[1], throttled=("temperature",))}
    assert "has a GPU that is throttled (temperature)" in named(job, profiles).summary


def test_nccls_lagging_counters_alone_name_nobody():
    job, even = Job(on_gpu=True).run(55, only(1)), Job(on_gpu=True).run(55)
    assert straggler.suspect(job.paces, PARTS)
    assert named(job, even.profiles) is None


def test_nccls_timing_names_a_gpu_whose_cpu_looks_like_all_others():
    job = Job(on_gpu=True).run(55)
    paces = [replace(each, gpu_waits=(0.02 if each.rank == 2 else 0.22,) * PARTS) for each in job.paces]
    found = straggler.warning(paces, job.profiles, HOSTS)
    assert "Rank 2 on node02 holds the job back by 25%: it has a GPU that reaches the collectives last" in found.summary


@pytest.mark.parametrize(
    ("extra", "ranks"),
    [
        (only(0, 1, 2, 3, seconds=0.1), ()),
        (only(2, seconds=0.1), (2,)),
        (lambda rank, step: 0.8 * (step % 8 == 0), ()),
        (only(0, 1, 2, 3, seconds=0.02), None),
        (lambda rank, step: 30 * (step == 200), None),
    ],
    ids=["all", "one", "in bursts", "a little", "once"],
)
def test_a_lasting_wait_for_data_is_told(extra, ranks):
    found = slowdown.data_wait_warning(Job().run(100, extra, state="input").paces, HOSTS)
    assert (found and found.ranks) == ranks


def slowdowns(*stages):
    job, history, found = Job(), slowdown.PaceHistory(), []
    for seconds, options in stages:
        until = job.now + seconds
        while job.now < until:
            if each := history.take(slowdown.reading(job.run(2, **options).paces, job.now)):
                suspicion = straggler.suspect(job.paces, straggler.EARLY_PARTS)
                found.append(
                    (each, slowdown.slowdown_warning(each, job.paces, job.profiles.values(), suspicion, HOSTS))
                )
    return found


@pytest.mark.parametrize(
    ("options", "words", "ranks"),
    [
        ({"step_s": 0.3}, "All ranks compute for longer", ()),
        ({"transfer_s": 0.1}, "the network has become slower", ()),
        ({"extra": in_turn(0.1)}, "a different rank in each step", ()),
        ({"extra": in_turn(0.1), "state": "collecting"}, "garbage collector", ()),
        ({"extra": only(0, 1, 2, 3, seconds=0.1), "state": "input"}, "waiting for the DataLoader", ()),
        ({"extra": only(3, seconds=0.1)}, "Rank 3 on node02 waits least", (3,)),
    ],
)
def test_a_slowdown_is_told_once_with_its_start_and_its_cause(options, words, ranks):
    ((found, warning),) = slowdowns((20, {}), (130, options))
    assert 20 <= found.since.at <= 28
    assert found.now.at <= 80
    assert (words in warning.summary, warning.ranks) == (True, ranks)


@pytest.mark.parametrize(
    "stages",
    [
        [(30, {"step_s": 0.4}), (100, {})],
        [(30, {}), (30, {"step_s": 0.4}), (60, {})],
        [(30, {}), (1, {"step_s": 100}), (60, {})],
        [(30, {}), (100, {"step_s": 0.22})],
    ],
    ids=["warming up", "a spell", "an evaluation", "10%"],
)
def test_these_are_no_slowdown(stages):
    assert slowdowns(*stages) == []
