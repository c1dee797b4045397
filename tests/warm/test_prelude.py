"""What is read from a script's source, and which changes then conflict with an import."""

import textwrap

import pytest

from forgelaunch.warm import conflicts, prelude
from forgelaunch.warm.prelude import Change
from forgelaunch.warm.recording import Record

INSTALLED = {
    "one.py": "",
    "two.py": "",
    "dotenv.py": "import os\ndef load(table):\n    for key in table: os.environ[key] = table[key]",
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def read(script, **helpers):
        files = {site / name: text for name, text in INSTALLED.items()} | {tmp_path / "train.py": script}
        for path, text in (
            files | {tmp_path / f"{name.replace('__', '/')}.py": helpers[name] for name in helpers}
        ).items():
            path.parent.mkdir(exist_ok=True)
            path.write_text("import os, sys\n" + textwrap.dedent(text))
        return prelude.of_script(str(tmp_path / "train.py"), str(tmp_path))

    return read


@pytest.mark.parametrize(
    ("source", "variables"),
    [
        ('os.environ["A"] = "x"', ["A"]),
        ('from os import environ as e\ne.setdefault("A", "2")', ["A"]),
        ('env = os.environ\nenv.update({"A": "2"}, B="3")', ["B", "A"]),
        ('for name in ("A", "B"): os.environ[name] = "1"', ["A", "B"]),
        ('NAME = "A"\ndel os.environ[NAME]', ["A"]),
        ('os.environ[f"A_{sys.argv[1]}"] = "1"', ["A_*"]),
        ("os.environ.update(load())", ["*"]),
        ("def put(name): os.environ[name] = '1'\nput('A')", ["*"]),
        ("class Setup:\n def __init__(self): os.putenv('A', '1')\nSetup()", ["A"]),
        ("import dotenv\nloaded = dotenv.load({})", ["*"]),
        ("if sys.argv[1:]:\n from helper import setup as go\n go()", ["HELPER", "SETUP"]),
        ("import helper", ["HELPER"]),
        ("def later(): os.environ['A'] = '1'", []),
        ('print(os.environ["A"], os.getenv("B"), dict(os.environ, C="1"))', []),
    ],
)
def test_the_variables_that_may_be_set_before_torch(read, source, variables):
    helper = "os.environ['HELPER'] = '1'\ndef setup(): os.environ['SETUP'] = '1'"
    found = read(f"{source}\nimport torch\nos.environ['AFTER'] = '1'", helper=helper)
    (torch,) = (step for step in found.steps if step.module == "torch")
    assert [change.variable for change in torch.changes] == variables
    assert "AFTER" in [change.variable for change in found.changes]


@pytest.mark.parametrize(
    ("source", "keys", "barrier"),
    [
        ("import one, json, absent\nfrom torch import nn\nimport pkg.inner", ["one", "torch", "torch nn", "two"], ""),
        ("def main():\n import one\nif __name__ == '__main__':\n main()", ["one"], ""),
        ("try:\n import one\nexcept ImportError:\n import two", ["one"], ""),
        ("if sys.argv[1:]:\n import one, torch", ["torch"], ""),
        ("import one\none.use('Agg')\nimport two, torch", ["one", "torch"], ""),
        ("import one\none.limit = 3\nimport two", ["one"], ""),
        ("sys.path.insert(0, os.path.join(os.path.dirname(__file__), 'pkg'))\nimport deep", ["two"], ""),
        ("sys.path.insert(0, sys.argv[1])\nimport torch", [], "computed folder"),
        ("import one\nexec(open('setup.py').read())\nimport torch", ["one"], "calls exec"),
        ("sys.modules['one'] = None\nimport torch", [], "changes sys.modules"),
        ("from isaacgym.torch_utils import x\nimport torch", [], "imports isaacgym"),
        ("not python (", [], ""),
    ],
)
def test_only_the_installed_modules_that_are_sure_to_come_are_steps(read, source, keys, barrier):
    found = read(source, pkg__inner="from . import deep", pkg__deep="import two")
    assert [step.key for step in found.steps] == keys
    assert (barrier in found.barrier, bool(found.barrier)) == (True, bool(barrier))


def test_an_edit_that_bears_on_no_import_keeps_the_lessons(read):
    digests = [read(text).digest() for text in ("import one\nx = 1", "\nimport one\nprint(2)", "import two")]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("variable", "native", "reader"),
    [
        ("HF_HOME", False, "hub.constants"),
        ("HF_*", False, "hub.constants"),
        ("tqdm_disable", False, "tqdm.utils"),
        ("ITS_OWN", False, "hub"),
        ("OMP_NUM_THREADS", True, "hub"),
        ("OMP_NUM_THREADS", False, ""),
        ("NCCL_*", True, ""),
        ("CUDA_VISIBLE_DEVICES", True, ""),
    ],
)
def test_a_change_conflicts_only_with_what_was_read(variable, native, reader):
    record = Record(read={"HF_HOME": "hub.constants"}, scanned={"TQDM_": "tqdm.utils"}, written={"ITS_OWN": "1"})
    reason = conflicts.find([Change(variable, "train.py")], record, "hub", has_native_code=native)
    assert f" {reader} reads" in reason if reader else reason == ""


@pytest.mark.parametrize(
    ("source", "allowed"),
    [
        ("import torch\nif sys.argv[1:]: import one\ntorch.manual_seed(0)", True),
        ("import torch, importlib\nimportlib.import_module(sys.argv[1])", True),
        ("import torch\ntorch.set_default_dtype(torch.float64)\nimport one", False),
        ("import torch\ntorch.load = print", False),
        ("import torch\nexec(sys.argv[1])", False),
    ],
)
def test_the_last_run_counts_only_if_nothing_was_set_up_before_an_import(read, source, allowed):
    assert [step.submodules for step in read(source).guesses(["one", "one.inner"], [])] == [
        ("one", "one.inner")
    ] * allowed
