"""Awkward scripts end as they do under torchrun: in a first launch, in a second, and with a kept template.

A row's output and its files in `out` are compared. A line that begins with OWN holds what each rank draws for itself,
so there it is compared only that the ranks differ.
"""

import re
import shutil
import textwrap
from dataclasses import dataclass, field

import pytest
from support import BIN

SAYS = """\
import os, sys
RANK = int(os.environ["RANK"])
def say(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\\n")
"""


@dataclass
class Row:
    script: str
    start: str
    ahead: str = ""
    """A module that must have been imported ahead."""
    files: dict[str, str] = field(default_factory=dict)
    """Those in `packages` are on PYTHONPATH, and those in `installed` are in a folder that `site` knows."""
    customizing: str = ""
    arguments: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    status: int = 0
    earlier: dict[str, str] = field(default_factory=dict)
    """Files that the first two launches find in place of those in `files`. Only the last one is then compared."""
    earlier_arguments: tuple[str, ...] | None = None
    outdates_template: bool = False
    is_fresh: bool = False
    """It matters what torch's own import reads, or loads."""
    is_slow: bool = False
    """The launch that keeps the template stands for the first one too."""


SHARDS = """
    import datasets
    import torch.distributed as dist
    class Encoder:  # it cannot be pickled, so the name of its cache file is drawn at random
        def __init__(self): self.running = (each for each in ())
        def __call__(self, row): return {"token": row["id"] * 10}
    datasets.disable_progress_bars()
    dist.init_process_group("gloo")
    if RANK == 0:
        datasets.Dataset.from_dict({"id": list(range(4))}).save_to_disk("scratch/data")
    dist.barrier()
    mine = datasets.load_from_disk("scratch/data").shard(2, RANK)
    for turn in range(2):
        mine = mine.map(Encoder()) if turn == RANK else mine
        dist.barrier()
    say(RANK, "trains on", list(mine["id"]))
    dist.destroy_process_group()
"""
TRAINER = """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
    import datasets, numpy, random, sympy.core.random, tempfile, uuid
    generators = [random, sympy.core.random.rng, datasets.fingerprint.fingerprint_rng, numpy.random]
    say("OWN", *(each.random() for each in generators), torch.rand(1).item(), sympy.Dummy().dummy_index, uuid.uuid4())
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
    data = [{"input_ids": torch.arange(i, i + 8), "labels": torch.arange(i, i + 8)} for i in range(16)]
    settings = TrainingArguments("scratch", use_cpu=True, max_steps=3, ddp_backend="gloo", report_to=[])
    trainer = Trainer(model, settings, train_dataset=data)
    trainer.callback_handler.callbacks[1:] = []
    trainer.train()
    say(RANK, sum(each.sum().item() for each in model.parameters()))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""
PER_PROCESS = """
    import multiprocessing, numpy, os, random, tempfile, uuid
    os.write(1, b"imported\\n")
    open("out/imports", "a").write("x")
    RNG, NOISE, ID, PID = random.Random(), numpy.random.default_rng(), uuid.uuid4(), os.getpid()
    SCRATCH, LOCK, RANK = tempfile.TemporaryDirectory(), multiprocessing.Lock(), os.environ["RANK"]
"""
USES_IT = """
    import torch.distributed as dist
    import {0} as made
    say("OWN", made.RNG.random(), made.NOISE.random(), made.ID, made.SCRATCH.name)
    say(RANK, made.RANK, made.PID == os.getpid())
    dist.init_process_group("gloo")
    with made.LOCK:
        dist.barrier()
    dist.destroy_process_group()
