"""The manual's commands and examples run, and its tables are complete.

A `sh` block runs on the lab's login host, or line by line where the lines end in `# on HOST`.
A `shell` block installs, tests or measures, so only the scripts that it names are looked for.
"""

import dataclasses
import json
import os
import re
import typing

import pytest
from support import ROOT

from forgelaunch import wire
from forgelaunch.diagnosis.fault import FaultKind
from forgelaunch.hosts import hostfile
from forgelaunch.runs import events, report
from forgelaunch.settings import layers
from forgelaunch.settings.schema import OPTIONS, Settings
from forgelaunch.starters import ssh_variables

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def page(name):
    return PAGES[ROOT / "docs" / name]


def blocks(*languages):
    return [
        pytest.param(language, text, id=f"{path.stem}-{number}")
        for path, whole in PAGES.items()
        for number, (language, text) in enumerate(re.findall(r"^```(\w+)\n(.*?)^```", whole, re.M | re.S))
        if language in languages
    ]


@pytest.mark.parametrize(("language", "text"), blocks("sh", "crontab", "yaml"))
def test_a_documented_command_works(work, make_lab, language, text):
    lab = make_lab(2, slurm="24.11" if "SBATCH" in text or "srun" in text else "")
    work.script('note("ran")')
    work.write("hostfile", "node01 slots=1\nnode02 slots=2\n")
    work.environ["FORGELAUNCH_BACKEND"] = "gloo"  # the lab's GPUs are only variables
    shell, placed = ["bash", "-ec"], re.findall(r"^(.*)# on (\w+)$", text, re.M)
    if language == "yaml":
        commands = [("node01", json.loads(re.search(r"command: (.*)", text)[1]))]
    elif language == "crontab":
        commands = [("login", [*shell, text.split(maxsplit=5)[5]])]
    elif "SBATCH" in text:
        commands = [("login", ["sbatch", "--wait", work.write("job.sh", text)])]
    else:
        commands = [(host, [*shell, line]) for line, host in placed or [(text, "login")]]
    for launch in [work.spawn(*lab.on(host), *command) for host, command in commands]:
        launch.ends(0)
    assert bool(work.notes("ran")) == any("train.py" in line and "--dry-run" not in line for line in text.splitlines())


@pytest.mark.parametrize(("language", "text"), blocks("python"))
def test_a_documented_example_works(work, language, text):
    leaves_early = "os._exit(3)" in text
    launch = work.run(2, work.write("example.py", text)).ends(3 if leaves_early else 0)
    assert not leaves_early or re.search(r"flush=True\)  # (.*)", text)[1] in launch.err


@pytest.mark.parametrize(("language", "text"), blocks("toml", "hostfile", "json"))
def test_a_documented_file_loads(language, text):
    load = {
        "toml": lambda: list(layers.parse_file(text, ROOT / "forgelaunch.toml")),
        "hostfile": lambda: hostfile.parse(text, "the page").hosts,
        "json": lambda: wire.load(report.Report, json.loads(text)).fault,
    }
    assert load[language]()


def test_links_lead_somewhere_and_named_scripts_exist():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            linked = (path.parent / target).resolve() if target else path
            assert linked.exists(), (path, target)
            headings = re.findall(r"^#+ (.*)", PAGES[linked], re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, (path, anchor)
        for script in re.findall(r"\b(?:scripts|benchmarks|examples)/[\w.-]*\w", text):
            assert os.access(ROOT / script, os.R_OK if "." in script else os.X_OK), (path, script)


def test_every_setting_of_our_own_is_listed_with_its_default():
    rows = re.findall(r"^\| (`[a-z].*?) \|(.*?)\|", page("settings.md"), re.M)
    listed = {name: default.strip() for names, default in rows for name in re.findall(r"`(\w+)`", names)}
    assert listed.keys() == {name for name, option in OPTIONS.items() if not option.torchrun}
    numbers = {
        name: value for name, value in vars(Settings()).items() if type(value) in (int, float) and name in listed
    }
    assert {name: float(listed[name]) for name in numbers} == numbers


def test_every_field_and_kind_of_the_report_and_every_forwarded_variable_is_listed():
    shapes = (report.Report, report.NodeReport, report.Health, report.AttemptReport, report.Fault, report.Snapshot)
    fields = [field.name for shape in shapes for field in dataclasses.fields(shape) if not field.metadata]
    event_names = [kind.name for kind in typing.get_args(events.Event)]
    assert [name for name in {*FaultKind, *fields, *event_names} if f"`{name}`" not in page("report.md")] == []
    patterns = (*ssh_variables.LISTED, *ssh_variables.DEVICES_OWN, *ssh_variables.HOSTS_OWN, *ssh_variables.LOGINS_OWN)
    assert [name for name in patterns if f"`{name}`" not in page("hosts.md")] == []
