"""Installed modules are imported once for all workers, unless the script could tell."""

import json
import os
import random

import psutil
import pytest
from support import BIN, JOIN

SEEDS = range(int(os.environ.get("PRELUDES", 3)))
NOTES_ITS_IMPORT = """
import os
PID, WHERE = os.getpid(), "installed"
SEEN = [os.environ.get(__name__.upper() + "_MODE"), os.environ.get("SET_BY_TWO")]
"""
ACTIONS = [
    "os.environ['ONE_MODE'] = 'plain'",
    "os.environ['two_mode'.upper()] = 'computed'",
    "os.environ.setdefault('UNREAD', '1')",
    "import helper",
    "import helper; helper.configure()",
    "sys.path.insert(0, os.path.join(os.path.dirname(__file__), 'vendor'))",
    "sys.path.append(os.environ['HOME'])",
    "open(f'effects.{sys.argv[1]}', 'a').write('x')",
]


@pytest.fixture
def install(work):
    work.environ["PYTHONPATH"] += f":{work.path}/site-packages"
    return lambda name, text="": work.write(f"site-packages/{name}.py", NOTES_ITS_IMPORT + text)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.long_after(1)
def test_a_generated_prelude_has_the_effect_that_it_has_under_torchrun(work, install, seed):
    install("one")
    install("two", "os.environ['SET_BY_TWO'] = '1'")
    work.write("vendor/two.py", NOTES_ITS_IMPORT.replace("installed", "vendored"))
    work.write(
        "helper.py", "import os\nos.environ['TWO_MODE'] = 'helper'\ndef configure(): os.environ['ONE_MODE'] = 'call'"
    )
    chance = random.Random(seed)
    lines = ["import one", "import two", ACTIONS[-1], *chance.sample(ACTIONS[:-1], 2)]
    chance.shuffle(lines)
    script = work.script("\n".join([*lines, "note(sys.argv[1], [one.SEEN, two.SEEN, two.WHERE])"]))
    work.spawn(BIN / "torchrun", "--standalone", script, "theirs").ends(0)
    work.run(1, "--no-health", script, "ours").ends(0)
    assert work.notes("ours") == work.notes("theirs"), lines
    assert (work.path / "effects.ours").read_text() == "x"


@pytest.mark.long
def test_a_module_that_a_fork_would_spoil_is_left_out_alone_and_remembered(work, install):
    install("plain")
    install("by_rank", "RANK = os.environ.get('RANK')")
    install("threaded", "import threading, time\nthreading.Thread(target=time.sleep, args=[99], daemon=True).start()")
    install("counted", "open('imports', 'a').write('x')")
    script = work.script("""
        import counted, by_rank, threaded, plain
        note("seen", [by_rank.RANK, *(each.PID == os.getpid() for each in (threaded, plain))])
    """)
    for _ in range(2):
        work.write("imports", "")
        launch = work.run(2, "--no-health", script).ends(0)
        assert work.notes("seen") == {0: ["0", True, False], 1: ["1", True, False]}
        assert "by_rank itself, because it reads RANK" in launch.err
        assert "threaded itself, because it leaves a thread running" in launch.err
    assert ((work.path / "imports").read_text(), launch.report["nodes"][0]["start"]) == ("x", "warm")


@pytest.mark.long
def test_one_import_finds_what_another_wrote_and_a_seed_survives(work, install):
    install("two", "os.environ['SET_BY_TWO'] = '1'")
    install("one")
    install("seeded", "import torch; torch.manual_seed(7)")
    script = work.script(
        'import two, one, seeded, torch\nnote("seen", [one.SEEN[1], one.PID != os.getpid(), torch.initial_seed()])'
    )
    work.run(1, "--no-health", script).ends(0)
    assert work.notes("seen") == {0: ["1", True, 7]}


def test_a_plain_error_in_an_import_does_not_start_the_script_again(work):
    work.write("config.py", "open('missing.yaml')")
    script = work.script("open('effects', 'a').write('x')\nimport config, torch")
    assert "FileNotFoundError" in work.run(1, "--no-health", script).ends(1).fault["summary"]
    assert (work.path / "effects").read_text() == "x"


