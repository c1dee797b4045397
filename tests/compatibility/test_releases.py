"""What each release offered still works, and what it stored still opens. See scripts/record_release.py."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from forgelaunch.protocol import codec, report

HERE = Path(__file__).parent
each_release = pytest.mark.parametrize(
    "release", sorted(path.parent for path in HERE.glob("*/interface.json")), ids=lambda path: path.name
)


def assert_holds(new, old, where="report"):
    """All that is in `old` is in `new`, which may have more fields."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), where
        for key, value in old.items():
            assert_holds(new[key], value, f"{where}.{key}")
    elif isinstance(old, list):
        for now, then in zip(new, old, strict=True):
            assert_holds(now, then, where)
    else:
        assert new == old, where


@each_release
def test_its_flags_settings_and_signatures_remain(work, release):
    old = json.loads((release / "interface.json").read_text())
    new = json.loads(work.spawn(sys.executable, HERE / "interface.py").ends(0).out)
    for words in ("flags", "settings"):
        assert set(old[words]) - set(new[words]) == set()
    for name, parameters in old["library"].items():
        kept, added = new["library"][name][: len(parameters)], new["library"][name][len(parameters) :]
        assert (kept, [each for each in added if "=" not in each]) == (parameters, []), name


@each_release
def test_its_run_folders_open_whole_and_outlast_a_new_run(work, release):
    runs = shutil.copytree(release / "runs", work.path / "home/.local/state/forgelaunch/runs")
    work.run(1, "--no-health", work.script("")).ends(0)
    listed = work.forgelaunch("status", "--list").ends(0).out
    stored = [json.loads(path.read_text()) for path in release.glob("runs/*/report.json")]
    assert {each["status"] for each in stored} == {"ok", "failed", "hung"}
    for old in stored:
        run_id = old["run_id"]
        assert run_id in listed
        assert_holds(json.loads(work.forgelaunch("status", "--json", run_id).ends(old["exit_code"]).out), old)
        assert old["status"] in work.forgelaunch("status", runs / run_id).ends(old["exit_code"]).out
        log = work.forgelaunch("logs", run_id, "--rank=1", "--attempt=0", "--timestamps").ends(0).out
        assert (
            re.sub(r"(?m)^[\d-]{10} [\d:]{8} ", "", log)
            == (release / "runs" / run_id / "attempt-0/rank-1.log").read_text()
        )


@each_release
def test_its_probes_report_loads_and_a_new_one_has_the_same_fields(work, release):
    old = json.loads((release / "probe.json").read_text())
    assert_holds(json.loads(report.to_json(codec.load(report.Report, old))), old)
    new = json.loads(work.forgelaunch("probe", "--json").ends(0).out)
    for part in (lambda each: each, lambda each: each["nodes"][0], lambda each: each["health"]["speeds"][0]):
        assert part(old).keys() <= part(new).keys()


@each_release
def test_its_settings_files_mean_the_same(work, release):
    for name in ("forgelaunch", "site"):
        shown = json.loads(work.forgelaunch("config", "--json", f"--config={release}/{name}.toml").ends(0).out)
        old = json.loads((release / f"{name}.values.json").read_text())
        assert old
        assert {key: shown[key]["value"] for key in old} == old
