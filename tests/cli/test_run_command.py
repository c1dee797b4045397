"""What `run` refuses, and what it shows without running anything."""

import sys

import pytest
from support import BIN, ROOT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to run"),
        (["absent.py"], "no script"),
        (["--no-python", "absent-program"], "no program"),
        (["--nproc-per-node", "0", "train.py"], "--nproc-per-node must be"),
        (["--nproc-per-node", "4(x2)", "train.py"], "'4(x2)'"),
        (["--nnodes", "3:2", "train.py"], "MIN:MAX"),
        (["--health-timeout", "nan", "train.py"], "seconds above 0"),
        (["--interface", "nope0", "train.py"], "lo (127.0.0.1)"),
        (["--env", "NOVALUE", "train.py"], "NAME=VALUE"),
        (["--python", "/no/python", "train.py"], "no interpreter"),
        (["--config", "absent.toml", "train.py"], "absent.toml"),
        (["--hostfile", "absent", "train.py"], "cannot read the host file"),
        (["--hosts", "localhost,127.0.0.1", "train.py"], "same machine"),
        (["--run-dir", "train.py/x", "train.py"], "run folder"),
        (["--report", "home", "train.py"], "--report"),
        (["--node-rank", "1", "train.py"], "--nnodes"),
        (["--spares", "1", "train.py"], "1 spare"),
        (["--rdzv", "x", "train.py"], "could be any of"),
        (["--helth-timeout", "3", "train.py"], "--health-timeout"),
        (["--no-python", "-m", "train"], "do not go together"),
        (["[bold]x[/].py"], "[bold]x[/].py"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(work, arguments, message):
    work.script("note('ran')")
    launch = work.forgelaunch("run", *arguments).ends(2)
    assert message in launch.err
    assert "Traceback" not in launch.err
    assert (launch.out, work.notes("ran")) == ("", {})


def test_both_commands_give_the_version_and_completions(work):
    assert work.forgelaunch("--version").ends(0).out.startswith("forgelaunch 0.")
    assert work.spawn(sys.executable, "-m", "forgelaunch", "--version").ends(0).out.startswith("forgelaunch 0.")
    asking = {"_FORGELAUNCH_COMPLETE": "complete_bash", "COMP_WORDS": "forgelaunch run --nproc", "COMP_CWORD": "2"}
    assert work.forgelaunch(env=asking).ends(0).out.split() == ["--nproc-per-node"]
    assert "complete_zsh" in work.forgelaunch("run", "--print_completion", "zsh").ends(0).out
    assert "--nproc-per-node" in work.forgelaunch("run", "-h").ends(0).out


def test_a_dry_run_shows_the_plan_and_hides_secrets(work):
    work.write("forgelaunch.toml", "health_timeout = 7")
    hosts = str(ROOT / "configs/hostfile")
    arguments = [
        "--dry-run",
        "--hostfile",
        hosts,
        "--env",
        "HF_TOKEN=hunter2",
        "--forward-env",
        "MY_*",
        "train.py",
        "--api-key",
        "hunter3",
    ]
    # With no ssh on the path, no host can be contacted.
    launch = work.forgelaunch("run", *arguments, env={"MY_SECRET": "hunter4", "MY_SIZE": "big", "PATH": str(BIN)}).ends(
        0
    )
    assert launch.report["status"] == "planned"
    assert [(n["host"], n["workers"]) for n in launch.report["nodes"]] == [
        ("gpu01", 8),
        ("gpu02", 8),
        ("gpu03", 8),
        ("gpu04", 4),
    ]
    assert ["health_timeout", "7", str(work.path / "forgelaunch.toml")] in [
        line.split() for line in launch.out.splitlines()
    ]
    assert "big" in launch.out
    assert "hunter" not in launch.out + launch.err + launch.report_path.read_text()
