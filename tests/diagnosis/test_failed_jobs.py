"""The verdict on a job that fails."""

import os
from pathlib import Path

import pytest
from support import FORGELAUNCH

LOADER = """
class Dying(torch.utils.data.Dataset):
            def __len__(self): return 9
            def __getitem__(self, index): os.kill(os.getpid(), signal.SIGKILL)
        list(torch.utils.data.DataLoader(Dying(), num_workers=1))
""".strip()


def one_bad_rank(work, action):
    return work.script(
        f"""
    def culprit():
        {action}
    if RANK == 1:
        culprit()
    while True:
        step()
    """,
        join=True,
    )


@pytest.mark.parametrize(
    ("action", "code", "kind", "words"),
    [
        pytest.param(
            "raise ValueError('bad batch')", 1, "error", ["ValueError: bad batch", "in culprit"], marks=pytest.mark.core
        ),
        ("import ctypes; ctypes.string_at(0)", 139, "crash", ["SIGSEGV", "in culprit"]),
        ("os.abort()", 134, "crash", ["SIGABRT", "in culprit"]),
        ("os.kill(os.getpid(), 9)", 137, "killed", ["SIGKILL"]),
        ("print('no config', file=sys.stderr); os._exit(7)", 7, "exit", ["status 7", "no config"]),
        ("sys.exit(0)", 1, "early-exit", ["exited early"]),
        ("os._exit(0)", 1, "early-exit", ["exited early"]),
        (LOADER, 1, "error", ["DataLoader workers died"]),
        ("raise RuntimeError('NCCL error: ')", 1, "nccl", ["Unknown NCCL error", "version"]),
        # The peers fail first, and this rank's own error comes a moment later.
        (
            "try: 1 / 0\n        finally: dist.destroy_process_group(); time.sleep(0.5)",
            1,
            "error",
            ["ZeroDivisionError"],
        ),
    ],
)
def test_the_guilty_rank_is_named_and_bystanders_are_not(work, action, code, kind, words):
    launch = work.run(3, one_bad_rank(work, action)).ends(code)
    verdict = launch.err.rpartition("forgelaunch: failed")[2]
    assert (launch.report["status"], launch.fault["kind"], launch.fault["ranks"]) == ("failed", kind, [1])
    assert all(word in verdict for word in words), verdict
    assert not any(word in verdict for word in ("by peer", "ChildFailedError", "out of memory", "forgelaunch/worker"))
    assert work.processes() == []


def test_the_same_error_on_all_ranks_is_shown_once_as_plain_text(work):
    message = r"[bold red]x[/nope] \x1b[31mred\x1b]0;title\x07 \udcff hunter2secret"
    script = work.script(f'raise RuntimeError(f"rank {{RANK}}: {message}")', join=True)
    launch = work.run(3, "--console=rank0", script, env={"HF_TOKEN": "hunter2secret"}).ends(1)
    verdict = launch.err.rpartition("forgelaunch: failed")[2]
    assert launch.fault["ranks"] == [0, 1, 2]
    assert verdict.count("Traceback") == 1
    assert "[bold red]x[/nope] red" in verdict
    assert "\x1b" not in verdict
    assert launch.fault["fix"] == ""
    assert "hunter2secret" not in launch.report_path.read_text()


@pytest.mark.parametrize("leave", ["sys.exit()", "os._exit(0)"])
def test_a_rank_that_leaves_before_joining_is_named_though_nobody_else_fails(work, leave):
    script = work.script(f'import torch.distributed as dist\n{leave} if RANK == 1 else dist.init_process_group("gloo")')
    assert work.run(3, script).ends(1).blamed[::2] == ("early-exit", [1])


def test_an_error_is_the_verdict_even_if_its_rank_cannot_exit(work):
    action = "import threading; threading.Thread(target=time.sleep, args=[999]).start(); 1 / 0"
    assert work.run(2, "--shutdown-timeout=2", one_bad_rank(work, action)).ends(1).blamed[::2] == ("error", [1])


@pytest.fixture
def memory_cgroup(root):
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    version_1 = "memory" in own
    path = Path("/sys/fs/cgroup" + ("/memory" + own["memory"] if version_1 else own[""])) / f"forgelaunch-{os.getpid()}"
    try:
        path.mkdir()
        try:
            (path / ("memory.limit_in_bytes" if version_1 else "memory.max")).write_text(str(1 << 30))
            yield path
        finally:
            path.rmdir()
    except (PermissionError, FileNotFoundError) as error:
        pytest.skip(f"cannot make a memory cgroup: {error}")


@pytest.mark.fresh
@pytest.mark.kernel
def test_a_kill_is_called_out_of_memory_on_the_cgroups_evidence(memory_cgroup, work):
    script = work.script('hoard = [b"x" * 50_000_000 for _ in range(60)] if RANK == 1 else time.sleep(999)')
    enter = ["sh", "-c", f'echo $$ >{memory_cgroup}/cgroup.procs && exec "$@"', "-"]
    launch = work.spawn(*enter, FORGELAUNCH, "run", "--nproc-per-node=2", script).ends(137)
    assert launch.blamed[::2] == ("oom", [1])
