"""A script cannot tell a warm start from torchrun, and where it could, the start is cold."""

import signal

import psutil
import pytest
from support import BIN, JOIN

PROBE = """
import atexit, multiprocessing, pickle, random, tempfile, threading
import __main__, numpy, torch
facts = {
    "main": [__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__],
    "names": sorted(name for name in globals() if name.startswith("__")),
    "is_main": __main__.__dict__ is globals(),
    "argv": [sys.argv, sys.orig_argv[1:]],
    "path": [each for each in sys.path if not each.startswith(os.environ["TMPDIR"])],  # torch 2.6 adds one
    "flags": [repr(sys.flags), sys.getrecursionlimit(), sys.excepthook is sys.__excepthook__],
    "streams": [[s.name, s.encoding, s.errors, s.write_through] for s in (sys.stdin, sys.stdout, sys.stderr)],
    "descriptors": sorted(os.listdir("/proc/self/fd")),
    "handlers": {int(n): repr(signal.getsignal(n)) for n in signal.valid_signals()},
    "mask": [sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])), signal.set_wakeup_fd(-1)],
    "process": [os.getsid(0) == os.getpid(), sorted(os.sched_getaffinity(0)), open("/proc/self/comm").read()[:6]],
    "threads": [[each.name, each.native_id == os.getpid()] for each in threading.enumerate()],
    "tempdir": tempfile.tempdir,
    "start_method": multiprocessing.get_start_method(allow_none=True),
    "env": {k: v for k, v in os.environ.items() if "RANK" in k or "SIZE" in k and "FR" not in k and "TRACE" not in k},
}
import gc, torch.distributed as dist
from torch.utils.data import DataLoader

class Items(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return index * index

if __name__ == "__main__":
    facts["torch"] = [dist.is_initialized(), torch.get_num_threads(), gc.isenabled(), torch.is_grad_enabled()]
    facts["pickled"] = type(pickle.loads(pickle.dumps(Items()))).__module__
    for method in ("fork", "spawn")[: 2 - RANK]:
        facts[method] = [int(x) for x in DataLoader(Items(), num_workers=1, multiprocessing_context=method)]
    key = multiprocessing.current_process().authkey.hex()
    note("random", [random.random(), numpy.random.rand(), torch.rand(1).item(), key])
    note("facts", facts)
    unclosed = open(f"unclosed.{RANK}", "w")
    unclosed.write('"flushed"')
    atexit.register(note, "atexit", True)
    threading.Thread(target=lambda: (time.sleep(0.3), note("thread", True))).start()
"""


def observe(work, launch):
    launch.ends(0)
    seen = {name: work.notes(name) for name in ("unclosed", "atexit", "thread")}
    seen |= {(rank, key): value for rank, facts in work.notes("facts").items() for key, value in facts.items()}
    first, second = work.notes("random").values()
    assert all(a != b for a, b in zip(first, second, strict=True))
    for path in work.path.glob("[a-z]*.[01]"):
        path.unlink()
    return seen


@pytest.mark.fresh
@pytest.mark.core
@pytest.mark.parametrize(("entry", "starts"), [(["src/train.py"], ["auto", "cold"]), (["-m", "src.train"], ["auto"])])
def test_a_script_sees_what_it_sees_under_torchrun(work, entry, starts):
    work.script(PROBE, "src/train.py")
    expected = observe(work, work.spawn(BIN / "torchrun", "--standalone", "--nproc-per-node=2", *entry, "a", "b c"))
    assert expected["unclosed"] == {0: "flushed", 1: "flushed"}
    for start in starts:
        launch = work.run(2, f"--start={start}", *entry, "a", "b c")
        assert observe(work, launch) == expected
        assert launch.report["nodes"][0]["start"] == start.replace("auto", "warm")


@pytest.mark.parametrize(
    "ending", ["sys.exit('a reason')", "raise KeyError('k')", "raise KeyboardInterrupt", "def broken(:"]
)
def test_a_script_ends_as_it_does_under_python(work, ending):
    script = work.write("train.py", f"import sys\n{ending}\n")
    plain = work.spawn(BIN / "python", script)
    code = plain.process.wait()
    launch = work.run(1, "--start=cold", script).ends(code if code > 0 else 128 + signal.SIGINT)
    assert plain.err in launch.err.partition("forgelaunch: failed")[0]


@pytest.mark.fresh("template")
@pytest.mark.parametrize(
    ("files", "flags", "reason"),
    [
        ({"train.py": "import noisy", "noisy.py": "print()\nimport torch"}, [], "line 1 of noisy.py comes before"),
        ({"train.py": "import torch", "pynvml.py": ""}, [], "pynvml.py has the name"),
        ({"train.py": "import torch"}, ["--env=NSYS_PROFILING_SESSION_ID=1"], "shows a profiler"),
        (
            {
                "train.py": "",
                "busy.py": "import threading, time\nthreading.Thread(target=time.sleep, args=[999]).start()",
            },
            ["--preload", "busy"],
            "preloading busy leaves a thread running",
        ),
    ],
)
def test_the_start_goes_cold_and_says_why(work, files, flags, reason):
    for name, text in files.items():
        work.write(name, text)
    work.script('FRESH = "torch" not in sys.modules\n' + files["train.py"] + '\nnote("fresh", FRESH)')
    launch = work.run(1, *flags, "train.py").ends(0)
    assert reason in launch.err
    assert work.notes("fresh") == {0: True}


