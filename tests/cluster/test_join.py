"""When a host that has yet to arrive is given up."""

import asyncio

import pytest
import scripted

from forgelaunch.cluster import join


@pytest.mark.parametrize(("cut_s", "is_given_up"), [(4, False), (60, True)])
def test_a_host_that_is_slow_to_start_outlasts_a_blip(world, monkeypatch, cut_s, is_given_up):
    job = world(2)
    cut_from = job.now + 2.4

    async def locate(_, place):
        return f"n{place}", 22

    async def reach(address, port):
        await asyncio.sleep(1.2)
        return "dropped" if address == "n1" and job.now < cut_from + cut_s else "ok"

    monkeypatch.setattr(scripted.Starter, "locate", locate)
    monkeypatch.setattr(join, "reach", reach)
    job.nodes[1].down = True
    assert job.launch().wait(15).is_over == is_given_up
    if is_given_up:
        assert job.ends().outcome.faults[0].hosts == ("n1",)
    else:
        job.nodes[1].down = False
        job.keep(job.connect(job.nodes[1], 1))
        assert job.trains().finishes().outcome.exit_code == 0
