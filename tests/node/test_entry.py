import os
import sys

import pytest

from forgelaunch.node import script
from forgelaunch.protocol.fault import Faulted
from forgelaunch.protocol.local import Entry
from forgelaunch.protocol.orders import NodeConfig

SHELL = '#!/bin/sh\nexec python "$@"\n'
FILES = {
    "bin/ours": f"#!{sys.executable}\n",
    "bin/by-env": "#!/usr/bin/env python\n",
    "bin/long": f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\" \"$@\"\n' '''\n",
    "bin/theirs": "#!/other/venv/bin/python\n",
    "bin/uv": SHELL,
    "wrap.sh": SHELL,
    "polyglot": '#!/bin/sh\n"exec" "python" "$0"\nimport sys\n',
    "short": "#!/bin/sh\nenv -0 >out\n",
    "ours": None,
    "tool.py": "#!/usr/bin/env -S uv run\n",
}


@pytest.fixture
def resolve(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text) if text else (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o755)
    (tmp_path / "plain.sh").write_text(SHELL)

    def resolve(line, kind="script"):
        target, *arguments = line.split()
        config = NodeConfig(
            host="a", folder=str(tmp_path), python=sys.executable, entry=Entry(kind, target, (*arguments,))
        )
        found = script.settle_entry(config, {"PATH": f"{tmp_path}/bin:{os.path.dirname(sys.executable)}"}).entry
        return found.kind, " ".join([os.path.basename(found.target), *found.arguments])

    return resolve


@pytest.mark.parametrize(
    ("line", "kind", "meant"),
    [
        ("ours -x", "script", "ours -x"),
        ("by-env", "script", "by-env"),
        ("long", "script", "long"),
        ("theirs", "program", "theirs"),
        ("python x.py torchrun", "script", "x.py torchrun"),
        ("python3 -u x.py", "script", "x.py"),
        ("python -m a.b c", "module", "a.b c"),
        ("python -X faulthandler x.py", "program", "python -X faulthandler x.py"),
        ("uv run x.py deepspeed", "program", "uv run x.py deepspeed"),
        ("uv run --extra deepspeed x.py", "program", "uv run --extra deepspeed x.py"),
        ("wrap.sh x.py", "program", "wrap.sh x.py"),
        ("wrap.sh deepspeed", "program", "wrap.sh deepspeed"),
        ("short", "program", "short"),
        ("polyglot", "script", "polyglot"),
        ("tool.py", "script", "tool.py"),
        ("missing.py", "script", "missing.py"),
    ],
)
def test_the_words_after_run_get_their_meaning(resolve, line, kind, meant):
    assert resolve(line) == (kind, meant)


def test_no_python_leaves_all_but_our_console_scripts_as_programs(resolve):
    kinds = [resolve(line, "program")[0] for line in ("ours", "bin/ours", "theirs", "python x.py")]
    assert kinds == ["script", "program", "program", "program"]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("plain.sh", "--no-python bash plain.sh"),
        ("torchrun x.py", "in place of `torchrun`"),
        ("uv run accelerate launch x.py", "in place of `accelerate launch`"),
        ("python -m torch.distributed.run x.py", "in place of `torch.distributed.run`"),
    ],
)
def test_what_cannot_work_says_what_to_type(resolve, line, advice):
    with pytest.raises(Faulted) as caught:
        resolve(line)
    assert advice in caught.value.faults[0].fix
