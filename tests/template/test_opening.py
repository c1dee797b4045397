"""What is read as a script's opening."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgelaunch import files
from forgelaunch.template import opening

OPTIMIZER = "torch.optim.AdamW([])"
UNDERSTOOD = [
    '"""A docstring."""',
    "RANK: int = int(os.environ.get('RANK', 0)) + 1",
    "HERE = os.path.dirname(__file__)",
    "def work(rate: float = 0.1, *, name=None) -> None:\n    import anything",
    "import dataclasses\n@dataclasses.dataclass\nclass Settings:\n    rate: float = 0.1",
    "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import anything",
    "import logging\nlog = logging.getLogger(__name__)",
]
NOT_UNDERSTOOD = [
    "import random\nrandom.seed(0)",
    "print('hello')",
    "import sys\nsys.path.insert(0, 'vendor')",
    "os.environ['A'] = os.environ['B']",
    "os.system('pip install -U numpy')",
    "os.nice = None",
    "import absent",
    "import pytest",
    "if os.environ.get('FAST'):\n    import numpy",
    "try:\n    import numpy\nexcept ImportError:\n    pass",
    "for _ in ():\n    pass",
    "def work(rate=print()): pass",
    "@print\ndef work(): pass",
    "class Odd(metaclass=type): pass",
    "class Odd:\n    print()",
    "def int(text): print()\nRANK = int('0')",
    "os = 5\nos.environ['A'] = '1'",
    "from . import relative",
]


@pytest.fixture
def read(tmp_path):
    def read(script, module="", **modules):
        for name, text in {"train": script, **modules}.items():
            path = tmp_path / f"{name.replace('_DOT_', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        sys.path_importer_cache.clear()
        return opening.read(module or str(tmp_path / "train.py"), str(tmp_path), is_module=bool(module))

    return read


def modules(found):
    return [step.module or step.variable for step in found.steps if step.module not in sys.stdlib_module_names]


@given(st.lists(st.sampled_from(UNDERSTOOD)), st.sampled_from(NOT_UNDERSTOOD), st.lists(st.sampled_from(UNDERSTOOD)))
def test_the_first_thing_that_is_not_understood_ends_it(read, before, unknown, after):
    found = read("\n".join(["import os", *before, "import torch", unknown, *after, "import accelerate"]))
    assert (modules(found), bool(found.end), found.has_every_import) == (["torch"], True, False)


def test_literal_variables_keep_their_place_among_the_imports(read):
    script = "from os import environ as env\nenv['A'] = '1'\nimport torch\nenv.setdefault('B', '2')\nimport numpy"
    assert modules(read(script)) == ["A", "torch", "B", "numpy"]


def test_the_users_modules_are_read_in_their_turn(read):
    net = "import torch\nclass Net(torch.nn.Module):\n    def forward(self): pass\nif __name__ == '__main__':\n    go()"
    found = read("from net import Net\nimport numpy, noisy, accelerate", net=net, noisy="import yaml\nprint()")
    assert (modules(found), found.end.startswith("line 2 of "), found.end.endswith("noisy.py")) == (
        ["torch", "numpy", "yaml"],
        True,
        True,
    )


def test_a_package_is_followed_from_its_init_to_its_main(read):
    parts = {"__init__": "import numpy", "__main__": "from . import data\nfrom .data import SIZE\nimport yaml"}
    sources = {f"lab_DOT_{name}": text for name, text in {**parts, "data": "import torch\nSIZE = 1"}.items()}
    assert modules(read("", module="lab", **sources)) == ["numpy", "torch", "yaml"]


def test_a_file_with_a_listed_name_is_the_users_own(read):
    assert modules(read("import torch, datasets, numpy", datasets="print()")) == ["torch"]


@pytest.mark.parametrize("script", ["import torch\ndef broken(:", "import torch\n" + "(" * 10**5, "import torch\0"])
def test_a_script_that_cannot_be_parsed_has_no_opening(read, script):
    assert read(script).steps == ()


@pytest.mark.parametrize(
    ("rest", "is_early"),
    [
        (OPTIMIZER, True),
        (
            f"def main():\n    rank = os.environ['RANK']\n    o = {OPTIMIZER}\nif __name__ == '__main__':\n    main()",
            True,
        ),
        (f"os.environ['A'] = '1'\nprint()\n{OPTIMIZER}", True),
        ("print(torch.ones(1))", False),
        (f"if os.getenv('TRAIN'):\n    {OPTIMIZER}", False),
        (f"def main():\n    if os.getenv('A'):\n        return\n    {OPTIMIZER}\nmain()", False),
        (f"def unused():\n    {OPTIMIZER}", False),
        (f"print()\nos.environ['A'] = '1'\n{OPTIMIZER}", False),
        (f"getattr(os, 'environ').update(A='1')\n{OPTIMIZER}", False),
        (f"exec(open('config.py').read())\n{OPTIMIZER}", False),
        (f"import subprocess\nsubprocess.run('pip')\n{OPTIMIZER}", False),
        (f"print()\nimport helper\n{OPTIMIZER}", False),
        (f"import helper\nhelper.configure()\n{OPTIMIZER}", False),
        (f"torch.manual_seed = print\n{OPTIMIZER}", False),
    ],
)
def test_the_compiler_comes_early_only_if_it_is_sure_to_be_needed_and_cannot_be_configured(read, rest, is_early):
    found = read(f"import os, torch\n{rest}", helper="import os\ndef configure(): os.environ['A'] = '1'")
    assert ("torch._dynamo" in modules(found)) == is_early


def test_what_is_installed_is_what_site_says_and_not_what_a_folder_is_called():
    assert (files.is_installed(pytest.__file__), files.package_of(pytest.__file__)) == (True, "pytest")
    assert not any(map(files.is_installed, ["/home/me/robot-packages/model.py", "/home/me/site-packages/model.py"]))


def test_a_lambda_among_a_calls_arguments_is_read_like_any_other(read):
    assert "torch" in modules(read("import signal, torch\nsignal.signal(15, lambda *_: None)"))
