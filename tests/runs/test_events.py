"""`events.jsonl`, and the stream behind it."""

import functools
import json
import time
from pathlib import Path

import pytest
from support import read_event

from forgelaunch.protocol import report
from forgelaunch.protocol.fault import Fault, FaultKind, folded, host_fault
from forgelaunch.protocol.report import Report, Status
from forgelaunch.runs.events import EventStream, report_after
from forgelaunch.runs.secrets import Secrets


@pytest.mark.quick
def test_the_stored_events_give_the_stored_report(work):
    script = work.script('ATTEMPT or sys.exit(os.environ["MY_TOKEN"])')
    launch = work.run(1, "--max-restarts=1", script, env={"MY_TOKEN": "hunter2secret"}).ends(0)
    folder = Path(launch.report["run_dir"])
    text = (folder / "events.jsonl").read_text()
    events = [json.loads(line) for line in text.splitlines()]
    assert {(each["schema"], each["run_id"]) for each in events} == {(1, launch.report["run_id"])}
    main = [each for each in events if each["event"] in ("started", "restart", "ended")]
    assert [(each["event"], "fault" in each) for each in main] == [
        ("started", False),
        ("restart", True),
        ("ended", False),
    ]
    assert (events[0], events[-1]) == (main[0], main[-1])
    assert "hunter2secret" not in text
    replayed = functools.reduce(report_after, map(read_event, text.splitlines()), Report(status=Status.RUNNING))
    assert report.to_json(replayed) == (folder / "report.json").read_text()


def test_a_consumer_that_fails_costs_one_warning_and_the_others_nothing():
    stream, seen = EventStream("run", Secrets({})), []
    stream.subscribe(lambda record: 1 / 0)
    stream.subscribe(lambda record: seen.append(record.event.name))
    for text in ("one", "two"):
        stream.note(text)
    assert sorted(seen) == ["note", "note", "warning"]


def test_faults_are_said_once_for_many_hosts_unless_one_was_added_to():
    a, b, c = (host_fault(FaultKind.GPU, host, "has no GPU.") for host in "abc")
    c = Fault(**vars(c) | {"summary": f"{c.summary} It had one."})
    assert [each.summary for each in folded([a, b, c])] == ["a, like b, has no GPU.", "c has no GPU. It had one."]


def test_the_same_advice_is_given_for_three_hosts_an_hour_and_each_stall_is_told(monkeypatch):
    stream, now = EventStream("run", Secrets({})), time.monotonic()
    for hour, hosts in enumerate(["abcd", "ade"]):
        monkeypatch.setattr(time, "monotonic", lambda hour=hour: now + 3601 * hour)
        stream.warn(Fault(FaultKind.HANG, "Rank 1 is stuck.", hosts=("z",)))
        for host in hosts:
            stream.warn(host_fault(FaultKind.GPU, host, "has a hot GPU."))
    assert "".join(each.hosts[0] for each in stream.report.warnings) == "zabczde"
