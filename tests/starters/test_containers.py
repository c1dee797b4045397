"""Nodes in an image, with real Apptainer, or with bubblewrap where that is not installed.

The image has this environment at another path, and neither the launcher's interpreter nor any program of SLURM's.
"""

import shlex
import shutil
import sys

import pytest
from support import FORGELAUNCH, QUICK_PROBE, ROOT

IMAGE_PYTHON = "/opt/venv/bin/python3"
SEEN = """
import shutil
variables = os.environ["MINE"], os.environ["BOTH"]
note("seen", [os.uname().nodename, step(), sys.executable, shutil.which("srun"), *variables])
"""


@pytest.fixture
def prefix(work, root):
    image = work.path / "image"
    mounts = {path: path for path in ("/usr", sys.base_prefix, str(ROOT / "forgelaunch"), str(work.path))}
    mounts[sys.prefix] = "/opt/venv"
    for folder in ("etc", "proc", "sys", "dev", "tmp", "var/tmp", "tools", *mounts.values()):
        (image / folder.lstrip("/")).mkdir(parents=True, exist_ok=True)
    for name, target in {"bin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib64", "tools/sh": "/usr/bin/dash"}.items():
        (image / name).symlink_to(target)
    for name in ("passwd", "group", "hosts", "resolv.conf"):
        (image / "etc" / name).touch()
    variables = {"PATH": "/opt/venv/bin:/tools", "BOTH": "the image's"}
    work.environ |= {"MINE": "the user's", "BOTH": "the user's"}
    if apptainer := shutil.which("apptainer"):
        script = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
        work.program("image/.singularity.d/env/90-environment.sh", script)
        binds = ",".join(f"{source}:{target}" for source, target in mounts.items())
        return [apptainer, "--silent", "exec", "--userns", "--no-home", f"--bind={binds}", str(image)]
    if not (bwrap := shutil.which("bwrap")):
        pytest.skip("it needs Apptainer or bubblewrap")
    mounts = {str(image): "/", **mounts, "/etc/hosts": "/etc/hosts", "/sys": "/sys", "/proc": "/proc"}
    words = [word for source, target in mounts.items() for word in ("--bind", source, target)]
    return [bwrap, *words, "--dev", "/dev", *(word for pair in variables.items() for word in ("--setenv", *pair))]


def in_image(*hosts):
    return {
        rank: [host, len(hosts), IMAGE_PYTHON, None, "the user's", "the image's"] for rank, host in enumerate(hosts)
    }


@pytest.mark.fresh
def test_srun_starts_forgelaunch_in_an_image_that_has_no_slurm(work, make_slurm, prefix):
    slurm = make_slurm(2)
    inside = [*prefix, "python3", "-m", "forgelaunch"]
    work.spawn(*slurm.lab.on("login"), "srun", "-N2", *inside, "run", work.script(SEEN, join=True)).ends(0)
    assert work.notes("seen") == in_image("node01", "node02")
    slurm.ends(slurm.batch(["--gpus=3"], shlex.join([*inside, *QUICK_PROBE.split()[1:]])))
    assert slurm.workers() == {"node01": 3}


@pytest.mark.fresh
def test_our_srun_starts_the_nodes_in_an_image(work, make_slurm, prefix):
    slurm = make_slurm(2)
    salloc = [*slurm.lab.on("login"), "salloc", "-N2", FORGELAUNCH]
    work.spawn(*salloc, "run", "--node-prefix", shlex.join(prefix), work.script(SEEN, join=True)).ends(0)
    assert work.notes("seen") == in_image("node01", "node02")
    work.await_no_process()

    # This srun enters the image for a flag, as pyxis does.
    work.program(
        "pyxis/srun",
        f"""\
        #!{sys.executable}
        import os, sys
        at = sys.argv.index("--container-image=a,b")
        os.execv("/usr/bin/srun", [*sys.argv[:at], *{prefix!r}, *sys.argv[at + 1:]])
        """,
    )
    env = {"PATH": f"{work.path}/pyxis:{work.environ['PATH']}"}
    one_node = [*salloc, "run", "--nnodes=1", "--srun-arg", "--container-image=a,b", "train.py"]
    work.spawn(*one_node, env=env).ends(0)
    assert work.notes("seen")[0] == in_image("node01")[0]


@pytest.mark.fresh
def test_ssh_and_a_local_start_run_the_nodes_in_an_image(work, make_lab, prefix):
    lab = make_lab(2)
    flags = ["--hosts=node01,node02", "--node-prefix", shlex.join(prefix)]
    work.forgelaunch("run", *flags, work.script(SEEN, join=True), on=lab.on("node01")).ends(0)
    assert work.notes("seen") == in_image("node01", "node02")
    work.await_no_process()

    work.write("site/psutil.py", "raise ImportError")
    assert "none of these can import forgelaunch" in work.forgelaunch("probe", *flags, on=lab.on("login")).ends(69).err


def test_a_prefix_that_is_no_image_keeps_the_launchers_interpreter(work):
    script = work.script('note("seen", [sys.executable, os.environ["WORDS"]])')
    work.run(1, "--no-health", "--node-prefix=env 'WORDS=a b; $c'", script, env={"PATH": "/usr/bin:/bin"}).ends(0)
    assert work.notes("seen") == {0: [open(FORGELAUNCH).readline()[2:-1], "a b; $c"]}  # noqa: SIM115
    assert "no program nowhere" in work.run(1, "--node-prefix=nowhere exec", script).ends(2).err
    assert "quotes closed" in work.run(1, "--node-prefix=env 'A", script).ends(2).err
