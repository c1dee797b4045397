"""The private folder, with two real users."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import FORGELAUNCH

ANN, BOB = 61001, 61002


def as_user(uid):
    # The interpreter may lie in root's home, so they may read anything. They can write only what is theirs.
    reader = ["--securebits=+no_setuid_fixup", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *reader]


@pytest.fixture
def shared(root):
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        os.chmod(path, 0o1777)
        yield Path(path)


def start(work, shared, uid):
    program = ["sh", "-c", 'echo "$FORGELAUNCH_HOSTFILE"; until [ -e go ]; do sleep 0.1; done']
    env = {"TMPDIR": str(shared), "XDG_STATE_HOME": str(shared / f"state{uid}"), "FORGELAUNCH_REPORT": None}
    launch = work.spawn(*as_user(uid), FORGELAUNCH, "run", "--no-python", *program, env=env)
    return launch, Path(launch.sees(r"(?m)^/.*hostfile$")[0])


def test_two_users_never_meet_and_cannot_read_each_other(work, shared):
    (ann, anns), (bob, bobs) = start(work, shared, ANN), start(work, shared, BOB)
    assert (anns.stat().st_uid, bobs.stat().st_uid) == (ANN, BOB)
    for private in (anns.parent, anns.parents[1], shared / f"state{ANN}/forgelaunch/runs"):
        peek = subprocess.run(["setpriv", f"--reuid={BOB}", "ls", private], capture_output=True, text=True)
        assert "Permission denied" in peek.stderr
    work.write("go", "")
    ann.ends(0), bob.ends(0)


@pytest.mark.parametrize("trap", ["link", "folder"])
def test_what_another_user_planted_is_never_written_through(work, shared, trap):
    name = shared / f"forgelaunch-{ANN}"
    bait = shared / "bait" if trap == "link" else name
    subprocess.run([*as_user(BOB), "mkdir", "-m", "777", bait], check=True)
    if trap == "link":
        subprocess.run([*as_user(BOB), "ln", "-s", bait, name], check=True)
    launch, hostfile = start(work, shared, ANN)
    assert (os.listdir(bait), hostfile.stat().st_uid) == ([], ANN)
    work.write("go", "")
    assert f"another user's folder at {name}" in launch.ends(0).err
    assert not hostfile.parent.exists()
