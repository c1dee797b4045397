import os
from unittest import mock

from forgelaunch.cli import drawing, status_view
from forgelaunch.protocol.evidence import Progress, Snapshot
from forgelaunch.protocol.report import Performance, RankPerformance, Report, Status


def test_a_thousand_ranks_fit_one_screen_with_the_slow_one_on_it():
    hosts = [f"gpu-node-{rank // 8:03d}" for rank in range(1000)]
    waits = [0.02 if rank == 777 else 0.2 for rank in range(1000)]
    paces = tuple(RankPerformance(r, hosts[r], 90, 0.2, 1 - waits[r], waits[r], 0) for r in range(1000))
    waiting = Progress(waiting="all_reduce", groups={"0": 9})
    ranks = tuple(Snapshot(r, hosts[r], "running", waiting, "", 3_999_999, 100, 9000 << 20) for r in range(1000))
    performance = Performance(steps=90, goodput=0.9, recent_step_seconds=(0.1, 0.2), ranks=paces)
    now = Report(status=Status.RUNNING, ranks=ranks, performance=performance)
    lines = drawn(*status_view.described(now, stacks=False))
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert ["777", "gpu-node-097", "3999999", "in", "all_reduce", "98%", "2%", "0%"] in [
        line.split()[:8] for line in lines
    ]
    assert "step 90, 0.2 s a step, goodput 90%  ▅█" in lines


def drawn(*parts, columns=80):
    with mock.patch.object(drawing, "width", lambda _: columns), mock.patch.dict(os.environ, NO_COLOR="1"):
        return drawing.render(1, *parts).decode().splitlines()


def test_a_narrow_screen_keeps_a_frames_parts_together_and_drops_carets_that_would_mislead():
    frames = '  File "/my work/a.py", line 623, in f\n    raise ValueError("a bad batch")\n    ^^^^^\n    g()\n    ~^^'
    assert drawn(drawing.plain(frames), columns=30) == [
        '  File "/my work/a.py",',
        "  line 623, in f",
        '    raise ValueError("a bad',
        '    batch")',
        "    g()",
        "    ~^^",
    ]


def test_a_rank_that_has_no_process_yet_shows_no_figures():
    now = Report(status=Status.RUNNING, ranks=(Snapshot(0, "n0", "starting"),))
    rows = [line.split() for line in drawn(*status_view.described(now, stacks=False))]
    assert ["0", "n0", "-", "starting", "0", "-", "-"] in rows


def test_a_long_path_in_a_table_is_broken_between_its_names():
    path = "/".join(f"folder-number-{number}" for number in range(12))
    lines = " ".join(drawn(drawing.table(["run", "what"], [["1", path]]))).split()[3:]
    assert ("".join(lines), [line[-1] for line in lines[:-1]]) == (path, ["/"] * max(1, len(lines) - 1))
