"""Which run folders are kept and shown, and how large their logs may grow."""

import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgelaunch import files
from forgelaunch.protocol import report
from forgelaunch.protocol.report import AttemptReport, Report, Status
from forgelaunch.runs import folder
from forgelaunch.runs.logs import RankLogs
from forgelaunch.runs.paths import RunPaths

DAY = 24 * 3600


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def make(number, *, ended_ago=None, launcher=None, trained=True, written_ago=0):
        path = folder.create(run_id := f"20260101-000000-{number:06x}", None)
        stored = Report(status=Status.RUNNING, run_id=run_id, launcher=launcher)
        if ended_ago is not None:
            attempts = (AttemptReport(0, Status.FAILED, 1, ("a",), script_started=trained),)
            stored = replace(stored, status=Status.FAILED, ended=time.time() - ended_ago, attempts=attempts)
        files.write_text(RunPaths(path).report, report.to_json(stored))
        for each in (RunPaths(path).report, path):
            os.utime(each, (time.time() - written_ago,) * 2)

    return make


def kept_after_pruning(keep):
    folder.prune(keep)
    return sorted(int(name[-6:], 16) for name in os.listdir(folder.runs_root()))


def test_runs_are_kept_by_their_end_and_not_their_start(store):
    store(0, ended_ago=1)
    for number in range(1, 6):
        store(number, ended_ago=100 - number)
    assert kept_after_pruning(2) == [0, 5]


def test_a_run_that_was_killed_counts_as_ending_when_it_last_wrote(store):
    dead = replace(folder.this_process(), start_ticks="0")
    store(0, launcher=dead, written_ago=5)
    store(1, launcher=dead, written_ago=500)
    store(2, ended_ago=50)
    assert kept_after_pruning(2) == [0, 2]


def test_a_run_that_was_seen_alive_outlived_those_that_had_ended(store):
    with subprocess.Popen(["sleep", "999"]) as process:
        ticks = Path(f"/proc/{process.pid}/stat").read_text().split()[21]
        store(0, launcher=replace(folder.this_process(), pid=process.pid, start_ticks=ticks), written_ago=50)
        store(1, ended_ago=5)
        assert kept_after_pruning(1) == [0, 1]
        process.kill()
    assert kept_after_pruning(1) == [0]


def test_launches_that_never_trained_push_out_only_each_other(store):
    store(0, ended_ago=DAY)
    for number in range(1, 5):
        store(number, ended_ago=10 - number, trained=False)
    assert kept_after_pruning(1) == [0, 4]


def test_by_default_runs_are_kept_for_a_month_and_up_to_a_total_size(store):
    store(0, ended_ago=31 * DAY)
    for number in range(1, 41):
        store(number, ended_ago=29 * DAY - number)
    assert kept_after_pruning(None) == list(range(1, 41))
    for number, gib, gone in ((10, 3, ()), (20, 3, (10,)), (30, 5, (10, 30)), (40, 5, (10, 30))):
        with open(folder.runs_root() / f"20260101-000000-{number:06x}" / "large.log", "w") as file:
            file.truncate(gib << 30)
        assert kept_after_pruning(None) == [each for each in range(1, 41) if each not in gone]


def test_a_live_runs_folder_is_not_taken_over(store, tmp_path):
    ids, chosen = [f"20260101-000000-00000{number}" for number in range(3)], tmp_path / "mine"
    assert [folder.create(each, str(chosen)) for each in ids[:2]] == [chosen, chosen / ids[1]]
    assert [folder.create(each, str(chosen), leads=False) for each in ids[:2]] == [chosen, chosen / ids[1]]
    (shared := tmp_path / "shared").mkdir()
    elsewhere = replace(folder.this_process(), namespace="elsewhere")
    stored = Report(status=Status.RUNNING, run_id=ids[0], launcher=elsewhere)
    files.write_text(RunPaths(shared).report, report.to_json(stored))
    assert folder.create(ids[2], str(shared)) == shared / ids[2] == (folder.runs_root() / ids[2]).resolve()


def test_a_live_run_is_never_pruned_or_hidden(store):
    elsewhere = replace(folder.this_process(), namespace="elsewhere")
    store(0, launcher=folder.this_process(), written_ago=90 * DAY)
    store(1, launcher=elsewhere, written_ago=DAY)
    for number in range(2, 30):
        store(number, ended_ago=50 - number)
    assert folder.find(None, pytest.fail)[1].run_id.endswith("000000-000000")
    assert [int(path.name[-6:], 16) for path, _ in folder.recent(1)] == [29, 1, 0]
    assert kept_after_pruning(1) == [0, 1, 29]


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5), st.integers(1, 400)), max_size=120))
def test_logs_stay_within_both_limits_and_each_keeps_its_end(tmp_path_factory, writes):
    run = tmp_path_factory.mktemp("run")
    logs, attempt, written = RankLogs(RunPaths(run), 1000, 3000), 0, {}
    for number, (restart, rank, size) in enumerate(writes):
        attempt += restart and number % 5 == 0
        logs.write(attempt, rank, data := bytes([number]) * size)
        name = f"attempt-{attempt}/rank-{rank}.log"
        written[name] = written.get(name, b"") + data
    ranks = {rank for _, rank, _ in writes}
    assert sum(path.stat().st_size for path in run.glob("*/*")) <= min(3000, 2000 * len(ranks))
    for name, data in written.items():
        assert sum(path.stat().st_size for path in run.glob(f"{name}*")) <= 1000
        kept = (run / name).read_bytes()
        assert kept and data.endswith(kept)
