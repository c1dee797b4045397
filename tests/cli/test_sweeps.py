"""Several runs at once: `wait`, `stop --all`, and the logs of all ranks."""

from hypothesis import given
from hypothesis import strategies as st

from forgelaunch.runs.logs import last_lines_of

JOB = """
    for number in range(5):
        print("line", number, "of", RANK)
    print("unfinished", end="")
    note(f"began-{sys.argv[1]}")
    await_file(f"go-{sys.argv[1]}")
    sys.exit(3)
"""


def test_a_sweep_is_waited_for_and_stopped(work):
    script = work.script(JOB)
    launches = [work.run(2, "--detach", "--name=sweep", "--no-health", script, str(number)) for number in range(3)]
    ids = [launch.ends(0).out.strip() for launch in launches]
    assert "could be any of" in work.forgelaunch("wait", "sweep").ends(2).err
    waiting = [work.forgelaunch("wait", each) for each in ids]
    following = work.forgelaunch("logs", ids[0], "--rank=all", "--tail=2", "--follow")
    following.sees(r"(?s)(line 4.*){2}")
    work.write("go-0", "")
    assert "exited with status 3" in waiting[0].ends(3).err
    assert sorted(following.ends(0).out.splitlines()) == [
        f"[rank {rank}] {line}" for rank in (0, 1) for line in (f"line 4 of {rank}", "unfinished")
    ]
    assert "none was stopped" in work.forgelaunch("stop", "--all", "swep").ends(0).err
    assert waiting[1].process.poll() is None
    assert work.forgelaunch("stop", "--all").ends(0).err.count("has ended") == 2
    assert [each.ends(143).process.returncode for each in waiting[1:]] == [143, 143]
    assert (
        work.forgelaunch("logs", ids[1], "--rank=1", "--tail=3").ends(0).out == "line 3 of 1\nline 4 of 1\nunfinished"
    )
    assert "no live runs" in work.forgelaunch("stop", "--all").ends(0).err
    work.forgelaunch("wait", ids[0]).ends(3)


@given(st.lists(st.text("ab\n").map(str.encode)), st.integers(0, 5))
def test_the_tail_is_the_same_however_the_log_is_cut_into_pieces(pieces, most):
    lines = b"".join(pieces).splitlines(keepends=True)
    assert [data for _, data in last_lines_of(((None, each) for each in pieces), most)] == (
        lines[-most:] if most else []
    )
