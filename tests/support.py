"""Running forgelaunch as a user would, and waiting for what it does."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import typing
from pathlib import Path

import psutil

from forgelaunch.protocol import codec
from forgelaunch.runs import events

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
QUICK_PROBE = "forgelaunch probe --quick --report=r.json"  # it counts the workers, and imports no torch
FORGELAUNCH = str(BIN / "forgelaunch")
EXAMPLE = str(ROOT / "scripts/train_example.py")
FAULTY_JOB = str(ROOT / "benchmarks/faulty_job.py")
PATIENCE_S = 300
INTERNAL_ERROR = re.compile(r'"kind": "internal"|had an error of its own')

# Every test script starts with this. `note` leaves a file that the test can read, even from a silenced rank.
PRELUDE = """\
import json, os, signal, sys, time
RANK = int(os.environ["RANK"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def note(name, value=None):
    with open(f".{name}.{RANK}", "w") as file:
        json.dump(value, file)
    os.rename(file.name, file.name[1:])
def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""
JOIN = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
def step(group=None):
    values = torch.ones(4)
    dist.all_reduce(values, group=group)
    return int(values[0])
step()
"""
# After JOIN. Each step takes 0.05 s or more, and all ranks end at the same one once the file `go` is there.
TRAINS_UNTIL_GO = """\
for number in range(10**9):
    print("step", number, "x" * 100)
    note("step", number)
    time.sleep(0.05)
    go = torch.tensor(int(os.path.exists("go")))
    dist.all_reduce(go)
    if go:
        break
"""
TRAINER = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, attn_implementation="eager"))
data = [{"input_ids": torch.arange(i, i + 8), "labels": torch.arange(i, i + 8)} for i in range(16)]
place = {} if "gpu" in sys.argv else {"use_cpu": True, "ddp_backend": "gloo"}
arguments = TrainingArguments("out", max_steps=3, per_device_train_batch_size=2, report_to=[], **place)
Trainer(model, arguments, train_dataset=data).train()
note("result", [arguments.world_size, sum(each.sum().item() for each in model.parameters())])
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
ON_NCCL = """
import torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
values = torch.ones(4, device="cuda")
dist.all_reduce(values)
torch.cuda._sleep(1)
torch.cuda.synchronize()
"""
# Spoils one function of torch.distributed in every fork of the template, which is where the health check runs.
SABOTAGE = """\
import os, signal, sys, time
def patch():
    dist = sys.modules.get("torch.distributed")
    if dist and not hasattr(dist, "sabotaged"):
        dist.sabotaged = real = getattr(dist, {function!r})
        def spoiled(*args, **options):
            RANK, SIZE = int(os.environ.get("RANK", -1)), dist.get_world_size() if dist.is_initialized() else 0
            if {when}:
                {action}
            return real(*args, **options)
        setattr(dist, {function!r}, spoiled)
os.register_at_fork(after_in_child=patch)
"""
# For a worker that makes its own imports, a fifth of which would go to the garbage collector.
COLLECTS_SELDOM = "import gc, os\nif 'RANK' in os.environ: gc.set_threshold(50_000)"
HANDS_OVER = """\
import sys
sys.path.insert(0, {lab!r})
from stand_in import hand_over
del sys.path[0], sys.modules["stand_in"]
hand_over({servers!r})
"""


def plain_environment():
    foreign = ("NCCL_", "GLOO_", "TORCH", "PET_", "SLURM_", "FORGELAUNCH_", "OMP_", "XDG_", "PYTHON", "NO_COLOR")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)}


def wait_for(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE_S
    while True:
        began = time.monotonic()
        if found := condition():
            return found
        assert began < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(min(1, 0.03 + 8 * (time.monotonic() - began)))  # a costly look must leave the CPUs to the job


class Launch:
    """A command that is running or has ended, with its output in files."""

    def __init__(self, command, folder, name, **options):
        self._paths = {kind: folder / f".{name}.{kind}" for kind in ("out", "err")}
        self.report_path = folder / f".{name}.json"
        with open(self._paths["out"], "wb") as out, open(self._paths["err"], "wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            environ = {"FORGELAUNCH_REPORT": str(self.report_path), **options["env"]}
            options["env"] = {name: value for name, value in environ.items() if value is not None}
            self.process = subprocess.Popen(command, **{"cwd": folder, **streams, **options}, start_new_session=True)

    @property
    def raw(self):
        return self._paths["out"].read_bytes()

    @property
    def out(self):
        return self.raw.decode(errors="replace")

    @property
    def err(self):
        return self._paths["err"].read_text(errors="replace")

    @property
    def report(self):
        return json.loads(self.report_path.read_text())

    @property
    def fault(self):
        return self.report["fault"]

    @property
    def blamed(self):
        return self.fault["kind"], self.fault["hosts"], self.fault["ranks"]

    def until(self, condition):
        def met():
            ended = self.process.poll() is not None
            found = condition()
            assert found or not ended, f"it ended with {self.process.returncode}:\n{self.out}\n{self.err}"
            return found

        return wait_for(met, lambda: f"a running job:\n{self.out}\n{self.err}")

    def sees(self, pattern):
        return self.until(lambda: re.search(pattern, self.out + self.err))

    def send(self, number):
        self.process.send_signal(number)

    def ends(self, code=0):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(PATIENCE_S)
        assert self.process.returncode == code, f"status {self.process.returncode}:\n{self.out[-3000:]}\n{self.err}"
        assert "forgelaunch/cli/main.py" not in self.err, self.err
        return self


class Workspace:
    """A folder to launch from, with a home, state and temp folder of its own."""

    def __init__(self, path, servers=None):
        """`servers` are those of lab/preimport.py, by kind of process."""
        self.path, self._servers = path, servers or {}
        self._launches = []
        for name in ("home", "tmp", "site"):
            (path / name).mkdir()
        self.customize(COLLECTS_SELDOM)
        if servers:
            self.customize(HANDS_OVER.format(lab=str(ROOT / "tests/lab"), servers=servers))
        self.environ = plain_environment() | {
            "HOME": str(path / "home"),
            "SHELL": "/bin/bash",  # salloc starts it, and a CI service may set none
            "TMPDIR": str(path / "tmp"),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONPATH": str(path / "site"),  # also marks every process of this test, on every host
            "CUDA_VISIBLE_DEVICES": "",
        }

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))
        return name

    def script(self, body, name="train.py", *, join=False, torch=True):
        """It imports torch, as users' scripts do, so it starts warm. With `join` it is in a group on gloo."""
        opening = JOIN if join else "import torch\n" if torch and "torch" not in body else ""
        return self.write(name, PRELUDE + opening + textwrap.dedent(body))

    def customize(self, code):
        """Every interpreter of this test runs it as it starts."""
        with open(self.path / "site/sitecustomize.py", "a") as file:
            print(textwrap.dedent(code), file=file)

    def add_site_folder(self, name):
        """What is written to this folder counts as installed, and comes before the environment's own packages."""
        prefix = self.path / "prefix"
        folder = prefix / f"lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
        folder.mkdir(parents=True)
        (self.path / name).symlink_to(folder)
        self.customize(f"import site\nsite.PREFIXES.append({str(prefix)!r})")
        self.environ["PYTHONPATH"] += f":{folder}"

    def sabotage(self, when, action, function="all_reduce"):
        self.customize(SABOTAGE.format(when=when, action=action, function=function))

    def spawn(self, *command, env=None, **options):
        environ = self.environ | (env or {})
        self._launches.append(Launch(command, self.path, f"launch{len(self._launches)}", env=environ, **options))
        return self._launches[-1]

    def forgelaunch(self, *arguments, on=(), **options):
        return self.spawn(*on, FORGELAUNCH, *arguments, **options)

    def run(self, workers, *arguments, **options):
        return self.forgelaunch("run", f"--nproc-per-node={workers}", *arguments, **options)

    def program(self, name, text):
        (self.path / self.write(name, text)).chmod(0o755)
        return name

    def notes(self, name):
        """What each rank has noted under `name`, by rank."""
        return {int(path.suffix[1:]): json.loads(path.read_text()) for path in self.path.glob(f"{name}.[0-9]*")}

    def await_notes(self, launch, name, count):
        launch.until(lambda: len(self.notes(name)) >= count)
        return self.notes(name)

    def await_event(self, launch, name):
        """Of a run in the default folder."""
        launch.until(lambda: any(f'"{name}"' in path.read_text() for path in self.path.glob("home/**/events.jsonl")))

    def await_steps(self, launch, more):
        """Until a script with TRAINS_UNTIL_GO has taken `more` steps than it has now."""
        start = self.notes("step").get(0, 0)
        launch.until(lambda: self.notes("step").get(0, 0) >= start + more)

    def finishes(self, launch, code=0, *, warnings=1):
        """Ends a script with TRAINS_UNTIL_GO, of which no line may be missing, and for which no host may be blamed."""
        self.write("go", "")
        report = launch.ends(code).report
        for tag in ("", r"\[\S+ rank 1\] "):
            steps = re.findall(rf"^{tag}step (\d+) x{{100}}$", launch.out, re.M)
            assert steps == [str(number) for number in range(self.notes("step")[0] + 1)]
        assert (len(report["attempts"]), len(report["warnings"])) == (1, warnings), launch.err
        assert [each for each in (*report["warnings"], *report["faults"]) if each["hosts"]] == []
        assert not list(self.path.glob("home/.local/state/forgelaunch/history/*fault*"))
        self.await_no_process()

    def processes(self, word=""):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                ours = self.environ["PYTHONPATH"] in process.environ().get("PYTHONPATH", "")
                # A node kills a template that is not its child, but cannot wait for it.
                if ours and word in " ".join(process.cmdline()) and not (self._servers and is_killed(process.pid)):
                    found.append(process)
        return found

    def await_no_process(self):
        wait_for(lambda: not self.processes(), lambda: f"the end of {[p.cmdline() for p in self.processes()]}")

    def internal_errors(self):
        """What any launch has stored or shown of an error of forgelaunch's own."""
        found = []
        for folder, _, names in os.walk(self.path):
            for path in (Path(folder, name) for name in names if name.endswith((".json", ".jsonl", ".err", ".out"))):
                text = path.read_text(errors="replace") if path.is_file() else ""
                found += [f"{path}: {text[sign.start() :][:4000]}"] if (sign := INTERNAL_ERROR.search(text)) else []
        return found

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        for launch in self._launches:
            launch.process.kill()
            launch.process.wait()


def is_killed(pid):
    with contextlib.suppress(OSError):
        pending = re.search(r"ShdPnd:\s+(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
        return bool(int(pending, 16) & 1 << signal.SIGKILL - 1)
    return True


def weights(path):
    """Those in a checkpoint of the example's."""
    import torch  # here, since most of pytest's processes can do without

    return {name: each.tolist() for name, each in torch.load(path)["model"].items()}


def on_nccl(work, *bodies):
    return work.script(ON_NCCL + "".join(map(textwrap.dedent, bodies)))


def own_processes(work, rank):
    """forgelaunch's on the host of `rank`, by their parts."""
    (worker,) = work.processes(f"(forgelaunch rank {rank})")
    network = os.readlink(f"/proc/{worker.pid}/ns/net")

    def on_its_host(word):
        found = [each for each in work.processes(word) if os.readlink(f"/proc/{each.pid}/ns/net") == network]
        return max((each for each in found if each.name() != "ssh"), key=lambda each: each.num_fds(), default=None)

    own = {"node": on_its_host("forgelaunch.node"), "template": on_its_host(" template "), "torchrun": worker.parent()}
    return {name: process for name, process in own.items() if process}


def read_event(line):
    """One line of events.jsonl, as the record that it was written from."""
    fields, kinds = json.loads(line), {kind.name: kind for kind in typing.get_args(events.Event)}
    return events.Record(fields["time"], fields["run_id"], codec.load(kinds[fields["event"]], {"fault": None} | fields))