"""
CONFIGURED = "import json, sys\nRATE, SETTINGS = sys.argv[-1], json.load(open('settings.json'))"
BFLOAT = "import torch\ntorch.set_default_dtype(torch.bfloat16)"
# MONAI imports them if they are there, which takes several times as long as the rest.
WITHOUT_MONAIS_EXTRAS = "import sys; sys.modules |= dict.fromkeys(['transformers', 'sklearn', 'scipy', 'pandas'])"
WITHOUT_DILL = "import sys; sys.modules['dill'] = None"  # it would hide the fault
SPLIT = "say(RANK, random.sample(range(100), 4))"

ROWS = {
    "datasets names a cache file at random": Row(SHARDS, "warm", "datasets", is_slow=True),
    "a Trainer, and the generators that it imports": Row(TRAINER, "warm", "transformers", is_fresh=True, is_slow=True),
    "MONAI's noise": Row(
        """
        import torch
        from monai.transforms import RandGaussianNoise
        say("OWN", RandGaussianNoise(prob=1.0)(torch.zeros(1, 1)).item())
        """,
        "warm",
        customizing=WITHOUT_MONAIS_EXTRAS,
        is_slow=True,
    ),
    "a seed before rich": Row(f"import random\nrandom.seed(42)\nimport torch, rich.progress\n{SPLIT}", "cold"),
    "a seed before rich and scikit-learn under a condition": Row(
        f"import random, torch\nrandom.seed(42)\nif RANK < 9:\n  import rich.progress, sklearn.cluster\n{SPLIT}",
        "warm",
        is_slow=True,
    ),
    "a variable before h5py": Row('os.environ["ANY"] = "1"\nimport h5py, torch\nsay(os.environ["ANY"])', "cold"),
    "h5py under a condition, and a variable": Row(
        'import torch\nif RANK < 9:\n  import h5py\nos.environ["ANY"] = "1"\nsay(RANK)', "warm"
    ),
    "variables that imports read": Row(
        """
        before = os.environ.get("OMP_NUM_THREADS")
        os.environ["OMP_NUM_THREADS"] = "2"
        import torch, helper
        import torch._inductor.config as config
        say(before, torch.get_num_threads(), config.max_autotune)
        """,
        "warm",
        "torch._inductor.config",
        {"helper.py": 'import os\nos.environ.setdefault("TORCHINDUCTOR_MAX_AUTOTUNE", "1")'},
        is_fresh=True,
        is_slow=True,
    ),
    "a variable for the compiler, set late and by rank": Row(
        """
        import torch
        def main():
            os.environ["TORCHINDUCTOR_MAX_AUTOTUNE"] = str(RANK)
            torch.optim.SGD([torch.ones(1)])
            say(RANK, sys.modules["torch._inductor.config"].max_autotune)
        main()
        """,
        "warm",
    ),
    "a package makes things for its process": Row(
        USES_IT.format("augment"), "warm", files={"packages/augment.py": PER_PROCESS}
    ),
    "a newer version of a listed package does": Row(
        USES_IT.format("sentencepiece"), "warm", "part of sentencepiece", {"installed/sentencepiece.py": PER_PROCESS}
    ),
    "a listed package imports an optional one that does": Row(
        USES_IT.format("sentencepiece"),
        "warm",
        "part of sentencepiece",
        {
            "installed/sentencepiece.py": "import os\nos.write(1, b'first\\n')\nfrom augment import *",
            "installed/augment.py": PER_PROCESS,
        },
    ),
    "a listed package draws a number": Row(
        "import torch, sentencepiece\nsay('OWN', sentencepiece.JITTER)",
        "cold",
        files={"installed/sentencepiece.py": "import random\nJITTER = random.random()"},
    ),
    "imports that the script does not reach": Row(
        """
        import torch
        def speed_up():
            if "--fast" not in sys.argv:
                return
            import fastmath
        speed_up()
        if open("config").read() == "fast":
            import fastmath
        say(torch.tensor(1.001).item(), "torch._dynamo" in sys.modules)
        """,
        "warm",
        files={"packages/fastmath.py": BFLOAT, "config": "exact"},
        earlier={"config": "fast"},
    ),
    "a package reads the arguments and a file": Row(
        "import torch, cfgpkg, sentencepiece\nsay(cfgpkg.RATE, cfgpkg.SETTINGS)",
        "warm",
        files={"installed/cfgpkg.py": CONFIGURED, "installed/sentencepiece.py": "", "settings.json": "2"},
        arguments=("--lr", "0.2"),
        earlier={"settings.json": "1"},
        earlier_arguments=("--lr", "0.1"),
    ),
    "a preloaded one does": Row(
        "import torch, cfgpkg\nsay(cfgpkg.RATE, cfgpkg.SETTINGS)",
        "warm",
        "part of cfgpkg",
        {"packages/cfgpkg.py": CONFIGURED, "settings.json": "2"},
        arguments=("--lr", "0.2"),
        flags=("--preload=cfgpkg",),
        earlier={"settings.json": "1"},
        earlier_arguments=("--lr", "0.1"),
    ),
    "the script upgrades a package": Row(
        """
        import subprocess, torch
        subprocess.check_call(f"echo 'VERSION = 22' >t{RANK}; mv t{RANK} installed/sentencepiece.py", shell=True)
        import sentencepiece
        say(sentencepiece.VERSION)
        """,
        "warm",
        files={"installed/sentencepiece.py": "VERSION = 1"},
        outdates_template=True,
    ),
    "a file of the user's has a package's name": Row(
        "import torch, accelerate\nsay(sys.modules['psutil'].__file__ == os.path.abspath('psutil.py'))",
        "warm",
        files={"psutil.py": "open('out/imports', 'a').write('x')", "installed/accelerate.py": "import psutil"},
    ),
    "an argument holds the local rank, and the script syncs its output": Row(
        "import torch\nopen(sys.argv[1], 'w').write(str(RANK))\nsay('a')\nos.fsync(1)\nos.fdatasync(sys.stderr)",
        "warm",
        arguments=("out/shard-${local_rank}",),
    ),
    "two dashes follow the script, which asks its output for its position and encodes it anew": Row(
        """
        import torch, io
        say(sys.argv[1:], sys.stdout.tell() >= 0)
        sys.stdout.reconfigure(encoding="utf-8")
        sys.stderr = io.TextIOWrapper(sys.stderr.buffer, encoding="utf-8")
        """,
        "warm",
        arguments=("--", "--lr", "1", "--", "a"),
        is_fresh=True,
    ),
    "the script leaves a file open, and an object with a finalizer": Row(
        """
        import torch
        class Saver:
            def __del__(self, write=os.write): write(1, b"saved\\n")
        saver, log = Saver(), open(f"out/{RANK}", "w")
        log.write("the result")
        """,
        "warm",
        customizing=WITHOUT_DILL,
        is_fresh=True,
        is_slow=True,
    ),
    "a file of the user's has the name of a module that we import": Row(
        "import torch, statistics\nsay(statistics.mean([1, 2]))", "cold", files={"statistics.py": "mean = max"}
    ),
    "the script reads a variable that the compiler's import sets": Row(
        "import torch\nsay(os.getenv('TORCHINDUCTOR_CACHE_DIR'))\ntorch.optim.SGD([torch.ones(1)])", "warm"
    ),
    "an import fails": Row("import torch, numpy.absent\nsay('never')", "cold", status=1),
}


def launch(work, row, command, *, is_earlier=False):
    """What can be compared, and the launch."""
    for name in ("out", "scratch"):
        shutil.rmtree(work.path / name, ignore_errors=True)
    (work.path / "out").mkdir()
    for name, text in (row.files | row.earlier if is_earlier else row.files).items():
        if not (work.path / name).exists() or (work.path / name).read_text() != textwrap.dedent(text):
            work.write(name, text)
    arguments = row.earlier_arguments if is_earlier and row.earlier_arguments else row.arguments
    ended = work.spawn(*command, "--nproc-per-node=2", "train.py", *arguments).ends(row.status)
    lines = [re.sub(r"^\[\S+ rank 1\] ", "", line) for line in ended.out.splitlines()]
    own = [line.split()[1:] for line in lines if line.startswith("OWN")]
    assert all(first != second for first, second in zip(*own, strict=True)), own
    files = {path.name: path.read_bytes() for path in (work.path / "out").iterdir()}
    shared = sorted(line for line in lines if not line.startswith("OWN"))
    return (shared, len(own), files), ended


@pytest.mark.parametrize(
    "row",
    [pytest.param(row, id=name, marks=[pytest.mark.fresh("template")] * row.is_fresh) for name, row in ROWS.items()],
)
def test_a_script_ends_as_it_does_under_torchrun(work, row):
    work.add_site_folder("installed")
    work.customize(row.customizing)
    work.environ["PYTHONPATH"] += f":{work.path}/packages"
    work.write("train.py", SAYS + textwrap.dedent(row.script))
    expected, _ = launch(work, row, [BIN / "torchrun", "--standalone"])
    assert row.status or any(expected)
    run = [BIN / "forgelaunch", "run", *row.flags]
    commands = [run] if row.start == "cold" else [run, [*run, "--keep-warm=200"], run][row.is_slow :]
    for number, command in enumerate(commands, 1):
        is_earlier = number < len(commands) and bool(row.earlier)
        found, ended = launch(work, row, command, is_earlier=is_earlier)
        node = ended.report["nodes"][0]
        assert is_earlier or found == expected
        assert (node["start"], ended.report["warnings"]) == (row.start, []), node["imports_ended_at"]
        assert not row.ahead or row.ahead in node["imported_ahead"]
    was_kept = ended.report["performance"]["phases"]["imports"] == 0
    assert was_kept == (row.start == "warm" and not row.outdates_template), ended.err
