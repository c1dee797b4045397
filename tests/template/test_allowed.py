"""Each package that is imported ahead leaves a forked worker as it would a fresh one.

One script imports them all. It runs under torchrun, and with a template that was kept from a launch with other
arguments. Whatever differs between two fresh workers, such as a generator, an id or a temp folder, must differ between
two forks. All else must be the same in both.
"""

import fcntl
import fnmatch
import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest
from support import BIN, Workspace

from forgelaunch.template import allowed

ONLY_IN_CUDA_BUILDS = {"triton", "cuda", "nvidia"}
ASK_FOR_THE_RANK = {
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "torchmetrics",
}  # which ends the importing ahead
LAZY = {
    "torch": "import torch._dynamo, torch.distributed.fsdp, torch.distributed.checkpoint, torch.profiler",
    "numpy": "import numpy.random",
    "transformers": "from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel, Trainer",
    "trl": "from trl import DPOTrainer, SFTTrainer",
    "forgelaunch": "import forgelaunch.dist",
    "scipy": "import scipy.stats",
    "sklearn": "import sklearn.metrics",
    "rich": "import rich.progress",
    "PIL": "import PIL.Image",
    "tqdm": "import tqdm.auto",
    "cuda": "import cuda.pathfinder",
}
STANDARD = (
    "import argparse, asyncio, concurrent.futures.process, logging, multiprocessing.pool, secrets, tempfile, uuid"
)
HARMLESS = (
    # Names that need be unique only within a process, and what is left over from a check.
    *(
        "torch.distributed._composable.contract.*_KEY",
        "huggingface_hub.hf_file_system.*",
        "joblib._multiprocessing_helpers.*",
    ),
    # They follow from an address or from the clock.
    *("*._EMPTY_HASH", "scipy.sparse._data.n*", "numpy.f2py.rules.generationtime"),
    # Book-keeping of imports and of forks, and the id of the hook that counts steps.
    *(
        "*_epoch",
        "*._path_mtime",
        "forgelaunch.__spec__.*",
        "filelock._core.*._dirty_len",
        "*.audit_hook_added",
        "*.RemovableHandle.next_id",
    ),
)


def run_both(work):
    """By launcher, each rank's snapshot. Also what was imported ahead."""
    work.environ["PYTHONHASHSEED"] = "0"
    shutil.copy(Path(__file__).with_name("snapshot.py"), work.path)
    present = ["torch", *sorted(each for each in allowed.PACKAGES if importlib.util.find_spec(each))]
    present.sort(key=ASK_FOR_THE_RANK.__contains__)
    lines = [LAZY.get(each, f"import {each}") for each in present]
    work.write(
        "train.py",
        "\n".join([STANDARD, *lines, "import snapshot, sys", "'state' in sys.argv and snapshot.save('state')"]),
    )
    work.spawn(BIN / "torchrun", "--standalone", "--nproc-per-node=2", "train.py", "state").ends(0)
    found = {"fresh": work.notes("state")}
    work.run(2, "--keep-warm=100", "train.py", "earlier").ends(0)
    node = work.run(2, "train.py", "state").ends(0).report["nodes"][0]
    return found | {
        "forked": work.notes("state"),
        "node": node,
        "temp": [each.name for each in work.path.glob("tmp/*")],
    }


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    """Made once, by whichever of pytest's processes comes first."""
    base = tmp_path_factory.getbasetemp()
    with open((base.parent if base.name.startswith("popen-") else base) / "allowed.json", "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.seek(0, 2):
            work = Workspace(tmp_path_factory.mktemp("w"))
            try:
                json.dump(run_both(work), file)
            finally:
                work.close()
        file.seek(0)
        return json.load(file)


def differences(states, is_its):
    fresh, forked = ([states[kind][rank]["values"] for rank in "01"] for kind in ("fresh", "forked"))
    names = [name for name in fresh[0] if is_its(name.partition(".")[0])]
    assert (states["node"]["start"], bool(names)) == ("warm", True), states["node"]["imports_ended_at"]
    for name in (name for name in names if not any(fnmatch.fnmatchcase(name, each) for each in HARMLESS)):
        theirs, ours = [each.get(name) for each in fresh], [each.get(name) for each in forked]
        if ours[0] == ours[1] if theirs[0] != theirs[1] else ours != theirs:
            yield name, theirs, ours


@pytest.mark.parametrize(
    "package",
    [
        pytest.param(each, marks=[pytest.mark.gpu, pytest.mark.long] * (each in ONLY_IN_CUDA_BUILDS))
        for each in sorted(allowed.PACKAGES)
    ],
)
def test_a_fork_has_what_a_fresh_worker_has_of(states, package):
    assert list(differences(states, package.__eq__)) == []


def test_a_fork_has_what_a_fresh_worker_has_of_the_standard_library(states):
    assert list(differences(states, sys.stdlib_module_names.__contains__)) == []


def test_all_of_them_are_imported_ahead_and_nothing_else_is(states):
    node, (fresh, forked) = states["node"], (states[kind]["1"] for kind in ("fresh", "forked"))
    assert (node["start"], "RANK, which differs" in node["imports_ended_at"]) == ("warm", True), node
    assert forked["own"] == fresh["own"]
    extra = {name.partition(".")[0] for name in set(forked["modules"]) - set(fresh["modules"])}
    assert extra - sys.stdlib_module_names == {"forgelaunch", "setproctitle"}
    assert [
        each for each in states["temp"] if not each.startswith(("torchinductor_", "torchelastic_", "forgelaunch-"))
    ] == []
