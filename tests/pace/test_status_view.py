import os
from unittest import mock

from forgelaunch.cli import drawing, status_view
from forgelaunch.diagnosis.evidence import Progress, Snapshot
from forgelaunch.runs.report import Performance, RankPerformance, Report, Status


def test_a_thousand_ranks_fit_one_screen_with_the_slow_one_on_it():
    hosts = [f"gpu-node-{rank // 8:03d}" for rank in range(1000)]
    waits = [0.02 if rank == 777 else 0.2 for rank in range(1000)]
    paces = tuple(RankPerformance(r, hosts[r], 90, 0.2, 1 - waits[r], waits[r], 0) for r in range(1000))
    waiting = Progress(waiting="all_reduce", groups={"0": 9})
    ranks = tuple(Snapshot(r, hosts[r], "running", waiting, "", 3_999_999, 100, 9000 << 20) for r in range(1000))
    performance = Performance(steps=90, goodput=0.9, recent_step_seconds=(0.1, 0.2), ranks=paces)
    with mock.patch.object(drawing, "width", lambda _: 80), mock.patch.dict(os.environ, NO_COLOR="1"):
        now = Report(status=Status.RUNNING, ranks=ranks, performance=performance)
        lines = drawing.render(1, *status_view.described(now, stacks=False)).decode().splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert ["777", "gpu-node-097", "3999999", "in", "all_reduce", "98%", "2%", "0%"] in [
        line.split()[:8] for line in lines
    ]
    assert "step 90, 0.2 s a step, goodput 90%  ▅█" in lines
