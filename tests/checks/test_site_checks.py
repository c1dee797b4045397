"""The site's own checks, and what later launches make of the hosts that failed them."""

import json

import pytest

CHECK = """\
#!/bin/sh
hostname >>checked
[ "$(hostname)" != "$1" ] || { seq 50; echo "fan [3] has stopped" >&2; exit 4; }
"""


@pytest.fixture
def ask(work, make_lab):
    lab = make_lab(3)
    work.program("check", CHECK)
    return lambda *arguments: work.forgelaunch(*arguments, on=lab.on("login"))


def test_a_host_that_fails_its_check_is_named_remembered_and_then_avoided(work, ask):
    hosts, script = "--hosts=node[01-03]:1", work.script('note("host", os.uname().nodename)')
    probe = ask("probe", "--quick", hosts, "--check=true", "--check=./check node01").ends(69)
    assert (probe.blamed, probe.fault["detail"].splitlines()[-2:]) == (
        ("check", ["node01"], []),
        ["50", "fan [3] has stopped"],
    )
    ask("run", "--no-health", hosts, "--spares=1", "--check=./check node01", script).ends(0)
    assert set(work.notes("host").values()) == {"node02", "node03"}

    known = json.loads(ask("hosts", "--json").ends(0).out)["hosts"]
    assert [(each["host"], each["runs"], each["faults"]) for each in known] == [
        ("node01", 2, 2),
        ("node02", 2, 0),
        ("node03", 2, 0),
    ]
    assert "--exclude node01" in ask("hosts").ends(0).out
    ask("run", "--no-health", hosts, "--nnodes=2", "--avoid-bad-hosts", script).ends(0)
    assert work.notes("host") == {0: "node03", 1: "node02"}
    assert (
        "node01 has failed 2 times recently"
        in ask("run", "--no-health", hosts, "--avoid-bad-hosts", script).ends(0).err
    )
    assert len(work.notes("host")) == 3


def test_a_check_runs_before_each_attempt_and_a_scripts_crash_marks_no_host(work, ask):
    ask(
        "run", "--no-health", "--hosts=node[01-02]:1", "--max-restarts=1", "--check=./check", work.script("1 / RANK")
    ).ends(1)
    assert sorted((work.path / "checked").read_text().split()) == ["node01", "node01", "node02", "node02"]
    assert [each["faults"] for each in json.loads(ask("hosts", "--json").ends(0).out)["hosts"]] == [0, 0]


def test_a_check_that_hangs_is_ended_with_what_it_started(work):
    flags = ["--check=sh -c 'echo testing memory; sleep 999 & wait'", "--check-timeout=2"]
    fault = work.forgelaunch("probe", "--quick", *flags).ends(69).fault
    assert ("did not end in 2 s" in fault["summary"], fault["detail"]) == (True, "testing memory")
    work.await_no_process()


def test_a_full_working_folder_is_warned_of(work, root):
    enter = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs -o size=1m small /mnt; cd /mnt; exec "$@"', "-"]
    launch = work.run(1, "--no-health", str(work.path / work.script("")), on=enter).ends(0)
    assert "only 1 MiB free in the working folder, /mnt" in launch.err
