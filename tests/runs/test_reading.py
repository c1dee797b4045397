"""Following a log through its rotations, listing runs, and waiting for one's answer."""

from hypothesis import given
from hypothesis import strategies as st

from forgelaunch.cli import status
from forgelaunch.protocol.report import NodeReport, Report, Status
from forgelaunch.runs import asking, logs
from forgelaunch.runs.logs import LogReader
from forgelaunch.runs.paths import RunPaths


@given(st.lists(st.integers(0, 8), max_size=12))
def test_a_reader_that_keeps_up_sees_each_line_once_with_its_time(tmp_path_factory, bursts):
    run = tmp_path_factory.mktemp("run")
    writer, reader = logs.RankLogs(RunPaths(run), 200, 10**6), LogReader(RunPaths(run), 0, 0)
    written, seen = [], []
    for burst in bursts:
        for _ in range(burst):
            written.append((1000 + len(written), b"line %04d\n" % len(written)))
            writer.write(0, 0, written[-1][1], written[-1][0])
        seen += reader.read()
    writer.write(0, 0, b"")
    assert seen == written


def test_a_sweeps_runs_are_listed_by_what_differs():
    common = ("train.py", "--model", "a/long/path/to/a/model", "--epochs", "3")
    runs = [Report(status=Status.OK, command=(*common, "--lr", rate)) for rate in ("0.1", "3")]
    assert status.shortened_commands(runs) == ["train.py ... --lr 0.1", "train.py ... --lr 3"]


def test_a_long_cause_keeps_its_beginning_even_without_spaces():
    assert status.shortened_cause("Rank 3 failed: OSError: /" + "data/" * 99).startswith(
        "Rank 3 failed: OSError: /data/data/"
    )
    assert status.shortened_cause("Rank 3 failed: " + "wrong " * 99).endswith(" wrong ...")
    assert status.shortened_cause("Rank 3 failed.") == "Rank 3 failed."


def test_a_large_job_has_longer_to_answer():
    def run_on(nodes):
        return Report(status=Status.RUNNING, nodes=(NodeReport("node", 8),) * nodes)

    assert [asking.patience_s(run_on(nodes)) for nodes in (0, 16, 4096)] == [8, 8, 40]
