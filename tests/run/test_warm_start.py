"""A script cannot tell a warm start from torchrun, and where it could, the start is cold."""

import signal

import pytest
from support import BIN

PROBE = """
import atexit, multiprocessing, pickle, random, tempfile, threading
import __main__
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
import gc, numpy, torch, torch.distributed as dist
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


@pytest.mark.core
@pytest.mark.parametrize(("entry", "starts"), [(["src/train.py"], ["warm", "cold"]), (["-m", "src.train"], ["warm"])])
@pytest.mark.long_after(1)
def test_a_script_sees_what_it_sees_under_torchrun(work, entry, starts):
    work.script(PROBE, "src/train.py")
    expected = observe(work, work.spawn(BIN / "torchrun", "--standalone", "--nproc-per-node=2", *entry, "a", "b c"))
    assert expected["unclosed"] == {0: "flushed", 1: "flushed"}
    for start in starts:
        launch = work.run(2, f"--start={start}", *entry, "a", "b c")
        assert observe(work, launch) == expected
        assert launch.report["nodes"][0]["start"] == start


@pytest.mark.parametrize(
    "ending", ["sys.exit('a reason')", "raise KeyError('k')", "raise KeyboardInterrupt", "def broken(:"]
)
@pytest.mark.long_after(2)
def test_a_script_ends_as_it_does_under_python(work, ending):
    script = work.write("train.py", f"import sys\n{ending}\n")
    plain = work.spawn(BIN / "python", script)
    code = plain.process.wait()
    launch = work.run(1, "--start=cold", script).ends(code if code > 0 else 128 + signal.SIGINT)
    assert plain.err in launch.err.partition("forgelaunch: failed")[0]


@pytest.mark.parametrize(
    ("files", "flags", "reason"),
    [
        ({"train.py": 'os.environ["OMP_NUM_THREADS"] = "2"'}, [], "sets OMP_NUM_THREADS"),
        ({"train.py": "import quiet", "quiet.py": "import os\nos.environ['TQDM_DISABLE'] = '1'"}, [], "quiet.py sets"),
        ({"train.py": "", "typing_extensions.py": "raise ImportError"}, [], "typing_extensions.py has the name"),
        ({"train.py": ""}, ["--env=NSYS_PROFILING_SESSION_ID=1"], "shows a profiler"),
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
@pytest.mark.long_after(2)
def test_the_start_goes_cold_and_says_why(work, files, flags, reason):
    for name, text in files.items():
        work.write(name, text)
    work.script(files["train.py"] + '\nnote("fresh", "torch" not in sys.modules)')
    launch = work.run(1, *flags, "train.py").ends(0)
    assert reason in launch.err
    assert work.notes("fresh") == {0: True}


def test_a_module_of_the_users_is_imported_ahead_only_if_it_is_named(work):
    for name in ("heavy", "own"):
        work.write(f"{name}.py", "import os\nIMPORTED_BY = os.getpid()")
    script = work.script('import heavy, own\nnote("ahead", [each.IMPORTED_BY != os.getpid() for each in (heavy, own)])')
    work.run(1, "--no-health", "--preload", "heavy", script).ends(0)
    assert work.notes("ahead") == {0: [True, False]}


def test_a_preload_that_cannot_be_imported_is_bad_input(work):
    assert "No module named 'absent'" in work.run(1, "--preload", "absent", work.script("")).ends(2).err


def test_a_worker_takes_over_its_stand_ins_cpus(work):
    # What numactl does for --numa-binding, done to torchrun's fork, from which the stand-ins inherit it.
    work.write(
        "site/sitecustomize.py",
        """
        import os, sys
        def bind(event, arguments):
            if event == "subprocess.Popen" and "-IS" in arguments[1]:
                os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        sys.addaudithook(bind)
        """,
    )
    work.run(1, "--start=cold", work.script('note("cpus", len(os.sched_getaffinity(0)))')).ends(0)
    assert work.notes("cpus") == {0: 1}
