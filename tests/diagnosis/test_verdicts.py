"""A verdict has the user's own line, says what the culprit is doing, and shows the errors that it has printed."""

from pathlib import Path

import pytest

HANGS = ["--no-health", "--hang-timeout=3"]


def test_a_deep_stack_keeps_the_users_frames_and_is_whole_in_the_runs_folder(work):
    script = work.script(
        """
        class Stuck(torch.nn.Module):
            def forward(self, x): time.sleep(999)
        def validate():
            net = Stuck()
            for _ in range(100): net = torch.nn.Sequential(net)
            net(0)
        validate() if RANK == 1 else step()
    """,
        join=True,
    )
    launch = work.run(2, *HANGS, script).ends(124)
    detail = launch.fault["detail"]
    assert ["in validate" in detail, "in forward" in detail, "more frames in torch]" in detail] == [True] * 3
    assert len(detail.splitlines()) < 30
    assert (Path(launch.report["run_dir"]) / "attempt-0/stacks.txt").read_text().count("in _call_impl") > 50


def test_a_rank_that_waits_for_its_loader_is_shown_with_the_loaders_stack(work):
    script = work.script(
        """
        class Shards(torch.utils.data.Dataset):
            def __len__(self): return 9
            def __getitem__(self, index): return self.read_shard(index)
            def read_shard(self, index):
                time.sleep(999 * (RANK == 1 and index == 3))
                return index
        for _ in torch.utils.data.DataLoader(Shards(), num_workers=2): step()
    """,
        join=True,
    )
    launch = work.run(2, *HANGS, script).ends(124)
    assert ("is waiting for a DataLoader" in launch.fault["summary"], launch.fault["ranks"]) == (True, [1])
    assert "in read_shard" in launch.fault["detail"].partition("process that it waits for")[2]
    assert "most recent call first" not in launch.err


@pytest.mark.fresh("template")
def test_a_rank_that_compiles_is_not_hung(work):
    script = work.script(
        """
        def backend(graph, inputs):
            await_file("go")
            return graph
        if RANK == 1: torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
        step()
    """,
        join=True,
    )
    launch = work.run(2, "--no-health", "--hang-timeout=6", script)
    launch.sees(r"Rank 1 on \S+ is compiling")
    assert "compiling" in work.forgelaunch("status", "--stalled-after=1").ends(0).out
    work.write("go", "")
    launch.ends(0)


@pytest.mark.parametrize(
    ("action", "code", "words"),
    [
        ("os.dup2(os.pipe()[1], 1); print('x' * 10**6)", 124, "is blocked on its output"),
        ("sys.stdin = open(os.pipe()[0]); breakpoint(); pass", 124, "is at a breakpoint"),
        ("breakpoint(); pass", 1, "left a breakpoint"),
    ],
)
def test_a_rank_that_cannot_write_or_is_at_a_breakpoint_is_said_to_be_that(work, action, code, words):
    launch = work.run(2, *HANGS, work.script(f"if RANK == 1: {action}\nstep()", join=True)).ends(code)
    assert (words in launch.err, launch.fault["ranks"]) == (True, [1])
    assert ("--debug-rank 1" in launch.err) == ("breakpoint" in action)


SWALLOWED = """
    import logging, threading
    def read(): open("/no/such/shard-17.bin")
    if RANK == 0:
        print("ValueError: a bystander's", file=sys.stderr)
        dist.barrier()
    elif sys.argv[1] == "leaves":
        try: read()
        except OSError: logging.exception("training stopped")
    else:
        threading.Thread(target=read, name="prefetch").start()
        time.sleep(999)
"""


@pytest.mark.parametrize(("how", "code", "words"), [("leaves", 1, "printed this"), ("waits", 124, "thread prefetch")])
def test_an_error_that_the_culprit_did_not_die_of_is_in_the_verdict(work, how, code, words):
    fault = work.run(2, *HANGS, work.script(SWALLOWED, join=True), how).ends(code).fault
    assert (fault["ranks"], words in fault["detail"], "bystander" in fault["detail"]) == ([1], True, False)
    assert "FileNotFoundError: [Errno 2] No such file or directory: '/no/such/shard-17.bin'" in fault["detail"]