def test_a_module_of_the_users_is_imported_ahead_only_if_it_is_named(work):
    for name in ("heavy", "own"):
        work.write(f"{name}.py", "import os\nIMPORTED_BY = os.getpid()")
    script = work.script(
        'import heavy, own\nnote("ahead", [each.IMPORTED_BY != os.getpid() for each in (heavy, own)])', torch=False
    )
    work.run(1, "--no-health", "--preload", "heavy", script).ends(0)
    assert work.notes("ahead") == {0: [True, False]}


def test_a_preload_that_cannot_be_imported_is_bad_input(work):
    assert "No module named 'absent'" in work.run(1, "--preload", "absent", work.script("")).ends(2).err


@pytest.mark.fresh
def test_ps_shows_each_workers_rank_and_script_until_it_sets_a_title(work):
    script = work.script("""
        import torch, setproctitle
        note("pid", os.getpid())
        await_file("go")
        setproctitle.setproctitle(f"trainer-{RANK}")
        note("title", open("/proc/self/cmdline").read().strip("\\0 "))
    """)
    launch = work.run(2, "--no-health", script)
    worker = psutil.Process(work.await_notes(launch, "pid", 2)[1])
    assert "train.py (forgelaunch rank 1)" in " ".join(worker.cmdline())
    assert worker.name().startswith(("python", "pt_"))
    work.write("go", "")
    assert launch.ends(0).report["nodes"][0]["start"] == "warm"
    assert work.notes("title") == {0: "trainer-0", 1: "trainer-1"}


def test_an_import_that_fails_in_the_worker_is_the_scripts_own_error(work):
    work.add_site_folder("installed")
    work.write("installed/sentencepiece.py", "open('effects', 'a').write('x')\nopen('missing.yaml')")
    fault = work.run(1, work.write("train.py", "import torch\nimport sentencepiece")).ends(1).fault
    assert ("FileNotFoundError" in fault["summary"], 'train.py", line 2' in fault["detail"]) == (True, True)
    assert (work.path / "effects").read_text() == "x"


@pytest.mark.parametrize("folder", ["robot-packages", "installed"])
def test_a_restart_runs_the_code_that_is_then_on_disk(work, folder):
    work.add_site_folder("installed")
    work.environ["PYTHONPATH"] += f":{work.path}/robot-packages"
    work.write(f"{folder}/sentencepiece.py", "VERSION = 1")
    script = work.script("""
        import torch, sentencepiece
        note(f"version{ATTEMPT}", sentencepiece.VERSION)
        open(sentencepiece.__file__, "w").write("VERSION = 22")
        sys.exit(ATTEMPT == 0)
    """)
    work.run(1, "--max-restarts=1", script).ends(0)
    assert (work.notes("version0"), work.notes("version1")) == ({0: 1}, {0: 22})


@pytest.mark.parametrize("harm", ["import ctypes; ctypes.string_at(0)", "import posix; posix.pipe()"])
def test_an_import_that_kills_the_template_or_spoils_it_unseen_makes_the_start_cold(work, harm):
    work.add_site_folder("installed")
    work.write("installed/sentencepiece.py", f"import posix\nif b'RANK' not in posix.environ: exec({harm!r})")
    launch = work.run(2, work.script("import torch, sentencepiece\nnote('ran')")).ends(0)
    assert (launch.report["nodes"][0]["start"], len(work.notes("ran"))) == ("cold", 2)


@pytest.mark.fresh("template")
def test_the_health_check_passes_while_the_template_imports_and_the_report_says_where_the_start_went(work):
    work.write("slow.py", "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)")
    script = work.script(f"""{JOIN}
time.sleep(1)
torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
""")
    launch = work.run(2, "--preload=slow", script)
    work.await_event(launch, "gate-passed")
    work.write("go", "")
    performance = launch.ends(0).report["performance"]
    assert (
        list(performance["phases"])
        == list(performance["slowest_hosts"])
        == ["join", "imports", "gate", "script", "first_step"]
    )
    assert performance["phases"]["first_step"] > 0
    assert launch.report["nodes"][0]["start"] == "warm"


@pytest.mark.fresh("template")
def test_the_first_step_is_timed_with_no_break_in_a_compiled_optimizer(work):
    script = work.script("""
        import torch
        from torch._dynamo.utils import counters
        from torch.optim.optimizer import _global_optimizer_post_hooks as hooks, _global_optimizer_pre_hooks
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        def step():
            (2 * weight).sum().backward()
            optimizer.step()
        def breaks():
            torch.compiler.reset(), counters.clear()
            torch.compile(step, backend="eager")()
            return [sum(counters["graph_break"].values()), len(hooks)]
        with_ours = breaks()
        hooks.clear(), _global_optimizer_pre_hooks.clear()
        torch.autograd.backward = torch.autograd.backward.__wrapped__
        note("breaks", [with_ours, breaks()])
    """)
    work.run(1, "--no-health", script).ends(0)
    (with_ours, hooks), (without, _) = work.notes("breaks")[0]
    assert (with_ours, hooks) == (without, 3)
