"""The manual's commands and examples run, and its tables are complete.

A `sh` block runs on the lab's login host, or line by line where the lines end in `# on HOST`.
A `shell` block installs, tests or measures, so only the scripts that it names are looked for.
A `text` block is not run, but the options that it gives to `forgelaunch run` must exist.
"""

import dataclasses
import os
import re
import shlex
import typing

import pytest
from support import ROOT

from forgelaunch.protocol import evidence, fault, report
from forgelaunch.protocol.fault import FaultKind
from forgelaunch.runs import events
from forgelaunch.settings import hostfile, layers
from forgelaunch.settings.schema import CHECKS, OPTIONS, Settings, flag
from forgelaunch.starters import ssh

PAGES = {path: path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}


def missing(names, reference_page):
    return sorted(name for name in names if f"`{name}`" not in PAGES[ROOT / "docs/reference" / reference_page])


def blocks(*languages):
    return [
        pytest.param(language, text, id=f"{path.stem}-{number}")
        for path, whole in PAGES.items()
        for number, (language, text) in enumerate(re.findall(r"^```(\w+)\n(.*?)^```", whole, re.M | re.S))
        if language in languages
    ]


@pytest.mark.parametrize(("language", "text"), blocks("sh"))
def test_a_documented_command_works(work, make_lab, language, text):
    lab = make_lab(2, slurm="24.11" if "SBATCH" in text else "")
    work.script('note("ran")')
    work.write("hostfile", "node01 slots=1\nnode02 slots=2\n")
    work.environ["FORGELAUNCH_BACKEND"] = "gloo"  # the lab's GPUs are only variables
    shell, placed = ["bash", "-ec"], re.findall(r"^(.*)# on (\w+)$", text, re.M)
    if "SBATCH" in text:
        commands = [("login", ["sbatch", "--wait", work.write("job.sh", text)])]
    else:
        commands = [(host, [*shell, line]) for line, host in placed or [(text, "login")]]
    for launch in [work.spawn(*lab.on(host), *command) for host, command in commands]:
        launch.ends(0)
    assert bool(work.notes("ran")) == any("train.py" in line and "--dry-run" not in line for line in text.splitlines())


@pytest.mark.parametrize(("language", "text"), blocks("python"))
def test_a_documented_example_works(work, language, text):
    work.run(2, work.write("example.py", text)).ends(0)


@pytest.mark.parametrize(("language", "text"), blocks("toml", "hostfile"))
def test_a_documented_file_loads(language, text):
    load = {
        "toml": lambda: list(layers.parse_file(text, ROOT / "forgelaunch.toml")),
        "hostfile": lambda: hostfile.parse(text, "the page").hosts,
    }
    assert load[language]()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere_and_named_scripts_exist(path):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[path]):
        linked = (path.parent / target).resolve() if target else path
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", PAGES[linked], re.M) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, (target, anchor)
    for script in re.findall(r"\b(?:scripts|benchmarks|examples|tests/lab)/[\w./-]*\w", PAGES[path]):
        assert os.access(ROOT / script, os.R_OK if "." in script else os.X_OK), script


def test_the_readme_leads_to_every_page():
    linked = {ROOT / target for target in re.findall(r"\]\(([^)#]+)", PAGES[ROOT / "README.md"])}
    assert PAGES.keys() - linked == {ROOT / "README.md"}


def test_the_options_in_documented_launches_exist():
    manual = "".join(PAGES.values()).replace("\\\n", "")
    launches = re.findall(r"forgelaunch run (.*?)\S+\.py", manual)
    words = [word for launch in launches for word in shlex.split(launch)]
    given = {word.partition("=")[0].replace("_", "-") for word in words if word.startswith("--")}
    assert given
    assert given <= {"--dry-run", *map(flag, OPTIONS)}


def test_every_limit_is_listed_with_its_default():
    rows = re.findall(r"^\| (`[a-z].*?) \|(.*?)\|", PAGES[ROOT / "docs/reference/settings.md"], re.M)
    listed = {name: float(default) for names, default in rows for name in re.findall(r"`(\w+)`", names)}
    defaults = {name: getattr(Settings(), name) for name in OPTIONS}
    assert listed == {name: value for name, value in defaults.items() if type(value) in (int, float) and value}


def test_every_field_kind_and_event_is_listed():
    shapes = (report.Report, report.NodeReport, report.Health, report.AttemptReport, fault.Fault, evidence.Snapshot)
    fields = [field.name for shape in shapes for field in dataclasses.fields(shape) if not field.metadata]
    event_names = [kind.name for kind in typing.get_args(events.Event)]
    assert missing({*FaultKind, *fields, *event_names}, "formats.md") == []


def test_every_check_is_listed():
    assert missing(CHECKS, "checks.md") == []


def test_every_pattern_of_variables_for_ssh_is_listed():
    patterns = (*ssh.LISTED, *ssh.DEVICES_OWN, *ssh.HOSTS_OWN, *ssh.LOGINS_OWN)
    assert missing(patterns, "security.md") == []
