"""What counts against a host, for how long, and where it is kept."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgelaunch.protocol.fault import Fault, FaultKind
from forgelaunch.protocol.report import AttemptReport, NodeReport, Report, Status
from forgelaunch.runs import folder, history
from forgelaunch.runs.history import Mark, RunOutcomes, standings, warning_about
from forgelaunch.settings import hostfile
from forgelaunch.settings.hostfile import Host

DAY = 24 * 3600


def of(kind, hosts, exclude=None):
    return Fault(kind, "it broke", hosts=tuple(hosts), exclude=tuple(hosts if exclude is None else exclude))


@pytest.mark.parametrize(
    ("faults", "clean", "faulty"),
    [
        ([], "abc", ""),
        ([of(FaultKind.GPU, "b")], "ac", "b"),
        ([of(FaultKind.ERROR, "b", "")], "abc", ""),
        ([of(FaultKind.LINK, "bc", "c")], "a", ""),
        ([of(FaultKind.CHECK, each) for each in "abc"], "", ""),
        ([of(FaultKind.VERSION, "c")], "ab", ""),
    ],
    ids=["healthy", "a GPU", "the script", "either of two", "all alike", "the user's install"],
)
def test_only_a_fault_of_its_own_counts_against_a_host(faults, clean, faulty):
    attempt = AttemptReport(attempt=0, status=Status.FAILED, exit_code=1, hosts=tuple("abc"))
    nodes = tuple(NodeReport(host=host) for host in "abc")
    report = Report(status=Status.FAILED, command=("x.py",), nodes=nodes, attempts=(attempt,), faults=tuple(faults))
    run = history.outcomes_of(report, 1) or RunOutcomes(run_id="", time=1)
    assert ("".join(run.clean), "".join(run.faulty)) == (clean, faulty)


@pytest.mark.parametrize(
    ("past", "days_since", "marks"),
    [("FF", 1, 2), ("FF", 8, 0), ("FF....", 1, 2), ("FF.....", 1, 0), ("F...F...", 1, 2), ("F.....F", 1, 1)],
)
def test_marks_lapse_with_time_or_with_clean_runs_in_a_row(past, days_since, marks):
    bad, good = (
        RunOutcomes(run_id="", time=0, faulty={"a": Mark("gpu", "")}),
        RunOutcomes(run_id="", time=0, clean=("a",)),
    )
    history = [replace(bad if each == "F" else good, time=at) for at, each in enumerate(past)]
    (standing,) = standings(reversed(history), days_since * DAY)
    assert (standing.runs, standing.faults, standing.marks) == (len(past), past.count("F"), marks)
    assert bool(warning_about(["a", "b"], {"a": standing})) == (marks > 1)


def test_many_write_at_once_and_what_is_not_ours_is_passed_over(tmp_path):
    def save(_):
        history.save_outcomes(
            tmp_path, RunOutcomes(run_id=folder.new_run_id(), time=time.time(), faulty={"a": Mark("gpu", "")})
        )
        history.prune(tmp_path)

    os.mkfifo(tmp_path / f"{folder.new_run_id()}.faulty.json")
    for text in ("", "[]", '{"run_id": 1}', '{"schema": 2, "run_id": "x", "time": 1, "clean": ["b"]}'):
        (tmp_path / f"{folder.new_run_id()}.clean.json").write_text(text)
    with ThreadPoolExecutor(8) as writers:
        list(writers.map(save, range(40)))
    assert [(each.host, each.faults) for each in history.read_standings(tmp_path)] == [("a", 40)]


@given(st.lists(st.tuples(st.integers(1, 2), st.integers(0, 2)), min_size=1, max_size=7), st.data())
def test_avoiding_hosts_never_changes_the_size_of_a_job(kinds, data):
    hosts = tuple(Host(f"n{number}", slots) for number, (slots, _) in enumerate(kinds))
    marks = {host.name: marks for host, (_, marks) in zip(hosts, kinds, strict=True) if marks}
    working = data.draw(st.integers(1, len(hosts)))
    placed = hostfile.with_bad_ones_last(hosts, marks, [working, data.draw(st.integers(working, len(hosts)))])
    assert set(placed) == set(hosts)
    assert [host.slots for host in placed[:working]] == [host.slots for host in hosts[:working]]
    unused_and_sound = {host.slots for host in placed[working:] if host.name not in marks}
    assert not [host for host in placed[:working] if host.name in marks and host.slots in unused_and_sound]


def test_only_a_sites_history_is_for_others_to_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    history.location(None).mkdir(parents=True)
    for root in (history.location(None), tmp_path / "site"):
        history.save_outcomes(
            root, RunOutcomes(run_id=folder.new_run_id(), time=time.time(), faulty={"a": Mark("gpu", "")})
        )
    own = [history.location(None), *history.location(None).iterdir()]
    assert [path.stat().st_mode & 0o777 for path in (*own, *tmp_path.glob("site/*"))] == [0o700, 0o600, 0o644]