def test_a_loaders_own_error_leads_with_its_fix(work, root):
    script = work.script("""
        import torch
        for _ in torch.utils.data.DataLoader([torch.zeros(4_000_000)] * 4, batch_size=2, num_workers=1): pass
    """)
    small_shm = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=8m shm /dev/shm; exec "$@"', "-"]
    fault = work.run(1, "--no-health", script, on=small_shm).ends(1).fault
    assert "DataLoader worker raise RuntimeError: unable to" in fault["summary"].splitlines()[0]
    assert "Enlarge /dev/shm" in fault["fix"]


DISAGREEMENTS = {
    "an all-reduce on rank 0 only": (
        """
        if RANK == 0: dist.all_reduce(torch.ones(1))  # odd
        dist.all_reduce(torch.ones(577))  # usual
        """,
        [0],
        ["only some ranks reach", "line {odd} in", "line {usual}, in"],
    ),
    "a gather of unequal lengths": (
        """
        mine = torch.ones(3 if RANK == 1 else 5)
        dist.all_gather([mine.clone() for _ in range(3)], mine)  # odd
        """,
        [1],
        ["Pad the tensors", "line {odd}, in"],
    ),
    "a skipped new_group": (
        """
        if RANK != 2: dist.new_group([0, 1])
        step(dist.new_group([0, 1, 2]))  # odd
        """,
        [2],
        ["rank 2: 1 call and ranks 0 and 1: 2 calls", "line {odd}, in"],
    ),
    "a broadcast that is larger at its sender": (
        """
        dist.broadcast(torch.ones(4 if RANK else 40), 0)  # odd
        step()
        """,
        [0],
        ["in a smaller broadcast", "line {odd} in", "the sender's size"],
    ),
    "other members for a new_group": (
        "step(dist.new_group([0, 1] if RANK == 0 else [0, 1, 2]))  # odd",
        [0],
        ["new_group", "line {odd}, in"],
    ),
    "a larger model on rank 0": (
        "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4 + (RANK == 0)))  # odd",
        [0],
        ["another model than the rest", "line {odd}, in"],
    ),
    "more parameters on rank 1": (
        "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4, bias=RANK == 1))  # odd",
        [1],
        ["rank 1: 2 parameters", "line {odd}, in"],
    ),
}


@pytest.mark.compiler
@pytest.mark.parametrize(("body", "odd", "words"), DISAGREEMENTS.values(), ids=DISAGREEMENTS)
def test_of_ranks_that_disagree_the_minority_is_named_with_each_sides_line(work, body, odd, words):
    script = work.script(body, join=True)
    launch = work.run(3, *HANGS, script)
    launch.process.wait()
    lines = {line.rpartition("# ")[2]: n for n, line in enumerate((work.path / script).read_text().splitlines(), 1)}
    verdict = "\n".join(launch.fault[part] for part in ("summary", "fix", "detail"))
    assert launch.fault["ranks"] == odd, verdict
    assert [each for each in words if each.format(**lines) not in verdict] == [], verdict
    assert "went on" not in verdict


@pytest.mark.parametrize("has_joined", [True, False])
def test_a_stale_build_lock_is_named(work, has_joined):
    work.write("build/lock", "")
    body = "from torch.utils.file_baton import FileBaton; FileBaton('build/lock').wait()"
    script = work.script("step(); " * has_joined + body, join=has_joined)
    assert work.run(2, *HANGS, script).ends(124).fault["summary"].endswith("holds: build/lock")


@pytest.mark.parametrize(
    "body",
    [
        "for each in signal.valid_signals() - {9, 17, 19}: signal.signal(each, lambda *_: os._exit(3))\n"
        "import ctypes; RANK or ctypes.PyDLL(None).sleep(7)\nstep()",
        "step(); os.execlp('sleep', 'sleep', '7')",
    ],
    ids=["a handler for every signal", "an exec"],
)
def test_looking_at_a_healthy_script_does_not_end_it(work, body):
    limit = ["--hang-timeout=3"] * ("exec" in body)
    work.run(2, *limit, work.script(body, join=True), env={"FORGELAUNCH_HANG_WARNING": "3"}).ends(0)