@pytest.mark.long
def test_a_helpers_variable_for_the_compiler_takes_effect_after_torch(work):
    work.write("helper.py", 'import os, torch\nos.environ["TORCHINDUCTOR_MAX_AUTOTUNE"] = "1"')
    script = work.script(
        'import helper\nif RANK == 0:\n import torch._inductor.config as c\n note("on", c.max_autotune)'
    )
    launch = work.run(1, "--no-health", script).ends(0)
    assert (work.notes("on"), launch.report["nodes"][0]["start"]) == ({0: True}, "warm")
    assert launch.err.count("helper.py sets TORCHINDUCTOR_MAX_AUTOTUNE") == 1


@pytest.mark.long
def test_a_variable_that_the_source_hides_is_told_of_and_holds_the_next_time(work, install):
    install("one")
    script = work.script('getattr(os, "envi" + "ron")["ONE_MODE"] = "x"\nimport one\nnote("seen", one.SEEN[0])')
    assert "has had no effect: the script sets ONE_MODE" in work.run(1, "--no-health", script).ends(0).err
    work.run(1, "--no-health", script).ends(0)
    assert work.notes("seen") == {0: "x"}


@pytest.mark.parametrize("death", ["os.abort()", "raise ImportError('import me first')"])
@pytest.mark.long_after(1)
def test_a_worker_that_dies_of_a_warm_import_is_started_cold(work, death):
    work.write("first.py", f"import os\nif 'libtorch' in open('/proc/self/maps').read(): {death}")
    script = work.script('import first\nnote("done")')
    assert "died while it imported first" in work.run(1, "--no-health", script).ends(0).err
    assert work.notes("done") == {0: None}
    (lessons,) = work.path.glob("home/.cache/forgelaunch/starts/*.json")
    assert "imported first" in json.loads(lessons.read_text())["cold_reason"]


def test_ps_shows_each_workers_rank_and_script_until_it_sets_a_title(work):
    script = work.script("""
        import setproctitle
        note("pid", os.getpid())
        await_file("go")
        setproctitle.setproctitle(f"trainer-{RANK}")
        note("title", open("/proc/self/cmdline").read().strip("\\0 "))
    """)
    launch = work.run(2, "--no-health", script)
    worker = psutil.Process(work.await_notes(launch, "pid", 2)[1])
    assert "train.py (forgelaunch rank 1)" in " ".join(worker.cmdline())
    assert worker.environ()["RANK"] == "1"
    work.write("go", "")
    assert (launch.ends(0).report["nodes"][0]["start"], work.notes("title")) == (
        "warm",
        {0: "trainer-0", 1: "trainer-1"},
    )


@pytest.mark.long
def test_what_only_the_last_run_shows_is_imported_ahead_for_the_same_arguments(work, install):
    install("late")
    script = work.script("""
        if "--late" in sys.argv:
            import late
        note("seen", "late" in sys.modules and sys.modules["late"].PID != os.getpid())
    """)
    seen = []
    for arguments in (["--late"], ["--late"], []):
        work.run(1, "--no-health", script, *arguments).ends(0)
        seen.append(work.notes("seen")[0])
    assert seen == [False, True, False]


def test_the_gate_passes_while_the_template_imports_and_the_report_says_where_the_start_went(work, install):
    install("slow", "import time, torch\nwhile not os.path.exists('go'): time.sleep(0.02)")
    script = work.script(f"""import slow\n{JOIN}
time.sleep(1)
torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
""")
    launch = work.run(2, script)
    launch.sees("healthy:")
    work.write("go", "")
    performance = launch.ends(0).report["performance"]
    assert (
        list(performance["phases"])
        == list(performance["slowest_hosts"])
        == ["join", "imports", "gate", "script", "first_step"]
    )
    assert performance["phases"]["first_step"] > 0
    assert launch.report["nodes"][0]["start"] == "warm"


@pytest.mark.long
def test_the_first_step_is_timed_with_no_break_in_a_compiled_optimizer(work):
    script = work.script("""
        import torch
        from torch._dynamo.utils import counters
        from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
        weight = torch.ones(1, requires_grad=True)
        weight.grad, optimizer = torch.ones(1), torch.optim.SGD([weight])
        def breaks():
            torch.compiler.reset(), counters.clear()
            torch.compile(lambda: optimizer.step(), backend="eager")()
            return [sum(counters["graph_break"].values()), len(hooks)]
        with_ours = breaks()
        hooks.clear()
        note("breaks", [with_ours, breaks()])
    """)
    work.run(1, "--no-health", script).ends(0)
    (with_ours, hooks), (without, _) = work.notes("breaks")[0]
    assert (with_ours, hooks) == (without, 1)
