"""Spares, and the hosts that they replace, with scripted nodes."""

import pytest
from scripted import NEVER, SCHEDULER, attempts, no_script

from forgelaunch.coordinator.policy import Requeue
from forgelaunch.protocol import orders
from forgelaunch.protocol.fault import FaultKind, about_host, host_fault


def test_a_spare_is_measured_and_asked_about_its_gpus_when_it_comes_in(world):
    job = world(3, spares=1, min_bandwidth=1.0).launch().trains()
    assert job.measured == {"n0", "n1"}
    job.nodes[0].is_killed()
    job.trains().finishes()
    assert (attempts(job)[-1], job.measured) == (("ok", "n2 n1"), {"n0", "n1", "n2"})
    assert job.nodes[2].orders.count(orders.Prepare()) == 2


@pytest.mark.parametrize(
    "script",
    [
        {"prepare_s": NEVER},
        {"refusal": no_script("n1")},
        {"refusal": about_host(FaultKind.TEMPLATE, "n1", "has no template.")},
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
    job.nodes[1].suspicion = host_fault(FaultKind.GPU, "n1", "has no GPU that torch sees.")
    job.launch().trains().nodes[1].raises(error)
    job.wait(20).finishes()
    assert (attempts(job)[-1][1], job.report.warnings[0].hosts) == (last, ("n1",))


def test_a_lost_host_with_no_spare_is_left_out_of_the_requeued_job(world):
    job = world(2, requeue=True, scheduler=SCHEDULER).launch().trains()
    job.nodes[0].is_killed()
    job.wait(0.01).nodes[1].raises("OSError: no shard")
    decision = job.ends()
    assert (type(decision), decision.exclude, decision.outcome.exit_code) == (Requeue, ("n0",), 75)
